"""A plot for each study, drawn from what its JSON file holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tribes_jax.analysis.study_plots import Result, short

MARKERS = "osD^vP*X"


def draw_generalisation(figure: Figure, result: Result) -> None:
    rows = _where(result["worlds"], faction="all")
    worlds, players = _distinct(rows, "world"), _distinct(rows, "player")
    figure.set_size_inches(9, 1.8 + len(worlds) * max(0.5, 0.08 * len(players)))
    axes = figure.subplots()
    _dots(axes, worlds, {name: _column(_where(rows, player=name), "lifetime") for name in players})
    axes.set(xlabel="lifetime", xlim=(0, 1.02))
    _legend(figure, axes)


def draw_cross_play(figure: Figure, result: Result) -> None:
    names = _distinct(result["pairs"], "player")
    table = np.array([row["lifetime"]["mean"] for row in result["pairs"]]).reshape(len(names), -1)
    figure.set_size_inches(4.5 + 0.7 * len(names), 3.5 + 0.6 * len(names))
    axes = figure.subplots()
    image = axes.imshow(table, cmap="Blues")
    for (row, column), value in np.ndenumerate(table):
        colour = "white" if value > table.min() + 0.6 * np.ptp(table) else "black"
        axes.text(column, row, f"{value:.3f}", ha="center", va="center", color=colour)
    labels = [short(name) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=30, ha="right")
    axes.set_yticks(range(len(names)), labels)
    axes.set(xlabel="partner", ylabel="player")
    figure.colorbar(image, label="lifetime of the player's factions")


def draw_schelling(figure: Figure, result: Result) -> None:
    figure.set_size_inches(6.5, 4.5)
    axes, rows = figure.subplots(), result["payoffs"]
    counts = _column(rows, "other_cooperators")
    for side, name, marker in zip(("cooperator", "defector"), result["players"], MARKERS, strict=False):
        means, errors = _bars(_column(rows, side))
        axes.errorbar(counts, means, errors, marker=marker, capsize=3, label=f"{side}: {short(name)}")
    axes.set(xlabel="other factions that cooperate", ylabel="lifetime of a faction", xticks=counts)
    axes.legend()


def draw_cooperation(figure: Figure, result: Result) -> None:
    behaviours, players = (_distinct(result["rates"], key) for key in ("behaviour", "player"))
    figure.set_size_inches(2.8 * len(behaviours), 3.6 + 0.1 * len(players))
    panels = figure.subplots(1, len(behaviours))
    for behaviour, axes in zip(behaviours, panels, strict=True):
        for number, name in enumerate(players):
            rows = _where(result["rates"], behaviour=behaviour, player=name)
            style: dict[str, Any] = {"color": f"C{number}", "label": short(name)}
            if rows[0]["w"] is None:  # a scripted player has no weight, and is one level for all factions
                chances = sum(_column(rows, "opportunities"))
                taken = sum(row["opportunities"] * (row["rate"]["mean"] or 0) for row in rows)
                axes.plot([0, 1], [taken / chances if chances else np.nan] * 2, linestyle="--", **style)
            else:
                rows.sort(key=lambda row: row["w"])
                means, errors = _bars(_column(rows, "rate"))
                axes.errorbar(_column(rows, "w"), means, errors, marker="o", capsize=3, **style)
        axes.set(title=behaviour.replace("_", " "), xlabel="w: weight of individual reward", xlim=(0, 1))
    panels[0].set_ylabel("share of opportunities")
    _legend(figure, panels[0])


def draw_language(figure: Figure, result: Result) -> None:
    figure.set_size_inches(14, 4.8)
    changes, signalling, listening = figure.subplots(1, 3, width_ratios=(4, 3, 3))
    rows = [row for row in result["interventions"] if row["intervention"] != "intact"]
    by_faction = {name: _column(_where(rows, faction=name), "change") for name in _distinct(rows, "faction")}
    _dots(changes, [name.replace("_", " ") for name in _distinct(rows, "intervention")], by_faction)
    changes.axvline(0, color="grey", linewidth=1)
    changes.set(title="Change in lifetime")
    changes.legend(fontsize="small")

    rows = _where(result["information"], channel="said")
    factions = _column(rows, "faction")
    signalling.barh(factions, _column(rows, "nats"), height=0.5, label="measured")
    chance = np.array(_column(rows, "shuffled_high"), float)
    signalling.plot(chance, factions, "k|", markersize=40, label="95th percentile of shuffles")
    signalling.set(title="Information on the toxic colour", xlabel="nats", ylim=(len(factions), -0.5))
    signalling.legend(fontsize="small", markerscale=0.25, loc="lower right")

    rows = _where(result["influence"], question="act")
    speakers = _distinct(rows, "speakers")
    _dots(listening, factions, {name: _column(_where(rows, speakers=name), "as_heard") for name in speakers})
    listening.set(title="Causal influence on the listener's act", xlabel="nats")
    listening.legend(fontsize="small")
    for axes in (changes, signalling, listening):
        axes.xaxis.set_major_locator(MaxNLocator(5))


def _dots(axes: Axes, labels: Sequence[str], series: Mapping[str, list]) -> None:
    """A row for each label, and in it a dot with its interval for each series."""
    for number, (name, intervals) in enumerate(series.items()):
        means, errors = _bars(intervals)
        places = np.arange(len(labels)) + 0.7 * ((number + 0.5) / len(series) - 0.5)
        marker = MARKERS[number % len(MARKERS)]
        axes.errorbar(means, places, xerr=errors, fmt=marker, ms=4, label=short(name))
    for row in range(0, len(labels), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def _bars(intervals: Sequence[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """The means, and [2, n] how far the intervals reach below and above them."""
    mean, low, high = (np.array(_column(intervals, end), float) for end in ("mean", "low", "high"))
    return mean, np.nan_to_num([mean - low, high - mean])


def _legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)


def _where(rows: Iterable[Mapping[str, Any]], **wanted: Any) -> list[Mapping[str, Any]]:
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def _column(rows: Iterable[Mapping[str, Any]], key: str) -> list[Any]:
    return [row[key] for row in rows]


def _distinct(rows: Iterable[Mapping[str, Any]], key: str) -> list[Any]:
    return list(dict.fromkeys(_column(rows, key)))
