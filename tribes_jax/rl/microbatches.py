"""Running the model on only the rows that matter, a fixed number at a time."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp

from tribes_jax.agents.choose import ChooseAgent
from tribes_models.loops import in_step
from tribes_models.shape import Shape

Carry = TypeVar("Carry")

# platform -> (tokens x layers x hidden width in one gradient, fewest tokens, most tokens).
# A CPU is quickest when activations stay in its caches, an accelerator when products are large.
GRADIENT_BUDGETS = {"cpu": (2**24, 256, 2048), "gpu": (3 * 2**26, 1024, 65_536)}


def fold_microbatches(
    step: Callable[[Carry, jax.Array, jax.Array], Carry],
    carry: Carry,
    order: jax.Array,
    start: jax.Array | int,
    count: jax.Array,
    size: int,
) -> Carry:
    """Fold `step(carry, rows, real)` over `order[start : start + count]`, `size` rows at a time.

    The number of trips follows `count`, so rows left out cost nothing. `real` is False where the last
    microbatch is filled up with repeats. Such a loop has no reverse mode: take gradients inside `step`.
    """

    def trip(number: jax.Array, carry: Carry) -> Carry:
        places = number * size + jnp.arange(size)
        return step(carry, order[start + jnp.minimum(places, count - 1)], places < count)

    return jax.lax.fori_loop(0, in_step((count + size - 1) // size), trip, carry)


def at_fitting_length(agent: ChooseAgent, facts: jax.Array, function: Callable[[int], Carry]) -> Carry:
    """`function(length)` for the shortest of the agent's padded lengths that all of `facts` fit in."""
    branches = [partial(function, length) for length in agent.padded_lengths]
    if len(branches) == 1:
        return branches[0]()
    return jax.lax.switch(in_step(agent.length_classes(facts).max()), branches)


def default_microbatch(shape: Shape, tokens_per_decision: int, platform: str, learning: bool) -> int:
    """Decisions to take at once when the user has not said."""
    budget, fewest, most = GRADIENT_BUDGETS["cpu" if platform == "cpu" else "gpu"]
    tokens = min(max(budget // (len(shape.layer_types) * shape.hidden), fewest), most)
    if platform != "cpu" and not learning:
        tokens *= 2  # acting keeps no activations
    return 2 ** (max(1, tokens // tokens_per_decision).bit_length() - 1)
