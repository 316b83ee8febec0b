"""Markdown in which any text, a user's or a model's, stays text."""

import re
from collections.abc import Mapping

# What a terminal would obey, and what reorders the letters around it.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def code(text: object) -> str:
    """A code span that is safe in a heading or a table."""
    line = _visible(" ".join(str(text).split())).replace("|", "\\|")
    fence = _fence(line, 1)
    space = " " if "`" in line or not line else ""
    return f"{fence}{space}{line}{space}{fence}"


def block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{_visible(text)}\n{fence}"


def table(header: tuple[str, str], rows: Mapping[str, str]) -> str:
    """The cells are Markdown already."""
    lines = [header, ("---", "---"), *rows.items()]
    return "\n".join(f"| {left} | {right} |" for left, right in lines)


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _visible(text: str) -> str:
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)
