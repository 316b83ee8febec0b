"""Loops whose length follows the data, on a mesh."""

import jax

from tribes_models.slots import MODEL_AXIS


def in_step(count: jax.Array) -> jax.Array:
    """A loop's length or a branch's number inside `shard_map`, raised to the highest where need be.

    When the base is split, the compiler may move its data with operations that every device must join,
    so all have to take the same path. When it is not, each device goes its own way.
    """
    mesh = jax.sharding.get_abstract_mesh()
    split_base = mesh.manual_axes and MODEL_AXIS in mesh.auto_axes
    return jax.lax.pmax(count, tuple(mesh.manual_axes)) if split_base else count


def by_platform(cpu: int, accelerator: int) -> int:
    """A block's size: a CPU wants it to stay in its caches, and an accelerator wants few launches."""
    return cpu if jax.default_backend() == "cpu" else accelerator
