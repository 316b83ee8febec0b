"""A report's pictures, as PNG."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from scipy.optimize import isotonic_regression

from tribes_jax.analysis.curves import Curve, Group, Section, Source
from tribes_jax.analysis.seeds import iqm

# After Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#333333")
_MARKERS = "osD^vPXh"
_INK, _GREY, _RULE = "#1c2430", "#66707d", "#a9b1bc"
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.parse_math": False,  # labels hold users' text
    "text.color": _INK,
    "axes.labelcolor": _GREY,
    "axes.edgecolor": _RULE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,
    "xtick.color": _RULE,
    "ytick.color": _RULE,
    "xtick.labelcolor": _GREY,
    "ytick.labelcolor": _GREY,
    "legend.frameon": False,
    "lines.solid_capstyle": "round",
}
_WIDTH = 9.0  # inches
_MOST_POINTS = 200  # of a training curve; a longer one is averaged in blocks
_TRAINING = ("reward", "entropy", "loss", "kl", "clipped", "grad_norm", "lr", "decisions_per_s")
_SOURCES: dict[Source, str] = {"held_out": "held-out", "training": "training"}


class Picture(NamedTuple):
    png: bytes
    description: str


def draw(section: Section, mark: str = "") -> dict[str, Picture]:
    """The pictures that this section has numbers for, by name. `mark` is added to each title."""
    pictures = {}
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, plot in (("curve", _main), ("scores", _scores), ("teams", _teams), ("training", _training)):
            if figure := plot(section, mark):
                buffer = io.BytesIO()
                figure.savefig(buffer, format="png", dpi=180)
                pictures[name] = Picture(buffer.getvalue(), str(figure.get_label()))
    return pictures


def _main(section: Section, mark: str) -> Figure | None:
    metric, sources = section.metric, _sources(section, section.metric)
    if not sources:
        return None
    source = sources[0]
    curves = [curve for group in section.drawn if (curve := group.curve(source, metric))]
    counts = sorted({len(curve.runs) for curve in curves})
    what = "One training seed, so no interval."
    if counts != [1]:
        number = f"{counts[0]} to {counts[-1]}" if counts[1:] else counts[0]
        # Up to three seeds, nothing is trimmed and the bootstrap interval is the range.
        few = counts[-1] <= 3
        middle, band = (
            ("Mean", "their range") if few else ("Interquartile mean", "its 95% bootstrap interval")
        )
        what = f"{middle} of {number} training seeds" + (f", with {band}." if source == "held_out" else ".")
    if section.scripted:
        episodes = next(iter(section.scripted.values()))["episodes"]
        what += f" Dashed: scripted players, on {episodes:,} held-out worlds."
    title = f"Held-out {metric}" if source == "held_out" else f"{_capital(metric)} in the training episodes"
    figure = _figure(f"{title} · {section.title}{mark}", what, 4.2, _key(section, [source], metric))
    axes = figure.subplots()
    _panel(axes, section, source, metric, weight=1.5)
    axes.set(xlabel="updates", ylabel=metric)
    _name_players(axes, section.ladder(metric), values=True)
    return figure


def _scores(section: Section, mark: str) -> Figure | None:
    scores = section.scores[: len(section.drawn)]
    if len(scores) < 2:
        return None
    what = "Interquartile mean, with its 95% bootstrap interval over training seeds. Each dot is a seed."
    labels = [
        _wrap(score.group.label, 40)
        + f"\nupdate {score.update:,}{'' if score.curve.finished else ', unfinished'}"
        for score in scores
    ]
    height = 0.6 + len(scores) * (0.2 + 0.17 * max(label.count("\n") + 1 for label in labels))
    figure = _figure(f"Last held-out {section.metric} · {section.title}{mark}", what, height)
    axes = figure.subplots()
    for row, (score, colour) in enumerate(zip(scores, COLOURS, strict=False)):
        value, low, high = score.estimate
        if low is not None and high is not None:
            axes.barh(row, high - low, 0.5, low, color=colour, alpha=0.22, linewidth=0)
        axes.vlines(value, row - 0.25, row + 0.25, color=colour, linewidth=2.5)
        each = score.curve.values[:, -1]
        axes.plot(each, np.full(len(each), row), "o", color=colour, markersize=5, markeredgecolor="white")
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(scores)), labels, color=_INK, fontsize=9)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x", color="#eceff3")
    axes.set(ylim=(len(scores) - 0.5, -0.5), xlabel=section.metric, axisbelow=True)
    return figure


def _teams(section: Section, mark: str) -> Figure | None:
    columns = {f"{team}/{section.metric}": caption for team, caption in section.teams.items()}
    first = next(iter(columns), "")
    if len(columns) < 2 or not (sources := _sources(section, first)):
        return None
    what = "Interquartile means over training seeds."
    what += " Dashed: each scripted player, in all the seats." if section.scripted else ""
    title = f"{_capital(section.metric)} of each team · {section.title}{mark}"
    figure = _figure(title, what, 0.3 + 2.4 * len(sources), _key(section, sources, first))
    grid = figure.subplots(len(sources), len(columns), sharex=True, sharey=True, squeeze=False)
    for source, row in zip(sources, grid, strict=True):
        for axes, column in zip(row, columns, strict=True):
            _panel(axes, section, source, column)
        row[0].set_ylabel(f"{_SOURCES[source]} {section.metric}")
    for top, bottom, caption in zip(grid[0], grid[-1], columns.values(), strict=True):
        top.set_title(caption)
        bottom.set_xlabel("updates")
    for row in grid:
        _name_players(row[-1], section.ladder(list(columns)[-1]), values=False)
    return figure


def _training(section: Section, mark: str) -> Figure | None:
    wanted = dict.fromkeys((section.metric, *_TRAINING))
    names = [name for name in wanted if "training" in _sources(section, name)]
    if not names:
        return None
    rows = -(-len(names) // 3)
    what = "In the training episodes. Interquartile means over training seeds."
    key = _key(section, ["training"], names[0])
    figure = _figure(f"Training · {section.title}{mark}", what, 0.3 + 1.9 * rows, key)
    for number, name in enumerate(names):
        axes = figure.add_subplot(rows, 3, number + 1)
        _panel(axes, section, "training", name, players=False)
        axes.set(title=name, xlabel="updates" if number >= len(names) - 3 else "")
    return figure


def _sources(section: Section, name: str) -> list[Source]:
    return [source for source in _SOURCES if any(group.curve(source, name) for group in section.drawn)]


def _panel(
    axes: Axes, section: Section, source: Source, name: str, *, weight: float = 1, players: bool = True
) -> None:
    for value in section.ladder(name).values() if players else ():
        axes.axhline(value, color=_RULE, linewidth=0.6 * weight, dashes=(4, 3), zorder=1)
    for number, group in enumerate(section.drawn):
        if curve := group.curve(source, name):
            seed_lines = len(curve.runs) > 1 and len(section.drawn) <= 2
            _draw_runs(axes, group, curve, source, name, COLOURS[number], seed_lines)
            _draw_group(axes, curve, source, number, weight)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_xlim(0, 1.015 * max(1, *(run.update for group in section.drawn for run in group.runs)))
    if not (players and section.scripted):
        axes.grid(axis="y", color="#eceff3")


def _draw_runs(
    axes: Axes, group: Group, curve: Curve, source: Source, name: str, colour: str, seed_lines: bool
) -> None:
    """A run that the curve leaves out, or cuts short, is dotted."""
    for run in group.runs:
        updates, values = getattr(run, source).known(name)
        beyond = run not in curve.runs or updates[-1] > curve.updates[-1]
        updates, values = _thinned(updates, values, source)
        if beyond:
            axes.plot(updates, values, ":", color=colour, linewidth=1.1)
        elif seed_lines:
            axes.plot(updates, values, color=colour, linewidth=0.7, alpha=0.35)


def _draw_group(axes: Axes, curve: Curve, source: Source, number: int, weight: float) -> None:
    colour = COLOURS[number]
    if source == "held_out" and len(curve.runs) > 1:
        _, low, high = np.array(curve.estimates()).T
        axes.fill_between(curve.updates, low, high, color=colour, alpha=0.14, linewidth=0)
    updates, values = _thinned(curve.updates, iqm(curve.values), source)
    marked = len(updates) <= (30 if source == "held_out" else 1)
    axes.plot(
        updates,
        values,
        color=colour,
        linewidth=1.5 * weight,
        marker=_MARKERS[number] if marked else "",
        markersize=4 * weight,
        markeredgecolor="white",
        markeredgewidth=0.6 * weight,
        clip_on=False,
        zorder=4 - number / 10,
    )


def _thinned(updates: np.ndarray, values: np.ndarray, source: Source) -> tuple[np.ndarray, np.ndarray]:
    if source == "held_out" or len(updates) <= _MOST_POINTS:
        return updates, values
    x, y = (
        np.array([part.mean() for part in np.array_split(row, _MOST_POINTS)]) for row in (updates, values)
    )
    return x, y


def _name_players(axes: Axes, ladder: dict[str, float], *, values: bool) -> None:
    """Names in the right margin, moved apart where lines are close."""
    bottom, top = axes.get_ylim()
    heights = [(value - bottom) / (top - bottom) for value in ladder.values()]
    places = spread(heights, gap=0.048 if values else 0.068)
    for (player, value), height, place in zip(ladder.items(), heights, places, strict=True):
        number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
        axes.annotate(
            f"{player}  {number}" if values else player,
            (1, height),
            (1.025 if values else 1.09, place),
            xycoords="axes fraction",
            va="center",
            color=_GREY,
            fontsize=9.5 if values else 8,
            arrowprops={"arrowstyle": "-", "color": _RULE, "lw": 0.6, "relpos": (0, 0.5), "shrinkB": 0},
            annotation_clip=False,
        )


def spread(heights: Sequence[float], gap: float) -> list[float]:
    """The places from 0 to 1 that are nearest to `heights`, which fall, and at least `gap` apart."""
    if not heights:
        return []
    steps = gap * np.arange(len(heights))
    level = isotonic_regression(np.array(heights) + steps, increasing=False).x
    return list(np.clip(level, min(1, steps[-1]), 1) - steps)


def _key(section: Section, sources: Sequence[Source], name: str) -> list[Line2D]:
    key, dotted = [], False
    for number, group in enumerate(section.drawn):
        curves = [curve for source in sources if (curve := group.curve(source, name))]
        if curves:
            label = _wrap(group.label + ("" if curves[0].finished else " (unfinished)"), 100)
            marker = _MARKERS[number] if "held_out" in sources else ""
            style: dict[str, Any] = {"marker": marker, "markeredgecolor": "white", "linewidth": 2.2}
            key.append(Line2D([], [], color=COLOURS[number], label=label, **style))
            dotted |= len(group.runs) > 1 and not all(run.finished for run in group.runs)
    if dotted:
        key.append(Line2D([], [], color=_GREY, linestyle=":", label="an unfinished run"))
    # A lone finished group needs no key.
    return key if len(section.groups) > 1 or not all(run.finished for run in section.runs) else []


def _figure(title: str, subtitle: str, height: float, key: Sequence[Line2D] = ()) -> Figure:
    """`height` is that of the plots. The heading above and the key below get the inches that they need."""
    heading = _wrap(title, 76)
    longest = max((len(str(line.get_label())) for line in key), default=1)
    across = max(1, min(4, 105 // (longest + 7)))
    lines = -(-sum(str(line.get_label()).count("\n") + 1 for line in key) // across)
    above, below = 0.7 + 0.24 * heading.count("\n"), 0.08 + 0.22 * lines
    total = above + height + below
    figure = Figure(figsize=(_WIDTH, total), layout="constrained")
    figure.set_label(f"{title}. {subtitle}")
    figure.set_layout_engine("constrained", rect=(0.015, below / total, 0.97, height / total))
    figure.text(0.02, 1 - 0.16 / total, heading, va="top", fontsize=13, fontweight="bold")
    figure.text(0.02, 1 - (above - 0.25) / total, subtitle, va="top", fontsize=9, color=_GREY)
    if key:
        figure.legend(handles=list(key), loc="lower center", ncols=across, fontsize=9, borderaxespad=0.4)
    return figure


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=3, placeholder=" …", break_on_hyphens=False)


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
