"""Parquet, and the Arrow tables inside a Hugging Face Dataset."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from tribes_jax.envs.dataset.formats.source import BadRow, Row, Source, check_distinct, plain_name
from tribes_jax.errors import InputError

BATCH = 512  # rows
# A struct has the fields of all its rows. In a chat or a tool's schema, those would reach the model's text.
_CHAT_COLUMNS = ("prompt", "completion", "messages", "tools")


def read_parquet(source: Source) -> Iterator[tuple[int, Row]]:
    import pyarrow.parquet

    done = 0
    try:
        # With a buffer and no reading ahead, a row group need not fit in memory.
        with pyarrow.parquet.ParquetFile(source.path, buffer_size=1 << 20, pre_buffer=False) as file:
            check_distinct(file.schema_arrow.names)
            for batch in file.iter_batches(BATCH, use_threads=False):
                yield from enumerate(table_rows(batch), done + 1)
                done += len(batch)
    except BadRow as error:
        raise InputError(f"{source.name}: {error}") from None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        place = f" after row {done}" if done else ""
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Cannot read {source.name} as Parquet{place}: {cause}. Save it again.") from None


def table_rows(table: Any) -> list[Row]:
    """The rows of an Arrow table or batch."""
    rows = table.to_pylist()
    for field in table.schema:
        if restore := _restorer(field.type, drop_nulls=plain_name(field.name) in _CHAT_COLUMNS):
            name = field.name
            for row in rows:
                row[name] = restore(row[name])
    return rows


def _restorer(kind: Any, drop_nulls: bool) -> Callable[[Any], Any] | None:
    """What turns a value of an Arrow type back into the one that was stored. None if it is that already."""
    if getattr(kind, "extension_name", None) == "arrow.json":  # how `datasets` keeps objects that differ
        return lambda text: None if text is None else json.loads(text)
    if hasattr(kind, "key_field"):  # a map, which Arrow gives as a list of pairs
        value = _restorer(kind.item_type, drop_nulls) or (lambda own: own)
        return lambda pairs: None if pairs is None else {key: value(own) for key, own in pairs}
    if hasattr(kind, "value_field"):  # any kind of list
        item = _restorer(kind.value_type, drop_nulls)
        return None if item is None else lambda items: None if items is None else list(map(item, items))
    if not hasattr(kind, "fields"):
        return None
    inner = {field.name: restore for field in kind.fields if (restore := _restorer(field.type, drop_nulls))}

    def restore_struct(struct: Row | None) -> Row | None:
        if struct is None:
            return None
        if drop_nulls and None in struct.values():
            struct = {key: value for key, value in struct.items() if value is not None}
        for key in inner:
            if key in struct:
                struct[key] = inner[key](struct[key])
        return struct

    return restore_struct if inner or drop_nulls else None
