"""What a base's folder says about chats: its template, its named tokens and the ids that end a text."""

from pathlib import Path
from typing import Any

from tribes_models.errors import ModelError
from tribes_models.shape import read_json


def read_optional(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).is_file() else {}


def template_source(folder: Path) -> str | None:
    """From where transformers looks for it."""
    if (path := folder / "chat_template.jinja").is_file():
        try:
            return path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {path}: {error}. It must be UTF-8 text.") from error
    source = read_optional(folder, "tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        named = {own.get("name"): own.get("template") for own in source if isinstance(own, dict)}
        source = named.get("default")
    return source if isinstance(source, str) and source else None


def stop_ids(folder: Path) -> list[int]:
    """Each `eos_token_id` that generation_config.json or config.json states, in that order."""
    config, ids = read_optional(folder, "config.json"), []
    for source in (read_optional(folder, "generation_config.json"), config, config.get("text_config") or {}):
        stated = source.get("eos_token_id")
        ids += stated if isinstance(stated, list) else [stated]
    return [n for n in ids if type(n) is int]
