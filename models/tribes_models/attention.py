"""Grouped-query attention: plain (Llama), with q/k norms (Qwen3), and also gated (Qwen3.5)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tribes_models.layers import LayerLora, Linear, RmsNorm
from tribes_models.shape import Shape
from tribes_models.slots import Scope
from tribes_models.span import Span, append_tokens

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

        if span.cudnn and past is None and span.read_at is None:
            mixed = jax.nn.dot_product_attention(q, *own, is_causal=True, implementation="cudnn")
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
    """One softmax over cached and own keys, which are scored apart so that a shared cache is not copied."""
    batch, reads, heads, dim = q.shape
    length, kv_heads = own.keys.shape[1:3]
    q = q.reshape(batch, reads, kv_heads, heads // kv_heads, dim)

    def score(pattern: str, keys: jax.Array) -> jax.Array:  # -> [batch, kv heads, reads, group, keys]
        return jnp.einsum(f"bqhgd,{pattern}->bhqgs", q, keys, preferred_element_type=jnp.float32) * dim**-0.5

    places = jnp.arange(length)
    causal = (places[None] if span.read_at is None else span.read_at)[:, :, None] >= places
    scores = jnp.where(causal[:, None, :, None], score("bshd", own.keys), HIDDEN_SCORE)
    if past is None:
        weights = jax.nn.softmax(scores).astype(q.dtype)
        return jnp.einsum("bhqgs,bshd->bqhgd", weights, own.values).reshape(batch, reads, heads, dim)

    pattern, keys, values = ("shd", past.keys[0], past.values[0]) if len(past.keys) == 1 else ("bshd", *past)
    past_scores = score(pattern, keys)
    if span.cached is not None:
        past_scores = jnp.where(span.cached[:, None, None, None], past_scores, HIDDEN_SCORE)
    weights = jax.nn.softmax(jnp.concatenate([past_scores, scores], axis=-1)).astype(q.dtype)
    past_weights, weights = jnp.split(weights, [past_scores.shape[-1]], axis=-1)
    mixed = jnp.einsum("bhqgs,bshd->bqhgd", weights, own.values)
    mixed += jnp.einsum(f"bhqgs,{pattern}->bqhgd", past_weights, values)
    return mixed.reshape(batch, reads, heads, dim)


def extend(past: KeysValues | None, own: KeysValues) -> KeysValues:
    return own if past is None else jax.tree.map(append_tokens, past, own)
