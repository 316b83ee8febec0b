"""The report job: from run folders to a page, with its plots and tables beside it."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tribes_jax.analysis.report.curves import Section
from tribes_jax.analysis.report.page import page, tables
from tribes_jax.analysis.report.plots import draw, render
from tribes_jax.config.values import build
from tribes_jax.errors import InputError
from tribes_jax.files import now, read_json, writing
from tribes_jax.imports import untrusted_code
from tribes_jax.jobs.devices import start_devices
from tribes_jax.jobs.report.groups import by_world, make_section
from tribes_jax.jobs.report.runs import find_runs, first_few, read_runs
from tribes_jax.jobs.report.studies import draw_studies, is_study
from tribes_jax.methods import method_of
from tribes_jax.methods.seats import DEFAULT_EPISODES
from tribes_jax.outputs import (
    check_not_a_file,
    check_report_path,
    holds_data,
    write_json_output,
    write_output,
)
from tribes_jax.runs.folder import split_name
from tribes_jax.terminal import cell, random_mark, say
from tribes_jax.trust import Untrusted
from tribes_models.progress import track

REPORT_VERSION = 1
PAGE, INDEX = "report.html", "report.json"
_OUR_NAMES = re.compile(
    r"report\.html|(curve|scores|forks|held-out|teams|training|rewards|behaviour|actions|dictionary|ratings"
    r"|small-[\w-]+)(-\d+)?\.png"
    r"|(runs|held-out|training|behaviour|groups|comparisons|forks|scripted)\.csv",
    re.IGNORECASE,
)


def report(names: Sequence[str], out: Path, *, metric: str | None = None, scripted: bool = True) -> None:
    named_studies = list(filter(is_study, names))
    if len(named_studies) == len(names):
        raise InputError(f"{names[0]} is a study. Name a run too.")
    places, notes = find_runs([name for name in names if name not in named_studies])
    studies = draw_studies([*(split_name(name)[0] for name in names), *(own.folder for own in places)], notes)
    runs = read_runs(places)
    begun = [run for run in runs if run.update or run.evaluation]
    if not begun:
        raise InputError(f"{places[0]} has no update or evaluation yet. Try again when it has.")
    if waiting := [run.name for run in runs if run not in begun]:
        notes.append(f"Left out, with no update or evaluation yet: {first_few(waiting)}.")
    worlds = by_world(begun)
    if len(worlds) > 1:
        notes.append(f"The runs played {len(worlds)} different worlds, whose scores are not compared.")
    sections = [make_section(title, part, metric) for title, part in worlds.items()]
    earlier = _earlier_files(out)

    if scripted:
        # A trainer may be using the GPU, and JAX would by default take three quarters of its memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        say(str(start_devices()))
        for section in sections:
            _play_scripted(section)

    created, files, plots = now(), tables(sections), []
    table_names = list(files)
    for number, section in enumerate(track(sections, "Plotting", "worlds"), 1):
        ending = f"-{number}.png" if len(sections) > 1 else ".png"
        drawn, folders = draw(section), {run.name: run.folder for run in worlds[section.title]}
        if special := render(partial(method_of(build(section.runs[0].settings)).figures, folders)):
            drawn = special | {kind: plot for kind, plot in drawn.items() if kind != "held-out"}
        plots.append({kind: (kind + ending, plot) for kind, plot in drawn.items()})
        files |= {name: plot.png for name, plot in plots[-1].values()}
    files |= {name: plot.png for name, plot in studies.values()}
    files[PAGE] = page(sections, plots, table_names, notes, created, studies)
    index = {"format_version": REPORT_VERSION, "created": created, "runs": list(map(str, places))}
    _write(out, files, earlier, index)

    for section in sections:
        _show(section)
    for note in notes:
        say(f"note: {note}")
    say(f"Written to {out / PAGE}, with its plots and tables beside it.")


def _play_scripted(section: Section) -> None:
    runs = section.runs
    config = build(runs[0].settings)
    if not config.agent.traits.has_base:  # the random player is one of the conditions
        return
    if isinstance(config.env.name, Untrusted):
        section.notes.append(f"No scripted players. {untrusted_code(config.env.name, '--env.name')}")
        return
    world = method_of(config).world(config)
    if world.version != runs[0].world_version:
        section.notes.append(
            f"No scripted players: these runs played version {runs[0].world_version} of the world, "
            f"and this release has version {world.version}."
        )
    elif world.players:
        episodes = max(run.episodes for run in runs) or DEFAULT_EPISODES
        say(f"Playing the scripted players in {section.title}, on {episodes:,} held-out episodes ...")
        section.scripted = method_of(config).scripted_scores(config, episodes)


def _earlier_files(out: Path) -> set[str]:
    """What an earlier report wrote in `out`. Nothing else there may be replaced."""
    check_not_a_file(out)
    index = out / INDEX
    check_report_path(index, "--out", "report_files")
    listed = read_json(index, REPORT_VERSION)["report_files"] if holds_data(index) else []
    ours = set(filter(_OUR_NAMES.fullmatch, map(str, listed if isinstance(listed, list) else ())))
    for path in sorted(out.iterdir()):
        if _OUR_NAMES.fullmatch(path.name) and (path.name not in ours or path.is_dir()):
            raise InputError(
                f"A report in {out} could overwrite {path}. Move it away, or give another --out."
            )
    return ours


def _write(out: Path, files: Mapping[str, bytes], earlier: set[str], index: dict[str, Any]) -> None:
    """The index lists each file before it is written, so that an interrupted report can be run again."""
    write_json_output(out / INDEX, index | {"report_files": sorted(earlier | files.keys())})
    for name, data in files.items():
        write_output(out / name, data)
    for name in earlier - files.keys():
        with writing(out / name):
            (out / name).unlink(missing_ok=True)
    write_json_output(out / INDEX, index | {"report_files": sorted(files)})


def _show(section: Section) -> None:
    what = f"last held-out {section.metric}"
    what += ", as the interquartile mean over seeds with its 95% interval" if section.has_seeds else ""
    say(f"{section.title}: {what if section.scores else 'no held-out scores'}")
    width = max((len(score.group.label) for score in section.scores), default=0)
    for group, curve, update, (mean, low, high) in section.scores:
        seeds = f"{len(curve.runs)} seed{'s' * (len(curve.runs) > 1)}"
        state = ("" if curve.finished else ", unfinished") + random_mark(curve.runs[0].random_weights)
        score = cell({"mean": mean, "low": low, "high": high})
        say(f"  {group.label:<{width}}  {score}  {seeds} at update {update}{state}")
    if baselines := section.baselines(section.metric):
        say("  Scripted: " + ", ".join(f"{player} {value:.3f}" for player, value in baselines.items()))
    for note in section.notes:
        say(f"  note: {note}")
