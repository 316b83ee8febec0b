"""The evaluation job."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tribes_jax import envs
from tribes_jax.analysis.evaluate import Match
from tribes_jax.jobs.config import Config
from tribes_jax.jobs.devices import start_devices
from tribes_jax.jobs.display import RANDOM_MARK, interval
from tribes_jax.jobs.outputs import check_report_path
from tribes_jax.jobs.seats import PlayerLoader, evaluation_mesh, name_seats
from tribes_jax.runs.files import write_json

DEFAULT_EPISODES = 64  # for a run that trained with evaluation off


def evaluate(
    config: Config,
    seats: str | Sequence[str],
    *,
    episodes: int | None = None,
    seed: int = 0,
    out: Path | None = None,
    devices: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`seats` is one name for all teams, or one for each. A run seats its own bank for that team."""
    world, overrides = envs.build(config.env), overrides or {}
    names = name_seats(world, seats)
    if out is not None:
        check_report_path(out, "--out", "seats")
    print(start_devices(devices))
    mesh = evaluation_mesh(config, overrides)
    loader = PlayerLoader(config, overrides, world, mesh)
    sources = [name for name in dict.fromkeys(names) if name not in world.players]
    players, banks, records = zip(*map(loader.load, sources), strict=True) if sources else ((), (), ())
    for record in records:
        print(*record["notes"], sep="\n", end="\n" * bool(record["notes"]))

    seating: list[str | int] = [sources.index(name) if name in sources else name for name in names]
    episodes = episodes or config.eval_episodes or DEFAULT_EPISODES
    result = Match(world, seating, players, mesh, episodes).run(banks, seed) | {
        "seats": [records[seat] if isinstance(seat, int) else {"player": seat} for seat in seating],
        "random_weights": any(record["random_weights"] for record in records),
        "env": config.to_json()["env"],
    }
    if out is not None:
        write_json(out, result)
    _show(result, names)
    if out is not None:
        print(f"Written to {out}")
    return result


def _show(result: Mapping[str, Any], names: Sequence[str]) -> None:
    mark = f"  {RANDOM_MARK}" if result["random_weights"] else ""
    print(f"Held-out scores over {result['episodes']} episodes, with 95% intervals:{mark}")
    rows = {"all": result["metrics"]}
    rows |= {
        f"{team} ({name})": scores
        for (team, scores), name in zip(result["teams"].items(), names, strict=True)
    }
    for label, scores in rows.items():
        cells = (f"{name} {interval(scores[name])}" for name in result["metrics"])
        print(f"  {label:<{max(map(len, rows))}}  " + "  ".join(cells))
