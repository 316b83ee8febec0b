"""The parts that every architecture shares: projections with LoRA, norms and the MLP."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from tribes_models.kernels import products
from tribes_models.parameters import Scope
from tribes_models.shape import GELU, SILU, Shape

# One layer's adapter: projection path -> {"a": [rank, in], "b": [out, rank]}, with the scale already in
# "b". Both lead with [batch] when rows use different adapters. After `join_adapters` there is also
# "rank_mask", as in `Lora`.
LayerLora = Mapping[str, Mapping[str, Array]]

_ACTIVATIONS: dict[str, Callable] = {SILU: jax.nn.silu, GELU: partial(jax.nn.gelu, approximate=True)}


class Linear(nnx.Module):
    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: int,
        *,
        split: tuple[int, int] | None = None,
        rows: tuple[int, int] | None = None,
        bias: bool = False,
    ) -> None:
        self.path, self.kernels = scope.path, scope.kernels
        self.rows = rows or (0, outputs)
        self.weight = scope.param("weight", (outputs, inputs), "matrix", split=split, rows=rows)
        self.has_bias = bias
        if bias:
            self.bias = scope.param("bias", (outputs,), "offset", split=split)

    def __call__(self, x: Array, lora: LayerLora) -> Array:
        """[batch, length, in] -> [batch, length, out]"""
        return project_each([self], x, lora)[0]

    def has_unmerged_lora(self, lora: LayerLora) -> bool:
        """Whether all tokens share its adapter, and that is not merged into the weight."""
        factors = lora.get(self.path)
        if factors is None or factors["a"].ndim == 3 or "rank_mask" in factors:
            return False
        # For a small weight, merging is cheaper than three passes over the activations.
        # Not in bfloat16, where a small update would be rounded away.
        weight = self.weight[...]
        return weight.dtype != jnp.float32 or weight.size > 4 * len(factors["a"]) * sum(weight.shape)

    def apply(self, x: Array, lora: LayerLora, low: Array | None) -> Array:
        """`low` [tokens, rank] is x @ A.T, if it `has_unmerged_lora`."""
        y = self._product(x, lora, low)
        return (y + self.bias[...]).astype(y.dtype) if self.has_bias else y

    def _product(self, x: Array, lora: LayerLora, low: Array | None) -> Array:
        weight, project = self.weight[...], partial(products.project, self.kernels)
        if self.path not in lora:
            return project(x, weight)
        a = lora[self.path]["a"].astype(x.dtype)
        b = lora[self.path]["b"][..., slice(*self.rows), :].astype(x.dtype)
        if low is not None:
            return project(x, weight) + products.project_up(self.kernels, low, b).reshape(*x.shape[:-1], -1)
        if a.ndim == 3:
            return project(x, weight) + jnp.einsum("btr,bor->bto", jnp.einsum("bti,bri->btr", x, a), b)
        if "rank_mask" in lora[self.path]:
            return project(x, weight) + project(project(x, a) * lora[self.path]["rank_mask"], b)
        return project(x, weight + b @ a)


def project_each(linears: Sequence[Linear], x: Array, lora: LayerLora) -> list[Array]:
    """Projections of the same input. Their LoRA A matrices are concatenated into one matmul."""
    unmerged = [linear for linear in linears if linear.has_unmerged_lora(lora)]
    a_by_path = {linear.path: lora[linear.path]["a"].astype(x.dtype) for linear in unmerged}
    lows = {}
    if a_by_path:
        joined = products.project(unmerged[0].kernels, x, jnp.concatenate(list(a_by_path.values())))
        joined = checkpoint_name(joined, products.COSTLY).reshape(-1, joined.shape[-1])
        ends = list(accumulate(map(len, a_by_path.values())))
        lows = dict(zip(a_by_path, jnp.split(joined, ends[:-1], axis=1), strict=True))
    outputs = [linear.apply(x, lora, lows.get(linear.path)) for linear in linears]
    if linears[0].kernels.float32_results and x.dtype != linears[0].weight[...].dtype:
        return list(map(products.saved_as_bfloat16, outputs))
    return [checkpoint_name(output, products.COSTLY) for output in outputs]


def unit_rms(x: Array, eps: float) -> Array:
    """`x` in float32, scaled to a root mean square of 1 along its last axis."""
    rows = x.astype(jnp.float32).reshape(-1, x.shape[-1])  # a CPU sums [1, n, width] 13 times as slowly
    return (rows * jax.lax.rsqrt(jnp.mean(rows * rows, axis=-1, keepdims=True) + eps)).reshape(x.shape)


class RmsNorm(nnx.Module):
    def __init__(self, scope: Scope, width: int, shape: Shape) -> None:
        self.eps, self.offset = shape.norm_eps, shape.norm_offset
        self.weight = scope.param("weight", (width,), "offset" if self.offset else "scale")

    def __call__(self, x: Array) -> Array:
        if self.offset:  # the 1 is added in float32: in bfloat16, 1 + 0.003 is 1
            return (unit_rms(x, self.eps) * (1 + self.weight[...])).astype(x.dtype)
        return unit_rms(x, self.eps).astype(x.dtype) * self.weight[...].astype(x.dtype)


class Mlp(nnx.Module):
    def __init__(self, scope: Scope, shape: Shape) -> None:
        hidden, width = shape.hidden, shape.mlp_width
        self.activation = shape.activation
        self.gate_proj = Linear(scope / "gate_proj", hidden, width, split=(0, width))
        self.up_proj = Linear(scope / "up_proj", hidden, width, split=(0, width))
        self.down_proj = Linear(scope / "down_proj", width, hidden, split=(1, width))

    def __call__(self, x: Array, lora: LayerLora) -> Array:
        gate, up = project_each([self.gate_proj, self.up_proj], x, lora)
        return self.down_proj(_ACTIVATIONS[self.activation](gate) * up, lora)
