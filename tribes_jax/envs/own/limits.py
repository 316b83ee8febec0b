"""Validating the attributes of a user's `ChooseWorld` or `WriteWorld`."""

import inspect
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tribes_jax.envs.spec import EnvSpec, Score
from tribes_jax.envs.text_protocol import PLAIN_NAME, POLICY
from tribes_jax.errors import InputError

MOST_SPEAKERS = 64

# A score is a column of metrics.jsonl, beside these.
_TAKEN = re.compile(
    r"update|reward|loss|lr|entropy|kl|clipped|echo|seconds|steps|episodes|decisions|tokens|answers"
    r"|env_steps|skipped_steps|grad_norm|random_weights|format_version|off_menu|advantage_spread|sampler_drift"
    r"|entropy_coefficient|league_reward"
    r"|(policy|echo)_loss|sampled_(kl|entropy|log_ratio)|(update|base)_kl|intrinsic_reward|cut_replies"
    r"|(trained|overflowed)_episodes|step|.*_per_s"
)


def count(rules: Any, name: str, most: int) -> int:
    value = getattr(rules, name, None)
    if type(value) is not int or not 1 <= value <= most:
        raise InputError(
            f"{type(rules).__name__}.{name} is {value!r}; set it to a whole number from 1 to {most:,}."
        )
    return value


def spec(rules: Any, name: str, viewer: Any = EnvSpec.viewer) -> EnvSpec:
    """`rules` may also be a class or a factory, before any world is built."""
    ranges: Any = getattr(rules, "score_ranges", {})
    scores: dict[str, Score] = {}
    ranges = {} if isinstance(ranges, property) else ranges
    items: Any = ranges.items() if isinstance(ranges, Mapping) else [("", ())]
    for score, ends in items:
        is_pair = isinstance(ends, tuple | list) and len(ends) == 2
        if not (is_pair and all(isinstance(end, numbers.Real) for end in ends) and ends[0] < ends[1]):
            raise InputError(
                f'{name} has the score_ranges {ranges!r}; write them like {{"success": (0, 1)}}.'
            )
        scores[score] = Score(*map(float, ends))
    return EnvSpec(name, scores, viewer=viewer, agent=getattr(rules, "_agent_kind", None))


def known_scores(spec: EnvSpec, scores: Iterable[str]) -> None:
    known = ["reward", *scores]
    if unknown := [name for name in spec.scores if name not in known]:
        raise InputError(
            f"{spec.title} has a range for {unknown[0]!r}, but its scores are: {', '.join(known)}."
        )


def privileged_sizes(rules: Any) -> tuple[int, ...]:
    sizes = rules.privileged_sizes
    if not (isinstance(sizes, tuple | list) and all(type(n) is int and 1 <= n <= 256 for n in sizes)):
        raise InputError(
            f"{type(rules).__name__}.privileged_sizes is {sizes!r}; give a tuple of integers from 1 to 256."
        )
    return tuple(sizes)


def write_teams(rules: Any) -> tuple[str, ...]:
    owner = type(rules).__name__
    if stated := [name for name in ("team_size", "individual_weight") if getattr(rules, name, 1) != 1]:
        raise InputError(
            f"{owner} sets {stated[0]}, but each team of a WriteWorld is one speaker. Remove or rename it. "
            "Speakers can share an adapter through --teams.seats."
        )
    if not isinstance(rules.teams, tuple | list):
        raise InputError(f"{owner}.teams is {repr(rules.teams)[:100]}; give a tuple of names.")
    teams = names(rules, "teams", rules.teams)
    if not 2 <= len(teams) <= MOST_SPEAKERS and teams != (POLICY,):
        raise InputError(f"{owner}.teams is {repr(teams)[:100]}; name 2 to {MOST_SPEAKERS}, or remove it.")
    if taken := [team for team in teams if team in ("reward", "rewards", "dropped", "acting", "eval")]:
        raise InputError(f"{owner}.teams has {taken[0]!r}, which begins other metrics' names. Rename it.")
    return teams


def takes(function: Any, name: str, wanted: Sequence[str], shown: Sequence[str] = ()) -> None:
    try:
        inspect.signature(function).bind(*wanted)
    except TypeError:
        raise InputError(f"{name} must take ({', '.join([*shown, *wanted])}).") from None


def individual_weights(rules: Any, teams: int) -> tuple[float, ...]:
    given = rules.individual_weight
    weights = tuple(given) if isinstance(given, tuple | list) else (given,) * teams
    in_range = all(isinstance(own, numbers.Real) and 0 <= float(own) <= 1 for own in weights)
    if len(weights) != teams or not in_range:
        raise InputError(
            f"{type(rules).__name__}.individual_weight is {given!r}; give a number from 0 to 1, or a tuple "
            f"with one for each of the {teams} teams."
        )
    return tuple(map(float, weights))


def names(rules: Any, what: str, given: Iterable[Any]) -> tuple[str, ...]:
    found, owner = tuple(given), f"{type(rules).__name__}.{what}"
    plain = all(isinstance(name, str) and re.fullmatch(PLAIN_NAME, name) for name in found)
    if isinstance(given, str) or not plain or len(set(found)) < len(found):
        raise InputError(
            f"{owner} has {given if what == 'teams' else found!r}; give distinct names of a-z, 0-9 and _."
        )
    if what in ("scores", "measures") and (taken := next(filter(_TAKEN.fullmatch, found), None)):
        raise InputError(f"{owner} has {taken!r}, which training reports itself. Give it another name.")
    return found
