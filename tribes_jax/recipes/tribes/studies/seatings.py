"""Studies of mixed populations: the cross-play matrix, and the Schelling diagram."""

from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np

from tribes_jax.analysis.evaluate import Evaluator
from tribes_jax.analysis.statistics import SHARE, mean_interval
from tribes_jax.errors import InputError
from tribes_jax.jobs.study import Rows
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.recipes.tribes.studies.plots import draw_cross_play, draw_schelling
from tribes_jax.recipes.tribes.studies.study import Study
from tribes_models.progress import track


def cross_play(request: EvalRequest, out: Path | None, devices: int | None) -> dict[str, Any]:
    if len(request.seats) < 2:
        raise InputError("Cross-play in Tribes pairs players. Name 2 to 16: runs, exports or scripted ones.")
    study = Study("cross-play", ["pairs"], request, out, devices)
    names, teams = study.names, len(study.world.teams)
    if teams < 2:
        raise InputError("Cross-play needs two factions or more. Raise --env.factions.")
    for name, env in study.loader.trained_in.items():
        if env != request.config.env:
            print(f"{name} was trained under other settings of the world than those played here.")
    evaluator = Evaluator(study.world, study.players, study.mesh, study.episodes)
    lifetimes = {}  # (player, partner) -> [worlds], of the player's factions
    for name in track(names, "Self-play", "players"):
        lifetimes[name, name] = _lifetimes(evaluator, study.alone(name), request.seed).mean(axis=1)
    # Each of the two takes half of the seats, and they rotate so that each has every seat equally often.
    first_has = np.array([np.roll(np.arange(teams) < teams // 2, turn) for turn in range(teams)])
    for first, second in track(list(combinations(names, 2)), "Cross-play", "pairs"):
        seatings = ([first if own else second for own in row] for row in first_has)
        found = np.stack([_lifetimes(evaluator, seats, request.seed) for seats in seatings], axis=1)
        lifetimes[first, second] = found[:, first_has].mean(axis=1)
        lifetimes[second, first] = found[:, ~first_has].mean(axis=1)

    # Scripted players share no conventions with a run, so they would only blur the gap between runs.
    runs = [name for name in names if name not in study.world.players]
    compared = runs if len(runs) > 1 else names
    diagonal = np.mean([lifetimes[name, name] for name in compared], axis=0)
    others = np.mean([lifetimes[a, b] for a, b in product(compared, compared) if a != b], axis=0)
    means = {
        "diagonal": mean_interval(diagonal, SHARE),
        "off_diagonal": mean_interval(others, SHARE),
        "gap": mean_interval(diagonal - others, (-1, 1)),
    }
    table = {pair: mean_interval(lifetimes[pair], SHARE) for pair in product(names, names)}
    study.show(
        "Lifetime of the row's factions, beside those of the column:",
        ["", *names],
        ([name, *(table[name, partner] for partner in names)] for name in names),
    )
    study.show(f"Means over {', '.join(compared)}:", list(means), [list(means.values())])
    pairs = [{"player": a, "partner": b, "lifetime": lifetime} for (a, b), lifetime in table.items()]
    return study.finish({"pairs": pairs, "compared": compared, **means}, draw_cross_play)


def schelling(request: EvalRequest, out: Path | None, devices: int | None) -> dict[str, Any]:
    """`request.seats` is the cooperator and then the defector."""
    study = Study("schelling", ["payoffs"], request, out, devices)
    (cooperator, defector), teams = study.names, len(study.world.teams)
    evaluator = Evaluator(study.world, study.players, study.mesh, study.episodes)
    # Every seating is played, so a seat's two choices are compared with all else the same.
    cooperates = np.array(list(product((False, True), repeat=teams)))  # [seatings, teams]
    seatings = track(np.where(cooperates, cooperator, defector).tolist(), "Schelling", "seatings")
    found = np.stack([_lifetimes(evaluator, seats, request.seed) for seats in seatings], axis=1)
    others = cooperates.sum(axis=1, keepdims=True) - cooperates
    cooperating, defecting = (
        [found[:, side & (others == count)].mean(axis=1) for count in range(teams)]
        for side in (cooperates, ~cooperates)
    )
    payoffs: Rows = [
        {
            "other_cooperators": count,
            "cooperator": mean_interval(cooperating[count], SHARE),
            "defector": mean_interval(defecting[count], SHARE),
            "temptation": mean_interval(defecting[count] - cooperating[count], (-1, 1)),
        }
        for count in range(teams)
    ]
    mutual_gain = mean_interval(cooperating[-1] - defecting[0], (-1, 1))
    pays, fear, greed = (
        (interval["low"] or 0) > 0
        for interval in (mutual_gain, payoffs[0]["temptation"], payoffs[-1]["temptation"])
    )
    verdict = {"fear": fear, "greed": greed, "dilemma": pays and (fear or greed)}
    study.show(
        "Lifetime of a faction, by how many of the others cooperate:",
        ["others", f"cooperates ({cooperator})", f"defects ({defector})", "gain from defecting"],
        (list(row.values()) for row in payoffs),
    )
    study.show(
        "Is it a dilemma?",
        ["all cooperate minus all defect", *verdict],
        [[mutual_gain, *("yes" if shown else "no evidence" for shown in verdict.values())]],
    )
    return study.finish({"payoffs": payoffs, "mutual_gain": mutual_gain, **verdict}, draw_schelling)


def _lifetimes(evaluator: Evaluator, seats: list[str], seed: int) -> np.ndarray:
    """[worlds, teams]"""
    return evaluator.play(seats, seed).scores["lifetime"].astype(np.float64)
