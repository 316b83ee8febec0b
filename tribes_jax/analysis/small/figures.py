"""A report's figures for runs of the small learners, from each run's last evaluation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from tribes_jax.files import read_json
from tribes_jax.runs.folder import evaluations

TITLES = {
    "success_last_window": "Success, last window",
    "held_out_success": "Held out, greedy",
    "transfer_success": "Transfer, greedy",
    "stability": "Stability",
}
_COLOURS = colormaps["tab10"]


def figures(runs: Mapping[str, Path]) -> list[tuple[str, str, Figure]]:
    """A file stem, a caption and a figure for each run that has been evaluated after some training."""
    found = []
    for number, (name, folder) in enumerate(runs.items(), 1):
        paths = evaluations(folder)
        if max(paths, default=0) and (result := read_json(paths[max(paths)])).get("conditions"):
            caption = (
                f"{name}: success while training, and each condition after {result['trained_episodes']} "
                f"episodes. Bands and bars are 95% intervals over {result['seeds']:,} seeds."
            )
            found.append((f"conditions-{number}", caption, _figure(result)))
    return found


def _figure(result: Mapping[str, Any]) -> Figure:
    names, metrics = list(result["conditions"]), result["metrics"]
    measures = [measure for measure in TITLES if any(f"{name}/{measure}" in metrics for name in names)]
    rows = 0.8 + 0.25 * len(names)
    figure = Figure(figsize=(10, 3.5 + rows), layout="constrained")
    upper, lower = figure.subfigures(2, 1, squeeze=False, height_ratios=(3.5, rows))[:, 0]
    curves, panels = upper.subplots(), lower.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for place, name in enumerate(names):
        colour, points = _COLOURS(place % _COLOURS.N), result["conditions"][name]["success_curve"]
        episodes = [point["episode"] for point in points]
        curves.plot(episodes, [point["mean"] for point in points], color=colour)
        curves.fill_between(
            episodes,
            *([_edge(point, side) for point in points] for side in ("low", "high")),
            color=colour,
            alpha=0.2,
            linewidth=0,
        )
        for panel, measure in zip(panels, measures, strict=True):
            if score := metrics.get(f"{name}/{measure}"):
                panel.plot([_edge(score, "low"), _edge(score, "high")], [place, place], color=colour)
                panel.plot(score["mean"], place, "o", color=colour, markersize=4, clip_on=False)
    curves.set(xlabel="Episode", ylabel="Success, with exploration", ylim=(0, 1))
    upper.legend(curves.lines, names, loc="outside right upper", frameon=False, fontsize="small")
    for panel, measure in zip(panels, measures, strict=True):
        panel.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5), xlabel=TITLES[measure])
        panel.grid(alpha=0.3)
    panels[0].set_yticks(range(len(names)), names, fontsize="small")
    return figure


def _edge(score: Mapping[str, Any], side: str) -> float:
    return score["mean"] if score[side] is None else score[side]
