"""The Gated DeltaNet layer, a form of linear attention."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tribes_models.kernels.convolution import take_ancestors, tree_convolution
from tribes_models.kernels.delta_rule import DeltaInputs, delta_rule, delta_rule_by_chunks
from tribes_models.kernels.delta_step import SlotStates, delta_step
from tribes_models.layers import LayerLora, Linear, project_each
from tribes_models.layout import BatchLayout, append_tokens, take_tokens
from tribes_models.parameters import Scope
from tribes_models.shape import Shape


class DeltaNetCache(NamedTuple):
    state: Any  # [value heads, 1 or batch, key dim, value dim], float32 in any model; or `SlotStates`
    conv_state: tuple[Array, ...]  # for q, k and v: the last inputs, [1 or batch, taps - 1, width]


class ConvolvedProjection(nnx.Module):
    """The q, k or v third of `in_proj_qkv` and `conv1d`. Kept apart, so that each shards by head."""

    def __init__(self, scope: Scope, shape: Shape, rows: tuple[int, int], total: int, heads: int) -> None:
        self.projection = Linear(scope / "in_proj_qkv", shape.hidden, total, split=(0, heads), rows=rows)
        self.taps = scope.param(
            "conv1d.weight", (total, 1, shape.conv_width), "matrix", split=(0, heads), rows=rows
        )

    def convolve(self, inputs: Array, conv_state: Array | None, layout: BatchLayout) -> tuple[Array, Array]:
        """The causal convolution and SiLU of the projection's output, and the next conv state."""
        taps = self.taps[...][:, 0].T.astype(jnp.float32)  # [taps, width]; the last is the current token's
        inputs = layout.unpack(inputs)
        (batch, length, width), window = inputs.shape, len(taps) - 1
        if conv_state is None:
            conv_state = jnp.zeros((1, window, width), inputs.dtype)
        if (tree := layout.tree) is not None:  # a tree keeps no cache
            if not tree.chunk:
                kernels = self.projection.kernels
                return _silu(tree_convolution(kernels, conv_state, inputs, taps, tree.ancestors)), conv_state
            history = take_ancestors(conv_state, inputs, tree.ancestors[:, :: tree.chunk].reshape(batch, -1))
            chunks = history.reshape(-1, window, width), inputs.reshape(-1, tree.chunk, width)
            return _convolve(jnp.concatenate(chunks, axis=1), taps).reshape(inputs.shape), conv_state
        joined = append_tokens(conv_state, inputs)
        mixed = _convolve(joined, taps)
        if layout.lengths is None:
            return mixed, joined[:, length:]
        return mixed, take_tokens(joined, layout.lengths[:, None] + jnp.arange(window))


def _convolve(joined: Array, taps: Array) -> Array:
    """With SiLU. `joined` is [batch, window + length, width]."""
    length = joined.shape[1] - len(taps) + 1
    return jax.nn.silu(sum(joined[:, n : n + length] * tap for n, tap in enumerate(taps))).astype(
        joined.dtype
    )


@partial(jax.checkpoint, prevent_cse=False)  # saves only its input, and not a float32 copy
def _silu(x: Array) -> Array:
    return jax.nn.silu(x.astype(jnp.float32)).astype(x.dtype)


def _gated_norm(x: Array, gate: Array, weight: Array, eps: float) -> Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(axis=-1, keepdims=True)
    # Without the barrier, XLA makes the norm a kernel of its own, and passes it float32 copies.
    scale = jax.lax.optimization_barrier(jax.lax.rsqrt(mean_square + eps))
    return (x * scale * weight * jax.nn.silu(gate.astype(jnp.float32))).astype(gate.dtype)


class GatedDeltaNet(nnx.Module):
    def __init__(self, scope: Scope, shape: Shape) -> None:
        self.shape, self.kernels = shape, scope.kernels
        hidden, key_heads, heads = shape.hidden, shape.delta_key_heads, shape.delta_value_heads
        keys, values = key_heads * shape.delta_key_dim, heads * shape.delta_value_dim
        total = 2 * keys + values
        thirds = ((0, keys), key_heads), ((keys, 2 * keys), key_heads), ((2 * keys, total), heads)
        self.qkv = nnx.List(ConvolvedProjection(scope, shape, rows, total, n) for rows, n in thirds)
        self.in_proj_z = Linear(scope / "in_proj_z", hidden, values, split=(0, heads))
        self.in_proj_a = Linear(scope / "in_proj_a", hidden, heads, split=(0, heads))
        self.in_proj_b = Linear(scope / "in_proj_b", hidden, heads, split=(0, heads))
        self.out_proj = Linear(scope / "out_proj", values, hidden, split=(1, heads))
        self.log_decay = scope.param("A_log", (heads,), "log_decay")
        self.dt_bias = scope.param("dt_bias", (heads,), "offset")
        self.norm = scope.param("norm.weight", (shape.delta_value_dim,), "scale")

    def __call__(
        self, x: Array, lora: LayerLora, past: DeltaNetCache | None, layout: BatchLayout
    ) -> tuple[Array, DeltaNetCache | None]:
        shape = self.shape
        state, conv_states = past or (None, (None,) * 3)
        linears = [*(part.projection for part in self.qkv), self.in_proj_a, self.in_proj_b]
        if layout.read_at is None:
            *thirds, a, b, gate = project_each([*linears, self.in_proj_z], x, lora)
        else:
            (*thirds, a, b), gate = project_each(linears, x, lora), self.in_proj_z(layout.read(x), lora)
        parts = zip(self.qkv, thirds, conv_states, strict=True)
        (q, k, v), conv_state = zip(*(conv.convolve(y, old, layout) for conv, y, old in parts), strict=True)
        q, k, v = self._by_head(q), self._by_head(k), v.reshape(*v.shape[:2], shape.delta_value_heads, -1)
        log_beta = jax.nn.log_sigmoid(b.astype(jnp.float32))
        g = -jnp.exp(self.log_decay[...]) * jax.nn.softplus(a + self.dt_bias[...])
        tokens = DeltaInputs(q, k, v, layout.unpack(g), layout.unpack(log_beta))
        if isinstance(state, SlotStates):
            mixed, state = delta_step(self.kernels, tokens, state)
        elif (tree := layout.tree) is not None and tree.chunk:
            mixed, state = delta_rule_by_chunks(self.kernels, tokens, state, tree), None
        else:
            ends = None if tree is None else tree.ends
            mixed, state = delta_rule(self.kernels, tokens, state, layout.keep_cache, layout.lengths, ends)
        mixed = layout.read(layout.pack(mixed))

        # Flattened to a matrix, so that XLA cannot pick a layout that needs a transpose.
        mixed, by_head = (part.reshape(-1, shape.delta_value_dim) for part in (mixed, gate))
        gated = _gated_norm(mixed, by_head, self.norm[...], shape.norm_eps)
        output = self.out_proj(gated.reshape(gate.shape), lora)
        return output, None if state is None else DeltaNetCache(state, conv_state)

    def _by_head(self, x: Array) -> Array:
        """[batch, length, key heads x dim] -> [batch, length, value heads, dim]"""
        shape = self.shape
        x = x.reshape(*x.shape[:2], shape.delta_key_heads, -1)
        return jnp.repeat(x, shape.delta_value_heads // shape.delta_key_heads, axis=2)
