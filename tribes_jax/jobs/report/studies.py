"""The cross-play studies that a report draws: those that are named, and those inside its runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from tribes_jax.analysis.report.plots import Plot
from tribes_jax.analysis.study_plots import draw_ratings, render
from tribes_jax.errors import InputError
from tribes_jax.files import read_json
from tribes_jax.jobs.study import STUDY_VERSION
from tribes_jax.runs.folder import CONFIG, split_name
from tribes_jax.terminal import random_mark

STUDY = "cross-play.json"


def is_study(name: str) -> bool:
    folder = split_name(name)[0]
    return bool(name.strip()) and os.path.isfile(folder / STUDY) and not any(folder.glob(f"**/{CONFIG}"))  # noqa: PTH113


def draw_studies(folders: Sequence[Path], notes: list[str]) -> dict[str, tuple[str, Plot]]:
    """By its folder, the file name and the plot of each study in `folders` or directly below them."""
    paths = {
        path.resolve(): path
        for own in folders
        for path in sorted([*own.glob(STUDY), *own.glob(f"*/{STUDY}")])
    }
    drawn: dict[str, tuple[str, Plot]] = {}
    for path in paths.values():
        result = read_json(path, STUDY_VERSION)
        if "ratings" not in result:
            notes.append(f"{path} has no ratings. Its plot is beside it.")
            continue
        try:
            title = f"Cross-play in {result['env']['name']}, {result['episodes']} episodes"
            png = render(draw_ratings, result, title + random_mark(result["random_weights"]))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} is damaged. Run the study again, or remove it.") from None
        drawn[str(path.parent)] = (
            f"ratings-{len(drawn) + 1}.png",
            Plot(png, f"{title}: win matrix and ratings"),
        )
    return drawn
