"""A data set's rows: checked once, then kept on disk and read by index."""

import operator
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from tribes_jax.envs.dataset.chats import Prompt, checked_example, checked_prompt, fingerprint
from tribes_jax.envs.dataset.formats import python_rows
from tribes_jax.envs.dataset.formats.arrow_rows import read_parquet
from tribes_jax.envs.dataset.formats.csv_rows import read_csv
from tribes_jax.envs.dataset.formats.json_rows import read_json
from tribes_jax.envs.dataset.formats.source import BadRow, Row, Source, listed, plain_name
from tribes_jax.envs.dataset.saving import save_rows
from tribes_jax.errors import InputError
from tribes_jax.files import writing
from tribes_jax.settings_files import regular_file

__all__ = ["REWARD_KEYWORDS", "Rows", "read_chats", "read_prompts", "save_rows"]

# A reward function gets these beside the columns, as in TRL.
REWARD_KEYWORDS = frozenset(
    {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
)
# The reader, and what its numbers count.
_FORMATS: dict[str, tuple[Callable[[Source], Iterable[tuple[int, Row]]], str]] = {
    ".jsonl": (read_json, "line"),
    ".ndjson": (read_json, "line"),
    ".json": (read_json, "line"),
    ".csv": (read_csv, "line"),
    ".tsv": (read_csv, "line"),
    ".parquet": (read_parquet, "row"),
    python_rows.SUFFIX: (python_rows.read_python_rows, "row"),
}
_Check = Callable[[Row], tuple[Row, Prompt]]


class Rows(Sequence[dict[str, Any]]):
    """Memory holds 36 bytes a row. Any thread may read, and gets a fresh dict with every column."""

    name: str  # what errors call the file
    columns: tuple[str, ...]
    notes: list[str]  # sentences for the user
    keys: np.ndarray  # uint64 [rows]: equal for equal prompts
    sizes: np.ndarray  # int64 [rows]: UTF-8 bytes of the prompt's text
    message_counts: np.ndarray  # int32 [rows]: 0 for a prompt that is a string

    def __init__(self, source: Source, numbered_rows: Iterable[tuple[int, Row]], check: _Check) -> None:
        self.name, self.notes, self._source = source.name, source.notes, source
        self._numbers, self._offsets = array("q"), array("q", [0])
        keys, sizes, message_counts = bytearray(), array("q"), array("i")
        columns: dict[str, None] = {}
        end = 0
        with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile(buffering=1 << 20) as file:
            for number, row in numbered_rows:
                try:
                    checked, prompt = check(row)
                    if not checked.keys() <= columns.keys():
                        _add_columns(columns, checked)
                    key, size = fingerprint(prompt)
                    end += file.write(pickle.dumps(checked))
                except BadRow as error:
                    raise source.error(number, error) from None
                except RecursionError:
                    raise source.error(number, "the nesting is too deep. Write the value as text.") from None
                keys += key
                sizes.append(size)
                message_counts.append(0 if isinstance(prompt, str) else len(prompt))
                self._numbers.append(number)
                self._offsets.append(end)
            # The file has no name, so nobody else can change what is unpickled, and a kill leaves nothing.
            self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        if not keys:
            raise InputError(f"{self.name} has no rows. Check the path.")
        self.columns = tuple(columns)
        self.keys = np.frombuffer(keys, "<u8")
        self.sizes, self.message_counts = np.asarray(sizes, np.int64), np.asarray(message_counts, np.int32)

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[operator.index(index)]
        start, end = self._offsets[at : at + 2]
        return dict.fromkeys(self.columns) | pickle.loads(os.pread(self._descriptor, end - start, start))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rows":
        return self  # nothing changes it, and a copy could outlive the descriptor

    def __reduce__(self) -> Any:
        raise TypeError("Rows belong to one process. Read the file again in the other.")

    def where(self, index: int) -> str:
        """Such as "train.jsonl, line 12". Lines and rows count from 1."""
        return self._source.where(self._numbers[index])


def read_prompts(path: str, flag: str, name: str | None = None) -> Rows:
    """Rows with a `prompt`, a string or a chat. `name` is what errors call the file."""
    return _read(path, flag, name, ("prompt",), _prompt_row)


def read_chats(path: str, flag: str, name: str | None = None) -> Rows:
    """Rows for supervised training, each with `messages`, `first_trained`, `raw` and `tools`."""
    columns = ("messages", "prompt", "completion")
    return _read(path, flag, name, columns, lambda row: checked_example(_renamed(row, (*columns, "tools"))))


def _read(path: str, flag: str, name: str | None, text_columns: tuple[str, ...], check: _Check) -> Rows:
    file = regular_file(path, flag)
    suffix = file.suffix.lower()
    if suffix not in _FORMATS:
        endings = ".jsonl, .json, .csv, .tsv or .parquet"
        raise InputError(
            f"{flag} {name or path} must end in {endings}. Unpack it, or save it as one of those."
        )
    read, unit = _FORMATS[suffix]
    source = Source(
        file, name or (file.stem if suffix == python_rows.SUFFIX else str(path)), unit, text_columns
    )
    return Rows(source, read(source), check)


def _add_columns(columns: dict[str, None], row: Row) -> None:
    """With `answer` in some rows and `Answer` in others, a reward function would get None for the rest."""
    absent = {plain_name(column): column for column in columns if column not in row}
    for column in row:
        if column not in columns and (earlier := absent.get(plain_name(column))):
            raise BadRow(f"the column {column!r} is {earlier!r} in earlier rows. Spell it one way.")
    columns.update(dict.fromkeys(row))


def _prompt_row(row: Row) -> tuple[Row, Prompt]:
    if "prompt" not in row and "prompt" not in (row := _renamed(row, ("prompt",))):
        raise BadRow(f"there is no 'prompt' column. The columns are {listed(row)}.")
    if not REWARD_KEYWORDS.isdisjoint(row):
        column = min(REWARD_KEYWORDS.intersection(row))
        raise BadRow(f"reward functions get a keyword {column!r} of their own. Rename that column.")
    row["prompt"] = prompt = checked_prompt(row["prompt"])
    return row, prompt


def _renamed(row: Row, known: tuple[str, ...]) -> Row:
    """`Prompt` as `prompt`. Other columns keep their spelling, by which reward functions ask for them."""
    for column in list(row):
        if column not in known and (plain := plain_name(column)) in known and plain not in row:
            if len(alike := [other for other in row if plain_name(other) == plain]) > 1:
                raise BadRow(f"each of {listed(alike)} could be the column {plain!r}. Keep one.")
            row = {plain if other == column else other: value for other, value in row.items()}
    return row
