"""What the plots of all studies share, and that of cross-play between competing players."""

from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from tribes_jax.analysis.png import to_png
from tribes_jax.terminal import one_line

Result = Mapping[str, Any]  # what a study's JSON file holds
Draw = Callable[[Figure, Result], None]


def render(draw: Draw, result: Result, title: str) -> bytes:
    with matplotlib.rc_context({"text.parse_math": False}):  # a run's name is text even if it holds $
        figure = Figure(layout="constrained")
        figure.suptitle(title)
        draw(figure, result)
        return to_png(figure, dpi=120)


def draw_ratings(figure: Figure, result: Result) -> None:
    """The win matrix and the ratings, best player first."""
    ranked = sorted(result["ratings"], key=lambda row: -row["elo"]["mean"])
    names, rates = (
        [row["player"] for row in ranked],
        {(own["player"], own["opponent"]): own for own in result["pairs"]},
    )
    table = np.array([[rates[row, column]["win_rate"]["mean"] for column in names] for row in names])
    figure.set_size_inches(8 + 0.45 * len(names), 3.2 + 0.45 * len(names))
    matrix, ratings = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    matrix.imshow(table, cmap="RdBu", vmin=0, vmax=1, aspect="auto")
    for (row, column), rate in np.ndenumerate(table):
        colour = "white" if abs(rate - 0.5) > 0.3 else "black"
        matrix.text(column, row, f"{rate:.2f}", ha="center", va="center", color=colour)
    labels = list(map(short, names))
    matrix.set_xticks(range(len(names)), labels, rotation=30, ha="right")
    matrix.set_yticks(range(len(names)), labels)
    matrix.set(xlabel="opponent", title="Win rate, with a draw as half")
    for row, own in enumerate(row["elo"] for row in ranked):
        ratings.plot(own["mean"], row, "o", color="C0")
        ratings.plot([own["low"], own["high"]], [row, row], color="C0")
    ratings.set(title="Elo rating, with its 95% interval")


def short(name: str) -> str:
    """The end of a long path. The space keeps a name that starts with _ in the legend."""
    name = one_line(name)
    return " " * name.startswith("_") + (name if len(name) <= 32 else "…" + name[-31:])
