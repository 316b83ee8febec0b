"""The replay page: every frame as SVG and text, in one file."""

from pathlib import Path
from typing import Any

from tribes_jax.envs.babyai.viewer import drawing
from tribes_jax.envs.pages import render


def render_page(record: dict[str, Any]) -> str:
    worlds = [frame["world"] for frame in record["frames"]]
    return render(
        Path(__file__).parent, record=record, worlds=worlds, turns=drawing.turns(record), drawing=drawing
    )
