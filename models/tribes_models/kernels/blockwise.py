"""Blockwise causal attention, as in FlashAttention: memory is linear in the length, forward and backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from tribes_models.kernels.products import COSTLY, precision_for
from tribes_models.loops import max_over_shards

MASKED_SCORE = -1e30  # finite, so that a fully masked row gives no NaN


class OnlineSoftmax(NamedTuple):
    """Softmax attention, accumulated over blocks of keys. All float32."""

    peak: Array  # [..., queries, 1]: the highest score so far
    denominator: Array  # [..., queries, 1]: the sum of exp(score - peak)
    numerator: Array  # [..., queries, head dim]: the values, summed with those weights

    @classmethod
    def empty(cls, q: Array) -> "OnlineSoftmax":
        column = jnp.zeros((*q.shape[:-1], 1))
        return cls(column + MASKED_SCORE, column, jnp.zeros(q.shape))

    def add(self, scores: Array, values: Array, product: Any = None) -> "OnlineSoftmax":
        """What a query accumulated before its first unmasked key gets a weight of 0 from then on."""
        peak = jnp.maximum(self.peak, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        numerator = (product or matmul_f32)(weights.astype(values.dtype), values)
        denominator = self.denominator * rescale + weights.sum(axis=-1, keepdims=True)
        return OnlineSoftmax(peak, denominator, self.numerator * rescale + numerator)


def matmul_f32(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision=precision_for(x), preferred_element_type=jnp.float32)


class Visibility(NamedTuple):
    """Which keys each query sees, besides the causal mask. Arrays are [1 or batch, keys]."""

    ends: Array  # a key is seen by the tokens before this index: 0 masks it, and a `Tree` has its own
    positions: Array | None = None  # only with a window
    window: Any = None  # how many positions a query sees, its own included


def blockwise_attention(q: Array, k: Array, v: Array, visibility: Visibility, size: int) -> Array:
    """`q` [batch, length, heads, dim] belongs to the last tokens of `k`, `v` [batch, keys, kv heads, dim].

    A block has `size` tokens. Blocks of keys that a block of queries cannot see are skipped.
    """
    (batch, length, heads, dim), (keys, kv_heads) = q.shape, k.shape[1:3]
    front = -(keys - length) % size  # masked keys, so that the blocks of queries and of keys line up

    def blocks(x: Array, front: int, mode: str = "constant") -> Array:
        """[batch, tokens, ...] -> [blocks, batch, size, ...]"""
        x = jnp.pad(x, [(0, 0), (front, -length % size)] + [(0, 0)] * (x.ndim - 2), mode)
        return jnp.moveaxis(x.reshape(len(x), -1, size, *x.shape[2:]), 1, 0)

    def by_head(x: Array) -> Array:
        """-> [blocks, batch, kv heads, size x group, dim]"""
        x = jnp.moveaxis(x.reshape(*x.shape[:3], kv_heads, -1), 3, 2)
        return x.reshape(*x.shape[:3], -1, dim)

    ends, positions, window = visibility
    ends = blocks(jnp.where(ends > 0, ends + front, 0), front)
    positions = None if positions is None else blocks(positions, front, "edge")
    k, v = (by_head(blocks(x, front)) for x in (k, v))
    output = _attend(by_head(blocks(q, 0)), k, v, Visibility(ends, positions, window))
    output = output.reshape(-1, batch, kv_heads, size, heads // kv_heads * dim).transpose(1, 0, 3, 2, 4)
    return output.reshape(batch, -1, heads, dim)[:, :length]


def _scores(q: Array, k: Array, visibility: Visibility, own: Array, n: Array) -> Array:
    """Of the queries of block `own`, against block `n` of the keys."""
    size = k.shape[-2]
    group = q.shape[-2] // size
    index = (own * size + jnp.arange(q.shape[-2]) // group)[:, None]
    visible = (index >= n * size + jnp.arange(size)) & (index < visibility.ends[n][:, None])
    if (positions := visibility.positions) is not None:
        distances = jnp.repeat(positions[own], group, axis=1)[..., None] - positions[n][:, None]
        visible &= distances < visibility.window
    return jnp.where(visible[:, None], matmul_f32(q, k.mT) * q.shape[-1] ** -0.5, MASKED_SCORE)


def _fold_key_blocks(add: Callable, total: Any, visibility: Visibility, own: Array) -> Any:
    """Over the blocks of keys that the queries of block `own` see, which always include their own."""
    ends, positions, window = visibility
    blocks = jnp.arange(len(ends))
    seen = (blocks < own) & (ends.max(axis=(1, 2)) > own * ends.shape[2])
    if positions is not None:
        seen &= (positions[own].min(axis=1) - positions.max(axis=2) < window).any(axis=1)
    seen |= blocks == own
    order = jnp.argsort(~seen, stable=True)
    with jax.named_scope("key_blocks"):
        return jax.lax.fori_loop(0, max_over_shards(seen.sum()), lambda n, x: add(order[n], x), total)


def _forward(q: Array, k: Array, v: Array, visibility: Visibility) -> tuple[Array, tuple]:
    def attend_block(block: tuple) -> tuple[Array, Array]:
        queries, own = block

        def add(n: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            return softmax.add(_scores(queries, k[n], visibility, own, n), v[n])

        peak, total, output = _fold_key_blocks(add, OnlineSoftmax.empty(queries), visibility, own)
        return (output / total).astype(q.dtype), peak + jnp.log(total)

    results = jax.lax.map(attend_block, (q, jnp.arange(len(k) - len(q), len(k))))
    output, logsumexp = (checkpoint_name(x, COSTLY) for x in results)
    return output, (q, k, v, visibility, output, logsumexp)


def _backward(residuals: tuple, cotangent: Array) -> tuple[Any, ...]:
    q, k, v, visibility, output, logsumexp = residuals
    scale = q.shape[-1] ** -0.5
    deltas = matmul_f32(cotangent[..., None, :], output[..., None])[..., 0]

    def backward_block(dkv: tuple, block: tuple) -> tuple[tuple, Array]:
        queries, d_output, delta, lse, own = block

        def add(n: Array, totals: tuple) -> tuple:
            weights = jnp.exp(_scores(queries, k[n], visibility, own, n) - lse)
            d_scores = (weights * (matmul_f32(d_output, v[n].mT) - delta) * scale).astype(q.dtype)
            dq, dk, dv = totals
            return (
                dq + matmul_f32(d_scores, k[n]),
                _add_at(dk, n, matmul_f32(d_scores.mT, queries)),
                _add_at(dv, n, matmul_f32(weights.astype(q.dtype).mT, d_output)),
            )

        dq, dk, dv = _fold_key_blocks(add, (jnp.zeros(queries.shape), *dkv), visibility, own)
        return (dk, dv), dq.astype(q.dtype)

    blocks = q, cotangent, deltas, logsumexp, jnp.arange(len(k) - len(q), len(k))
    (dk, dv), dq = jax.lax.scan(backward_block, (jnp.zeros(k.shape), jnp.zeros(v.shape)), blocks)
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


def _add_at(total: Array, n: Array, part: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(total, total[n] + part, n, axis=0)


_attend = jax.custom_vjp(lambda *operands: _forward(*operands)[0])
_attend.defvjp(_forward, _backward)
