"""The cost model of the `write` agent: KV cache slots while sampling, and long sequences in training."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tribes_jax.agents.write.agent import WriteAgent
from tribes_jax.agents.write.passes import pass_sizes
from tribes_jax.agents.write.sampler import DEFAULT_SLOTS, chats
from tribes_jax.config.presets import override
from tribes_jax.envs.text_protocol import TextWorld
from tribes_jax.methods.workload import (
    ACTING_COPIES,
    CACHE_COPIES,
    LEARNING_COPIES,
    Footprint,
    Seconds,
    Work,
    Workload,
    bank_bytes,
)
from tribes_jax.methods.write.seating import most_trajectories
from tribes_jax.rl.write.learner import WriteLearner
from tribes_models.attention import LONGEST_FUSED_TREE
from tribes_models.shape import ATTENTION
from tribes_models.slot_cache import slot_length

# Copies of the bank. The state is the bank and Adam's two moments, and an update works on a copy of it.
_HELD_COPIES, _GRADIENT_COPIES, _STEP_COPIES = 6, 3, 5
_LOGIT_COPIES = 4  # of one slice of float32 logits
_HIDDEN_COPIES = 4  # of a row's last hidden states and their gradients, in float32
_TRANSCRIPT_BYTES = 32  # for each token of an episode, on the host: ids, masks, log-probabilities and text

WRITTEN_SHARE = 0.5  # the assumed share of an episode's tokens that are generated


@dataclass(frozen=True)
class WriteWorkload(Workload):
    parts: ClassVar[dict[str, str]] = Workload.parts | {
        "rollout": "episodes, which stay on the host",
        "caches": "the shared prefix, and the slots while they are held",
        "activations": "one pass, with one slice of the logits",
    }
    agent: WriteAgent  # its settings may be older than `config`
    world: TextWorld  # seated

    @functools.cached_property
    def learner(self) -> WriteLearner:
        """With no weights and no devices. Its programs can be lowered, but not run."""
        config = self.config
        agent = WriteAgent(self.agent.chat, config.agent, config.lora)
        settings = (
            config.loss,
            config.optim,
            most_trajectories(config, self.world),
            config.rollout.group_size,
        )
        return WriteLearner(agent, self.model, self.mesh, *settings)

    @property
    def slots(self) -> int:
        return self.config.rollout.max_in_flight or DEFAULT_SLOTS

    @property
    def prefix_length(self) -> int:
        return len(self.agent.chat.shared_prefix.ids)

    @property
    def widest_pass(self) -> int:
        """The most tokens that a device prefills at once."""
        return pass_sizes(self.model, self.slots)[0].width

    @property
    def slot_bytes(self) -> float:
        """One device's KV cache: each slot has room for an episode of the greatest length."""
        room = self.config.agent.max_episode_tokens - self.prefix_length
        return self.slots * self.prefix_bytes(
            slot_length(room, self.model.kernels), self.model.dtype.itemsize
        )

    def footprint(self, local_devices: int = 1) -> Footprint:
        return self.peak(list(self.stages().values()), local_devices)

    def stages(self) -> dict[str, tuple[float, ...]]:
        config, on_cpu = self.config, self.platform == "cpu"
        weights, bank = self.weight_bytes, bank_bytes(self.shape, config.lora, head=False)
        world, teams, pool = self.world, len(self.world.teams), config.league.size
        fixed = {
            *world.opponent_adapters,
            *(own.source for own in world.lineup if own.kind in ("base", "adapter")),
        }
        drawn = teams * bool(pool)  # the league's snapshots in play
        prefix, opponents = self.prefix_bytes(self.prefix_length), len(fixed) + teams - 1 + drawn
        frozen = len(fixed - {""}) + drawn  # assumed to be as large as a trained adapter
        held = ((_HELD_COPIES + 2 * pool) * teams + frozen) * bank
        episodes = (
            config.rollout.worlds
            * len(world.speakers)
            * (config.filter.max_batches if config.filter.refill else 1)
        )
        # Only on a CPU do the episodes share the device's memory, and is the KV cache kept during training.
        stored = on_cpu * episodes * config.agent.max_episode_tokens * _TRANSCRIPT_BYTES / self.mesh.size
        resting = on_cpu * self.slot_bytes + opponents * prefix
        joined = (teams + frozen) * bank + (1 + opponents) * prefix if opponents else 0
        sampling = self.slot_bytes + (1 + opponents) * prefix + joined
        training = resting + CACHE_COPIES * prefix
        return {
            "acting": (weights, held, stored, sampling, self._acting()),
            "learning": (weights, held + _GRADIENT_COPIES * bank, stored, training, self._learning()),
            "stepping": (weights, held + _STEP_COPIES * bank, stored, resting, 0),
        }

    def savings(self, fewest: float) -> Iterator[dict[str, Any]]:
        """Each shrinks the largest stage. Sequences are long, so even one keeps a device busy."""
        work = self
        while fewest < math.inf:
            stages, rows = work.stages(), work.learner.microbatch
            stage = max(stages, key=lambda name: sum(stages[name]))
            fewer = {"rollout.max_in_flight": max(work.slots // 2, chats(self.world, self.world.lineup))}
            can_spare = fewest <= fewer["rollout.max_in_flight"] < work.slots
            if stage == "learning" and rows > 1:
                change: dict[str, Any] = {"optim.microbatch": rows // 2}
            elif stage == "learning" and not work.config.optim.remat:
                change = {"optim.remat": True}
            elif can_spare and (stage == "acting" or self.platform == "cpu"):
                change = fewer
            else:
                return
            yield change
            work = replace(work, config=override(work.config, change))

    def smaller_rollout(self) -> dict[str, Any]:
        tokens = self.config.agent.max_episode_tokens // 2
        return {"agent.max_episode_tokens": tokens} if tokens >= max(2 * self.prefix_length, 256) else {}

    def stage_totals(self) -> dict[str, float]:
        return {name: sum(parts) for name, parts in self.stages().items()}

    def growing_bytes(self, footprint: Footprint) -> int:
        return footprint.rollout + footprint.caches + footprint.activations

    def sizes(self) -> str:
        size, cap = self.learner.microbatch, self.config.agent.max_episode_tokens
        return (
            f"Episodes: up to {cap:,} tokens, {self.prefix_length:,} of them shared; {self.slots} slots in "
            f"acting and {size} in learning{', with remat' * self.config.optim.remat}"
        )

    def update(self, seconds: Seconds) -> tuple[str, dict[str, Work], str]:
        what = f"{self.config.rollout.worlds:,} episodes of full length, {WRITTEN_SHARE:.0%} of it written"
        return what, self.work(), "Shorter episodes take less, and refills more."

    def pass_counts(self) -> tuple[float, float, float]:
        """One device's prefill passes, decoding steps and gradient microbatches, if all are full."""
        episodes = self.config.rollout.worlds * len(self.world.team_of_seat) / (self.config.mesh.data or 1)
        tokens = episodes * (self.config.agent.max_episode_tokens - self.prefix_length)
        gradients = self.config.optim.epochs * episodes / self.learner.microbatch
        return tokens * (1 - WRITTEN_SHARE) / self.widest_pass, tokens * WRITTEN_SHARE / self.slots, gradients

    def work(self) -> dict[str, Work]:
        prefills, steps, gradients = self.pass_counts()
        decoding = self.passes(steps, self.slots, learning=False)
        return {
            "reading": self.passes(prefills, self.widest_pass, learning=False),
            # A decoding step also gathers and reads its KV cache slots, which are half full on average.
            "writing": decoding._replace(traffic=decoding.traffic + steps * 3 * self.slot_bytes / 2),
            "learning": self.passes(gradients, self.learner.microbatch_tokens, True),
        }

    def _acting(self) -> float:
        """The largest prefill pass. It attends to the shared prefix, and to its slots a block at a time."""
        kinds, keys = set(self.shape.layer_types), self.prefix_length + self.model.kernels.attention_block
        working = max(
            size.rows * size.length * self.working_bytes(kind, size.length, keys * (kind == ATTENTION))
            for size in pass_sizes(self.model, self.slots)
            for kind in kinds
        )
        prefix = max(self._row_bytes(kind, 1, self.prefix_length, 0) for kind in kinds)
        return ACTING_COPIES * max(working, prefix) + self._logits(self.slots) + self.sliced_bytes

    def _learning(self) -> float:
        """One microbatch of the longest sequences, or the shared prefix's separate backward pass."""
        # XLA's CPU scheduler trades memory for threads: it recomputes several layers of a period at once.
        overlap = (1 + self.shape.period) / 2 if self.platform == "cpu" and self.config.optim.remat else 1
        copies = LEARNING_COPIES * min(overlap, 2.5)

        def gradient(rows: int, length: int, cached: int) -> float:
            working = max(self._row_bytes(kind, rows, length, cached) for kind in set(self.shape.layer_types))
            kept = self.kept_bytes + 4 * _HIDDEN_COPIES * self.shape.hidden
            return rows * length * kept + max(copies * working, self._logits(self.model.kernels.logit_block))

        length = self.learner.largest.length
        count = self.learner.microbatch_tokens // length
        rows = gradient(count, length, self.prefix_length)
        if self.platform != "cpu" and self.config.mesh.model == 1 and length <= LONGEST_FUSED_TREE:
            rows += 2 * count * (self.prefix_length + length) ** 2  # cuDNN's mask, in bfloat16
        return max(rows, gradient(1, self.prefix_length, 0)) + self.sliced_bytes

    def _row_bytes(self, kind: str, rows: int, length: int, cached: int) -> float:
        """One layer's intermediates. Long sequences attend one block of queries at a time."""
        if kind != ATTENTION or length <= self.model.kernels.longest_plain_row:
            return rows * length * self.working_bytes(kind, length, cached)
        block = self.model.kernels.attention_block
        return rows * (
            (length - block) * self.working_bytes(kind, 0) + block * self.working_bytes(kind, block)
        )

    def _logits(self, places: int) -> float:
        copies = _LOGIT_COPIES + bool(self.config.agent.truncation)  # what the bisection reads
        return 4 * copies * places * self.shape.vocabulary
