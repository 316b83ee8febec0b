"""A report's plots, as PNG."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tribes_jax.analysis.png import to_png
from tribes_jax.analysis.report import panels, social
from tribes_jax.analysis.report.curves import Curve, ForkPoint, Section, Source
from tribes_jax.analysis.report.panels import COLOURS, SOURCES, capital, framed, legend_of, panel, sources_of
from tribes_jax.envs.spec import reward_functions
from tribes_jax.runs.records import ALL, RETAINED

_TRAINING = (
    *("reward", "entropy", "loss", "echo_loss", "kl", "sampled_kl", "update_kl", "base_kl"),
    *("clipped", "intrinsic_reward", "grad_norm", "lr", "decisions_per_s"),
)
_MOST_PANELS = 12
_BEHAVIOUR = {
    "reward_mean": "reward",
    "success_rate": "success",
    "turns_mean": "turns",
    "ran_out_of_turns_rate": "ran out of turns",
    "invalid_action_rate": "invalid commands",
    "adjacent_action_repeat_rate": "repeated commands",
    "completion_tokens_mean": "completion tokens",
    "rollouts": "episodes",
}
_POPULATIONS = {ALL: "All episodes", RETAINED: "Those that passed the filters"}


class Plot(NamedTuple):
    png: bytes
    description: str


def draw(section: Section) -> dict[str, Plot]:
    """The plots that this section has data for, by name."""
    plots = {"curve": _main, "scores": _scores, "forks": _forks, "held-out": _held_out, "teams": _teams}
    plots |= {"training": _training, "rewards": _rewards, "behaviour": _behaviour}
    plots |= {"actions": social.actions, "dictionary": social.dictionary}
    return render(lambda: ((name, figure) for name, plot in plots.items() if (figure := plot(section))))


def render(figures: Callable[[], Iterable[tuple[str, Figure]]]) -> dict[str, Plot]:
    """The figures are made in the report's style. Each one's label describes it."""
    with matplotlib.style.context(["default", panels.STYLE]):
        return {name: Plot(to_png(figure, dpi=180), str(figure.get_label())) for name, figure in figures()}


def _main(section: Section) -> Figure | None:
    metric, sources = section.metric, sources_of(section, section.metric)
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
        what += f" Dashed: scripted players, on {episodes:,} held-out episodes."
    title = f"Held-out {metric}" if source == "held_out" else f"{capital(metric)} in the training episodes"
    figure = framed(section.heading(title), what, 4.2, legend_of(section, [source], metric))
    axes = figure.subplots()
    panel(axes, section, source, metric, weight=1.5)
    axes.set(xlabel="updates", ylabel=metric)
    panels.label_baselines(axes, section.baselines(metric), values=True)
    return figure


def _scores(section: Section) -> Figure | None:
    scores = section.scores[: len(section.drawn)]
    if len(scores) < 2:
        return None
    what = "Interquartile mean, with its 95% bootstrap interval over training seeds. Each dot is a seed."
    what = what if section.has_seeds else "One training seed each, so no intervals."
    labels = [
        panels.wrap(score.group.label, 40)
        + f"\nupdate {score.update:,}{'' if score.curve.finished else ', unfinished'}"
        for score in scores
    ]
    height = 0.6 + len(scores) * (0.2 + 0.17 * max(label.count("\n") + 1 for label in labels))
    figure = framed(section.heading(f"Last held-out {section.metric}"), what, height)
    axes = figure.subplots()
    for row, (score, colour) in enumerate(zip(scores, COLOURS, strict=False)):
        value, low, high = score.estimate
        if low is not None and high is not None:
            axes.barh(row, high - low, 0.5, low, color=colour, alpha=0.22, linewidth=0)
        axes.vlines(value, row - 0.25, row + 0.25, color=colour, linewidth=2.5)
        each = score.curve.values[:, -1]
        axes.plot(each, np.full(len(each), row), "o", color=colour, markersize=5, markeredgecolor="white")
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(scores)), labels, color=panels.INK, fontsize=9)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x", color=panels.GRID)
    axes.set(ylim=(len(scores) - 0.5, -0.5), xlabel=section.metric, axisbelow=True)
    return figure


def _teams(section: Section) -> Figure | None:
    columns = {f"{team}/{section.metric}": caption for team, caption in section.teams.items()}
    first = next(iter(columns), "")
    if len(columns) < 2 or not (sources := sources_of(section, first)):
        return None
    what = section.averaging
    what += " Dashed: each scripted player, playing every team." if section.scripted else ""
    title = section.heading(f"{capital(section.metric)} of each team")
    figure = framed(title, what, 0.3 + 2.4 * len(sources), legend_of(section, sources, first))
    labels = [f"{SOURCES[source]} {section.metric}" for source in sources]
    grid = panels.labelled_grid(figure, labels, list(columns.values()), sharey=True)
    for (source, column), axes in zip(product(sources, columns), grid.flat, strict=True):
        panel(axes, section, source, column)
    for row in grid:
        panels.label_baselines(row[-1], section.baselines(list(columns)[-1]), values=False)
    return figure


def _held_out(section: Section) -> Figure | None:
    """With several teams, their plot replaces this one."""
    names = dict.fromkeys(name for run in section.runs for name in run.evaluation.get("metrics", {}))
    if len(names) < 2 or len(section.teams) > 1:
        return None
    return _grid(section, "held_out", list(names), "Held-out scores")


def _training(section: Section) -> Figure | None:
    def in_use(name: str) -> bool:
        return any(run.training.known(name)[1].any() for run in section.runs)

    names = dict.fromkeys((section.metric, *filter(in_use, _TRAINING)))
    return _grid(section, "training", list(names), "Training")


def _rewards(section: Section) -> Figure | None:
    columns = dict.fromkeys(name for run in section.runs for name in run.training.columns)
    parts = [name for name in columns if name.startswith("reward/")]
    parts = reward_functions(columns) or parts
    return _grid(section, "training", parts, "Reward components") if len(parts) > 1 else None


def _grid(section: Section, source: Source, wanted: Sequence[str], title: str) -> Figure | None:
    names = [name for name in wanted if source in sources_of(section, name)][:_MOST_PANELS]
    if not names:
        return None
    across = 2 if len(names) in (2, 4) else 3
    height = 0.3 + 5.7 / across * -(-len(names) // across)
    what = f"In the {SOURCES[source]} episodes. {section.averaging}"
    figure = framed(section.heading(title), what, height, legend_of(section, [source], names[0]))
    for axes, name in zip(panels.wrapped_grid(figure, len(names), across), names, strict=True):
        panel(axes, section, source, name, players=False)
        axes.set_title(name)
    return figure


def _forks(section: Section) -> Figure | None:
    drawn, sources = section.drawn, sources_of(section, section.metric)
    fork_points = [
        item for item in section.fork_points if item.parent in drawn and set(item.forks) & set(drawn)
    ]
    if not (fork_points and sources):
        return None
    source, across = sources[0], min(2, len(fork_points))
    rows = -(-len(fork_points) // across)
    what = "A fork has its parent's weights up to the dotted line."
    if source == "held_out":
        what += " Bands: 95% intervals over seeds, or over tasks for a single parent."
    figure = framed(section.heading("Forks and their parents"), what, 0.3 + 2.9 * rows)
    for number, axes in enumerate(panels.wrapped_grid(figure, len(fork_points), across, sharey=True)):
        _draw_forks(axes, section, fork_points[number], source)
        axes.set_ylabel("" if number % across else f"{SOURCES[source]} {section.metric}")
    return figure


def _behaviour(section: Section) -> Figure | None:
    def is_known(name: str) -> bool:
        return any(run.behaviour.known(f"{ALL}/{name}")[1].any() for run in section.runs)

    names = list(filter(is_known, _BEHAVIOUR))
    if not names:
        return None
    what = f"The filters keep a biased sample, so judge progress on the left. {section.averaging}"
    legend = legend_of(section, ["behaviour"], f"{ALL}/{names[0]}")
    figure = framed(section.heading("Behaviour in training"), what, 0.5 + 1.45 * len(names), legend)
    labels = [panels.wrap(_BEHAVIOUR[name], 12) for name in names]
    grid = panels.labelled_grid(figure, labels, list(_POPULATIONS.values()), sharey="row")
    for (name, population), axes in zip(product(names, _POPULATIONS), grid.flat, strict=True):
        panel(axes, section, "behaviour", f"{population}/{name}", weight=0.75, players=False)
    return figure


def _draw_forks(axes: Axes, section: Section, point: ForkPoint, source: Source) -> None:
    for group in (point.parent, *point.forks):
        if group in section.drawn and (curve := group.curve(source, section.metric)):
            number = section.drawn.index(group)
            shown = curve.updates >= (0 if group is point.parent else point.update)
            curve = Curve(curve.runs, curve.updates[shown], curve.values[:, shown])
            panels.draw_group(axes, curve, source, number, 1)
            axes.lines[-1].set_label(panels.wrap(group.label, 40))
            if source == "held_out" and len(curve.runs) == 1 and group is point.parent:
                updates, low = curve.runs[0].bounds.known(f"{section.metric}/low")
                _, high = curve.runs[0].bounds.known(f"{section.metric}/high")
                axes.fill_between(updates, low, high, color=COLOURS[number], alpha=0.1, linewidth=0)
    axes.axvline(point.update, color=panels.RULE, linestyle=":", linewidth=1.2, zorder=1)
    axes.grid(axis="y", color=panels.GRID)
    axes.legend(fontsize=8.5)
    panels.format_update_axis(axes, section)
