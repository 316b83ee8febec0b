"""The sparse mixture-of-experts MLP, whose cost depends on the active experts only.

Each (token, expert) pair is sorted by expert, and a loop takes each expert's pairs a block at a time. The
trip count depends on the routing, so no token is dropped and an idle expert is never read. Each device
loops over its own experts, and only activations pass between devices.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec

from tribes_models.kernels import Kernels, products
from tribes_models.layers import LayerLora, Linear, Mlp
from tribes_models.parameters import MODEL_AXIS, Scope
from tribes_models.shape import Shape

EXPERT_PATHS = GATE, UP, DOWN = tuple(f"mlp.experts.{name}_proj" for name in ("gate", "up", "down"))


class Experts(nnx.Module):
    """The experts of one layer of the period, [repeats, experts, out, in].

    They stay outside the scan over layers, which would copy all of a layer's experts to use a few.
    """

    def __init__(self, scope: Scope, shape: Shape) -> None:
        def weight(name: str, *size: int) -> nnx.Param:
            name = f"mlp.experts.{{expert}}.{name}.weight"
            return scope.param(name, size, "matrix", experts=shape.experts, split=(0, shape.experts))

        self.gate_proj = weight("gate_proj", shape.expert_width, shape.hidden)
        self.up_proj = weight("up_proj", shape.expert_width, shape.hidden)
        self.down_proj = weight("down_proj", shape.hidden, shape.expert_width)


class SparseMlp(nnx.Module):
    def __init__(self, scope: Scope, shape: Shape) -> None:
        self.shape, self.kernels = shape, scope.kernels
        self.router = Linear(scope / "gate", shape.hidden, shape.experts)
        if shape.shared_expert:
            self.shared_expert = Mlp(scope / "shared_expert", shape)
            self.shared_expert_gate = Linear(scope / "shared_expert_gate", shape.hidden, 1)

    def __call__(self, x: Array, lora: LayerLora, experts: Experts, repeat: Array) -> Array:
        """[batch, length, hidden] -> the same. `repeat` says which of the stacked layers this is."""
        gates, expert_ids = self.route(x, lora)
        factors = {path: {side: lora[path][side] for side in "ab"} for path in EXPERT_PATHS if path in lora}
        factors = jax.tree.map(lambda factor: factor if factor.ndim == 4 else factor[None], factors)
        weights = {GATE: experts.gate_proj[...], UP: experts.up_proj[...], DOWN: experts.down_proj[...]}
        rank_mask = next((lora[path].get("rank_mask") for path in factors), None)
        inputs = Inputs(x.reshape(-1, x.shape[-1]), gates.ravel(), factors, rank_mask)
        routed = mix(self.kernels, inputs, weights, jnp.asarray(repeat), expert_ids).reshape(x.shape)
        if not self.shape.shared_expert:
            return routed
        return routed + jax.nn.sigmoid(self.shared_expert_gate(x, lora)) * self.shared_expert(x, lora)

    def route(self, x: Array, lora: LayerLora) -> tuple[Array, Array]:
        """Each token's top-k routing weights and expert ids, [batch, length, active]."""
        scores = jax.nn.softmax(self.router(x, lora).astype(jnp.float32))
        gates, expert_ids = jax.lax.top_k(scores, self.shape.active_experts)
        if self.shape.renormalise_routing:
            gates /= gates.sum(axis=-1, keepdims=True)
        return gates, expert_ids


class Inputs(NamedTuple):
    """The differentiable inputs of `mix`."""

    x: Array  # [tokens, hidden]
    gates: Array  # [pairs] routing weights, float32
    factors: Any  # path -> {"a": [1 or batch, 1 or experts, rank, in], "b": [..., out, rank]}
    rank_mask: Array | None = None  # [tokens, rank], as in `Lora`; it has no gradient


class Block(NamedTuple):
    """Some of one expert's pairs. Padding has out-of-range indices, which gathers and scatters skip."""

    kernels: Kernels
    expert: Array
    weights: dict[str, Array]  # path -> [out, in]
    pairs: Array  # [size]
    tokens: Array
    rows: Array  # the row of the batch that each token is in

    def take(self, inputs: Inputs) -> Inputs:
        return Inputs(
            inputs.x.at[self.tokens].get(mode="fill", fill_value=0),
            inputs.gates.at[self.pairs].get(mode="fill", fill_value=0),
            jax.tree.map(lambda factor: factor[:, self._factor_index(factor)], inputs.factors),
            None if inputs.rank_mask is None else inputs.rank_mask.at[self.tokens].get(mode="clip"),
        )

    def add(self, totals: Inputs, part: Inputs) -> Inputs:
        """The transpose of `take`."""

        def add_factor(total: Array, update: Array) -> Array:
            index = self._factor_index(total)
            return jax.lax.dynamic_update_index_in_dim(total, total[:, index] + update, index, axis=1)

        return Inputs(
            totals.x.at[self.tokens].add(part.x.astype(jnp.float32), mode="drop"),
            totals.gates.at[self.pairs].add(part.gates, mode="drop"),
            jax.tree.map(add_factor, totals.factors, part.factors),
            totals.rank_mask,
        )

    def apply(self, taken: Inputs) -> Array:
        """[size, hidden] float32"""
        project = partial(products.project, self.kernels)
        rank_mask = 1 if taken.rank_mask is None else taken.rank_mask

        def linear(path: str, x: Array) -> Array:
            y = project(x, self.weights[path])
            if path not in taken.factors:
                return y
            a, b = (taken.factors[path][side].astype(x.dtype) for side in "ab")
            if len(a) == 1:
                return y + project(project(x, a[0]) * rank_mask, b[0])
            return y + jnp.einsum("nr,nor->no", jnp.einsum("ni,nri->nr", x, a[self.rows]), b[self.rows])

        with jax.default_matmul_precision(products.precision_for(taken.x)):
            output = linear(DOWN, jax.nn.silu(linear(GATE, taken.x)) * linear(UP, taken.x))
        return output.astype(jnp.float32) * taken.gates[:, None]

    def _factor_index(self, factor: Array) -> Any:
        return self.expert if factor.shape[1] > 1 else 0


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def mix(
    kernels: Kernels, inputs: Inputs, weights: dict[str, Array], repeat: Array, expert_ids: Array
) -> Array:
    """Each token's sum over its experts, [tokens, hidden]. The frozen `weights` get no gradient."""

    def add_block(total: Array, block: Block, inputs: Inputs) -> Array:
        return total.at[block.tokens].add(block.apply(block.take(inputs)), mode="drop")

    return _sum_over_blocks(kernels, add_block, inputs.x, inputs, weights, repeat, expert_ids)


def _mix_backward(kernels: Kernels, residuals: tuple, cotangent: Array) -> tuple[Inputs, None, None, None]:
    """JAX cannot reverse a loop with a dynamic trip count, so this recomputes each block."""

    def add_block(totals: Inputs, block: Block, operands: tuple[Inputs, Array]) -> Inputs:
        inputs, cotangent = operands
        _, vjp = jax.vjp(block.apply, block.take(inputs))
        d_output = cotangent.at[block.tokens].get(mode="fill", fill_value=0)
        return block.add(totals, *vjp(d_output.astype(jnp.float32)))

    inputs, *routing = residuals
    return _sum_over_blocks(kernels, add_block, inputs, (inputs, cotangent), *routing), None, None, None


mix.defvjp(lambda *arguments: (mix.fun(*arguments), arguments[1:]), _mix_backward)


def block_size(kernels: Kernels, tokens: int, active: int, experts: int) -> int:
    """Each block reads the weights once, and half of an expert's last block is wasted: balance the two."""
    rows_per_read = kernels.expert_rows_per_read
    return min(tokens, 16 * math.ceil(math.sqrt(2 * rows_per_read * tokens * active / experts) / 16))


def _sum_over_blocks(kernels: Kernels, add_block: Callable, like: Any, operands: Any, *routing: Any) -> Any:
    """Fold `add_block(total, block, operands)` from zeros shaped as `like`. `routing` is as in `mix`."""
    experts, mesh = routing[0][GATE].shape[1], jax.typeof(routing[0][GATE]).sharding.mesh

    def fold(operands: Any, weights: dict[str, Array], repeat: Array, expert_ids: Array) -> Any:
        """`weights` holds only this device's experts, which may be all of them."""
        (batch, length, active), local = expert_ids.shape, weights[GATE].shape[1]
        size = block_size(kernels, batch * length, active, experts)
        ids = jnp.arange(local) + (0 if local == experts else jax.lax.axis_index(MODEL_AXIS) * local)
        order = jnp.argsort(expert_ids.ravel())
        counts = jnp.bincount(expert_ids.ravel(), length=experts)
        stops, counts = jnp.cumsum(counts)[ids], counts[ids]
        blocks = -(-counts // size)
        blocks_so_far = jnp.cumsum(blocks)

        def body(step: Array, total: Any) -> Any:
            n = jnp.sum(blocks_so_far <= step)
            index = stops[n] - counts[n] + (step - blocks_so_far[n] + blocks[n]) * size + jnp.arange(size)
            pairs = jnp.where(index < stops[n], order[jnp.minimum(index, order.size - 1)], order.size)
            matrices = {path: weight[repeat, n] for path, weight in weights.items()}
            rows = jnp.minimum(pairs // (active * length), batch - 1)
            return add_block(total, Block(kernels, ids[n], matrices, pairs, pairs // active, rows), operands)

        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.float32), like)
        with jax.named_scope("expert_blocks"):
            total = jax.lax.fori_loop(0, blocks_so_far[-1], body, zeros)
        return total if local == experts else jax.lax.psum(total, MODEL_AXIS)

    devices = mesh.shape.get(MODEL_AXIS, 1)
    if devices > 1 and experts % devices == 0:
        specs = PartitionSpec(), PartitionSpec(None, MODEL_AXIS), PartitionSpec(), PartitionSpec()
        axes = set(mesh.axis_names) - set(mesh.manual_axes)
        fold = jax.shard_map(
            fold, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), axis_names=axes, check_vma=False
        )
    return jax.tree.map(lambda total, leaf: total.astype(leaf.dtype), fold(operands, *routing), like)
