"""A group's advantages, and the filters that keep an episode out of the update."""

import math
from collections.abc import Sequence

import numpy as np

from tribes_jax.rl.settings import FilterSettings

# A reward is a sum of parts, so equal ones may differ in the last digits, even those of a float32.
_ROUNDING = 2.0**-22
_SMALLEST = 1e-6  # parts that cancel leave a residue beside a reward of 0


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward less the mean, not divided by the spread. What only rounding leaves is exactly 0."""
    if not rewards:
        return []
    mean, noise = math.fsum(rewards) / len(rewards), _ROUNDING * max(_SMALLEST, *map(abs, rewards))
    return [reward - mean if abs(reward - mean) > noise else 0.0 for reward in rewards]


def first_filter(
    tokens: np.ndarray,
    log_probabilities: np.ndarray,
    advantage: float | None,
    settings: FilterSettings,
    vocabulary: int,
) -> str | None:
    """The name of the first filter that fires on an episode's sampled tokens."""
    if settings.gibberish:
        long_odds = log_probabilities < -math.log(vocabulary) - settings.gibberish_offset
        if np.any(long_odds & (tokens > settings.gibberish_token_id)):
            return "gibberish"
    if settings.repetition:
        certain = np.exp(log_probabilities) > settings.repetition_probability
        if _longest_run(certain) >= settings.repetition_window:
            return "repetition"
    return "zero_advantage" if settings.zero_advantage and advantage == 0 else None


def _longest_run(flags: np.ndarray) -> int:
    breaks = np.flatnonzero(np.concatenate([[True], ~flags, [True]]))
    return int(np.diff(breaks).max()) - 1
