"""A model folder's chat templates and end-of-sequence ids."""

from pathlib import Path
from typing import Any

from tribes_models.errors import ModelError
from tribes_models.hf_config import text_settings
from tribes_models.json_files import read_optional

DEFAULT = "default"  # the name of the template for a chat without tools or documents
TOOL_USE = "tool_use"  # the name of the one that a chat with tools prefers


def chat_templates(folder: Path) -> dict[str, str]:
    """By name. A .jinja file overrides tokenizer_config.json, which overrides chat_template.json."""
    found: dict[str, str] = {}
    for name in ("chat_template.json", "tokenizer_config.json"):
        stated = read_optional(folder, name).get("chat_template")
        if isinstance(stated, list):
            stated = {
                str(item.get("name")): item.get("template") for item in stated if isinstance(item, dict)
            }
        named = stated if isinstance(stated, dict) else {DEFAULT: stated}
        found |= {key: source for key, source in named.items() if isinstance(source, str) and source}
    paths = {DEFAULT: folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    return found | {name: _read_text(path) for name, path in paths.items() if path.is_file()}


def stop_ids(folder: Path) -> list[int]:
    """Each `eos_token_id` that generation_config.json or config.json states, in that order."""
    config = read_optional(folder, "config.json")
    ids: list[Any] = []
    for source in (read_optional(folder, "generation_config.json"), config, text_settings(config)):
        stated = source.get("eos_token_id")
        ids += stated if isinstance(stated, list) else [stated]
    return [n for n in ids if type(n) is int]


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}. It must be UTF-8 text.") from error
