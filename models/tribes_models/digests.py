"""Digests of what a base's small files mean. Runs store them, so no release may change one.

An option that is off is left out. Saving with another library, or a later field of `Shape`, adds only such.
"""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tribes_models.chat_files import DEFAULT, chat_templates, stop_ids
from tribes_models.shape import Shape
from tribes_models.tokenizer import Tokenizer

# What the library takes for an option that an older file lacks.
_IMPLIED: dict[str, dict[str, Any]] = {
    "ByteLevel": {"use_regex": True},
    "Metaspace": {"split": True, "prepend_scheme": "always"},
}


def definition_digests(shape: Shape, tokenizer: Tokenizer, folder: Path | None) -> dict[str, str]:
    template = (folder and chat_templates(folder).get(DEFAULT)) or ""
    words = set(re.findall(r"\w+", template))
    # Whether the head is tied follows from the weights, which have a digest of their own.
    sizes = asdict(shape) | {"unrolled": None, "tied_head": None}
    stops = set(stop_ids(folder)) & set(tokenizer.added_ids) if folder else set()
    meanings = {
        "config.json": _in_force(sizes | {"stop": sorted(stops)}),
        "tokenizer": _tokenizer_meaning(tokenizer),
        "chat template": [template, {name: text for name, text in tokenizer.named.items() if name in words}],
    }
    return {
        part: "sha256:" + hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()
        for part, meaning in meanings.items()
    }


def _tokenizer_meaning(tokenizer: Tokenizer) -> dict[str, Any]:
    description = tokenizer.description
    model = description["model"]
    return {
        "vocabulary": model["vocab"],
        "merges": [pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", ())],
        "model": _in_force(model | {"vocab": None, "merges": None, "type": None}),
        "added": [_in_force(token) for token in description["added_tokens"]],
        "steps": [_in_force(description.get(part)) for part in ("normalizer", "pre_tokenizer")],
        "decoder": _in_force(description.get("decoder"), decoding=True),
        "framing": tokenizer.encode("", framed=True),
        "end": tokenizer.named.get("eos_token"),
    }


def _in_force(value: Any, decoding: bool = False) -> Any:
    if isinstance(value, list):
        return [_in_force(own, decoding) for own in value]
    if not isinstance(value, dict):
        return value
    kind = value.get("type")
    if kind == "ByteLevel" and decoding:  # it has options, and reads none
        return kind
    options = _IMPLIED.get(kind or "", {}) | value | {"trim_offsets": None, "str_rep": None}
    if kind == "Metaspace" and not options.pop("add_prefix_space", True):
        options["prepend_scheme"] = "never"
    return {name: _in_force(own, decoding) for name, own in options.items() if own}
