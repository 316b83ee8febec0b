"""JSON Lines, or one JSON array of objects, read a piece at a time. The content tells which."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from tribes_jax.envs.dataset.formats.source import BadRow, Row, Source, check_distinct

_PIECE = 1 << 20  # characters
_LONGEST_TOKEN = len("-Infinity")
_CONTENT = re.compile(r"[^\s\ufeff\x1a]")  # joined files keep their BOMs, and DOS editors end with Ctrl-Z


def read_json(source: Source) -> Iterator[tuple[int, Row]]:
    with source.open_text() as file:
        stream = _Stream(file, source)
        if stream.take("["):
            while not stream.take("]"):
                yield stream.row()
                if not stream.take(",") and stream.peek() != "]":
                    cause = "a comma or ] must follow a row of the array. Is the file cut short?"
                    raise source.error(stream.line, cause)
            if stream.peek():
                cause = "there is more after the array's ]. Give one array, or one {...} object on each line."
                raise source.error(stream.line, cause)
        while stream.peek():
            yield stream.row()


def _object(pairs: list[tuple[str, Any]]) -> Row:
    """`json` would keep the last of a repeated key in silence."""
    row = dict(pairs)
    if len(row) < len(pairs):
        check_distinct([key for key, _ in pairs])
    return row


class _Stream:
    def __init__(self, file: TextIO, source: Source) -> None:
        self.line = 1
        self._file, self._source = file, source
        self._text, self._at = "", 0
        self._decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode

    def peek(self) -> str:
        """Move on to the next character that is not blank, and give it. "" at the end."""
        while True:
            found = _CONTENT.search(self._text, self._at)
            end = found.start() if found else len(self._text)
            self.line += self._text.count("\n", self._at, end)
            self._at = end
            if found:
                return found[0]
            if not self._read_more():
                return ""

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def row(self) -> tuple[int, Row]:
        if not self._text.startswith("{", self._at) and self.peek() != "{":
            found = self._text[self._at : self._at + 40].partition("\n")[0]
            cause = f"a row must be a {{...}} object, but here is {repr(found) if found else 'the end'}."
            raise self._source.error(self.line, cause)
        while True:
            try:
                row, end = self._decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._text) - _LONGEST_TOKEN
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise self._source.error(self.line, self._explain(error)) from None
            except BadRow as error:
                raise self._source.error(self.line, error) from None
            except UnicodeError:
                raise
            except (ValueError, RecursionError):
                cause = "a number is too long, or the nesting too deep. Write it as text."
                raise self._source.error(self.line, cause) from None
        first = self.line
        self.line += self._text.count("\n", self._at, end)
        self._at = end
        return first, row

    def _read_more(self) -> bool:
        # At least as much again, so that a long row is not parsed many times over.
        more = self._file.read(max(_PIECE, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._at, error.pos)
        found = self._text[error.pos : error.pos + 20].partition("\n")[0]
        place = repr(found) if found else "the end of the line"
        place += f" on line {line}" if line > self.line else ""
        return f"the row is not valid JSON ({error.msg.removesuffix(' at')} at {place}). Correct it."
