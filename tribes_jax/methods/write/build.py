"""Loading a text policy: its base, its adapter and the world's opponent adapters."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from tribes_jax.agents.banks import Bank, adapter_of
from tribes_jax.agents.settings import LoraSettings
from tribes_jax.agents.write.agent import WriteAgent, build_agent
from tribes_jax.agents.write.sampler import Sampler, check_slots
from tribes_jax.config.schema import Config
from tribes_jax.envs.text_protocol import TextWorld
from tribes_jax.errors import InputError
from tribes_jax.methods.base_model import check_origin, load_model, pin_base
from tribes_jax.methods.seats import evaluation_mesh
from tribes_jax.rl.mesh import replicated
from tribes_jax.rl.write.episodes import RolloutWorker
from tribes_jax.runs.refit import fit_banks
from tribes_jax.runs.tensor_files import agent_kind
from tribes_jax.runs.weights import read_banks
from tribes_models.base import Base
from tribes_models.decoder import LanguageModel
from tribes_models.lora import Lora

BARE_BASE = "base"  # the player that is the base model with no adapter


class Adapter(NamedTuple):
    """A stored text policy, on the host."""

    bank: Bank  # with no [teams] axis
    lora: LoraSettings
    record: dict[str, Any]  # what an evaluation says about it


class Adapters:
    """Reads runs, exports and PEFT folders that are meant for one base."""

    def __init__(self, base: Base, world: TextWorld) -> None:
        self.base, self.world = base, world
        self._digest = functools.cache(base.digest)

    def read(self, source: str) -> Adapter:
        base, teams = self.base, self.world.teams
        stored = read_banks(source, base.shape, teams, head=False)
        if stored.config and not agent_kind(stored.config).generates:
            raise InputError(f"{source} learned to choose, not to write. Leave --agent.kind as it was.")
        notes = check_origin(stored, base, self._digest, self.world)
        banks = fit_banks(stored, base.shape, teams, stored.lora, head=False)
        record = {"source": source, "update": stored.update, "notes": notes}
        return Adapter(jax.tree.map(lambda leaf: leaf[0], banks), stored.lora, record)

    def opponent_adapters(self, say: Callable[[str], None]) -> dict[str, Lora | None]:
        """The adapter of each entry of the world's `opponent_adapters`. "" is the base with no adapter."""
        found: dict[str, Lora | None] = {"": None}
        for source in self.world.opponent_adapters:
            if source not in found:
                bank, lora, record = self.read(source)
                found[source] = adapter_of(bank, lora)
                for note in record["notes"]:
                    say(note)
        return found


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
    opponent_adapters: dict[str, Lora | None],
) -> RolloutWorker:
    placed = jax.device_put(opponent_adapters, replicated(mesh))
    speakers = [placed[source] for source in world.opponent_adapters]
    sampler = Sampler(agent, model, mesh, slots=config.rollout.max_in_flight, opponent_adapters=speakers)
    return RolloutWorker(world, sampler, config.rollout.retries, config.rollout.worlds)


class LoadedPolicy(NamedTuple):
    worker: RolloutWorker
    adapters: Adapters
    bank: Bank | None
    player: str | None  # a scripted player, which then replies in place of the model
    record: dict[str, Any]


def seat_policy(
    config: Config, world: TextWorld, seat: str, overrides: Mapping[str, Any], *, announce: bool = True
) -> LoadedPolicy:
    """Everything is read and checked before the base's weights are."""
    check_slots(config.rollout.max_in_flight, len(world.opponent_adapters))
    mesh = evaluation_mesh(config, overrides)
    config, base = pin_base(config)
    adapters, player = Adapters(base, world), seat if seat in world.players else None
    bank, lora, record = None, config.lora, dict[str, Any](player=seat)
    if not player and seat != BARE_BASE:
        bank, lora, record = adapters.read(seat)
    for note in record.get("notes", ()):
        print(note)
    agent = build_agent(base, world.shared_prefix, config.agent, lora, world.tools)
    opponents, needs_model = adapters.opponent_adapters(print), world.opponent_adapters or not player
    model = load_model(config, base, mesh, announce=announce) if needs_model else None
    worker = build_worker(config, world, agent, model, mesh, opponents)
    record |= {"base": base.name, "random_weights": base.random_weights}
    return LoadedPolicy(worker, adapters, jax.device_put(bank, replicated(mesh)), player, record)
