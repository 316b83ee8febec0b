"""A game of Diplomacy as one self-contained page. This package does not import JAX."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tribes_jax.envs.diplomacy.board import POWERS
from tribes_jax.envs.diplomacy.viewer.schematic import schematic

_FOLDER = Path(__file__).parent
_COLOURS = ("#d0413b", "#6a4fc0", "#1d86d1", "#4a4a4a", "#2f9448", "#c2549f", "#c98a00")


def render_page(record: Mapping[str, Any]) -> str:
    """`record` is a `saved_game.game_record`. Its phases may have `messages`, `diary` and `refused`."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template("page.html").render(
        record=record,
        look={"map": schematic(), "colours": dict(zip(POWERS, _COLOURS, strict=True))},
        source=lambda name: (_FOLDER / name).read_text(encoding="utf-8"),
    )
