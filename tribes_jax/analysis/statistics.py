"""Intervals."""

import numpy as np
from scipy.special import stdtrit


def mean_interval(samples: np.ndarray) -> dict[str, float | None]:
    """The mean of independent samples with its 95% Student interval. One sample gives no interval."""
    samples = np.asarray(samples, np.float64)
    count, mean = len(samples), float(samples.mean())
    if count == 1:
        return {"mean": mean, "low": None, "high": None}
    margin = float(stdtrit(count - 1, 0.975) * samples.std(ddof=1) / count**0.5)
    return {"mean": mean, "low": mean - margin, "high": mean + margin}
