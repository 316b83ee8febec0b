"""Matrix products in the forms that XLA runs quickest."""

from typing import Any

import jax
import jax.numpy as jnp

from tribes_models.kernels import Kernels

LARGE_MATRIX = 2**16


def project(kernels: Kernels, x: jax.Array, weight: jax.Array, dtype: Any = None) -> jax.Array:
    """[..., in] x [out, in] -> [..., out], as one plain matrix product in both passes."""
    flat = x.reshape(-1, x.shape[-1])
    if len(flat) <= kernels.most_transposed_rows and weight.size >= LARGE_MATRIX:
        # A CPU repacks the right operand at every call, which for few rows takes as long as the product.
        # The barriers keep the compiler from swapping the two back.
        columns = jnp.matmul(weight, jax.lax.optimization_barrier(flat.T), preferred_element_type=dtype)
        flat = jax.lax.optimization_barrier(columns).T
    else:
        flat = jnp.einsum("ni,oi->no", flat, weight, preferred_element_type=dtype)
    return flat.reshape(*x.shape[:-1], -1)


def per_row_product(x: jax.Array, y: jax.Array) -> jax.Array:
    """[heads, batch, m, k] x [heads, 1 or batch, k, n] -> [heads, batch, m, n], in float32.

    A `y` that all rows share meets them in one product, so neither it nor its gradient exists per row.
    """
    if y.shape[1] > 1:
        return jnp.matmul(x, y, preferred_element_type=jnp.float32)
    heads, batch, m, k = x.shape
    product = jnp.matmul(x.reshape(heads, batch * m, k), y[:, 0], preferred_element_type=jnp.float32)
    return product.reshape(heads, batch, m, -1)
