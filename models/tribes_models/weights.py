"""Filling a model's slots: from safetensors, at random, or with shapes alone."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors import SafetensorError, safe_open

from tribes_models.decoder import LanguageModel
from tribes_models.errors import ModelError
from tribes_models.hub import weight_files
from tribes_models.shape import Shape
from tribes_models.slots import Slot

MODEL_AXIS = "model"
PREFIXES = ("model.language_model.", "model.")
SKIPPED = ("model.visual.", "mtp.")  # Qwen3.5's vision tower and multi-token head


def abstract_model(shape: Shape, dtype: str, mesh: Any = None) -> LanguageModel:
    """A model of `jax.ShapeDtypeStruct`s, which is enough to lower a program or count bytes."""
    return _build(shape, dtype, mesh, lambda slot, spec: spec)


def random_model(shape: Shape, dtype: str, mesh: Mesh | None = None, seed: int = 0) -> LanguageModel:
    """The weights depend on the shape and the seed alone."""
    return _build(shape, dtype, mesh, partial(_stack, partial(random_tensor, seed=seed)))


def read_model(folder: Path, shape: Shape, dtype: str, mesh: Mesh | None = None) -> LanguageModel:
    """Checks every name and shape first, then moves one tensor at a time to its devices."""
    located = locate_tensors(folder, shape)

    def read(slot: Slot, name: str) -> np.ndarray:
        path, key = located[name]
        with safe_open(path, "numpy") as file:
            return file.get_tensor(key)

    return _build(shape, dtype, mesh, partial(_stack, read))


def published_slots(shape: Shape) -> dict[str, Slot]:
    """The tensors of a checkpoint, by their names below the model's prefix."""
    return {name: slot for slot in jax.tree.leaves(LanguageModel(shape)) for name in slot.names}


def locate_tensors(folder: Path, shape: Shape) -> dict[str, tuple[Path, str]]:
    """The file and key of each tensor, from the headers alone."""
    slots = published_slots(shape)
    located = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                header = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise ModelError(f"Cannot read {path}: {error}") from error
        for key, found in header.items():
            name = next((key.removeprefix(prefix) for prefix in PREFIXES if key.startswith(prefix)), key)
            if key.startswith(SKIPPED) or (shape.tied_head and key == "lm_head.weight"):
                continue
            if name not in slots or name in located:
                raise ModelError(f"{path} holds the tensor {key}, which has no place in this architecture.")
            if found != slots[name].published_shape:
                raise ModelError(
                    f"The tensor {key} in {path} has shape {found}, "
                    f"but config.json implies {slots[name].published_shape}."
                )
            located[name] = (path, key)
    if missing := sorted(slots.keys() - located.keys()):
        raise ModelError(f"{folder} lacks the tensor {missing[0]} ({len(missing)} missing in all).")
    return located


def random_tensor(slot: Slot, name: str, seed: int) -> np.ndarray:
    """Scaled so that signals keep their size through the layers, and the recurrent state lasts."""
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    values = generator.random(slot.published_shape, dtype=np.float32)
    centre, spread = {
        "matrix": (0, slot.published_shape[-1] ** -0.5),
        "embedding": (0, 1),
        "scale": (1, 0.1),
        "offset": (0, 0.1),
        "log_decay": (-2, 0.5),
    }[slot.role]
    values -= 0.5
    values *= spread * 12**0.5
    values += centre
    return values


def _build(
    shape: Shape, dtype: str, mesh: Any, fill: Callable[[Slot, jax.ShapeDtypeStruct], Any]
) -> LanguageModel:
    def fill_slot(slot: Slot) -> Any:
        # Norms and decay rates stay in float32: they are tiny, and bfloat16 rounds 0.999 to 1.
        slot_dtype = dtype if slot.role in ("matrix", "embedding") else "float32"
        sharding = None if mesh is None else NamedSharding(mesh, _partition(slot, mesh.shape[MODEL_AXIS]))
        return fill(slot, jax.ShapeDtypeStruct(slot.shape, jnp.dtype(slot_dtype), sharding=sharding))

    return jax.tree.map(fill_slot, LanguageModel(shape))


def _partition(slot: Slot, devices: int) -> PartitionSpec:
    """Heads are never cut, so a weight with fewer heads than devices is kept whole on each."""
    if slot.split is None or devices == 1 or slot.split[1] % devices:
        return PartitionSpec()
    return PartitionSpec(*[None] * (slot.split[0] + (slot.layers is not None)), MODEL_AXIS)


def _stack(read: Callable[[Slot, str], np.ndarray], slot: Slot, spec: jax.ShapeDtypeStruct) -> jax.Array:
    rows = slice(*slot.rows or (None,))
    host = np.empty((len(slot.names), *slot.layer_shape), spec.dtype)
    for n, name in enumerate(slot.names):
        host[n] = read(slot, name)[rows]
    host = host.reshape(spec.shape)
    if spec.sharding is None:
        return jnp.asarray(host)
    return jax.make_array_from_callback(spec.shape, spec.sharding, lambda index: host[index])
