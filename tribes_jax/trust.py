"""A run or an export may be someone else's, so its settings alone never run code or send a key.

What the user has named themselves is remembered in their home folder, which no download can bring along.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path

_named_here: set[Path] = set()  # for a home that cannot be written


class Untrusted(str):
    """A setting's value that only a stored file has given. Code that would act on it must refuse."""

    __slots__ = ()


def is_untrusted(value: object) -> bool:
    """Also if it is a list with such an item."""
    return any(
        isinstance(item, Untrusted) for item in (value if isinstance(value, list | tuple) else [value])
    )


def remember(*fact: str) -> None:
    record = _record(fact)
    _named_here.add(record)
    with contextlib.suppress(OSError):
        if not record.exists():
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(fact) + "\n")


def is_remembered(*fact: str) -> bool:
    record = _record(fact)
    return record in _named_here or os.path.exists(record)  # noqa: PTH110 (Path's may raise)


def _record(fact: tuple[str, ...]) -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    home = Path(state if Path(state).is_absolute() else os.path.expanduser("~/.local/state"))  # noqa: PTH111
    return home / "tribes-jax" / "trusted" / hashlib.sha256(json.dumps(fact).encode()).hexdigest()
