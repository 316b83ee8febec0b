"""The replay page: the template, style and scripts of this folder, joined with a record into one file."""

from pathlib import Path
from typing import Any

import jinja2

from tribes_jax.envs.tribes.viewer import scene

_FOLDER = Path(__file__).parent


def render_page(record: dict[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    look = {
        "colours": scene.COLOURS,
        "factionColours": scene.FACTION_COLOURS,
        "shapes": scene.FACTION_SHAPES,
        "letters": scene.LETTERS,
        "spread": scene.SPREAD,
        "growth": scene.GROWTH,
        "fullTint": scene.FULL_TINT,
        "burst": scene.BURST,
        "stag": scene.STAG,
        "mostPips": scene.MOST_PIPS,
        "roomyCell": scene.ROOMY_CELL,
        "symbols": scene.symbol_names(record),
        "seats": [scene.seat_name(team) for team in record["teams"]],
        "scenes": [each._asdict() for each in scene.scenes(record)],
    }
    return templates.get_template("page.html").render(
        record=record, look=look, source=lambda name: (_FOLDER / name).read_text(encoding="utf-8")
    )
