"""Rows from Python as a file, so that a run reads, digests and keeps them as it does any other data."""

import functools
import hashlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tribes_jax.envs.dataset.formats.arrow_rows import BATCH, table_rows
from tribes_jax.envs.dataset.formats.python_rows import SUFFIX, encode_row
from tribes_jax.envs.dataset.formats.source import BadRow, check_distinct, listed
from tribes_jax.errors import InputError
from tribes_jax.files import writing


def save_rows(rows: Any, label: str) -> str:
    """The path of a file with a list of dicts, a Hugging Face Dataset or a pandas DataFrame.

    The file lasts as long as the process. `label` names the rows in errors, here and when they are read.
    """
    each_row = _each_row(rows, label)
    digest = hashlib.sha256()
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(dir=_folder().name) as scratch:
        partial = Path(scratch, "rows")
        with partial.open("wb") as file:
            for number, row in enumerate(each_row, 1):
                try:
                    line = encode_row(row)
                except BadRow as error:
                    raise InputError(f"{label}, row {number}: {error}") from None
                digest.update(line)
                file.write(line)
        if not partial.stat().st_size:
            raise InputError(f"{label} has no rows. Give at least one.")
        path = Path(_folder().name, digest.hexdigest()[:16], re.sub(r"[^\w.-]+", "-", label)[:50] + SUFFIX)
        path.parent.mkdir(exist_ok=True)
        partial.replace(path)
    return str(path)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tribes-rows-")


def _each_row(rows: Any, label: str) -> Iterable[Any]:
    if isinstance(rows, Mapping):
        if rows and all(hasattr(split, "with_format") for split in rows.values()):
            raise InputError(
                f"{label} holds the splits {listed(list(map(str, rows)))}. "
                f"Give one of them, as in data[{str(next(iter(rows)))!r}]."
            )
    elif hasattr(rows, "with_format"):
        if not hasattr(rows, "__len__"):
            raise InputError(
                f"{label} is a stream, and shuffled epochs need all rows. Load it without streaming=True, "
                "or give list(data.take(10_000))."
            )
        return _dataset_rows(rows)
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):
        try:
            check_distinct(rows.columns)
        except BadRow as error:
            raise InputError(f"{label}: {error}") from None
        return _frame_rows(rows)
    elif isinstance(rows, Sequence) and not isinstance(rows, str | bytes):
        return rows
    raise InputError(
        f"{label} is of the type {type(rows).__name__}. Give a file's path, a list with a dict for each row, "
        "a Hugging Face Dataset or a pandas DataFrame."
    )


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    if dataset.format["type"] == "custom":  # with_transform: only its own rows show the result
        yield from dataset
        return
    # Not in the format that it has, since "numpy" and "torch" round to float32.
    for table in dataset.with_format("arrow").iter(BATCH):
        yield from table_rows(table)


def _frame_rows(frame: Any) -> Iterator[Any]:
    step = 16 * BATCH
    for start in range(0, len(frame), step):
        part = frame.iloc[start : start + step]
        yield from part.astype(object).where(part.notna(), None).to_dict("records")  # NaN means missing
