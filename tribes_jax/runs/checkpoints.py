"""One Orbax checkpoint: nested dicts of NumPy arrays, with a version and a checksum.

Nothing here touches a device. So a checkpoint fits any topology, and can be saved while the devices are
busy with an update that has hours to go.
"""

import errno
import functools
import hashlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tribes_jax.files import cannot_write, check_version

CHECKPOINT_VERSION = 1

Arrays = dict[str, Any]  # nested dicts of np.ndarray


class DamagedCheckpoint(Exception):
    """The message is the cause."""


def state_to_arrays(state: Any) -> Arrays:
    """A host copy of a replicated training state."""
    import jax

    found = jax.tree.leaves_with_path(state)
    return jax.device_get(nested((_names(path), leaf.addressable_data(0)) for path, leaf in found))


def nested(named: Iterable[tuple[list[str], Any]]) -> Arrays:
    """From each array's path and the array."""
    arrays: Arrays = {}
    for (*parents, name), array in named:
        node = arrays
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = array
    return arrays


def arrays_to_state(arrays: Arrays, like: Any) -> Any:
    """`arrays` in the structure of `like` and on its devices. A ValueError names what does not fit."""
    import jax

    stored = dict(leaves(arrays))

    def place(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        name = "/".join(_names(path))
        if name not in stored:
            raise ValueError(f"it lacks {name}")
        array = stored.pop(name)
        if (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
            raise ValueError(
                f"its {name} is {array.dtype}{list(array.shape)}, not {leaf.dtype}{list(leaf.shape)}"
            )
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda index: array[index])

    state = jax.tree.map_with_path(place, like)
    if stored:
        raise ValueError(f"it also has {next(iter(stored))}")
    return state


def leaves(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Each array with its path, such as `banks/head/query`, in sorted order."""
    for name, value in sorted(arrays.items()):
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}/")
        else:
            yield prefix + name, np.asarray(value)


def digest(arrays: Arrays) -> str:
    """SHA-256 over every array's path, type, shape and bytes."""
    total = hashlib.sha256()
    for name, array in leaves(arrays):
        total.update(f"{name} {array.dtype} {list(array.shape)}\n".encode())
        total.update(array.tobytes())
    return total.hexdigest()


def save_checkpoint(path: Path, arrays: Arrays, *, together: bool = False) -> None:
    """Write the folder `path`, which appears whole or not at all. With `together`, every process calls."""
    import jax

    path = path.absolute()
    stamp = {"format_version": CHECKPOINT_VERSION, "sha256": digest(arrays)}
    try:
        _checkpointer(together).save(path, arrays, custom_metadata=stamp)
    except (OSError, ValueError) as error:
        cause = _refusal(error)
        if cause is None:
            raise
        if jax.process_index() == 0:
            for leftover in path.parent.glob(f"{path.name}.orbax-checkpoint-tmp*"):
                shutil.rmtree(leftover, ignore_errors=True)
        raise cannot_write(path, cause) from error


def load_checkpoint(path: Path) -> Arrays:
    """Read the folder `path` and check every byte of its arrays."""
    try:
        stamp = json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]
        version, expected = stamp["format_version"], stamp["sha256"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint("its _CHECKPOINT_METADATA cannot be read") from error
    check_version(version, CHECKPOINT_VERSION, path)
    checkpointer = _checkpointer(together=False)
    try:
        arrays = checkpointer.restore(path.absolute())
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore report damage under many types
        raise DamagedCheckpoint("some of its files are missing or cannot be read") from error
    if digest(arrays) != expected:
        raise DamagedCheckpoint("its arrays do not match their checksum")
    return arrays


def _names(path: tuple[Any, ...]) -> list[str]:
    import jax

    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def _checkpointer(together: bool) -> Any:
    import jax
    import orbax.checkpoint as ocp

    _hush_echoes()
    # Naming the processes makes Orbax meet at the coordinator, where it would otherwise queue on the devices.
    processes = set(range(jax.process_count())) if together else {jax.process_index()}
    options = ocp.options.MultiprocessingOptions(primary_host=min(processes), active_processes=processes)
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


@functools.cache
def _hush_echoes() -> None:
    """Orbax's threads print pages of traceback for an error that they also raise, and we put in a line."""
    logging.getLogger("absl").addFilter(lambda record: "raised an exception" not in str(record.msg))
    logging.getLogger("asyncio").addFilter(lambda record: "os_error_code" not in str(record.msg))
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        # After one array fails, TensorStore still tries to deliver the outcome of the rest.
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others


def _refusal(error: Exception) -> str | None:
    """The system's reason for a failed write. TensorStore buries it in the text of a ValueError."""
    if isinstance(error, OSError):
        return error.strerror or str(error)
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS, errno.EIO)
    return next((os.strerror(code) for code in codes if os.strerror(code) in str(error)), None)
