"""A report as one HTML page with its plots embedded, and the CSV tables that go beside it."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from tribes_jax.analysis.report.curves import Group, ReportedRun, Section, Source, flat_scores
from tribes_jax.analysis.report.panels import COLOURS
from tribes_jax.analysis.report.plots import Plot
from tribes_jax.analysis.seeds import RESAMPLES
from tribes_jax.runs.records import ALL, RETAINED
from tribes_jax.runs.tables import column_name, csv_file

Row = dict[str, Any]


def tables(sections: Sequence[Section]) -> dict[str, bytes]:
    """Each file's contents by name. A table with no rows is left out."""
    makers = {
        "runs.csv": _runs,
        "held-out.csv": lambda section: _by_update(section, "held_out"),
        "training.csv": lambda section: _by_update(section, "training"),
        "behaviour.csv": _behaviour,
        "groups.csv": _groups,
        "comparisons.csv": _comparisons,
        "forks.csv": lambda section: iter(section.paired),
        "scripted.csv": _scripted,
    }
    files = {}
    for name, make in makers.items():
        # Two passes, since the rows of a long sweep would not fit in memory as dicts.
        header = list(dict.fromkeys(key for section in sections for row in make(section) for key in row))
        if header:
            rows = ({"world": section.title} | row for section in sections for row in make(section))
            files[name] = csv_file(["world", *header], rows)
    return files


def run_row(section: Section, group: Group, run: ReportedRun) -> Row:
    score = run.evaluation.get("metrics", {}).get(section.metric, {})
    return {
        "group": group.label,
        "run": run.name,
        "seed": run.seed,
        "update": run.update,
        "target": run.target,
        "finished": run.finished,
        "counted": run in section.counted,
        "random_weights": run.random_weights,
        "seconds": float(run.training.known("seconds")[1].sum()),
        "decisions": int(run.training.known("decisions")[1].sum()),
        "metric": section.metric,
        "evaluated_at": run.evaluation.get("update"),
        "episodes": run.evaluation.get("episodes"),
        **{end: score.get(end) for end in ("mean", "low", "high")},
    }


def _runs(section: Section) -> Iterator[Row]:
    for group in section.groups:
        settings = {f"setting/{name}": text for name, text in group.settings.items()}
        yield from (run_row(section, group, run) | settings for run in group.runs)


def _by_update(section: Section, source: Source) -> Iterator[Row]:
    for group in section.groups:
        for run in group.runs:
            updates, columns = getattr(run, source)
            start = {"group": group.label, "run": run.name, "seed": run.seed}
            start["random_weights"] = run.random_weights
            names = ["update", *(column_name(name, ("world", *start)) for name in columns)]
            rows = zip(*(column.tolist() for column in (updates, *columns.values())), strict=True)
            yield from (start | dict(zip(names, values, strict=True)) for values in rows)


def _behaviour(section: Section) -> Iterator[Row]:
    for row in _by_update(section, "behaviour"):
        start = {name: row[name] for name in ("group", "run", "seed", "random_weights")}
        start["step"] = row["update"]
        for population in (ALL, RETAINED):
            own = (name for name in row if name.startswith(f"{population}/"))
            yield start | {"population": population} | {name.partition("/")[2]: row[name] for name in own}


def _groups(section: Section) -> Iterator[Row]:
    for group in section.groups:
        for name in (section.metric, *(f"{team}/{section.metric}" for team in section.teams)):
            if curve := group.curve("held_out", name):
                for update, (value, low, high) in zip(curve.updates.tolist(), curve.estimates(), strict=True):
                    yield {
                        "group": group.label,
                        "metric": name,
                        "update": update,
                        "seeds": len(curve.runs),
                        "finished": curve.finished,
                        "random_weights": curve.runs[0].random_weights,
                        "iqm": value,
                        "low": low,
                        "high": high,
                    }


def _comparisons(section: Section) -> Iterator[Row]:
    for item in section.comparisons:
        row: Row = {"metric": section.metric}
        for side, group, update, count in zip("ab", item[:2], item.updates, item.seeds, strict=True):
            row |= {f"group_{side}": group.label, f"update_{side}": update, f"seeds_{side}": count}
        for name, (value, low, high) in (("difference", item.difference), ("improvement", item.improvement)):
            row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        marked = item.first.runs[0].random_weights or item.second.runs[0].random_weights
        yield row | {"p_value": item.p_value, "random_weights": marked}


def _scripted(section: Section) -> Iterator[Row]:
    for player, result in section.scripted.items():
        for name, score in flat_scores(result).items():
            row = {"player": player, "metric": name, "episodes": result["episodes"]}
            yield row | {end: score[end] for end in ("mean", "low", "high")}


def page(
    sections: Sequence[Section],
    plots: Sequence[Mapping[str, tuple[str, Plot]]],
    tables: Sequence[str],
    notes: Sequence[str],
    created: str,
    studies: Mapping[str, tuple[str, Plot]],
) -> bytes:
    """`plots` has each section's file name and plot of each kind, and `studies` those of each folder."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    text = environment.from_string(template).render(
        parts=list(zip(sections, plots, strict=True)),
        tables=tables,
        notes=notes,
        studies=studies,
        created=created,
        colours=COLOURS,
        resamples=RESAMPLES,
        run_row=run_row,
    )
    return text.encode(errors="backslashreplace")
