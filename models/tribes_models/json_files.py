"""Reading a model folder's JSON files, and checking the numbers in them."""

import json
import math
from pathlib import Path
from typing import Any

from tribes_models.errors import ModelError

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM is understood
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object.")
    return content


def read_optional(folder: Path, name: str) -> Json:
    return read_json(folder / name) if (folder / name).is_file() else {}


def positive_int(config: Json, key: str, default: int | None = None, limit: int = 2**31 - 1) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise KeyError(key)
    if type(value) is not int or not 1 <= value <= limit:
        raise ModelError(f"{key} is {value!r}; it must be an integer from 1 to {limit:,}.")
    return value


def positive_float(config: Json, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise KeyError(key)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ModelError(f"{key} is {value!r}; it must be a number above 0.")
    return float(value)
