"""A data file, what its errors call it, and its text as a stream."""

import contextlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import chardet

from tribes_jax.errors import InputError

Row = dict[str, Any]

# No code page, unlike settings files: prompts come in any language, and a wrong guess would be trained on.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SAMPLE_BYTES = 1 << 16


class BadRow(Exception):
    """The cause and the fix, from code that does not know where the row is."""


@dataclass(frozen=True)
class Source:
    path: Path
    name: str
    unit: str  # what the reader's numbers count: "line" or "row"
    text_columns: tuple[str, ...]  # those that hold text or chats, such as "prompt"
    notes: list[str] = field(default_factory=list)  # the reader's doubts, for the user

    def where(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def error(self, number: int, cause: object) -> InputError:
        return InputError(f"{self.where(number)}: {cause}")

    def is_text_column(self, column: str) -> bool:
        return plain_name(column) in self.text_columns

    @contextlib.contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """With bare newlines."""
        try:
            with self.path.open("rb") as file:
                sample = file.read(_SAMPLE_BYTES)
            found = chardet.detect(sample, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"]
            encoding = found or "utf-8"
            with self.path.open(encoding=encoding) as text:
                yield text
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from None
        except UnicodeError:
            cause = 'the text is not valid Unicode. Save the file as UTF-8 ("CSV UTF-8" in a spreadsheet).'
            raise self.error(self._undecodable_line(encoding), cause) from None

    def _undecodable_line(self, encoding: str) -> int:
        """The decoder works ahead of the lines, so its error cannot tell."""
        errors, mark = ("surrogateescape", "[\udc80-\udcff]") if "8" in encoding else ("replace", "\ufffd")
        with self.path.open(encoding=encoding, errors=errors) as text:
            return next((number for number, line in enumerate(text, 1) if re.search(mark, line)), 1)


def plain_name(column: str) -> str:
    return column.strip().lower()


def check_distinct(names: Collection[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise BadRow(f"the name {name!r} is there twice. Keep one.")
        seen.add(name)


def listed(columns: Collection[str], most: int = 20) -> str:
    names = [repr(column[:60]) for column in list(columns)[:most]]
    return ", ".join(names + ["..."] * (len(columns) > most)) or "none"
