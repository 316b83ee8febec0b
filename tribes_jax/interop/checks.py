"""Refusals of bad input. The worlds take a bad action for a wait, which would hide a caller's bug."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tribes_jax.errors import InputError


def as_action(action: Any, options: Any) -> np.ndarray | None:
    """`action` as int32, if it has the shape of `options` and each number lies below its own limit."""
    try:
        array = np.asarray(action)
    except (TypeError, ValueError):
        return None
    fits = array.dtype.kind in "iu" and array.shape == np.shape(options)
    return array.astype(np.int32) if fits and ((array >= 0) & (array < options)).all() else None


def checked_render_mode(mode: str | None, modes: Sequence[str]) -> str | None:
    if mode is not None and mode not in modes:
        raise InputError(
            f"There is no render_mode {mode!r} here. Give {', '.join(map(repr, modes))} or None."
        )
    return mode
