"""Qwen3.5's Gated DeltaNet layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from tribes_models.delta_rule import delta_rule
from tribes_models.layers import LayerLora, Linear, unit_rms
from tribes_models.shape import Shape
from tribes_models.slots import Scope
from tribes_models.span import Span, append_tokens, take_tokens


class Recurrence(NamedTuple):
    state: jax.Array  # [value heads, 1 or batch, key dim, value dim], float32 in any model
    history: tuple[jax.Array, ...]  # for q, k and v: the conv's last inputs, [1 or batch, taps - 1, width]


class ConvolvedProjection(nnx.Module):
    """The q, k or v third of `in_proj_qkv` and `conv1d`. Apart, each can be split over devices by head."""

    def __init__(self, scope: Scope, shape: Shape, rows: tuple[int, int], total: int, heads: int) -> None:
        self.projection = Linear(scope / "in_proj_qkv", shape.hidden, total, split=(0, heads), rows=rows)
        self.taps = scope.param(
            "conv1d.weight", (total, 1, shape.conv_width), "matrix", split=(0, heads), rows=rows
        )

    def __call__(
        self, x: jax.Array, lora: LayerLora, history: jax.Array | None, span: Span
    ) -> tuple[jax.Array, jax.Array]:
        taps = self.taps[...][:, 0].T.astype(jnp.float32)  # [taps, width]; the last is the current token's
        inputs = span.unpack(self.projection(x, lora))
        length, reach = inputs.shape[1], len(taps) - 1
        if history is None:
            history = jnp.zeros((1, reach, inputs.shape[-1]), inputs.dtype)
        inputs = append_tokens(history, inputs)
        mixed = sum(inputs[:, n : n + length] * tap for n, tap in enumerate(taps))
        if span.lengths is None:
            return jax.nn.silu(mixed), inputs[:, length:]
        return jax.nn.silu(mixed), take_tokens(inputs, span.lengths[:, None] + jnp.arange(reach))


class GatedDeltaNet(nnx.Module):
    def __init__(self, scope: Scope, shape: Shape) -> None:
        self.shape = shape
        hidden, key_heads, heads = shape.hidden, shape.delta_key_heads, shape.delta_value_heads
        keys, values = key_heads * shape.delta_key_dim, heads * shape.delta_value_dim
        total = 2 * keys + values
        self.qkv = nnx.List(
            [
                ConvolvedProjection(scope, shape, (0, keys), total, key_heads),
                ConvolvedProjection(scope, shape, (keys, 2 * keys), total, key_heads),
                ConvolvedProjection(scope, shape, (2 * keys, total), total, heads),
            ]
        )
        self.in_proj_z = Linear(scope / "in_proj_z", hidden, values, split=(0, heads))
        self.in_proj_a = Linear(scope / "in_proj_a", hidden, heads, split=(0, heads))
        self.in_proj_b = Linear(scope / "in_proj_b", hidden, heads, split=(0, heads))
        self.out_proj = Linear(scope / "out_proj", values, hidden, split=(1, heads))
        self.log_decay = scope.param("A_log", (heads,), "log_decay")
        self.dt_bias = scope.param("dt_bias", (heads,), "offset")
        self.norm = scope.param("norm.weight", (shape.delta_value_dim,), "scale")

    def __call__(
        self, x: jax.Array, lora: LayerLora, past: Recurrence | None, span: Span
    ) -> tuple[jax.Array, Recurrence | None]:
        shape = self.shape
        state, earlier = past or (None, (None,) * 3)
        (q, k, v), history = zip(
            *(part(x, lora, old, span) for part, old in zip(self.qkv, earlier, strict=True)), strict=True
        )
        q, k = self._unit_heads(q) * shape.delta_key_dim**-0.5, self._unit_heads(k)
        batch, length, _ = v.shape
        v = v.reshape(batch, length, shape.delta_value_heads, -1)
        beta = jax.nn.sigmoid(self.in_proj_b(x, lora)).astype(jnp.float32)
        g = -jnp.exp(self.log_decay[...]) * jax.nn.softplus(self.in_proj_a(x, lora) + self.dt_bias[...])
        g, beta = span.unpack(g), span.unpack(beta)
        if span.lengths is not None:  # padding must neither decay the state nor write to it
            real = (jnp.arange(length) < span.lengths[:, None])[..., None]
            g, beta = g * real, beta * real

        q, k, v, g, beta = (jnp.moveaxis(part, 2, 0) for part in (q, k, v, g, beta))
        mixed, state = delta_rule(q, k, v, g, beta, state, span.keep_cache)
        mixed = span.read(span.pack(jnp.moveaxis(mixed, 0, 2)))

        gate = self.in_proj_z(span.read(x), lora).reshape(mixed.shape).astype(jnp.float32)
        gated = (unit_rms(mixed, shape.norm_eps) * self.norm[...] * jax.nn.silu(gate)).astype(x.dtype)
        output = self.out_proj(gated.reshape(*gated.shape[:2], -1), lora)
        return output, None if state is None else Recurrence(state, history)

    def _unit_heads(self, x: jax.Array) -> jax.Array:
        """[batch, length, key heads x dim] -> [batch, length, value heads, dim], each of length 1."""
        shape = self.shape
        x = x.reshape(*x.shape[:2], shape.delta_key_heads, -1)
        x = x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)
        return jnp.repeat(x, shape.delta_value_heads // shape.delta_key_heads, axis=2)
