"""Blockwise causal attention, as in FlashAttention: memory is linear in the length, forward and backward."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tribes_models.kernels.products import precision_for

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


def blockwise_attention(
    q: Array, k: Array, v: Array, key_mask: Array, size: int, window: int | Array | None = None
) -> Array:
    """`q` [batch, length, heads, dim] belongs to the last tokens of `k`, `v` [batch, keys, kv heads, dim].

    `key_mask` [1 or batch, keys] is False on masked keys. A block has `size` tokens. With a `window`, a query
    sees only that many unmasked keys, and the blocks before them are skipped.
    """
    (batch, length, heads, dim), (keys, kv_heads) = q.shape, k.shape[1:3]
    front = -(keys - length) % size  # masked keys, so that the blocks of queries and of keys line up

    def blocks(x: Array, front: int) -> Array:
        """[batch, tokens, ...] -> [blocks, batch, size, ...]"""
        x = jnp.pad(x, [(0, 0), (front, -length % size)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(len(x), -1, size, *x.shape[2:]), 1, 0)

    def by_head(x: Array) -> Array:
        """-> [blocks, batch, kv heads, size x group, dim]"""
        x = jnp.moveaxis(x.reshape(*x.shape[:3], kv_heads, -1), 3, 2)
        return x.reshape(*x.shape[:3], -1, dim)

    starts = None  # [blocks, 1 or batch, size]: the index of the first key that each query sees
    if window is not None:
        counts = jnp.cumsum(key_mask, axis=1)
        starts = front + jax.vmap(jnp.searchsorted)(counts, counts[:, -length:] - window + 1)
        starts = jnp.pad(starts, [(0, 0), (0, -length % size)], mode="edge")
        starts = jnp.moveaxis(starts.reshape(len(starts), -1, size), 1, 0)
    k, v = (by_head(blocks(x, front)) for x in (k, v))
    output = _attend(by_head(blocks(q, 0)), k, v, blocks(key_mask, front), starts)
    output = output.reshape(-1, batch, kv_heads, size, heads // kv_heads * dim).transpose(1, 0, 3, 2, 4)
    return output.reshape(batch, -1, heads, dim)[:, :length]


def _scores(q: Array, k: Array, key_mask: Array, behind: Array, starts: Array | None, n: Array) -> Array:
    """Of one block of queries, against block `n` of the keys, which lies `behind` blocks before it."""
    size = k.shape[-2]
    group = q.shape[-2] // size
    index = jnp.arange(q.shape[-2]) // group + behind * size
    visible = (index[:, None] >= jnp.arange(size)) & key_mask[:, None, None]
    if starts is not None:
        visible &= jnp.repeat(starts, group, axis=1)[:, None, :, None] <= n * size + jnp.arange(size)
    return jnp.where(visible, matmul_f32(q, k.mT) * q.shape[-1] ** -0.5, MASKED_SCORE)


def _first_block(starts: Array | None) -> int | Array:
    return 0 if starts is None else starts.min() // starts.shape[1]


def _forward(q: Array, k: Array, v: Array, key_mask: Array, all_starts: Array | None) -> tuple[Array, tuple]:
    def attend_block(block: tuple) -> tuple[Array, Array]:
        queries, last, starts = block

        def add(n: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            return softmax.add(_scores(queries, k[n], key_mask[n], last - n, starts, n), v[n])

        with jax.named_scope("key_blocks"):
            peak, total, output = jax.lax.fori_loop(
                _first_block(starts), last + 1, add, OnlineSoftmax.empty(queries)
            )
        return (output / total).astype(q.dtype), peak + jnp.log(total)

    output, logsumexp = jax.lax.map(attend_block, (q, jnp.arange(len(k) - len(q), len(k)), all_starts))
    return output, (q, k, v, key_mask, all_starts, output, logsumexp)


def _backward(residuals: tuple, cotangent: Array) -> tuple[Any, ...]:
    q, k, v, key_mask, all_starts, output, logsumexp = residuals
    scale = q.shape[-1] ** -0.5
    deltas = (cotangent.astype(jnp.float32) * output).sum(axis=-1, keepdims=True)

    def backward_block(dkv: tuple, block: tuple) -> tuple[tuple, Array]:
        queries, d_output, delta, lse, last, starts = block

        def add(n: Array, totals: tuple) -> tuple:
            weights = jnp.exp(_scores(queries, k[n], key_mask[n], last - n, starts, n) - lse)
            d_scores = (weights * (matmul_f32(d_output, v[n].mT) - delta) * scale).astype(q.dtype)
            dq, dk, dv = totals
            return (
                dq + matmul_f32(d_scores, k[n]),
                _add_at(dk, n, matmul_f32(d_scores.mT, queries)),
                _add_at(dv, n, matmul_f32(weights.astype(q.dtype).mT, d_output)),
            )

        with jax.named_scope("key_blocks"):
            dq, dk, dv = jax.lax.fori_loop(
                _first_block(starts), last + 1, add, (jnp.zeros(queries.shape), *dkv)
            )
        return (dk, dv), dq.astype(q.dtype)

    blocks = q, cotangent, deltas, logsumexp, jnp.arange(len(k) - len(q), len(k)), all_starts
    (dk, dv), dq = jax.lax.scan(backward_block, (jnp.zeros(k.shape), jnp.zeros(v.shape)), blocks)
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None, None


def _add_at(total: Array, n: Array, part: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(total, total[n] + part, n, axis=0)


_attend = jax.custom_vjp(lambda q, k, v, key_mask, starts: _forward(q, k, v, key_mask, starts)[0])
_attend.defvjp(_forward, _backward)
