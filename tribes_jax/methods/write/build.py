"""Loading the players of a text world: the base, and the adapters of each seat."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from tribes_jax.agents.banks import adapter_of
from tribes_jax.agents.write.agent import WriteAgent, build_agent
from tribes_jax.agents.write.sampler import Adapters, Sampler, chats, check_slots
from tribes_jax.config.schema import Config
from tribes_jax.envs.text_protocol import POLICY, Lineup, Player, TextWorld
from tribes_jax.errors import InputError
from tribes_jax.methods.base_model import check_origin, load_model, pin_base
from tribes_jax.methods.seats import evaluation_mesh
from tribes_jax.methods.write.seating import BASE, ENDPOINT, Match, connect
from tribes_jax.rl.mesh import replicated
from tribes_jax.rl.write.episodes import RolloutWorker
from tribes_jax.runs.checkpoints import digest
from tribes_jax.runs.refit import StoredBanks, fit_banks, stored_team, with_teams
from tribes_jax.runs.tensor_files import agent_kind
from tribes_jax.runs.weights import read_banks
from tribes_models.base import Base
from tribes_models.decoder import LanguageModel
from tribes_models.lora import Lora


class PlayerLoader:
    """Reads runs, exports and PEFT folders that are meant for one base. Each is read once."""

    def __init__(self, base: Base, world: TextWorld, say: Callable[[str], None]) -> None:
        self.base, self.world, self._say = base, world, say
        self.records: dict[str, dict[str, Any]] = {}  # what an evaluation says about each source
        self._digest, self._read = functools.cache(base.digest), functools.cache(self._read_source)
        self._adapter = functools.cache(self._fit)

    def emptied(self) -> "PlayerLoader":
        """A silent one that holds no adapter, and need not hash the base's weights again."""
        loader = PlayerLoader(self.base, self.world, lambda note: None)
        loader._digest = self._digest
        return loader

    def resolve(self, lineup: Lineup) -> Lineup:
        """With the stored team that plays each adapter's seat."""
        return tuple(
            own._replace(team=stored_team(self._read(own.source), seat)) if own.kind == "adapter" else own
            for seat, own in zip(self.world.speakers, lineup, strict=True)
        )

    def frozen(self, lineups: Sequence[Lineup]) -> Adapters:
        """The adapters of these resolved lineups, on the host, without those of the run in training."""
        players = (own for lineup in lineups for own in lineup if own.kind in ("adapter", BASE))
        return {own: None if own.kind == BASE else self._adapter(own.source, own.team) for own in players}

    def opponent_adapters(self) -> list[Lora | None]:
        """For each of the world's."""
        seats = self.world.opponent_seats or [POLICY] * len(self.world.opponent_adapters)
        return [
            self._adapter(source, stored_team(self._read(source), seat)) if source else None
            for source, seat in zip(self.world.opponent_adapters, seats, strict=False)
        ]

    def digests(self) -> dict[str, str | None]:
        """Of all teams' weights, for each source that has been read."""
        return {source: digest(self._read(source).banks) for source in self.records}

    def record(self, player: Player) -> dict[str, Any]:
        found = self.records[player.source] if player.kind == "adapter" else {"player": label(player)}
        on_base = {"base": self.base.name, "random_weights": self.base.random_weights}
        return found | on_base if player.uses_base else found

    def _read_source(self, source: str) -> StoredBanks:
        stored = read_banks(source, self.base.shape, (POLICY,), head=False)
        if stored.config and not agent_kind(stored.config).generates:
            raise InputError(f"{source} learned to choose, not to write. Leave --agent.kind as it was.")
        notes = check_origin(stored, self.base, self._digest, self.world)
        for note in notes:
            self._say(note)
        self.records[source] = {"source": source, "update": stored.update, "notes": notes}
        return stored

    def _fit(self, source: str, team: str) -> Lora:
        stored = self._read(source)
        banks = fit_banks(with_teams(stored, [team]), self.base.shape, [team], stored.lora, head=False)
        return adapter_of(jax.tree.map(lambda leaf: leaf[0], banks), stored.lora)


def label(player: Player) -> str:
    """How the user names it."""
    return f"{ENDPOINT}:{player.source}" if player.kind == ENDPOINT else player.source or player.kind


def check_prompts(world: TextWorld, agent: WriteAgent) -> None:
    chat, settings = agent.chat, agent.settings
    for where, messages in world.longest_prompts():
        tokens = len(chat.shared_prefix.ids) + len(chat.first_turn(messages).ids)
        if (needed := tokens + settings.max_reply_tokens) > settings.max_episode_tokens:
            raise InputError(
                f"The prompt of {where} has {tokens:,} tokens, and with --agent.max-reply-tokens it needs "
                f"{needed:,}. Raise --agent.max-episode-tokens, or remove the prompt."
            )


def build_worker(
    config: Config,
    world: TextWorld,
    agent: WriteAgent,
    model: LanguageModel | None,
    mesh: Mesh,
    frozen: Adapters,
    opponent_adapters: Sequence[Lora | None] = (),
) -> RolloutWorker:
    placed = {
        id(own): jax.device_put(own, replicated(mesh)) for own in (*frozen.values(), *opponent_adapters)
    }
    sampler = Sampler(
        agent, model, mesh, config.rollout.max_in_flight, [placed[id(own)] for own in opponent_adapters]
    )
    frozen = {player: placed[id(own)] for player, own in frozen.items()}
    return RolloutWorker(world, sampler, config.rollout.retries, config.rollout.worlds, frozen)


class Seated(NamedTuple):
    """Stored players, ready to play."""

    worker: RolloutWorker
    loader: PlayerLoader
    matches: list[Match]  # resolved

    def adapters(self, matches: Sequence[Match]) -> Adapters:
        return self.loader.frozen([own.lineup for own in matches])


def resolved(loader: PlayerLoader, matches: Sequence[Match]) -> list[Match]:
    return [own._replace(lineup=loader.resolve(own.lineup)) for own in matches]


def seat_players(
    config: Config,
    world: TextWorld,
    matches: Sequence[Match],
    overrides: Mapping[str, Any],
    announce: bool = True,
) -> Seated:
    """Everything is read and checked before the base's weights are."""
    most = max(chats(world, own.lineup) for own in matches)
    check_slots(config.rollout.max_in_flight, most)
    mesh = evaluation_mesh(config, overrides)
    config, base = pin_base(config)
    loader = PlayerLoader(base, world, print)
    matches, opponents = resolved(loader, matches), loader.opponent_adapters()
    loader.frozen([own.lineup for own in matches])
    agent = build_agent(base, world.shared_prefix, config.agent, config.lora, world.tools)
    connect(config, world, [own.lineup for own in matches])
    model = load_model(config, base, mesh, announce=announce) if most else None
    return Seated(build_worker(config, world, agent, model, mesh, {}, opponents), loader, matches)
