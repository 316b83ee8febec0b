"""`tribes study cross-play` in any world with several seats: a round robin, and the ratings that it gives."""

from pathlib import Path
from typing import Any

import numpy as np

from tribes_jax.analysis.ratings import lineups, round_robin
from tribes_jax.analysis.study_plots import draw_ratings
from tribes_jax.errors import InputError
from tribes_jax.jobs.devices import start_devices
from tribes_jax.jobs.study import StudyOutput
from tribes_jax.methods import method_of
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.runs.folder import STABLE, adapter_snapshots, is_run, open_run
from tribes_jax.terminal import shell_path
from tribes_models.progress import track

MOST_SNAPSHOTS = 8


def cross_play(request: EvalRequest, out: Path | None, devices: int | None) -> dict[str, Any]:
    method, given = method_of(request.config), list(request.seats)
    started = start_devices(devices, mesh=request.config.mesh)
    if len(given) == 1:
        given = _snapshots(given[0]) + list(method.world(request.config).players)[:1]
    if len(given) < 2:
        raise InputError(
            "Cross-play needs two players or more, or one run that has several snapshots. "
            "--checkpoint.adapters-every says when they are saved."
        )
    arena = method.arena(request, given)
    if len(arena.seats) < 2:
        raise InputError(f"Cross-play needs several seats, and this {request.config.env.name} has one.")
    study = StudyOutput("cross-play", ["pairs", "ratings"], request, out, arena.names)
    print(started, flush=True)
    study.records, names = arena.load(), arena.names
    played = {
        own: arena.play(own) for own in track(lineups(names, len(arena.seats)), "Cross-play", "lineups")
    }
    found = round_robin(names, len(arena.seats), played.__getitem__, request.seed)

    cells = np.array(found["pairs"]).reshape(len(names), -1)
    titles = {
        "reward": "Mean reward of the row, alone among the column:",
        "win_rate": "Win rate of the row, with a draw as half:",
    }
    for key, title in titles.items():
        rows = ([name, *(own[key] for own in row)] for name, row in zip(names, cells, strict=True))
        study.show(title, ["", *names], rows)
    ranked = sorted(found["ratings"], key=lambda row: -row["elo"]["mean"])
    study.show(
        "Elo ratings, with mean 0:", ["", "rating"], ([row["player"], _whole(row["elo"])] for row in ranked)
    )
    if found["failed_episodes"]:
        print(f"warning: {found['failed_episodes']} episodes failed for some pair, and are left out for all.")
    result = study.finish(found | {"seats": list(arena.seats)}, draw_ratings)
    if out is not None:
        print(f"To draw it in a report: tribes report RUN {shell_path(out)} --out report")
    return result


def _snapshots(source: str) -> list[str]:
    """Evenly spread over a run, with the last."""
    if not is_run(source):
        return []
    run = open_run(source)
    saved, last = adapter_snapshots(run.folder), run.update
    folders = [
        str(path) for n, path in saved.items() if (path / STABLE).exists() and (last is None or n <= last)
    ]
    places = np.linspace(0, len(folders) - 1, min(len(folders), MOST_SNAPSHOTS)).round().astype(int)
    return [folders[place] for place in places]


def _whole(elo: dict[str, Any]) -> str:
    return f"{elo['mean']:+.0f} ({elo['low']:+.0f} to {elo['high']:+.0f})"
