"""Matmuls in the forms that XLA runs fastest."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from tribes_models.kernels import Kernels

LARGE_MATRIX = 2**16
COSTLY = "costly"  # marks, for remat policies, the activations that are costly to recompute


def precision_for(x: Array) -> str | None:
    """A GPU would otherwise multiply float32 in TF32. A custom VJP must ask again, as it is traced later."""
    return "highest" if x.dtype == jnp.float32 else None


def project(kernels: Kernels, x: Array, weight: Array, dtype: Any = None) -> Array:
    """[..., in] x [out, in] -> [..., out], as one 2-D matmul, forward and backward."""
    flat = x.reshape(-1, x.shape[-1])
    if kernels.float32_results and weight.dtype == jnp.bfloat16 and len(flat) > 1:
        flat = _through_float32(flat, weight, dtype or x.dtype)
    elif len(flat) <= kernels.most_transposed_rows and weight.size >= LARGE_MATRIX:
        # A CPU repacks the right operand at every call, which for few rows takes as long as the matmul.
        # The barriers keep the compiler from swapping the two back.
        columns = jnp.matmul(weight, jax.lax.optimization_barrier(flat.T), preferred_element_type=dtype)
        flat = jax.lax.optimization_barrier(columns).T
    else:
        flat = jnp.einsum("ni,oi->no", flat, weight, preferred_element_type=dtype)
    return flat.reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def saved_as_bfloat16(x: Array) -> Array:
    """Rounds float32, and marks it as `COSTLY` in half the bytes. A CPU converts whole arrays of bfloat16
    to write into them, so it is saved as bits."""
    return checkpoint_name(x.astype(jnp.bfloat16).view(jnp.uint16), COSTLY).view(jnp.bfloat16).astype(x.dtype)


saved_as_bfloat16.defjvp(lambda x, tangents: (saved_as_bfloat16.fun(*x), tangents[0]))


def project_up(kernels: Kernels, low: Array, b: Array) -> Array:
    """LoRA's B projection: [tokens, rank] x [out, rank] -> [tokens, out]."""
    # With `b` stored rank first, its gradient is a matmul that a CPU does five times as fast.
    # XLA finds that form only if no conversion follows the matmul.
    dtype = jnp.float32 if kernels.float32_results else low.dtype
    return (low.astype(dtype) @ jax.lax.optimization_barrier(b.T).astype(dtype)).astype(low.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _through_float32(x: Array, weight: Array, dtype: Any) -> Array:
    """JAX's own backward pass would multiply by a float32 cotangent, and so upcast the weight."""
    product = jnp.einsum("ni,oi->no", x.astype(weight.dtype), weight, preferred_element_type=jnp.float32)
    return product.astype(dtype)


def _backward(_: Any, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, ...]:
    x, weight = operands
    product = partial(jnp.matmul, preferred_element_type=jnp.float32)
    cotangent = cotangent.astype(weight.dtype)
    d_weight = product(cotangent.T, x.astype(weight.dtype))
    return product(cotangent, weight).astype(x.dtype), d_weight.astype(weight.dtype)


_through_float32.defvjp(lambda x, weight, dtype: (_through_float32(x, weight, dtype), (x, weight)), _backward)


def per_row_product(x: Array, y: Array) -> Array:
    """[heads, batch, m, k] x [heads, 1 or batch, k, n] -> [heads, batch, m, n], in float32.

    A `y` that all rows share takes one matmul, so neither it nor its gradient is broadcast over the batch.
    """
    if y.shape[1] > 1:
        return jnp.matmul(x, y, preferred_element_type=jnp.float32)
    heads, batch, m, k = x.shape
    product = jnp.matmul(x.reshape(heads, batch * m, k), y[:, 0], preferred_element_type=jnp.float32)
    return product.reshape(heads, batch, m, -1)
