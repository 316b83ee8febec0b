"""Loading the player of each team: a scripted player, or stored banks on their base model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tribes_jax.agents.choose.agent import ChooseAgent
from tribes_jax.analysis.evaluate import ModelPlayer, Player
from tribes_jax.config import reads
from tribes_jax.config.presets import override, stored_config
from tribes_jax.config.schema import Config
from tribes_jax.envs.protocol import Wording, World
from tribes_jax.errors import InputError
from tribes_jax.methods.base_model import check_origin, load_model
from tribes_jax.methods.choose.build import build_agent, resolve_base
from tribes_jax.methods.interface import Policy
from tribes_jax.methods.seats import one_world_mesh, seat_name
from tribes_jax.rl.mesh import replicated
from tribes_jax.runs.objective import departures
from tribes_jax.runs.refit import fit_banks, for_seats
from tribes_jax.runs.weights import is_foreign, read_banks
from tribes_models.base import Base
from tribes_models.decoder import LanguageModel

# Flags that say how a model is run. They apply to every trained seat; the rest of its settings are its own.
_PLAYER_SETTINGS = ("model.", "agent.", "rollout.max_in_flight")


def name_seats(world: World, seats: str | Sequence[str]) -> list[str]:
    """One for each team: a scripted player's exact name, or else where weights are stored."""
    seats = [seats] * len(world.teams) if isinstance(seats, str) else seats
    if len(seats) != len(world.teams):
        raise InputError(f"--seats names {len(seats)} players; give {len(world.teams)}, one for each team.")
    return [seat_name(seat, world.players) for seat in seats]


class PlayerLoader:
    """Seats that share a base share its weights on the devices."""

    def __init__(self, config: Config, overrides: Mapping[str, Any], world: World, mesh: Mesh) -> None:
        self.config, self.world, self.mesh = config, world, mesh
        self.overrides = {key: value for key, value in overrides.items() if key.startswith(_PLAYER_SETTINGS)}
        self.trained_in: dict[str, Any] = {}  # the `env` settings of each source that has its own
        self._models: dict[Any, LanguageModel] = {}
        self._agents: dict[Any, ChooseAgent] = {}
        self._loaded: dict[str, tuple[Config, Base]] = {}

    def enter(self, names: Sequence[str]) -> tuple[dict[str, Player], dict[str, dict[str, Any]]]:
        """The player of each name, and what an evaluation file records about it."""
        players: dict[str, Player] = {}
        records: dict[str, dict[str, Any]] = {}
        for name in dict.fromkeys(names):
            if name in self.world.players:
                players[name], records[name] = name, {"player": name}
            else:
                players[name], records[name] = self.load(name, announce=True)
        return players, records

    def objective(self, source: str, team: int) -> dict[str, Any]:
        """What one team of a loaded source was trained on. A third-party adapter does not say."""
        if source not in self.trained_in:
            return {"individual_weight": None, "objective": []}
        weights = self.trained_in[source].world().individual_weights
        weight = weights[min(team, len(weights) - 1)]  # one adapter may play several seats
        used = reads.used(self._loaded[source][0].flat())
        return {"individual_weight": weight, "objective": departures(used)}

    def base(self, source: str) -> Base:
        return self._loaded[source][1]

    def agent(self, source: str, env: Any) -> ChooseAgent:
        """The agent of a loaded source in the world of `env`. Equal settings give the same object."""
        own, base = self._loaded[source]
        key = (own.model, own.agent, own.lora, env)
        if key not in self._agents:
            self._agents[key] = build_agent(replace(own, env=env), base)
        return self._agents[key]

    def load(self, source: str, *, announce: bool = False) -> tuple[ModelPlayer, dict[str, Any]]:
        """The player, and what an evaluation records about it. Prints its notes."""
        stored = None if is_foreign(source) else read_banks(source)
        own = self.config
        if stored is not None:
            own = override(stored_config(stored.config or {}, source), self.overrides)
            if own.env.base_world != self.config.env.base_world:
                raise InputError(
                    f"{source} was trained in {own.env.name}, and cannot play {self.world.name}."
                )
            self.trained_in[source] = own.env
        own, base = resolve_base(replace(own, env=self.config.env))
        stored = stored or read_banks(source, base.shape, self.world.teams)
        if "head" not in stored.banks:
            raise InputError(
                f"{source} learned to write, and has no head to choose with. Use --agent.kind write."
            )
        notes = check_origin(stored, base, base.digest, self.world)
        if source in self.trained_in and has_new_words(self.world, self.trained_in[source].world()):
            notes.append(f"These settings put words in the prompt that {source} never read in training.")
        banks = fit_banks(
            for_seats(stored, self.world.team_of_seat), base.shape, self.world.teams, stored.lora
        )
        if own.model not in self._models:
            self._models[own.model] = load_model(own, base, self.mesh, announce=announce)
        self._loaded[source] = replace(own, lora=stored.lora), base
        agent = self.agent(source, self.config.env)
        record = {"source": source, "update": stored.update, "random_weights": base.random_weights}
        for note in notes:
            print(note)
        banks = jax.device_put(banks, replicated(self.mesh))
        player = ModelPlayer(agent, self._models[own.model], banks, own.rollout.max_in_flight)
        return player, record | {"notes": notes}


def has_new_words(world: World, trained_in: World) -> bool:
    def words(wording: Wording) -> set[str]:
        options = (question.options for question in wording.questions)
        return {text for texts in (wording.rules, *wording.phrases, *options) for text in texts}

    return not words(world.wording()) <= words(trained_in.wording())


class ChoosePolicy(Policy):
    kind, _acts_by = "choose", "act"

    def __init__(self, source: str, config: Config, overrides: Mapping[str, Any]) -> None:
        self.world = config.env.world()
        loader = PlayerLoader(config, overrides, self.world, one_world_mesh(config, overrides))
        self._player = player = loader.load(source)[0]
        self._prefixes = jax.jit(lambda weights: player.with_weights(weights).prefixes())(player.weights)
        self._score = jax.jit(self._log_probabilities)

    def probabilities(self, obs: Any) -> jax.Array:
        scores = self._score(self._player.weights, self._prefixes, obs)
        return jnp.where(self._unreadable(obs)[..., None], jnp.nan, jnp.exp(scores))

    def act(self, key: jax.Array, obs: Any) -> jax.Array:
        scores = self._score(self._player.weights, self._prefixes, obs)
        answers = self._player.agent.sample(scores, jax.random.uniform(key, scores.shape[:2]))
        return jnp.where(self._unreadable(obs), -1, answers.astype(jnp.int32))

    def _log_probabilities(self, weights: Any, prefixes: Any, obs: Any) -> jax.Array:
        player = self._player.with_weights(weights)
        facts, teams = self.world.facts(obs), len(self.world.teams)
        by_team = jnp.arange(teams), facts.reshape(teams, -1, facts.shape[-1])
        found = jax.lax.map(lambda own: player.log_probabilities(prefixes, *own), by_team)
        return found.reshape(len(facts), *found.shape[2:])

    def _unreadable(self, obs: Any) -> jax.Array:
        """[units, 1] bool: a fact is out of range, which would give a wrong prompt. Raises outside jit."""
        sizes = jnp.array([len(own) for own in self.world.wording().phrases])
        outside = obs.alive[:, None] & (self.world.facts(obs) >= sizes)
        if not isinstance(outside, jax.core.Tracer) and outside.any():
            raise InputError(f"Fact {outside.any(axis=0).argmax()} of this observation is out of range.")
        return outside.any(axis=1, keepdims=True)
