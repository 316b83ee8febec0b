"""Numbers and lines as every command shows them."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

RANDOM_MARK = "[random weights]"
# Control characters, bidirectional overrides and lone surrogates.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With control characters spelt out, but for tabs and line feeds."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def printable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return visible(text).encode(encoding, "replace").decode(encoding)


def shell_path(path: str | os.PathLike[str]) -> str:
    """A path as one word of a printed command, which gives the same path when it is pasted."""
    text = os.fspath(path)
    text = f"./{text}" if text.startswith(("-", "~")) else text  # no flag, and no home folder
    if printable(text) == text and "\t" not in text:
        return shlex.quote(text)
    spelt = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\{byte:03o}"
        for byte in os.fsencode(text)
    )
    return f"$'{''.join(spelt)}'"


def say(text: str) -> None:
    """A closed pipe or a lost terminal never stops a job."""
    with contextlib.suppress(OSError):
        print(printable(text), flush=True)


def random_mark(random_weights: bool) -> str:
    """The label of a result from random weights, which says nothing about the real model."""
    return f"  {RANDOM_MARK}" if random_weights else ""


def cut_counts(episodes: float, replies: float) -> str:
    """How many episodes and replies were truncated, in words; or nothing."""
    counts = {
        "episodes cut at --agent.max-episode-tokens": episodes,
        "replies cut at --agent.max-reply-tokens": replies,
    }
    return " and ".join(f"{count:,.0f} {what}" for what, count in counts.items() if count)


def against(evaluation: Mapping[str, Any]) -> str:
    """Names the opponent among whom each team played alone, if there was one."""
    return f" against {evaluation['opponent']}" if evaluation.get("opponent") else ""


def cut_note(evaluation: Mapping[str, Any]) -> str:
    """What follows a text policy's score if any of its episodes were truncated, or have no score."""
    stops = evaluation.get("stops", {})
    notes = [cut_counts(stops.get("max_total_tokens", 0), evaluation.get("cut_replies", 0))]
    for stop, why in (("error", "the world failed at every retry"), ("unscored", "no reward applies")):
        notes += [f"{stops[stop]:,} episodes left out, since {why}"] if stop in stops else []
    return f"  [{'; '.join(filter(None, notes))}]" if any(notes) else ""


def aligned(rows: Iterable[Sequence[Any]], indent: str = "") -> list[str]:
    """The rows as lines, with their columns aligned."""
    lines = [[one_line(cell(value)) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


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
