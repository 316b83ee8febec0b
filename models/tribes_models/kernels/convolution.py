"""The DeltaNet's short causal convolution, along the branches of a prefix tree."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tribes_models.kernels import Kernels
from tribes_models.layout import take_tokens


def tree_convolution(
    kernels: Kernels, conv_state: Array, inputs: Array, taps: Array, ancestors: Array
) -> Array:
    """conv_state: [1 or batch, window, width]; inputs: [batch, length, width]; taps: [window + 1, width].

    The taps are frozen, and get no gradient.
    """
    arguments = conv_state, inputs, jax.lax.stop_gradient(taps), ancestors
    backward = kernels.fused_for("convolution")
    return _fused(backward, *arguments) if backward else _plain(*arguments)


def take_ancestors(conv_state: Array, inputs: Array, index: Array) -> Array:
    """[batch, count, width]. A negative `index` is in the state, which concatenating would copy."""
    old = take_tokens(conv_state, jnp.minimum(index, -1) + conv_state.shape[1])
    return jnp.where(index[..., None] < 0, old, take_tokens(inputs, jnp.maximum(index, 0)))


def _plain(conv_state: Array, inputs: Array, taps: Array, ancestors: Array) -> Array:
    total = inputs * taps[-1]
    for index, tap in zip(jnp.unstack(ancestors, axis=-1), taps[:-1], strict=True):
        total += take_ancestors(conv_state, inputs, index) * tap
    return total.astype(inputs.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(backward: Callable, *arguments: Array) -> Array:
    """XLA fuses the gathers of the forward pass well, but not the scatters of the backward pass."""
    return _plain(*arguments)


def _backward(backward: Callable, residuals: Any, cotangent: Array) -> tuple[Array | None, ...]:
    conv_state, taps, ancestors = residuals
    d_state, d_inputs = backward(cotangent, taps, ancestors)
    d_state = d_state.sum(axis=0, keepdims=True) if len(conv_state) == 1 else d_state
    return d_state.astype(conv_state.dtype), d_inputs, None, None


_fused.defvjp(lambda _, *arguments: (_plain(*arguments), (arguments[0], *arguments[2:])), _backward)
