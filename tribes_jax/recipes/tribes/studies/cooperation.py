"""The study of how often each faction gives, raids, hunts and holds back, when it has the opportunity."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tribes_jax.analysis.evaluate import Evaluator, by_team
from tribes_jax.analysis.statistics import Interval, mean_interval, ratio_interval, ratio_samples
from tribes_jax.envs.tribes.events import Choice, choices
from tribes_jax.envs.tribes.world import Tribes
from tribes_jax.jobs.study import Rows
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.recipes.tribes.studies.plots import draw_cooperation
from tribes_jax.recipes.tribes.studies.study import Study
from tribes_jax.rl.choose.rollout import Tick
from tribes_models.progress import track

BEHAVIOURS = ("giving", "raiding", "hunting", "restraint", "leaving_plenty")


def cooperation(request: EvalRequest, out: Path | None, devices: int | None) -> dict[str, Any]:
    study = Study("cooperation", ["rates", "slopes"], request, out, devices)
    world, teams = study.world, study.world.teams
    evaluator = Evaluator(
        world, study.players, study.mesh, study.episodes, on_tick=partial(count_choices, world)
    )
    rates: Rows = []
    slopes: Rows = []
    for name in track(study.names, "Cooperation", "players"):
        counts = evaluator.play(study.alone(name), request.seed).totals
        # The weight w acts only in training, so it is the run's own, and a scripted player has none.
        trained_in = study.loader.trained_in.get(name)
        weights: Any = trained_in.individual_weights if trained_in else [None] * len(teams)
        own_rates = [
            {
                "player": name,
                "behaviour": behaviour,
                "faction": team,
                "w": weights[n],
                "rate": ratio_interval(counts[behaviour].taken[:, n], counts[behaviour].offered[:, n]),
                "opportunities": int(counts[behaviour].offered[:, n].sum(dtype=float)),
            }
            for behaviour in BEHAVIOURS
            for n, team in enumerate(teams)
        ]
        own_slopes = {kind: slope(counts[kind], [w or 0 for w in weights]) for kind in BEHAVIOURS}
        rates += own_rates
        slopes += [{"player": name, "behaviour": kind, "slope": value} for kind, value in own_slopes.items()]
        lines = [
            [team, weights[n], *(row["rate"] for row in own_rates if row["faction"] == team)]
            for n, team in enumerate(teams)
        ]
        study.show(
            f"{name}: the share of its opportunities that each faction took",
            ["faction", "w", *BEHAVIOURS],
            lines + ([["slope on w", "", *own_slopes.values()]] if trained_in else []),
        )
    return study.finish({"rates": rates, "slopes": slopes}, draw_cooperation)


def count_choices(world: Tribes, tick: Tick) -> tuple[Any, None]:
    """The totals are a `Choice` of [worlds, teams] counts for each of BEHAVIOURS."""
    made = choices(world.settings, tick.before.toxic, tick.obs, tick.action[:, 0])
    return jax.tree.map(partial(by_team, world), made), None


def slope(choice: Choice, weights: Sequence[float]) -> Interval:
    """The least-squares slope of the factions' rates on their weights, over those that had an opportunity."""
    offered, taken = np.asarray(choice.offered), np.asarray(choice.taken)
    teams = np.flatnonzero(offered.any(axis=0))
    own = np.array(weights)[teams]
    if len(set(own)) < 2:
        return mean_interval(np.zeros(0))
    some = offered.any(axis=1)
    centred = own - own.mean()
    rates = np.column_stack([ratio_samples(taken[some, team], offered[some, team]) for team in teams])
    return mean_interval(rates @ centred / (centred @ centred))
