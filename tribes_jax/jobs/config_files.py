"""Reading a TOML or JSON settings file, however an editor saved it."""

import codecs
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tribes_jax.errors import InputError
from tribes_jax.jobs.config import CONFIG_VERSION
from tribes_jax.jobs.config_values import normal_name

MAX_BYTES = 1 << 20


def read_settings(path: Path) -> dict[str, Any]:
    """The file's values under their dotted names, not yet checked."""
    return flatten(read_tree(path), str(path))


def read_tree(path: Path) -> dict[str, Any]:
    """The file's tables, with their keys as written."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, so it is not a settings file. Give a TOML or JSON file.")
    # A DOS editor ends a file with Ctrl-Z.
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n").strip("\ufeff\x1a")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # from copying out of a web page
    if not text.strip():
        raise InputError(f"{path} is empty. Put settings in it, or leave it out.")
    is_json = text.lstrip().startswith("{")
    try:
        tree = json.loads(text, object_pairs_hook=_Pairs) if is_json else tomllib.loads(_lower_truths(text))
        flatten(tree, str(path))  # refuses repeated keys, a later version and endless nesting
        return tree
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        kind = "JSON" if is_json or path.suffix.lower() == ".json" else "TOML"
        cause = error if is_json or kind == "TOML" else "it must be one {...} object"
        raise InputError(f"{path} is not valid {kind}: {cause}. Correct it and try again.") from None


def flatten(tree: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Nested sections as dotted names, without the version stamp, which is checked."""
    values: dict[str, Any] = {}
    for name, value in _leaves(tree, ""):
        if name in values:
            raise InputError(f"{source} sets {name!r} twice. Keep one.")
        values[name] = value
    version = values.pop("format_version", CONFIG_VERSION)
    if str(version).strip() not in (
        f"{known}{end}" for known in range(1, CONFIG_VERSION + 1) for end in ("", ".0")
    ):
        raise InputError(
            f"{source} has format_version {version!r}, and this tribes-jax reads up to {CONFIG_VERSION}. "
            "Upgrade tribes-jax."
        )
    return _from_version_1(values) if float(version) == 1 else values


def _from_version_1(values: dict[str, Any]) -> dict[str, Any]:
    """There `choose` read no punctuation, and ignored the settings of imitation."""
    if values.get("agent.kind") != "choose":
        return values
    return {"agent.punctuation": False} | values | {"schedule.imitate_updates": 0, "loss.teacher": None}


class _Pairs(dict):
    """A JSON object that remembers repeated keys, where `json` would keep the last in silence."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    pairs: Iterable[tuple[str, Any]] = tree.pairs if isinstance(tree, _Pairs) else tree.items()
    for key, value in pairs:
        name = prefix + normal_name(key)
        if isinstance(value, Mapping):
            yield from _leaves(value, name + ".")
        else:
            yield name, value


def _lower_truths(toml: str) -> str:
    """`remat = True`, as Python programmers write it, is not TOML."""
    return re.sub(r"(?im)=[ \t]*(true|false)(?=[ \t]*(#|$))", lambda match: match[0].lower(), toml)


def _decode(data: bytes) -> str:
    # JSON's rule tells UTF-8, -16 and -32 apart, with or without a mark, for any text that starts in ASCII.
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
