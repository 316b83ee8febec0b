"""The study of generalisation to other maps and rules."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from tribes_jax.analysis.evaluate import Evaluator, Player, groups
from tribes_jax.analysis.statistics import SHARE, mean_interval
from tribes_jax.config.presets import override
from tribes_jax.config.schema import Config
from tribes_jax.config.values import options, show
from tribes_jax.envs.tribes.settings import TribesSettings
from tribes_jax.errors import InputError, nearest
from tribes_jax.jobs.study import Rows
from tribes_jax.methods.choose.seats import has_new_words
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.recipes.tribes.studies.plots import draw_generalisation
from tribes_jax.recipes.tribes.studies.study import Study
from tribes_jax.settings_files import normal_name
from tribes_jax.terminal import cell
from tribes_models.progress import track

UNCHANGED = "unchanged"
BASELINES = ("forager", "rememberer", "talker", "hunter")
MAX_VARIANTS = 64  # each is compiled on its own
_NOT_RULES = ("env.name", "env.factions", "env.individual_weights")


def generalisation(
    request: EvalRequest, out: Path | None, devices: int | None, vary: Sequence[Sequence[str]] = ()
) -> dict[str, Any]:
    """Each item of `vary` is words like `size=6,12`, and stands for every combination of their values."""
    variants = _variants(request.config, vary)
    study = Study("generalisation", ["worlds"], request, out, devices)
    # All prompts are built before any play, since a base may refuse one as too long.
    seated = {label: _players(study, env) for label, env in variants.items()}
    rows: Rows = []
    unchanged: dict[str, np.ndarray] = {}
    for label, players in track(seated.items(), "Generalisation", "variants"):
        world = variants[label].world()
        evaluator = Evaluator(world, players, study.mesh, study.episodes)
        for name in players:
            lifetime = evaluator.play(study.alone(name), request.seed).scores["lifetime"].astype(np.float64)
            change = lifetime - unchanged.setdefault(name, lifetime)
            trained_in = study.loader.trained_in.get(name)
            new_words = trained_in is not None and has_new_words(world, trained_in.world())
            rows += [
                {
                    "world": label,
                    "player": name,
                    "faction": group,
                    "lifetime": mean_interval(lifetime[:, teams].mean(axis=1), SHARE),
                    "change": mean_interval(change[:, teams].mean(axis=1), (-1, 1)),
                    "new_words": new_words,
                }
                for group, teams in groups(world).items()
            ]
    _show(study, rows, list(seated[UNCHANGED]))
    return study.finish({"worlds": rows}, draw_generalisation)


def _players(study: Study, env: TribesSettings) -> dict[str, Player]:
    players = {
        name: player if isinstance(player, str) else player._replace(agent=study.loader.agent(name, env))
        for name, player in study.players.items()
    }
    return players | {name: name for name in BASELINES if name in study.world.players}


def _show(study: Study, rows: Rows, names: list[str]) -> None:
    lines: dict[str, list[str]] = {}
    for row in rows:
        if row["faction"] == "all":
            score = row["lifetime"] if row["player"] in study.names else row["lifetime"]["mean"]
            lines.setdefault(row["world"], [row["world"]]).append(cell(score) + " *" * row["new_words"])
    study.show("Lifetime in other worlds:", ["world", *names], lines.values())
    if any(row["new_words"] for row in rows):
        print("  * The prompt has words that this player never read in training.")


def _variants(config: Config, vary: Sequence[Sequence[str]]) -> dict[str, TribesSettings]:
    """The world's settings by a label that says what differs, with the unchanged ones first."""
    axes = [_axes(words, config.env.name) for words in vary]
    count = sum(math.prod(map(len, own.values())) for own in axes)
    if count > MAX_VARIANTS:
        raise InputError(f"--vary makes {count:,} worlds, and the limit is {MAX_VARIANTS}. Give fewer.")
    changes = [dict(zip(own, values, strict=True)) for own in axes for values in product(*own.values())]
    variants = {UNCHANGED: config.env}
    for change in changes or _usual_changes(config.env):
        try:
            env = override(config, change).env
        except InputError as error:
            raise InputError(f"--vary: {error}") from None
        if env not in variants.values():
            keys = [name.removeprefix("env.") for name in change]
            variants[" ".join(f"{key}={show(getattr(env, key))}" for key in keys)] = env
    return variants


def _axes(words: Sequence[str], world: str) -> Mapping[str, list[str]]:
    known = [name for name in options(world) if name.startswith("env.") and name not in _NOT_RULES]
    axes: dict[str, list[str]] = {}
    for word in _assignments(words):
        key, _, values = word.partition("=")
        name = "env." + normal_name(key).removeprefix("env.")
        if not (items := values.replace(",", " ").split()):
            raise InputError(f"--vary {word[:100]!r} gives no values. Write it like --vary size=6,12.")
        if name not in known:
            meant = nearest(name, known).removeprefix("env.")
            raise InputError(f"--vary: {key[:100]!r} is not a rule of the world. Did you mean {meant}?")
        axes.setdefault(name, []).extend(items)
    return axes


def _assignments(words: Sequence[str]) -> list[str]:
    """`size = 6, 12 units=5`, however the shell split it, as `size=6, 12` and `units=5`."""
    text = re.sub(r"\s*=\s*", "=", " ".join(" ".join(words).split()))
    return re.split(r" (?=[^ =]+=)", text)


def _usual_changes(env: TribesSettings) -> list[dict[str, Any]]:
    """Smaller and larger maps, faster seasons, scarcer food, worse poison, shorter hearing and more time."""
    known = options(env.name)
    changes = [
        ("size", env.size * 2 // 3),
        ("size", math.ceil(env.size * 4 / 3)),
        ("size", env.size * 2),
        ("flip_chance", env.flip_chance * 2),
        ("regrow_per_berry", env.regrow_per_berry / 2),
        ("toxic_loss", env.toxic_loss * 2),
        ("hearing_range", env.hearing_range // 2),
        ("ticks", env.ticks * 2),
    ]
    return [
        {f"env.{key}": np.clip(value, known[f"env.{key}"].low, known[f"env.{key}"].high).item()}
        for key, value in changes
    ]
