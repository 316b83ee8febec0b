"""The parts that every architecture shares: projections with LoRA, norms and the MLP."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from tribes_models.shape import Shape
from tribes_models.slots import Scope

# One layer's adapter: projection path -> {"a": [rank, in], "b": [out, rank]}, with the scale already in
# "b". Both lead with [batch] when rows use different banks. With several voices there is also
# "in_use", as in `Lora`.
LayerLora = Mapping[str, Mapping[str, jax.Array]]

PROJECTED = "projected"  # names the results that are costly to compute again in the backward pass
FEW_ROWS = 128
LARGE_MATRIX = 2**16


class Linear(nnx.Module):
    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: int,
        *,
        split: tuple[int, int] | None = None,
        rows: tuple[int, int] | None = None,
    ) -> None:
        self.path = scope.path
        self.rows = rows or (0, outputs)
        self.weight = scope.param("weight", (outputs, inputs), "matrix", split=split, rows=rows)

    def __call__(self, x: jax.Array, lora: LayerLora) -> jax.Array:
        """[batch, length, in] -> [batch, length, out]"""
        return checkpoint_name(self._apply(x, lora), PROJECTED)

    def _apply(self, x: jax.Array, lora: LayerLora) -> jax.Array:
        weight = self.weight[...]
        if self.path not in lora:
            return project(x, weight)
        a = lora[self.path]["a"].astype(x.dtype)
        b = lora[self.path]["b"][..., slice(*self.rows), :].astype(x.dtype)
        if a.ndim == 3:
            return project(x, weight) + jnp.einsum("btr,bor->bto", jnp.einsum("bti,bri->btr", x, a), b)
        if "in_use" in lora[self.path]:
            return project(x, weight) + project(project(x, a) * lora[self.path]["in_use"], b)
        # A narrow matrix is cheaper to merge than to pass over the activations three times.
        # Not in bfloat16, where a small update would be rounded away.
        if x.dtype == jnp.float32 and weight.size <= 4 * (a.size + b.size):
            return project(x, weight + b @ a)
        # With `b` stored rank first, its gradient is a product that a CPU does five times as fast.
        low = checkpoint_name(project(x, a), PROJECTED).reshape(-1, len(a))
        return project(x, weight) + (low @ jax.lax.optimization_barrier(b.T)).reshape(*x.shape[:-1], -1)


def project(x: jax.Array, weight: jax.Array, dtype: Any = None) -> jax.Array:
    """[..., in] x [out, in] -> [..., out], as one plain matrix product in both passes."""
    flat = x.reshape(-1, x.shape[-1])
    if len(flat) <= FEW_ROWS and weight.size >= LARGE_MATRIX and jax.default_backend() == "cpu":
        # A CPU repacks the right operand at every call, which for few rows takes as long as the product.
        # The barriers keep the compiler from swapping the two back.
        columns = jnp.matmul(weight, jax.lax.optimization_barrier(flat.T), preferred_element_type=dtype)
        flat = jax.lax.optimization_barrier(columns).T
    else:
        flat = jnp.einsum("ni,oi->no", flat, weight, preferred_element_type=dtype)
    return flat.reshape(*x.shape[:-1], -1)


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
    """`x` in float32, scaled to a root mean square of 1 along its last axis."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class RmsNorm(nnx.Module):
    def __init__(self, scope: Scope, width: int, shape: Shape) -> None:
        self.eps = shape.norm_eps
        self.zero_centred = shape.family == "qwen3_5"
        self.weight = scope.param("weight", (width,), "offset" if self.zero_centred else "scale")

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.zero_centred:  # the 1 is added in float32: in bfloat16, 1 + 0.003 is 1
            return (unit_rms(x, self.eps) * (1 + self.weight[...])).astype(x.dtype)
        return unit_rms(x, self.eps).astype(x.dtype) * self.weight[...].astype(x.dtype)


class Mlp(nnx.Module):
    def __init__(self, scope: Scope, shape: Shape) -> None:
        hidden, width = shape.hidden, shape.mlp_width
        self.gate_proj = Linear(scope / "gate_proj", hidden, width, split=(0, width))
        self.up_proj = Linear(scope / "up_proj", hidden, width, split=(0, width))
        self.down_proj = Linear(scope / "down_proj", width, hidden, split=(1, width))

    def __call__(self, x: jax.Array, lora: LayerLora) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x, lora)) * self.up_proj(x, lora), lora)
