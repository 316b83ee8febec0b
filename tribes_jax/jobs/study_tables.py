"""Rows of numbers, intervals and text, for the terminal and as CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tribes_jax.analysis.spreadsheet import never_a_formula

Rows = list[dict[str, Any]]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    """Lines with their columns aligned."""
    lines = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def cell(value: Any) -> str:
    """A number, an interval or text, as a table shows it."""
    if isinstance(value, Mapping):
        bounds = "" if value["low"] is None else f" ({cell(value['low'])} to {cell(value['high'])})"
        return cell(value["mean"]) + bounds
    if isinstance(value, float):
        return f"{value:z.3f}"
    return "-" if value is None else str(value)


def to_csv(rows: Rows) -> bytes:
    """An interval takes three columns: NAME, NAME_low and NAME_high."""

    def columns(row: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        for name, value in row.items():
            if isinstance(value, Mapping):
                yield from (
                    (name, value["mean"]),
                    (f"{name}_low", value["low"]),
                    (f"{name}_high", value["high"]),
                )
            else:
                yield name, never_a_formula(value)

    flat = [dict(columns(row)) for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(flat[0]))
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue().encode(errors="replace")
