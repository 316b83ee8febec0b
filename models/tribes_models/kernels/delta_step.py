"""The gated delta rule for one new token in each slot, in its recurrent form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tribes_models.kernels import Kernels
from tribes_models.kernels.delta_rule import DeltaInputs, squared_norm


class SlotStates(NamedTuple):
    """One layer's view of the cache's recurrent states, for the rows of one decoding step."""

    store: Array  # [repeats, slots, heads, key dim, value dim] float32
    repeat: Array
    slots: Array  # [rows]; past the end for an unused row, whose output means nothing


def delta_step(kernels: Kernels, tokens: DeltaInputs, states: SlotStates) -> tuple[Array, Array]:
    """From tokens of length 1: the outputs, like `v`, and the updated store."""
    q, k, v, g, log_beta = (x[:, 0] for x in tokens)
    output, store = (kernels.fused_for("delta_step") or _plain)(DeltaInputs(q, k, v, g, log_beta), states)
    return output[:, None], store


def updated(state: Array, q: Array, k: Array, v: Array, g: Array, log_beta: Array) -> tuple[Array, Array]:
    """For one head of one row, in float32: the output, and the next state."""
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    q, k = q * jax.lax.rsqrt(squared_norm(q) * len(q)), k * jax.lax.rsqrt(squared_norm(k))
    state *= jnp.exp(g)
    state += k[:, None] * (jnp.exp(log_beta) * (v - (k[:, None] * state).sum(axis=0)))[None]
    return (q[:, None] * state).sum(axis=0), state


def _plain(token: DeltaInputs, states: SlotStates) -> tuple[Array, Array]:
    own = states.store.at[states.repeat, states.slots]
    output, state = jax.vmap(jax.vmap(updated))(own.get(mode="clip"), *token)
    return output, own.set(state, mode="drop")
