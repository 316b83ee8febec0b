"""Attention for one new token in each slot, as a Pallas kernel for NVIDIA GPUs.

It reads the KV cache in place, where XLA would first gather a copy. One program takes one page of one kv
head of one row, and reads only its filled part.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from tribes_models.kernels import FusedKernel
from tribes_models.kernels.blockwise import MASKED_SCORE
from tribes_models.kernels.paged import Pages
from tribes_models.shape import Shape

KEYS = 64  # read at once
QUERIES = 16  # the fewest rows of a matmul
NAME = "decode_attention"


@partial(jax.jit, static_argnames="interpret")
def pallas_decode_attention(
    q: Array, pages: Pages, oldest: Array, interpret: bool = False
) -> tuple[Array, Array, Array]:
    """An `OnlineSoftmax` for each page: its arrays lead with [rows, kv heads, pages, queries]."""
    rows, heads, queries, dim = q.shape
    grid = rows, heads, pages.keys.shape[2]
    outputs = [jax.ShapeDtypeStruct((*grid, QUERIES, width), jnp.float32) for width in (1, 1, dim)]
    results = pl.pallas_call(
        partial(_kernel, queries),
        outputs,
        grid=grid,
        interpret=interpret,
        name=NAME,
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
    )(q, *pages[:2], pages.repeat.reshape(1), pages.slots, pages.filled, oldest)
    return tuple(x[..., :queries, :] for x in results)  # type: ignore[return-value]


def _supports(shape: Shape, capability: float) -> bool:
    return shape.head_dim in (16, 32, 64, 128, 256) and shape.heads <= QUERIES * shape.kv_heads


KERNEL = FusedKernel("pallas_decode_attention", "decode_attention", pallas_decode_attention, _supports)


def _kernel(queries: int, q: Any, keys: Any, values: Any, *refs: Any) -> None:
    (repeat, slots, filled, oldest), outputs = refs[:4], refs[4:]
    row, head, page = (pl.program_id(axis) for axis in range(3))
    size, dim = keys.shape[4:]
    block = min(KEYS, size)
    start, end = (jnp.clip(ref[row] - page * size, 0, size) for ref in (oldest, filled))
    query = q[row, head, jnp.minimum(jnp.arange(QUERIES), queries - 1), :]
    layer, slot = repeat[0], slots[row]

    def add_block(n: Array, softmax: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, denominator, numerator = softmax
        here = layer, slot, page, head, pl.ds(n * block, block), slice(None)
        scores = lax.dot_general(
            query, keys[here], (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
        )
        offsets = n * block + jnp.arange(block)
        scores = jnp.where(((offsets >= start) & (offsets < end))[None], scores * dim**-0.5, MASKED_SCORE)
        peak = jnp.maximum(old_peak, scores.max(axis=1, keepdims=True))
        weights, rescale = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        mixed = jnp.dot(weights.astype(query.dtype), values[here], preferred_element_type=jnp.float32)
        return peak, denominator * rescale + weights.sum(axis=1, keepdims=True), numerator * rescale + mixed

    empty = jnp.full((QUERIES, 1), MASKED_SCORE), jnp.zeros((QUERIES, 1)), jnp.zeros((QUERIES, dim))
    results = lax.fori_loop(start // block, (end + block - 1) // block, add_block, empty)
    for output, result in zip(outputs, results, strict=True):
        output[row, head, page, :, :] = result
