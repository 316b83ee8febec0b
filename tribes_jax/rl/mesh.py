"""The `data` x `model` mesh: worlds are shared out over the first axis, base weights over the second."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tribes_jax.errors import InputError
from tribes_jax.rl.settings import MeshSettings
from tribes_models.weights import MODEL_AXIS

DATA_AXIS = "data"
WHOLE = PartitionSpec()
BY_WORLD = PartitionSpec(DATA_AXIS)  # [worlds, ...]
BY_TICK_AND_WORLD = PartitionSpec(None, DATA_AXIS)  # [ticks, worlds, ...]


def make_mesh(settings: MeshSettings, devices: Sequence[Any] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    data = settings.data or max(1, len(devices) // settings.model)
    if data * settings.model != len(devices):
        raise InputError(
            f"--mesh.data ({data}) times --mesh.model ({settings.model}) must equal the number of devices "
            f"({len(devices)}). Change them, or choose the number of devices with --devices."
        )
    return Mesh(np.array(devices).reshape(data, settings.model), (DATA_AXIS, MODEL_AXIS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, WHOLE)


def on_own_worlds(function: Callable, mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable:
    """Run `function` on each device's worlds alone, so that its loops may differ in length between devices.

    The compiler still splits the base over `model` inside it. Nothing is summed over `data` unless
    the function asks for it: an implicit all-reduce in a loop of unequal length would deadlock.
    """
    if mesh.shape[DATA_AXIS] == 1:  # XLA rejects a manual axis of size 1 beside an automatic one
        return function
    manual = {DATA_AXIS} if mesh.shape[MODEL_AXIS] > 1 else {DATA_AXIS, MODEL_AXIS}
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=manual, check_vma=False
    )


def across_worlds(reduce: Callable, tree: Any, mesh: Mesh) -> Any:
    """`jax.lax.psum` or the like over `data`, inside `on_own_worlds`."""
    return tree if mesh.shape[DATA_AXIS] == 1 else reduce(tree, DATA_AXIS)


def in_step(count: jax.Array) -> jax.Array:
    """A loop's length or a branch's number inside `on_own_worlds`, raised to the highest where need be.

    When the base is split, the compiler may move its data with operations that every device must join,
    so all have to take the same path. When it is not, each device goes its own way.
    """
    mesh = jax.sharding.get_abstract_mesh()
    split_base = DATA_AXIS in mesh.manual_axes and MODEL_AXIS not in mesh.manual_axes
    return jax.lax.pmax(count, DATA_AXIS) if split_base else count
