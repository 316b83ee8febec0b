"""A viewer's page: the template, style and scripts of its folder, joined with a record into one file."""

from pathlib import Path
from typing import Any

import jinja2


def render(folder: Path, **values: Any) -> str:
    """All text is escaped. A template takes in a file beside it by `source(name)`."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template("page.html").render(
        source=lambda name: (folder / name).read_text(encoding="utf-8"), **values
    )
