"""One decoding step of the gated delta rule, as a Pallas kernel for NVIDIA GPUs.

It reads and writes each recurrent state once, in place. One program takes one head of one row.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from tribes_models.kernels import FusedKernel
from tribes_models.kernels.delta_rule import DeltaInputs
from tribes_models.kernels.delta_step import SlotStates, updated
from tribes_models.shape import Shape

NAME = "delta_step"


@partial(jax.jit, static_argnames="interpret")
def pallas_delta_step(token: DeltaInputs, states: SlotStates, interpret: bool = False) -> tuple[Array, Array]:
    """`token` leads with [rows, heads]."""
    store = states.store
    return pl.pallas_call(
        _kernel,
        (jax.ShapeDtypeStruct(token.v.shape, jnp.float32), jax.ShapeDtypeStruct(store.shape, store.dtype)),
        grid=token.g.shape,
        input_output_aliases={0: 1},
        interpret=interpret,
        name=NAME,
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=1),
    )(store, states.repeat.reshape(1), states.slots, *token)


def _supports(shape: Shape, capability: float) -> bool:
    return shape.delta_key_dim == shape.delta_value_dim in (64, 128)


KERNEL = FusedKernel("pallas_delta_step", "delta_step", pallas_delta_step, _supports)


def _kernel(store: Any, repeat: Any, slots: Any, *refs: Any) -> None:
    *token, output, new_store = refs
    row, head = pl.program_id(0), pl.program_id(1)
    slot = slots[row]
    here = repeat[0], jnp.minimum(slot, store.shape[1] - 1), head
    output[row, head], state = updated(store[here], *(ref[row, head] for ref in token))

    @pl.when(slot < store.shape[1])
    def _() -> None:
        new_store[here] = state
