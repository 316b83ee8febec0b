"""A run's CSV files, which have rows of numbers for each update. Each change replaces the file whole."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tribes_jax.errors import InputError
from tribes_jax.files import check_version, write_bytes

TABLE_VERSION = 1
STEP = "step"  # the update

Row = dict[str, str]


def add_rows(path: Path, update: int, rows: Sequence[Mapping[str, Any]]) -> None:
    """They take the place of any rows of this update or a later one. A new name adds a column."""
    new = [{STEP: str(update)} | {name: _cell(value) for name, value in row.items()} for row in rows]
    write_rows(path, read_rows(path, update - 1) + new)


def read_rows(path: Path, last: int | None = None) -> list[Row]:
    """The rows up to the update `last`, without their version. There are none if there is no file."""
    if not path.exists():
        return []
    try:
        # A spreadsheet that saved the file may have marked it, and may part its cells with semicolons.
        text = path.read_text(encoding="utf-8-sig")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        rows = [row for row in csv.DictReader(io.StringIO(text), delimiter=delimiter) if any(row.values())]
        versions = {int(row.pop("format_version")) for row in rows}
        kept = [row for row in rows if last is None or int(row[STEP]) <= last]
    except (ValueError, KeyError, TypeError, csv.Error):
        raise InputError(
            f"{path} is damaged: it needs a number under {STEP} and under format_version in each row. "
            "Restore it from a copy, or move it away to go on without its rows."
        ) from None
    check_version(max(versions, default=TABLE_VERSION), TABLE_VERSION, path)
    return kept


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    names = dict.fromkeys([STEP, *(name for row in rows for name in row), "format_version"])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(names))
    writer.writeheader()
    writer.writerows(row | {"format_version": TABLE_VERSION} for row in rows)
    write_bytes(path, text.getvalue().encode())


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    number = float(np.asarray(value))
    if not math.isfinite(number):
        return ""
    return str(int(number)) if number.is_integer() and abs(number) < 1e15 else f"{number:.9g}"
