"""Grouped-query attention: plain (Llama), with q/k norms (Qwen3), and also gated (Qwen3.5)."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tribes_models.cudnn import SHORTEST_CUDNN_ROW, cudnn_attention
from tribes_models.layers import LayerLora, Linear, RmsNorm
from tribes_models.shape import Shape
from tribes_models.slots import Scope
from tribes_models.span import Span, append_tokens, per_row_product

HIDDEN_SCORE = -1e30  # finite, so that a row with nothing to see gives no NaN


class KeysValues(NamedTuple):
    keys: jax.Array  # [1 or batch, length, kv heads, head dim]
    values: jax.Array


class Attention(nnx.Module):
    def __init__(self, scope: Scope, shape: Shape) -> None:
        self.shape = shape
        self.gated = shape.family == "qwen3_5"
        hidden, heads, kv_heads, dim = shape.hidden, shape.heads, shape.kv_heads, shape.head_dim
        self.q_proj = Linear(scope / "q_proj", hidden, heads * dim * (1 + self.gated), split=(0, heads))
        self.k_proj = Linear(scope / "k_proj", hidden, kv_heads * dim, split=(0, kv_heads))
        self.v_proj = Linear(scope / "v_proj", hidden, kv_heads * dim, split=(0, kv_heads))
        self.o_proj = Linear(scope / "o_proj", heads * dim, hidden, split=(1, heads))
        if shape.family != "llama":
            self.q_norm = RmsNorm(scope / "q_norm", dim, shape)
            self.k_norm = RmsNorm(scope / "k_norm", dim, shape)

    def __call__(
        self, x: jax.Array, lora: LayerLora, past: KeysValues | None, span: Span
    ) -> tuple[jax.Array, KeysValues | None]:
        shape, (batch, length, _) = self.shape, x.shape
        queried = span.read(x)
        reads = queried.shape[1]
        q = self.q_proj(queried, lora).reshape(batch, reads, shape.heads, -1)
        q, gate = q[..., : shape.head_dim], q[..., shape.head_dim :]
        k = self.k_proj(x, lora).reshape(batch, length, shape.kv_heads, -1)
        v = self.v_proj(x, lora).reshape(batch, length, shape.kv_heads, -1)
        if shape.family != "llama":
            q, k = self.q_norm(q), self.k_norm(k)
        q = rotate(q, span.read(span.positions), shape)
        own = KeysValues(rotate(k, span.positions, shape), v)

        # cuDNN wants a copy of a shared cache for each row, so rows that continue one go without it.
        if span.cudnn and past is None and span.read_at is None and length >= SHORTEST_CUDNN_ROW:
            mixed = cudnn_attention(q, *own)
        else:
            mixed = attend(q, own, past, span)
        if self.gated:
            mixed = mixed * jax.nn.sigmoid(gate)
        output = self.o_proj(mixed.reshape(batch, reads, -1), lora)
        return output, extend(past, own) if span.keep_cache else None


def rotate(x: jax.Array, positions: jax.Array, shape: Shape) -> jax.Array:
    """Rotary embedding of [batch, length, heads, head dim], pairing dimension i with i + rotary_dim / 2."""
    half = shape.rotary_dim // 2
    frequencies = (shape.rope_theta ** (-np.arange(half) / half)).astype(np.float32)
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def attend(q: jax.Array, own: KeysValues, past: KeysValues | None, span: Span) -> jax.Array:
    """One softmax over own and cached keys, which are scored apart so that a shared cache is not copied."""
    batch, reads, heads, dim = q.shape
    length, kv_heads = own.keys.shape[1:3]
    group = heads // kv_heads
    # With the KV head first and its group's queries in one axis, no product needs a transpose.
    q = jnp.moveaxis(q.reshape(batch, reads, kv_heads, -1), 2, 0).reshape(kv_heads, batch, -1, dim)
    places = jnp.arange(length)
    causal = jnp.repeat(places[None] if span.read_at is None else span.read_at, group, axis=1)
    parts: list[tuple[KeysValues, jax.Array | None]] = [(own, causal[:, :, None] >= places)]
    if past is not None:
        parts.append((past, None if span.cached is None else span.cached[:, None]))

    scores = []  # each [kv heads, batch, reads x group, keys]
    for (keys, _), visible in parts:
        score = per_row_product(q, keys.transpose(2, 0, 3, 1)) * dim**-0.5
        scores.append(score if visible is None else jnp.where(visible, score, HIDDEN_SCORE))
    top = reduce(jnp.maximum, (jax.lax.stop_gradient(score).max(axis=-1, keepdims=True) for score in scores))
    weights = [jnp.exp(score - top) for score in scores]
    mixed = sum(
        per_row_product(weight.astype(q.dtype), values.transpose(2, 0, 1, 3))
        for weight, ((_, values), _) in zip(weights, parts, strict=True)
    ) / sum(weight.sum(axis=-1, keepdims=True) for weight in weights)
    mixed = jnp.asarray(mixed, q.dtype).reshape(kv_heads, batch, reads, -1)
    return jnp.moveaxis(mixed, 0, 2).reshape(batch, reads, heads, dim)


def extend(past: KeysValues | None, own: KeysValues) -> KeysValues:
    return own if past is None else jax.tree.map(append_tokens, past, own)
