"""From held-out episodes to an evaluation file: each score and measure with its confidence interval."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from tribes_jax.analysis.statistics import Interval, mean_interval
from tribes_jax.envs.protocol import World
from tribes_jax.envs.spec import EnvSpec, Score
from tribes_jax.errors import RunError
from tribes_jax.rl.choose.rollout import Tick
from tribes_jax.runs.folder import EVALUATION_VERSION


class Played(NamedTuple):
    """Leaves lead with [episodes]. Sums are float32, which counts exactly up to 2**24 and never wraps."""

    scores: dict[str, Any]  # [teams]
    measures: dict[str, Any]  # [teams] the world's own, as the mean over a team's units
    answers: list[Any]  # for each question, [teams, options] counts
    tasks: Any  # the place in `world.task_names`
    totals: Any  # the sums of what `on_tick` added
    series: Any  # [ticks, ...] what it appended
    messages: dict[int, Any]  # for each question that is said to others: [teams, options, secrets]


class Measures(Protocol):
    """What `EnvSpec.measures` names: statistics of a world's own that are not plain sums over the steps."""

    def on_tick(self, world: Any, tick: Tick) -> tuple[Any, Any]:
        """For one world: what to add to its totals, and what to append to its series."""

    def describe(self, world: Any, played: Played, result: dict[str, Any]) -> None:
        """Add to the evaluation `result`."""

    def tables(self, result: Mapping[str, Any]) -> Iterator[tuple[str, list[Mapping[str, Interval]]]]:
        """To print: a title, and the intervals of all teams together and then of each."""


def score_interval(spec: EnvSpec, name: str, samples: np.ndarray) -> Interval:
    low, high = spec.scores.get(name, Score())
    slack = 1e-4 * np.maximum(1, np.abs(samples))  # for rounding
    if (wrong := samples[~np.isfinite(samples) | (samples + slack < low) | (samples - slack > high)]).size:
        promise = f"from {low:g} to {high:g}, its declared range" if name in spec.scores else "finite"
        raise RunError(f"An episode of {spec.title} has the {name} {wrong[0]:g}, which must be {promise}.")
    return mean_interval(samples, (float(low), float(high)))


def episode_count(world: Any, episodes: int, rollouts_per_task: int) -> int:
    """`episodes`, unless the held-out tasks are a fixed set."""
    return (world.benchmark_tasks or 0) * rollouts_per_task or episodes


def summarise(world: World, played: Played) -> dict[str, Any]:
    def intervals(values: Mapping[str, np.ndarray], at: Any = slice(None)) -> dict[str, Interval]:
        return {name: score_interval(world.spec, name, own[at].mean(axis=1)) for name, own in values.items()}

    def measures(at: Any = slice(None)) -> dict[str, Any]:
        return {"measures": intervals(played.measures, at)} if played.measures else {}

    def answers(team: int) -> dict[str, dict[str, int]]:
        totals = (counts[:, team].astype(np.int64).sum(axis=0).tolist() for counts in played.answers)
        pairs = zip(world.wording().questions, totals, strict=True)
        return {own.name: dict(zip(own.options, counts, strict=True)) for own, counts in pairs if own.options}

    def dictionary(team: int) -> dict[str, Any]:
        secrets, found = world.privileged_state().secrets, {}
        for number, counts in played.messages.items():
            question, rows = world.wording().questions[number], counts[:, team].astype(np.int64).sum(axis=0)
            by_secret = (dict(zip(secrets, row, strict=True)) for row in rows.tolist())
            found[question.name] = dict(zip(question.options, by_secret, strict=True))
        return {"dictionary": found} if found else {}

    teams = {
        team: intervals(played.scores, at) | {"answers": answers(n)} | dictionary(n) | measures(at)
        for n, team in enumerate(world.teams)
        for at in [np.s_[:, n : n + 1]]
    }
    tasks = {
        world.task_names[task]: {"episodes": int(count)} | intervals(played.scores, played.tasks == task)
        for task, count in zip(*np.unique(played.tasks, return_counts=True), strict=True)
        if world.task_names
    }
    result = {"format_version": EVALUATION_VERSION, "metrics": intervals(played.scores), "teams": teams}
    return result | measures() | {"episodes": len(played.tasks)} | ({"tasks": tasks} if tasks else {})
