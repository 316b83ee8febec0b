"""Comparing a fused kernel with plain XLA, on random inputs of each operation that it can replace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from tribes_models.kernels import XLA, FusedKernel, Kernels
from tribes_models.kernels.convolution import tree_convolution
from tribes_models.kernels.delta_rule import DeltaInputs, delta_rule
from tribes_models.kernels.delta_step import SlotStates, delta_step
from tribes_models.kernels.paged import Pages, decode_attention
from tribes_models.layout import Tree, tree_mask
from tribes_models.shape import Shape

# Two prefix trees, with branches that are longer than a kernel's block.
_BRANCHES = [np.arange(90), np.arange(3, 40), np.arange(70), np.arange(30, 89)]
_DEPTHS: Any = np.stack([np.concatenate(_BRANCHES), np.concatenate(_BRANCHES[2:] + _BRANCHES[:2])])
_ROW_LENGTHS: Any = np.array([150, 77])

Draw = Callable[..., np.ndarray]


def error_against_xla(kernel: FusedKernel, shape: Shape, device: Any) -> float:
    """The largest |found - expected| / |expected| among outputs and gradients on random inputs, or NaN."""
    generator = np.random.default_rng(0)

    def draw(*size: int, dtype: Any = jnp.bfloat16) -> np.ndarray:
        """With two more leading axes, for the loop and the `vmap` that wrap a kernel in training."""
        return generator.standard_normal((1, 2, *size), np.float32).astype(dtype)

    function, inputs = CASES[kernel.operation](shape, draw)
    both = Kernels(fused=(kernel,)), XLA
    run = _outputs if kernel.operation in DECODING_CASES else _outputs_and_gradients
    found, expected = (run(partial(function, kernels), inputs, device) for kernels in both)
    errors = [np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(found, expected, strict=True)]
    return float(np.max(errors))


def _attention(shape: Shape, draw: Draw) -> tuple[Callable, Any]:
    def plain(q: Any, k: Any, v: Any, ends: Any) -> jax.Array:
        mask = None if ends is None else tree_mask(jnp.arange(odd)[None], ends)[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)

    def attend(kernels: Kernels, inputs: Any) -> list[jax.Array]:
        function: Callable = kernels.fused_for("attention") or plain
        ends = Tree.of(jnp.pad(_DEPTHS, [(0, 0), (0, odd - _DEPTHS.shape[1])]), 0).ends
        return [function(*inputs, own) for own in (None, ends)]

    odd = 259
    return attend, [draw(2, odd, n, shape.head_dim) for n in (shape.heads, shape.kv_heads, shape.kv_heads)]


def _delta_rule(shape: Shape, draw: Draw) -> tuple[Callable, Any]:
    """A prefix, then trees that all continue its state, and rows that each continue their own."""

    def run(kernels: Kernels, inputs: Any) -> Any:
        prefix, trees, rows = (
            DeltaInputs(q, k, v, -jnp.exp(g - 3), jax.nn.log_sigmoid(b)) for q, k, v, g, b in inputs
        )
        first, state = delta_rule(kernels, prefix, None, True)
        assert state is not None
        second, _ = delta_rule(kernels, trees, state, False, ends=Tree.of(_DEPTHS, 0).ends)
        third, states = delta_rule(kernels, rows, jnp.concatenate([state, -state], 1), True, _ROW_LENGTHS)
        valid = np.arange(third.shape[1]) < _ROW_LENGTHS[:, None]
        return first, state, second, third * valid[..., None, None], states

    def tokens(rows: int, length: int) -> list[np.ndarray]:
        size = rows, length, shape.delta_value_heads
        dims = shape.delta_key_dim, shape.delta_key_dim, shape.delta_value_dim
        # A common direction, so that keys overlap as real ones do.
        vectors = [draw(*size, dim) + draw(1, 1, 1, dim) for dim in dims]
        return [*vectors, draw(*size, dtype=np.float32), draw(*size, dtype=np.float32)]

    return run, (tokens(1, 248), tokens(*_DEPTHS.shape), tokens(2, _ROW_LENGTHS.max()))


def _convolution(shape: Shape, draw: Draw) -> tuple[Callable, Any]:
    window, width = shape.conv_width - 1, shape.delta_key_heads * shape.delta_key_dim
    taps = draw(window + 1, width, dtype=np.float32)[0, 0]

    def run(kernels: Kernels, inputs: Any) -> jax.Array:
        ancestors = Tree.of(_DEPTHS, window).ancestors
        return tree_convolution(kernels, inputs[0], inputs[1], jnp.asarray(taps), ancestors)

    return run, (draw(1, window, width), draw(*_DEPTHS.shape, width))


def _decode_attention(shape: Shape, draw: Draw) -> tuple[Callable, Any]:
    """Slots in another order, filled to other depths, with and without a window."""
    slots, filled, oldest = np.array([[2, 0, 1], [300, 1, 128], [150, -9, 5]], np.int32)

    def run(kernels: Kernels, inputs: Any) -> list[jax.Array]:
        q, keys, values = inputs
        pages = Pages(keys, values, jnp.int32(1), slots, filled)
        softmaxes = [decode_attention(kernels, q, pages, own) for own in (None, oldest)]
        return [own.numerator / own.denominator for own in softmaxes]

    store, group = (2, 3, 3, shape.kv_heads, 128, shape.head_dim), shape.heads // shape.kv_heads
    return run, [draw(3, shape.kv_heads, group, shape.head_dim), draw(*store), draw(*store)]


def _delta_step(shape: Shape, draw: Draw) -> tuple[Callable, Any]:
    """The last row is unused."""

    def run(kernels: Kernels, inputs: Any) -> Any:
        q, k, v, g, b, store = inputs
        tokens = DeltaInputs(q, k, v, -jnp.exp(g - 3), jax.nn.log_sigmoid(b))
        output, new = delta_step(kernels, tokens, SlotStates(store, jnp.int32(1), jnp.array([2, 0, 4])))
        return output[:2], new - store

    size, key_dim, value_dim = (3, 1, shape.delta_value_heads), shape.delta_key_dim, shape.delta_value_dim
    scalars = [draw(*size, dtype=np.float32) for _ in range(2)]
    store = draw(2, 4, size[2], key_dim, value_dim, dtype=np.float32)
    return run, [*(draw(*size, dim) for dim in (key_dim, key_dim, value_dim)), *scalars, store]


# The operations that a kernel can replace, each with a function that uses it and that function's inputs.
DECODING_CASES = {"decode_attention": _decode_attention, "delta_step": _delta_step}  # these need no gradient
CASES = {"attention": _attention, "delta_rule": _delta_rule, "convolution": _convolution} | DECODING_CASES


def _outputs(function: Callable, inputs: Any, device: Any) -> list[np.ndarray]:
    return _in_a_loop(function, jax.tree.map(lambda x: x[0], inputs), device)


def _outputs_and_gradients(function: Callable, inputs: Any, device: Any) -> list[np.ndarray]:
    def results_and_gradients(inputs: Any) -> Any:
        results, vjp = jax.vjp(jax.vmap(function), inputs)
        generator = np.random.default_rng(1)
        cotangents = jax.tree.map(lambda x: jnp.asarray(generator.standard_normal(x.shape), x.dtype), results)
        return results, vjp(cotangents)

    return _in_a_loop(results_and_gradients, inputs, device)


def _in_a_loop(function: Callable, inputs: Any, device: Any) -> list[np.ndarray]:
    mapped = jax.shard_map(
        partial(jax.lax.map, function),
        mesh=Mesh(np.array([device]), "trial"),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(jax.jit(mapped)(inputs))]
