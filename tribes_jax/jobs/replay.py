"""The replay job: one episode as JSON, an HTML page or a GIF. The record is described in docs/replay.md."""

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tribes_jax.envs.viewer import Viewer
from tribes_jax.errors import InputError
from tribes_jax.jobs.devices import start_devices
from tribes_jax.methods import method_of
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.outputs import check_replaceable, write_output
from tribes_jax.terminal import aligned, cut_note, random_mark
from tribes_models.progress import progress

REPLAY_VERSION = 1
GENERATOR = "tribes replay"
FIRST_FRAME_MS, LAST_FRAME_MS = 1000, 2500

# How each format names its generator: a JSON field, a meta tag, and a GIF's comment block.
_SIGNATURE = re.compile(
    rf'"generator":"{GENERATOR}"|<meta name="generator" content="{GENERATOR}">|!\xfe.{GENERATOR}'.encode(),
    re.DOTALL,
)
_SIGNED_WITHIN = 1024  # bytes; a GIF's palette comes first, and takes up to 768


def replay(
    request: EvalRequest, out: Path, *, episode: int = 0, devices: int | None = None
) -> dict[str, Any]:
    """Play held-out episode number `episode` of the seed, as `tribes eval` would, and write its record."""
    config, method = request.config, method_of(request.config)
    started = start_devices(devices, mesh=config.mesh)
    world, viewer = method.world(config), method.viewer(config)
    check_replay_path(out, viewer)
    method.check_replay(request, viewer)
    print(started)
    with progress("Playing the episode"):
        played, finished = method.record_episode(request, viewer, episode)
    record = {
        "format_version": REPLAY_VERSION,
        "generator": GENERATOR,
        "env": config.stored_env(),
        "seed": request.seed,
        "episode": episode,
        "random_weights": any(team.get("random_weights") for team in played["teams"]),
        "world_version": world.version,
    } | played
    _show(record)
    record = viewer.complete(record, world, finished)
    write_replay(record, viewer, out)
    return record


def check_replay_path(out: Path, viewer: Viewer) -> None:
    if out.suffix.lower() not in viewer.suffixes:
        *others, last = viewer.suffixes
        raise InputError(f"--out {out} names no format of this world. Use {', '.join(others)} or {last}.")
    check_replaceable(out, "--out", may_replace)


@progress("Drawing the replay")
def write_replay(record: dict[str, Any], viewer: Viewer, out: Path) -> None:
    data = encode(record, viewer, out.suffix)
    write_output(out, data)
    print(f"Written to {out} ({len(data) / 1000:,.0f} kB)")


def encode(record: dict[str, Any], viewer: Viewer, suffix: str) -> bytes:
    if suffix.lower() == ".json":
        return json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n"
    if suffix.lower() == ".html":
        return viewer.page(record).encode(errors="replace")  # a folder's name need not be valid Unicode
    pictures, file = viewer.pictures(record), io.BytesIO()
    next(pictures).save(
        file,
        "GIF",
        save_all=True,
        append_images=pictures,
        duration=[FIRST_FRAME_MS, *[viewer.frame_ms] * (len(record["frames"]) - 2), LAST_FRAME_MS],
        loop=0,
        comment=GENERATOR,
    )
    return file.getvalue()


def may_replace(path: Path) -> bool:
    """Whether `path` is an earlier replay."""
    with path.open("rb") as file:
        return bool(_SIGNATURE.search(file.read(_SIGNED_WITHIN)))


def _show(record: Mapping[str, Any]) -> None:
    mark = random_mark(record["random_weights"])
    print(f"Held-out episode {record['episode']} of seed {record['seed']}:{mark}{cut_note(record)}")
    labels = (f"{team['name']} ({team.get('player') or team['source']})" for team in record["teams"])
    scores = ([f"{name} {value:.3f}" for value in values] for name, values in record["scores"].items())
    print(*aligned(zip(labels, *scores, strict=False), "  "), sep="\n")
