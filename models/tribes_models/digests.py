"""Digests of what a base's small files mean. Runs store them, so no release may change one."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from tribes_models.shape import Shape


def digest(meaning: Any) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()


def shape_meaning(shape: Shape) -> dict[str, Any]:
    """Without the fields that are off, so that a later release can add one."""
    return {name: value for name, value in asdict(shape).items() if value and name != "unrolled"}


def tokenizer_meaning(description: dict[str, Any]) -> dict[str, Any]:
    model = description["model"]
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", ())]
    parts = ("added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    return {part: description.get(part) for part in parts} | {"model": model | {"merges": merges}}
