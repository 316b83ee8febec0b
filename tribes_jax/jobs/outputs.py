"""Checking where a job's result will go, before the work that makes it."""

import json
import os
import tempfile
from pathlib import Path

from tribes_jax.errors import InputError


def check_writable(path: Path, flag: str) -> None:
    try:
        if path.is_dir():
            raise InputError(f"{flag} {path} is a folder. Give the name of a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"{flag} {path} cannot be written: {error.strerror}. Give another path.") from None


def check_report_path(path: Path, flag: str, own_key: str) -> None:
    """A job may replace a JSON report of its own, which it knows by `own_key`, but no other file."""
    check_writable(path, flag)
    if path.exists() and path.stat().st_size:
        try:
            ours = {own_key, "format_version"} <= json.loads(path.read_bytes()).keys()
        except (OSError, ValueError, AttributeError):
            ours = False
        if not ours:
            raise InputError(f"{flag} {path} holds something else, which would be lost. Give another path.")


def check_evaluation_path(out: Path | None) -> None:
    if out is not None:
        for key in ("seats", "metrics"):  # a replay has the first, and a run's own evaluation the second
            check_report_path(out, "--out", key)


def check_not_a_file(out: Path) -> None:
    if os.path.lexists(out) and not out.is_dir():
        raise InputError(f"--out {out} is a file. Give a folder.")
