"""Resolving a player's name for any agent kind: its stored settings, and a device mesh to evaluate on."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from tribes_jax import envs
from tribes_jax.analysis.scores import episode_count
from tribes_jax.config.presets import stored_config
from tribes_jax.config.schema import Config
from tribes_jax.errors import InputError, nearest
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import MeshSettings
from tribes_jax.runs.folder import is_run, on_disk, open_run
from tribes_jax.runs.learners import learners_config
from tribes_jax.runs.weights import is_foreign, read_banks

DEFAULT_EPISODES = 64  # for a run that trained with evaluation off
TOGETHER = "self"  # as `eval.opponent`


def first_trained_config(checkpoint: str | None, seats: Sequence[str]) -> Config | None:
    scripted = {name for settings in envs.SETTINGS.values() for name in settings.players}
    stored = (seat for seat in seats if seat.strip().lower() not in scripted and on_disk(seat))
    for source in [checkpoint] if checkpoint else stored:
        if (settings := stored_settings(source)) is not None:
            return stored_config(settings, source)
    return None


def stored_settings(source: str) -> dict[str, Any] | None:
    """The config.json of a run or an export. An adapter made elsewhere has none."""
    if is_run(source):  # reading its checkpoint would start JAX before the devices are chosen
        return open_run(source).config()
    return learners_config(source) or (None if is_foreign(source) else read_banks(source).config or {})


def seat_name(seat: str, players: Collection[str]) -> str:
    """A scripted player's exact name, or else where weights are stored."""
    if (spelt := seat.strip().lower()) in players:
        return spelt
    if not on_disk(seat):
        raise InputError(
            f"{seat!r} is neither a run, an export nor a scripted player. {_known(spelt, players)}"
        )
    return seat


def player_name(name: str, players: Collection[str], flag: str) -> str:
    if (spelt := name.strip().lower()) not in players:
        raise InputError(
            f"{flag} is {name!r}, which is no scripted player of this world. {_known(spelt, players)}"
        )
    return spelt


def evaluation_opponent(config: Config, world: Any, default: str | None) -> str | None:
    """Among whom each team is scored alone. None if the teams are scored together."""
    given = config.eval.opponent
    if given and given.lower() == TOGETHER:
        return None
    if given and not world.competitive:
        raise InputError(f"No teams compete in {world.name} with these settings. Leave --eval.opponent out.")
    return (given or default) if world.competitive else None


def check_league(config: Config, trained_seats: int) -> None:
    if config.league.size and trained_seats < 2:
        raise InputError(
            "A league needs two trained seats or more, so that a snapshot can take one. Give --league.size 0."
        )


def _known(name: str, players: Collection[str]) -> str:
    if not players:
        return "It has none."
    return f"The nearest player is {nearest(name, players)}; all are: {', '.join(players)}."


def count_episodes(request: EvalRequest, world: Any) -> int:
    """The episodes that the flags of `tribes eval` ask for."""
    config, episodes, rollouts_per_task = request.config, request.episodes, request.rollouts_per_task
    tasks = world.benchmark_tasks
    if tasks and episodes:
        raise InputError(f"These {tasks} held-out tasks are fixed. Give --rollouts-per-task, not --episodes.")
    if rollouts_per_task and not tasks:
        raise InputError("These held-out tasks are generated. Give --episodes, not --rollouts-per-task.")
    episodes = episodes or config.eval_episodes or DEFAULT_EPISODES
    return episode_count(world, episodes, rollouts_per_task or config.eval.rollouts_per_task)


def evaluation_mesh(config: Config, overrides: Mapping[str, Any]) -> Mesh:
    """A mesh that was given by flag is used as it is. A run's stored one is adapted to the devices here."""
    if "mesh.model" in overrides or "mesh.data" in overrides:
        model = config.mesh.model if "mesh.model" in overrides else 1
        return make_mesh(MeshSettings(config.mesh.data if "mesh.data" in overrides else None, model))
    return make_mesh(MeshSettings(model=math.gcd(config.mesh.model, jax.device_count())))


def one_world_mesh(config: Config, overrides: Mapping[str, Any]) -> Mesh:
    """One episode cannot be sharded, so only the devices that hold one copy of the base take part."""
    whole = evaluation_mesh(config, overrides)
    return Mesh(whole.devices[:1], whole.axis_names)
