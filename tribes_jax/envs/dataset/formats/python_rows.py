"""Rows that were given in Python, kept as JSON Lines with a tag on each value that JSON lacks.

Not as a pickle, whose bytes vary, and which could run code when someone else's run is opened.
"""

import base64
import datetime
import json
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from tribes_jax.envs.dataset.formats.source import BadRow, Row, Source

SUFFIX = ".rows"
_TAG = "$python"
_PLAIN = frozenset({str, int, float, bool, type(None)})


def _items(values: Any) -> list[Any]:
    return [value if type(value) in _PLAIN else _tagged(value) for value in values]


def _sorted_items(values: Any) -> list[Any]:
    return sorted(_items(values), key=json.dumps)  # a set's own order differs between processes


# How each type is written, and how it is read.
_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    tuple: (_items, tuple),
    set: (_sorted_items, set),
    frozenset: (_sorted_items, frozenset),
    dict: (lambda value: list(map(_items, value.items())), dict),
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    complex: (repr, complex),
    Decimal: (str, Decimal),
    Fraction: (str, Fraction),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: (datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
}
_READERS = {kind.__name__: read for kind, (_, read) in _TYPES.items()}


def encode_row(row: Any) -> bytes:
    if not isinstance(row, Mapping):
        raise BadRow(f'a row must be a dict such as {{"prompt": ...}}, not of the type {type(row).__name__}.')
    for column in row:
        if not isinstance(column, str):
            raise BadRow(f"a column's name must be a string, and {column!r} is not.")
    try:
        return (json.dumps(_tagged(row)) + "\n").encode()
    except (ValueError, RecursionError):
        raise BadRow("a value holds itself, or a number is too long. Give it as text.") from None


def read_python_rows(source: Source) -> Iterator[tuple[int, Row]]:
    decode = json.JSONDecoder(object_hook=_untagged).decode
    with source.open_text() as file:
        for number, line in enumerate(file, 1):
            try:
                row = decode(line)
            except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise source.error(number, "the row is damaged. Give the rows again.")
            yield number, row


def _tagged(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return _items(value)
    if kind is dict or isinstance(value, Mapping):
        if _TAG not in value and all(isinstance(key, str) for key in value):
            return {key: item if type(item) in _PLAIN else _tagged(item) for key, item in value.items()}
        kind = dict
    if kind in _TYPES:
        return {_TAG: [kind.__name__, _TYPES[kind][0](value)]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "MmgGV":
        return _tagged(value.tolist())  # those left out would lose their unit, digits or names
    for method in ("to_pydatetime", "to_pytimedelta"):  # pandas' times, which may have nanoseconds
        if hasattr(value, method) and (plain := getattr(value, method)()) == value:
            return _tagged(plain)
    raise BadRow(
        f"a value of the type {kind.__name__} cannot be stored. Use text, numbers, lists and dicts, and "
        "build other objects from them in the reward function."
    )


def _untagged(value: Row) -> Any:
    if _TAG not in value:
        return value
    name, written = value[_TAG]
    return _READERS[name](written)
