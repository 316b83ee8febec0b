"""Scores of a text policy on held-out tasks, and a paired test between two such evaluations.

A task is one sample in every interval: episodes of the same task are not independent.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr

from tribes_jax.analysis.scores import episode_count, score_interval
from tribes_jax.analysis.statistics import mean_interval
from tribes_jax.envs.text_protocol import Outcome, Task, TextWorld
from tribes_jax.errors import InputError, RunError
from tribes_jax.rl.write.metrics import episode_scores, score_of
from tribes_jax.runs.folder import EVALUATION_VERSION
from tribes_jax.terminal import cell, cut_note

OPPONENT_FIELDS = ("opponent", "fixed_seats")  # of an evaluation


class HeldOutSet(NamedTuple):
    """Episode n plays `tasks[n % len(tasks)]`."""

    tasks: Sequence[Task]
    episodes: int
    seed: int

    @property
    def episode_tasks(self) -> list[Task]:
        return [self.tasks[n % len(self.tasks)]._replace(seeds=(self.seed, n)) for n in range(self.episodes)]


def held_out_set(world: TextWorld, episodes: int, rollouts_per_task: int, seed: int = 0) -> HeldOutSet:
    """A fixed set's tasks `rollouts_per_task` times each, or else `episodes` generated ones once each."""
    episodes = episode_count(world, episodes, rollouts_per_task)
    tasks = [world.held_out_task(seed, number) for number in range(world.benchmark_tasks or episodes)]
    return HeldOutSet(tasks, episodes, seed)


def summarise(world: TextWorld, held_out: HeldOutSet, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """What an evaluation file holds. An episode that ended in the world's error has no scores."""
    rows = [None if outcome.error else episode_scores(outcome) for outcome in outcomes]
    found = [row for row in rows if row]
    if not found:
        raise RunError(f"Every held-out episode ended in an error. The last was: {outcomes[-1].error}")
    # A reward function may apply to no test row.
    main = [name for name in world.scores if any(score_of(row, name) is not None for row in found)]
    names = dict.fromkeys([*main, *(name for row in found for name in row)])
    scores = {name: [score_of(row, name) if row else None for row in rows] for name in names}
    count, kinds = len(held_out.tasks), np.array([world.kind_of(task) for task in held_out.episode_tasks])
    by_task = {name: _task_means(values, count) for name, values in scores.items()}
    intervals = {name: score_interval(world.spec, name, _known(means)) for name, means in by_task.items()}
    arrays = {name: np.array(scores[name], float) for name in main}

    def of_kind(chosen: np.ndarray) -> dict[str, Any]:
        known = {name: _known(values[chosen]) for name, values in arrays.items()}
        return {"episodes": int(chosen.sum())} | {n: score_interval(world.spec, n, known[n]) for n in known}

    stops, prompts = [outcome.stop for outcome in outcomes], world.prompts(held_out.tasks)
    return {
        "format_version": EVALUATION_VERSION,
        "metrics": {name: intervals.pop(name) for name in main},
        **({"measures": {name: intervals.pop(name) for name in world.measures}} if world.measures else {}),
        "details": intervals,
        "tasks": {kind: of_kind(kinds == kind) for kind in dict.fromkeys(kinds.tolist())},
        "stops": {stop: stops.count(stop) for stop in sorted(set(stops))},
        "episodes": len(outcomes),
        "seed": held_out.seed,
        "task_count": count,
        "task_digest": _digest([[task.name, dict(task.data)] for task in held_out.tasks]),
        "prompt_digest": prompts and _digest(prompts),
        "episode_scores": scores,
    }


def summarise_seats(
    world: TextWorld, held_out: HeldOutSet, outcomes: Mapping[int, Sequence[Outcome]]
) -> dict[str, Any]:
    """From each scored speaker's outcomes. An episode's score is their mean, and "teams" has each one's."""
    parts = {world.speakers[speaker]: summarise(world, held_out, own) for speaker, own in outcomes.items()}
    if len(parts) == 1:
        return next(iter(parts.values()))
    teams = {
        seat: own["metrics"] | ({"measures": own["measures"]} if world.measures else {})
        for seat, own in parts.items()
    }
    stops = Counter(outcome.stop for own in outcomes.values() for outcome in own)
    means = [_mean_outcome(own) for own in zip(*outcomes.values(), strict=True)]
    return summarise(world, held_out, means) | {"teams": teams, "stops": dict(sorted(stops.items()))}


def _mean_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    def mean(tables: Sequence[Mapping[str, float]]) -> dict[str, float]:
        names = dict.fromkeys(name for own in tables for name in own)
        return {name: sum(own.get(name, 0.0) for own in tables) / len(tables) for name in names}

    rewards, metrics = mean([own.rewards for own in outcomes]), mean([own.metrics for own in outcomes])
    return next((own for own in outcomes if own.error), Outcome(rewards, metrics, outcomes[0].stop))


def compare(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each headline score, `second` minus `first`, with a two-sided paired t-test over the tasks."""
    results = (first, second)
    if any("episode_scores" not in result for result in results):
        raise InputError("A paired test needs two evaluations of text policies, with their episodes.")
    if not same_tasks(first, second):
        raise InputError(
            "These evaluations played different tasks, so they cannot be paired. "
            "Make both with the same --seed, --episodes and world settings."
        )
    found = {}
    for name in (name for name in first["metrics"] if name in second["metrics"]):
        before, after = (_task_means(one["episode_scores"][name], one["task_count"]) for one in results)
        gains = _known(after - before)
        found[name] = mean_interval(gains) | {"p_value": _p_value(gains), "tasks": len(gains)}
    return found


def paired_change(name: str, gain: Mapping[str, Any]) -> str:
    chance = "" if gain["p_value"] is None else f", p = {gain['p_value']:.2g}"
    return f"  {name} changed by {cell(gain)} over {gain['tasks']} paired tasks{chance}"


def show_comparison(first: Mapping[str, Any], second: Mapping[str, Any]) -> None:
    """Print what `second` gains over `first` by the paired test."""
    for name, gain in compare(first, second).items():
        if gain["tasks"]:
            print(paired_change(name, gain))
    for which, result in (("first", first), ("second", second)):
        if note := cut_note(result):
            print(f"  The {which}:{note}")
    for key, what in (("decoding", "decoding"), ("env", "world settings")):
        if key in first and key in second and first[key] != second[key]:
            print(f"  The two differ in their {what}, which may be the cause.")
    if not same_opponents(first, second):
        print("  The two played other opponents, which may be the cause.")


def same_opponents(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return all(first.get(key) == second.get(key) for key in OPPONENT_FIELDS)


def same_tasks(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """A user's world may turn one task into any prompt. If a file lacks that digest, its settings decide."""
    prompts = [result.get("prompt_digest") for result in (first, second)]
    key = "prompt_digest" if all(prompts) == any(prompts) else "env"
    return first.get(key) == second.get(key) and first["task_digest"] == second["task_digest"]


def _p_value(gains: np.ndarray) -> float | None:
    if len(gains) < 2:
        return None
    if np.ptp(gains) == 0:  # the t-test is undefined at zero variance, so use the sign test
        return 2.0 ** (1 - len(gains)) if gains[0] else 1.0
    return float(2 * stdtr(len(gains) - 1, -abs(gains.mean()) / gains.std(ddof=1) * len(gains) ** 0.5))


def _task_means(scores: Sequence[float | None], tasks: int) -> np.ndarray:
    """NaN for a task none of whose episodes has a score."""
    values = np.array(scores, float)
    known, task = ~np.isnan(values), np.arange(len(values)) % tasks
    sums, counts = np.bincount(task[known], values[known], tasks), np.bincount(task[known], minlength=tasks)
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)


def _known(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _digest(described: Any) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
