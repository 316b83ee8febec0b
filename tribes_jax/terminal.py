"""Numbers and lines as every command shows them."""

import contextlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

RANDOM_MARK = "[random weights]"


def printable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def say(text: str) -> None:
    """A closed pipe or a lost terminal never stops a job."""
    with contextlib.suppress(OSError):
        print(printable(text), flush=True)


def random_mark(random_weights: bool) -> str:
    """What follows a figure that says nothing about the real model."""
    return f"  {RANDOM_MARK}" if random_weights else ""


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


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02d} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"
