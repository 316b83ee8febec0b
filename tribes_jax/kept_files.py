"""Files that a run's settings name. A run or export keeps a copy of each, which is found by its digest."""

import contextlib
import hashlib
import os
from pathlib import Path

from tribes_jax.errors import InputError
from tribes_jax.files import write_bytes, writing

INPUTS = "inputs"
_MOST_BYTES = 64 << 20  # beyond what any reader but a data set's takes; a larger file is not copied
_folders: dict[Path, None] = {}
_read: set[str] = set()  # digests
_temporary: dict[str, str] = {}  # by digest


def file_digest(path: str | Path, *, any_size: bool = False) -> str | None:
    """None if `path` is not a file that can be read. Its reader reports that."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)
    with contextlib.suppress(OSError):
        if file.is_file() and (any_size or file.stat().st_size <= _MOST_BYTES):
            with file.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
    return None


def add_temporary(path: str) -> str:
    """Register a file that ends with this process, and which a run must copy. Returns its digest."""
    digest = str(file_digest(path, any_size=True))
    _temporary[digest] = path
    return digest


def look_beside(stored: Path) -> None:
    """Register the copies in the run or export that holds `stored`, which may be one of its adapters."""
    stored = Path(os.path.abspath(stored))  # noqa: PTH100 (resolve would follow the hub cache's links)
    folders = (folder / INPUTS for folder in (stored, *stored.parents[:3]))
    _folders.update(dict.fromkeys(filter(os.path.isdir, folders)))


def find(path: str, digest: str | None, flag: str) -> str:
    """`path` if it still has that digest, or else a copy that has."""
    _read.update([digest] if digest else [])
    if digest in _temporary:
        return _temporary[digest]
    if digest is None or file_digest(path, any_size=True) == digest:
        return path
    for copy in (folder / _copy_name(path, digest) for folder in _folders):
        if file_digest(copy, any_size=True) == digest:
            return str(copy)
    raise InputError(
        f"{flag} {path} is gone or has changed, and there is no copy of what the run read. Restore it, or "
        f"name it with {flag} to use it as it is now."
    )


def keep(path: str, digest: str, flag: str, folder: Path) -> None:
    """Copy only files that a world has read: a downloaded config could name any, to leak it in an export."""
    copy = folder / INPUTS / _copy_name(path, digest)
    if digest in _read and file_digest(copy, any_size=True) != digest:
        found = find(path, digest, flag)
        source = Path(found).expanduser()
        if found != path or source.stat().st_size <= _MOST_BYTES:  # the user may have no other copy
            with writing(copy):
                copy.parent.mkdir(exist_ok=True)
                write_bytes(copy, source.read_bytes())
    look_beside(folder)


def _copy_name(path: str, digest: str) -> str:
    return digest[:16] + Path(path).suffix
