"""Top-k, top-p and min-p. Each keeps the logits at or above a threshold, which is found without sorting."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

NOT_ALLOWED = -1e30  # finite, so that probability x log-probability is 0 there and not NaN
BISECTION_STEPS = 32  # one for each bit of a float32
_SIGN = np.uint32(1 << 31)


def truncate(
    logits: Array, temperature: Array | float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> Array:
    """[rows, options] float32, with NOT_ALLOWED in place of the logits that are cut.

    The order is transformers': temperature, top-k, top-p of what is left, and min-p. The likeliest token
    always stays, and equal logits stay or go together. The result is not divided by the temperature.
    """
    options, top = logits.shape[1], logits.max(axis=1, keepdims=True)
    threshold = jnp.full_like(top, NOT_ALLOWED)
    if 0 < top_k < options:
        threshold = _weighted_quantile(logits, 1.0, options - top_k)
    if top_p < 1:
        weights = jnp.where(logits < threshold, 0, jnp.exp((logits - top) / temperature))
        threshold = _weighted_quantile(logits, weights, (1 - top_p) * weights.sum(axis=1, keepdims=True))
    if min_p > 0:
        threshold = jnp.maximum(threshold, top + temperature * math.log(min_p))
    return jnp.where(logits < jnp.fmin(threshold, top), NOT_ALLOWED, logits)


def count_kept(truncated: Array) -> Array:
    """[rows, options] -> [rows] int32"""
    return (truncated > NOT_ALLOWED).sum(axis=1)


def truncate_to_count(logits: Array, sampled: Array, kept: Array) -> Array:
    """Keeps the token that is True in `sampled` [rows, options], and the `kept` - 1 likeliest others.

    Under the weights that sampled, that is the set that `truncate` left. Under any others it still holds
    the token, whose probability is continuous in the logits: where two tokens swap places, they are equal.
    A row with a `kept` [rows] of 0 stays whole.
    """
    ranked = jnp.where(sampled, jnp.inf, jax.lax.stop_gradient(logits))
    cut = jnp.where(kept > 0, logits.shape[1] - kept, 0)
    return jnp.where(ranked < _weighted_quantile(ranked, 1.0, cut[:, None]), NOT_ALLOWED, logits)


def _weighted_quantile(values: Array, weights: Array | float, limit: Array | int) -> Array:
    """[rows, 1]: the highest threshold below which a row's values weigh at most `limit` together.

    It bisects over all float32s, so the result is exactly one of the values, or inf if all may go. On a CPU
    that is many times faster than a sort, and a sharded vocabulary exchanges only each step's sums.
    """

    def as_float(rank: Array) -> Array:
        """Ranks number the float32s in ascending order, with NaNs at both ends."""
        return jax.lax.bitcast_convert_type(jnp.where(rank >= _SIGN, rank ^ _SIGN, ~rank), jnp.float32)

    def halve(step: Array, rank: Array) -> Array:
        higher = rank | (_SIGN >> step.astype(jnp.uint32))
        threshold = as_float(higher)
        below = jnp.where(values < threshold, weights, 0).sum(axis=1, keepdims=True)
        return jnp.where((below <= limit) & ~jnp.isnan(threshold), higher, rank)

    return as_float(jax.lax.fori_loop(0, BISECTION_STEPS, halve, jnp.zeros((len(values), 1), jnp.uint32)))
