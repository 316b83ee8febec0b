"""cuDNN's fused causal attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tribes_models.kernels import FusedKernel
from tribes_models.shape import Shape

HOPPER = 9.0


def cudnn_attention(q: Array, k: Array, v: Array, ends: Array | None, interpret: bool = False) -> Array:
    """[batch, length, heads or kv heads, dim], and a `Tree`'s ends.

    JAX's backward pass refuses an odd length, so it is padded.
    """
    length, mask = q.shape[1], None
    q, k, v = (jnp.pad(x, [(0, 0), (0, length % 2), (0, 0), (0, 0)]) for x in (q, k, v))
    if ends is not None:
        ends = jnp.pad(ends, [(0, 0), (0, length % 2)], constant_values=length + 1)
        mask = jnp.arange(ends.shape[1])[:, None] < ends[:, None, None]
    implementation: Any = None if interpret else "cudnn"
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation=implementation)[
        :, :length
    ]


def _supports(shape: Shape, capability: float) -> bool:
    return shape.head_dim % 8 == 0 and shape.head_dim <= (256 if capability >= HOPPER else 128)


KERNEL = FusedKernel("cudnn", "attention", cudnn_attention, _supports)
