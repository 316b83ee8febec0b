"""The type of a CSV column: the one that `datasets` gives it, unless that would lose something."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# What pandas, and so `datasets`, reads as a missing value. In a column of text these are text.
_MISSING = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#N/A", "#NA", "NaN", "nan", "-NaN", "-nan", "NULL", "null", "None"}
)
_WHOLE = r"-?(?:0|[1-9][0-9]*)"  # not 007 or +49, whose first sign a number would lose
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]{0,999})")
_FLOAT = re.compile(rf"(?:{_WHOLE}(?:\.[0-9]*)?|-?\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?")
_DECIMAL_COMMA = re.compile(r"-?[0-9][0-9.]*,[0-9]+(?:[eE][-+]?[0-9]+)?")
_POINT_FOR_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
# As a spreadsheet may show a number: with a currency, groups of digits, brackets or another minus sign.
_FORMATTED = re.compile(r"[-+\u2212($€£¥ ]*\d[\d.,'\s\uff0e]*(?:[eE][-+]?\d+)?[-)%$€£¥]?")
_EXACT_DIGITS = 15  # a float64 keeps any decimal of this many
_SAMPLE = 1000  # cells


def _is_float(cell: str) -> bool:
    """Whether a float gives back every digit that was written."""
    if not _FLOAT.fullmatch(cell):
        return cell.lower().removeprefix("-") in ("inf", "infinity")
    if len(cell) <= _EXACT_DIGITS and "e" not in cell.lower():
        return True
    written, value = Decimal(cell), float(cell)
    return written in (Decimal(repr(value)), Decimal(f"{value:.{len(written.as_tuple().digits) - 1}e}"))


def is_value_but_no_number(cell: str) -> bool:
    return cell.strip() not in _MISSING and not _is_float(cell.strip())


def depends_on_locale(cell: str) -> bool:
    """Such as 2,5 and 1.200."""
    return bool(_DECIMAL_COMMA.fullmatch(cell.strip()) or _POINT_FOR_THOUSANDS.fullmatch(cell.strip()))


class ColumnType:
    """Narrows as it sees the column's cells."""

    def __init__(self) -> None:
        self.is_blank = True
        self._has_values = self._has_points = self._has_decimal_points = False
        self._sample: list[str] = []
        self._integers = self._floats = self._booleans = self._numbers_with_commas = True

    def see(self, cells: list[str]) -> None:
        if len(self._sample) < _SAMPLE:
            self._sample += [value for value in map(str.strip, cells) if value not in _MISSING]
        values = set(map(str.strip, cells))
        self.is_blank = self.is_blank and values <= {""}
        values -= _MISSING
        self._has_values = self._has_values or bool(values)
        self._integers = self._integers and all(map(_INTEGER.fullmatch, values))
        short_integers = self._integers and max(map(len, values), default=0) <= _EXACT_DIGITS
        self._floats = self._floats and (short_integers or all(map(_is_float, values)))
        self._booleans = self._booleans and all(value.lower() in ("true", "false") for value in values)
        self._numbers_with_commas = self._numbers_with_commas and (
            self._floats or all(_is_float(value) or _DECIMAL_COMMA.fullmatch(value) for value in values)
        )
        if self._floats and not self._integers and not self._has_decimal_points:
            with_point = [value for value in values if "." in value]
            self._has_points = self._has_points or bool(with_point)
            self._has_decimal_points = not all(map(_POINT_FOR_THOUSANDS.fullmatch, with_point))

    @property
    def may_be_european(self) -> bool:
        """Numbers with decimal commas, or whose every point may separate thousands."""
        if self._floats:
            return self._has_points and not self._has_decimal_points
        return self._numbers_with_commas

    @property
    def is_text_like_numbers(self) -> bool:
        if self._integers or self._floats:
            return False
        return 2 * sum(bool(_FORMATTED.fullmatch(value)) for value in self._sample) > len(self._sample)

    def parser(self) -> Callable[[str], Any]:
        if not self._has_values or not (self._integers or self._floats or self._booleans):
            return lambda cell: cell or None
        parse = int if self._integers else float if self._floats else lambda cell: cell.lower() == "true"
        return lambda cell: None if (value := cell.strip()) in _MISSING else parse(value)
