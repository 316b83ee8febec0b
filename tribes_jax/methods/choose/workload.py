"""The cost model of the `choose` agent: the rollout buffer, and microbatches of short sequences."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from tribes_jax.agents.choose.agent import ChooseAgent
from tribes_jax.methods.choose.build import trainer_on
from tribes_jax.methods.workload import (
    ACTING_COPIES,
    CACHE_COPIES,
    LEARNING_COPIES,
    Footprint,
    Seconds,
    Work,
    Workload,
    bank_bytes,
    tree_bytes,
)
from tribes_jax.rl.choose.microbatches import Microbatching, Packed
from tribes_jax.rl.choose.rollout import play, teacher_policy
from tribes_jax.rl.choose.trainer import Trainer
from tribes_jax.rl.keys import training_keys
from tribes_jax.rl.mesh import DATA_AXIS
from tribes_jax.terminal import duration

_STATE_COPIES = 6  # banks and Adam's two moments, before and after an update
_GRADIENT_COPIES = 8  # of one team's bank: its optimizer state during a step, and the gradient sums
_WORLD_COPIES = 4
_LEARNING_BYTES = 28  # for each decision: returns, advantages and the order of minibatches
_CRITIC_BYTES = 70  # for each decision: privileged state, a copy of the facts by team, values and advantages

_SAMPLED_DECISIONS = 2**18


class UpdateSize(NamedTuple):
    """Over all devices."""

    decisions: float
    tokens: float  # per decision


@dataclass(frozen=True)
class ChooseWorkload(Workload):
    agent: ChooseAgent

    @functools.cached_property
    def trainer(self) -> Trainer:
        """With no weights and no devices. Its programs can be lowered, but not run."""
        return trainer_on(self.config, self.agent, self.model, self.mesh)

    @property
    def own_worlds(self) -> int:
        return self.config.rollout.worlds // self.trainer.mesh.shape[DATA_AXIS]

    def savings(self, fewest: float) -> Iterator[dict[str, Any]]:
        learning, acting = self.trainer.learner.microbatch, self.trainer.max_in_flight
        sizes = {"optim.microbatch": learning, "rollout.max_in_flight": acting}
        size = 2 ** (max(sizes.values()) - 1).bit_length() // 2
        while size >= fewest:
            yield {name: size for name, now in sizes.items() if now > size}
            size //= 2
        if fewest < math.inf:
            yield {"optim.remat": True}

    def smaller_rollout(self) -> dict[str, Any]:
        step = math.lcm(self.config.rollout.group_size, self.config.mesh.data or 1)
        worlds = self.config.rollout.worlds // 2 // step * step
        return {"rollout.worlds": worlds} if worlds else {}

    def footprint(self, local_devices: int = 1) -> Footprint:
        trainer, prompt = self.trainer, self.agent.prompt
        world, teams = trainer.world, len(trainer.world.teams)
        bank = bank_bytes(self.shape, self.config.lora, head=True)
        state, facts = _world_bytes(self.config.env)
        decisions = self.own_worlds * teams * world.team_size * world.ticks
        # Per decision: the facts, each answer with its log-probability, the alive flag and the reward.
        stored = decisions * (facts + 5 * len(prompt.option_counts) + 5)
        stored += decisions * _CRITIC_BYTES * self.config.critic.enabled
        weights, cache = self.weight_bytes, self.prefix_bytes(len(prompt.prefix))
        league = self.config.league.size * teams * bank
        together = trainer.learner.microbatches.teams_at_once
        acting = (
            weights,
            3 * teams * bank + league,
            stored + _WORLD_COPIES * self.own_worlds * state,
            (teams + 1) * cache,
            self._activations(trainer.acting, learning=False),
        )
        learning: tuple[float, ...] = (
            weights,
            (_STATE_COPIES * teams + _GRADIENT_COPIES * together) * bank + 2 * league,
            stored + _LEARNING_BYTES * decisions,
            CACHE_COPIES * together * cache,
            self._activations(trainer.learner.microbatches, learning=True),
        )
        learning = tuple(map(sum, zip(learning, self._critic_bytes(facts), strict=True)))
        return self.peak([acting, learning], local_devices)

    def sizes(self) -> str:
        return (
            f"Microbatches: {self.trainer.max_in_flight} decisions in acting and "
            f"{self.trainer.learner.microbatch} in learning, "
            f"of up to {self.agent.tokens_per_decision} tokens each"
        )

    def update(self, seconds: Seconds) -> tuple[str, dict[str, Work], str]:
        sampled, updates = self.random_play(), self.config.updates
        tokens = sampled.tokens if sampled else self.agent.tokens_per_decision
        longest = UpdateSize(self.config.rollout.worlds * self._most_decisions, tokens)
        played, how = (sampled, "in random play") if sampled else (longest, "if no unit dies")
        most = seconds(self.work(longest))
        return (
            f"{played.decisions:,.0f} decisions of {played.tokens:.0f} tokens, {how}",
            self.work(played),
            f"If no unit dies, an update has {longest.decisions:,} decisions and takes {duration(most)}, "
            f"and a run to update {updates:,} takes {duration(updates * most)}.",
        )

    def work(self, played: UpdateSize) -> dict[str, Work]:
        trainer, agent, epochs = self.trainer, self.agent, self.config.optim.epochs
        teams, learner = len(trainer.world.teams), trainer.learner
        # With packing, the tokens that sequences share make up for the padding.
        row = played.tokens if agent.packed else agent.tokens_per_decision
        tokens, prefix = played.decisions * row / (self.config.mesh.data or 1), len(agent.prompt.prefix)
        acting, learning = trainer.acting.tokens, learner.microbatches.tokens
        steps = teams * learner.minibatches * epochs
        return {
            "acting": self.passes(tokens / acting, acting, learning=False),
            "learning": self.passes(epochs * tokens / learning, learning, learning=True),
            "the prefix": self.passes(steps * bool(prefix), prefix, learning=True),
        }

    def random_play(self) -> UpdateSize | None:
        """From a sample of worlds that the scripted player `random` plays. None if one world is too large."""
        world, worlds = self.trainer.world, self.config.rollout.worlds
        sample = min(worlds, _SAMPLED_DECISIONS // self._most_decisions)
        if not sample or "random" not in world.players:
            return None

        def count() -> tuple[jax.Array, jax.Array]:
            keys = training_keys(jax.random.key(0), sample, 1)
            rollout: Any = play(world, teacher_policy(world, "random"), keys)[0]
            tokens = self.agent.token_counts(rollout.decisions.facts.reshape(rollout.alive.size, -1))
            return rollout.alive.sum(), tokens @ rollout.alive.ravel()

        decisions, tokens = map(int, jax.jit(count)())
        return UpdateSize(decisions * worlds / sample, tokens / max(decisions, 1))

    @property
    def _most_decisions(self) -> int:
        world = self.trainer.world
        return len(world.teams) * world.team_size * world.ticks

    def _critic_bytes(self, facts: int) -> tuple[int, ...]:
        """What a critic adds to each field of `Footprint`. It works on one team and one tick at a time."""
        critic = self.trainer.critic
        if critic is None:
            return (0,) * 5
        weights = tree_bytes(jax.eval_shape(critic.init, jax.eval_shape(jax.random.key, 0)).weights)
        work = 4 * critic.settings.width * facts * self.own_worlds * critic.world.team_size
        return 0, _STATE_COPIES * weights, work, 0, 0

    def _activations(self, microbatches: Microbatching, *, learning: bool) -> float:
        prompt, tokens, together = self.agent.prompt, microbatches.tokens, microbatches.teams_at_once
        prefix, length, copies = len(prompt.prefix), prompt.rows.longest_row, 0.0
        if isinstance(microbatches, Packed):
            tiles, length, _ = microbatches.size
            if together > 1:  # each tile gets a copy of its team's bank and prefix
                copies = tiles * (self.prefix_bytes(prefix) + bank_bytes(self.shape, self.config.lora, True))
        working = max(
            max(
                tokens * self.working_bytes(kind, length, prefix),
                together * prefix * self.working_bytes(kind, prefix),
            )
            for kind in set(self.shape.layer_types)
        )
        if not learning:
            return ACTING_COPIES * working + self.sliced_bytes + copies
        kept = (together * prefix + tokens) * self.kept_bytes
        return kept + LEARNING_COPIES * working + self.sliced_bytes + 2 * copies


@functools.lru_cache(maxsize=16)
def _world_bytes(settings: Any) -> tuple[int, int]:
    """The bytes of one world's state and observations, and of one unit's facts."""
    world = settings.world()
    start = jax.eval_shape(lambda: world.reset(jax.random.key(0)))
    facts = tree_bytes(jax.eval_shape(world.facts, start[1].obs))
    return tree_bytes(start), facts // (len(world.teams) * world.team_size)
