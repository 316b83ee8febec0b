"""Small data files, written by the standard library or pyarrow."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet

TEXT_FORMATS = ("jsonl", "json", "csv", "tsv")
FORMATS = (*TEXT_FORMATS, "parquet")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def as_text(rows, form, separator=None):
    if form == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if form == "json":
        return "[\n" + ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n]\n"
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator or {"csv": ",", "tsv": "\t"}[form], lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row.values())
    return text.getvalue()


def write(folder, name, content):
    """`content` is rows, the file's text or its bytes."""
    path = folder / name
    if isinstance(content, list) and path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    else:
        content = as_text(content, path.suffix[1:]) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)
