"""The replay page: every frame as SVG and text, in one file."""

from pathlib import Path
from typing import Any

import jinja2

from tribes_jax.envs.babyai.viewer import drawing


def render_page(record: dict[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    worlds = [frame["world"] for frame in record["frames"]]
    return templates.get_template("page.html").render(
        record=record, worlds=worlds, turns=drawing.turns(record), drawing=drawing
    )
