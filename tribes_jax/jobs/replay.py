"""The replay job."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from tribes_jax import envs
from tribes_jax.analysis import replay_files
from tribes_jax.analysis.replay import ModelSeat, Viewer, prompt_text, record_episode
from tribes_jax.envs.tribes.viewer import TribesViewer
from tribes_jax.errors import InputError
from tribes_jax.jobs.build import resolve_base
from tribes_jax.jobs.config import Config
from tribes_jax.jobs.devices import start_devices
from tribes_jax.jobs.display import RANDOM_MARK
from tribes_jax.jobs.outputs import check_writable
from tribes_jax.jobs.presets import override
from tribes_jax.jobs.seats import PlayerLoader, evaluation_mesh, first_trained_config, name_seats
from tribes_jax.runs.files import write_bytes

VIEWERS: dict[str, Viewer] = {"tribes": TribesViewer()}


def replay(
    config: Config,
    seats: str | Sequence[str],
    out: Path,
    *,
    seed: int = 0,
    episode: int = 0,
    devices: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Play what evaluation does as episode number `episode` of `seed`, write it, and return its record."""
    world, overrides = envs.build(config.env), overrides or {}
    viewer = VIEWERS[world.name]
    viewer.check_size(world)
    names = name_seats(world, seats)
    _check_out(out)
    print(start_devices(devices))
    whole = evaluation_mesh(config, overrides)
    # One world cannot be shared out, so only the devices that hold one copy of the base take part.
    loader = PlayerLoader(config, overrides, world, Mesh(whole.devices[:1], whole.axis_names))

    seated: dict[str, str | ModelSeat] = {}
    about: dict[str, dict[str, Any]] = {}
    for name in dict.fromkeys(names):
        if name in world.players:
            seated[name], about[name] = name, {"player": name}
        else:
            seated[name], about[name] = _load(loader, name)

    played = record_episode(world, viewer, [seated[name] for name in names], seed, episode)
    teams = [
        {"name": team, "individual_weight": weight} | about[name]
        for team, weight, name in zip(world.teams, world.individual_weights, names, strict=True)
    ]
    record = {
        "format_version": replay_files.REPLAY_VERSION,
        "generator": replay_files.GENERATOR,
        "env": config.to_json()["env"],
        "world_version": world.version,
        "seed": seed,
        "episode": episode,
        "random_weights": any(team.get("random_weights") for team in teams),
        "teams": teams,
    } | played
    data = replay_files.encode(record, viewer, out.suffix)
    write_bytes(out, data)
    _show(record, names)
    print(f"Written to {out} ({len(data) / 1000:,.0f} kB)")
    return record


def _check_out(out: Path) -> None:
    if out.suffix.lower() not in replay_files.SUFFIXES:
        raise InputError(f"--out {out} names no known format. End it in .html, .gif or .json.")
    check_writable(out, "--out")
    if out.exists() and not replay_files.may_replace(out):
        raise InputError(f"--out {out} holds something else, which would be lost. Give another path.")


def _load(loader: PlayerLoader, source: str) -> tuple[ModelSeat, dict[str, Any]]:
    player, banks, about = loader.load(source)
    for note in about["notes"]:
        print(note)
    # The seat's own base, whose tokenizer turns its prompt back into text.
    stored = first_trained_config(source, ())
    own = override(stored, loader.overrides) if stored else loader.config
    _, base = resolve_base(replace(own, env=loader.config.env))
    return ModelSeat(player, banks), about | {"prompt": prompt_text(player.agent.prompt, base.tokenizer())}


def _show(record: Mapping[str, Any], names: Sequence[str]) -> None:
    mark = f"  {RANDOM_MARK}" if record["random_weights"] else ""
    print(f"Held-out episode {record['episode']} of seed {record['seed']}:{mark}")
    labels = [f"{team['name']} ({name})" for team, name in zip(record["teams"], names, strict=True)]
    for n, label in enumerate(labels):
        cells = (f"{name} {score[n]:.3f}" for name, score in record["scores"].items())
        print(f"  {label:<{max(map(len, labels))}}  " + "  ".join(cells))
