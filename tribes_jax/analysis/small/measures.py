"""What a run of the small learners shows. The seed is the unit of every interval."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tribes_jax.analysis.statistics import ANY, POSITIVE, SHARE, Interval, mean_interval
from tribes_jax.envs.small_protocol import Lane
from tribes_jax.rl.small.episodes import COLUMNS
from tribes_jax.rl.small.plan import Course
from tribes_jax.rl.small.seeds import HELD_OUT, TRANSFER
from tribes_jax.rl.small.trainer import Banks, SmallTrainer
from tribes_jax.runs.folder import EVALUATION_VERSION

LIMITS = {
    "success_last_window": SHARE,
    "held_out_success": SHARE,
    "transfer_success": SHARE,
    "stability": SHARE,
    "success_all": SHARE,
    "steps_to_success": POSITIVE,
    "external_return_last_window": ANY,
    "intrinsic_return_last_window": POSITIVE,
    "states_last_window": POSITIVE,
}
HYPOTHESIS = tuple(LIMITS)[:4]
_EPISODES_AT_ONCE, _CURVE_POINTS = 16, 40

Samples = dict[str, np.ndarray]  # by measure: [seeds], NaN where a seed has no value


def evaluate(
    trainer: SmallTrainer, banks: Banks, played: int, episodes: int, seed: int = 0
) -> dict[str, Any]:
    """After `played` episodes of the run. A condition's held-out `episodes` are shared out over its seeds."""
    plan = trainer.plan
    histories = {
        name: np.asarray(banks[name].history)[:, : course.played(played)].astype(np.float64)
        for name, course in plan.courses.items()
    }
    samples = {name: training_samples(history, plan.settings.window) for name, history in histories.items()}
    for lane in dict.fromkeys(course.lane for course in plan.courses.values()):
        courses = {name: course for name, course in plan.courses.items() if course.lane == lane}
        for name, success in _greedy_success(trainer, banks, courses, lane, HELD_OUT, episodes, seed).items():
            samples[name]["held_out_success"] = success
        probes = trainer.probes(lane)
        for name, course in courses.items():
            if course.played(played) == len(course.episodes):
                now = trainer.represent(course, banks[name].memory, probes)
                stability = alignment(np.asarray(banks[name].earlier), np.asarray(now))
                if np.isfinite(stability).mean() >= 0.5:  # a few seeds would speak for the condition
                    samples[name]["stability"] = stability
    if plan.transfer:
        found = _greedy_success(trainer, banks, plan.courses, plan.transfer, TRANSFER, episodes, seed)
        for name, success in found.items():
            samples[name]["transfer_success"] = success
    return {
        "format_version": EVALUATION_VERSION,
        "episodes": episodes,
        "seeds": trainer.seeds,
        "trained_episodes": played,
        "metrics": {
            f"{name}/{measure}": score
            for measure, limits in LIMITS.items()
            for name, own in samples.items()
            if measure in own and (score := _interval(own[measure], limits))["seeds"]
        },
        "differences": differences(samples),
        "conditions": {name: _detail(plan.courses[name], history) for name, history in histories.items()},
    }


def training_samples(history: np.ndarray, window: int) -> Samples:
    """From [seeds, episodes, COLUMNS] of training, which explores."""
    if not history.size:
        return {}
    column = dict(zip(COLUMNS, np.moveaxis(history, -1, 0), strict=True))
    last = ("success", "external_return", "intrinsic_return", "states")
    return {f"{name}_last_window": column[name][:, -window:].mean(axis=1) for name in last} | {
        "success_all": column["success"].mean(axis=1),
        "steps_to_success": _ratio((column["steps"] * column["success"]).sum(1), column["success"].sum(1)),
    }


def alignment(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Linear centred kernel alignment of two [seeds, probes, width] representations.

    It is 1 if one is the other turned and scaled, and NaN if either is the same on every probe.
    """
    first, second = (side.astype(np.float32) for side in (first, second))
    with np.errstate(invalid="ignore", over="ignore"):
        # Taking one probe off first makes a constant exactly 0.
        first, second = (side - side[:, :1] for side in (first, second))
        first, second = (side - side.mean(axis=1, keepdims=True) for side in (first, second))

        def size(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.square(left.transpose(0, 2, 1) @ right, dtype=np.float64).sum(axis=(1, 2))

        return _ratio(size(first, second), np.sqrt(size(first, first) * size(second, second)))


def differences(samples: Mapping[str, Samples]) -> dict[str, dict[str, Interval]]:
    """For each "LATER - EARLIER" pair of conditions. They are paired by seed, which fixes the episodes."""
    return {
        f"{later} - {earlier}": {
            measure: _interval(samples[later][measure] - samples[earlier][measure], (-1.0, 1.0))
            for measure in HYPOTHESIS
            if measure in samples[later] and measure in samples[earlier]
        }
        for earlier, later in itertools.combinations(samples, 2)
    }


def _greedy_success(
    trainer: SmallTrainer,
    banks: Banks,
    courses: Mapping[str, Course],
    lane: Lane,
    stream: int,
    episodes: int,
    seed: int,
) -> dict[str, np.ndarray]:
    counts = episodes // trainer.seeds + (np.arange(trainer.seeds) < episodes % trainer.seeds)
    successes = {name: np.zeros(trainer.seeds) for name in courses}
    for first in range(0, max(counts.max(), 1), _EPISODES_AT_ONCE):
        own = np.clip(counts - first, 0, _EPISODES_AT_ONCE).astype(np.int32)
        numbers = range(first, first + max(own.max(), 1))
        block = trainer.dealer.deal(lane, trainer.key(seed), stream, numbers, _EPISODES_AT_ONCE)
        for name, course in courses.items():
            history = np.asarray(trainer.test(course, lane, banks[name].memory, block, own))
            successes[name] += history[..., COLUMNS.index("success")].sum(axis=1)
    return {name: _ratio(total, counts) for name, total in successes.items()}


def _detail(course: Course, history: np.ndarray) -> dict[str, Any]:
    success, stride = history[..., COLUMNS.index("success")], -(-len(course.episodes) // _CURVE_POINTS)
    return {
        "diverged_seeds": int((~np.isfinite(history).all(axis=(1, 2))).sum()),
        "success_curve": [
            {"episode": course.episodes[first] + 1}
            | mean_interval(success[:, first : first + stride].mean(axis=1), SHARE)
            for first in range(0, success.shape[1], stride)
        ],
    }


def _interval(samples: np.ndarray, limits: tuple[float, float]) -> Interval:
    known = samples[np.isfinite(samples)]
    return mean_interval(known, limits) | {"seeds": len(known)}


def _ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)
