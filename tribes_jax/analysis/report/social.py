"""A report's plots of what each team does, and of what its messages mean."""

from collections.abc import Mapping
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from tribes_jax.analysis.report import panels
from tribes_jax.analysis.report.curves import SHARE_ENDING, Section
from tribes_jax.analysis.report.panels import COLOURS, framed, legend_of, panel

MOST_DICTIONARIES = 6  # runs
SECRET_COLOURS = (COLOURS[1], COLOURS[0], *COLOURS[2:])  # red and then blue, as Tribes orders them


def actions(section: Section) -> Figure | None:
    columns = dict.fromkeys(name for run in section.runs for name in run.held_out.columns)
    start, scores = f"{next(iter(section.teams), '')}/", set(section.runs[0].evaluation.get("metrics", {}))
    own = (name.removeprefix(start) for name in columns if name.startswith(start))
    names = [name for name in own if name.endswith(SHARE_ENDING) and name not in scores]
    if not names:
        return None
    what = f"Shares of the held-out decisions, with or without effect. {section.averaging}"
    legend = legend_of(section, ["held_out"], start + names[0])
    figure = framed(section.heading("What each team does"), what, 0.6 + 1.25 * len(names), legend)
    labels = [name.removesuffix(SHARE_ENDING) for name in names]
    grid = panels.labelled_grid(figure, labels, list(section.teams.values()), sharey="row")
    for (name, team), axes in zip(product(names, section.teams), grid.flat, strict=True):
        panel(axes, section, "held_out", f"{team}/{name}", weight=0.75, players=False)
    for axes in grid[:, 0]:
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0 if axes.get_ylim()[1] > 0.1 else 1))
    return figure


def dictionary(section: Section) -> Figure | None:
    """A row for each run, since each seed has a code of its own. The groups take turns."""
    known = [[run for run in group.runs if run.dictionaries] for group in section.drawn]
    places = sorted((place, n) for n, runs in enumerate(known) for place in range(len(runs)))
    runs = [known[n][place] for place, n in sorted(places[:MOST_DICTIONARIES], key=lambda pair: pair[::-1])]
    if not (runs and section.teams):
        return None
    secrets = list(next(iter(next(iter(runs[0].dictionaries.values())).values())))
    what = "Shares of the decisions at the last evaluation. A bar of one colour is a message with a meaning."
    what += f" {len(runs)} of {len(places)} runs." if len(places) > len(runs) else ""
    legend = [
        Line2D([], [], color=colour, linewidth=8, solid_capstyle="butt", label=panels.wrap(secret, 40))
        for secret, colour in zip(secrets, SECRET_COLOURS, strict=False)
    ]
    figure = framed(section.heading("Each team's dictionary"), what, 0.5 + 1.7 * len(runs), legend)
    grid = figure.subplots(len(runs), len(section.teams), sharex=True, sharey=True, squeeze=False)
    for (run, team), axes in zip(product(runs, section.teams), grid.flat, strict=True):
        _bars(axes, run.dictionaries.get(team, {}))
    for axes, caption in zip(grid[0], section.teams.values(), strict=True):
        axes.set_title(caption)
    for axes, run in zip(grid[:, 0], runs, strict=True):
        axes.set_ylabel(panels.wrap(run.name[-40:], 20))
    grid[0, 0].invert_yaxis()
    grid[0, 0].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _bars(axes: Axes, counts: Mapping[str, Mapping[str, int]]) -> None:
    shares = np.array([list(row.values()) for row in counts.values()], float)  # [options, secrets]
    shares /= max(shares.sum(), 1)
    for number, column in enumerate(shares.T):
        colour = SECRET_COLOURS[number % len(SECRET_COLOURS)]
        axes.barh(range(len(shares)), column, 0.75, shares[:, :number].sum(axis=1), color=colour)
    axes.set_yticks(range(len(shares)), [panels.wrap(option, 16) for option in counts], fontsize=8)
    axes.tick_params(axis="y", length=0)
