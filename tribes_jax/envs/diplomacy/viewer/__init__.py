"""A game of Diplomacy as one self-contained page. This package does not import JAX."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tribes_jax.envs.diplomacy.board import POWERS
from tribes_jax.envs.diplomacy.viewer.schematic import schematic
from tribes_jax.envs.pages import render

_COLOURS = ("#d0413b", "#6a4fc0", "#1d86d1", "#4a4a4a", "#2f9448", "#c2549f", "#c98a00")


def render_page(record: Mapping[str, Any]) -> str:
    """`record` is a `saved_game.game_record`. Its phases may have `messages`, `diary` and `refused`."""
    return render(
        Path(__file__).parent,
        record=record,
        look={"map": schematic(), "colours": dict(zip(POWERS, _COLOURS, strict=True))},
    )
