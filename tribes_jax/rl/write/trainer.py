"""One update of the `write` agent: fill a batch with episodes, then learn from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.agents.banks import Bank, init_bank
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import Progress
from tribes_jax.rl.mesh import replicated
from tribes_jax.rl.optimizer import Trained
from tribes_jax.rl.settings import FilterSettings, IntrinsicSettings, RolloutSettings, ScheduleSettings
from tribes_jax.rl.state import TrainState
from tribes_jax.rl.write import metrics as measure
from tribes_jax.rl.write.batches import Example, observed_tokens
from tribes_jax.rl.write.episodes import TRAINING, RolloutWorker
from tribes_jax.rl.write.groups import AdvantageFilter, Trajectory, fill_batch
from tribes_jax.rl.write.learner import WriteLearner
from tribes_jax.rl.write.schedule import Phase, phase_at


@dataclass
class WriteTrainer:
    worker: RolloutWorker
    learner: WriteLearner
    rollout: RolloutSettings
    filters: FilterSettings
    schedule: ScheduleSettings
    intrinsic: IntrinsicSettings
    log_update_kl: bool = False  # each of these costs one more forward pass over the batch
    log_base_kl: bool = False
    updates: int = 0  # of the whole run
    # Supervised warm-up's chats with these numbers, in place of a scripted player's episodes.
    demonstrations: Callable[[range], list[Transcript]] | None = None
    trajectories: list[Trajectory] = field(default_factory=list, init=False)  # of the last update
    metrics: dict[str, float] = field(default_factory=dict, init=False)  # likewise

    def __post_init__(self) -> None:
        self.mesh, self.model = self.learner.mesh, self.learner.model
        self.max_in_flight = self.worker.sampler.slots
        self._open = jax.jit(self._own_and_rate, out_shardings=replicated(self.mesh))
        self._only = jax.jit(partial(jax.tree.map, lambda leaf: leaf[0]), out_shardings=replicated(self.mesh))
        self._close = jax.jit(_next_state, out_shardings=replicated(self.mesh))

    def init(self, seed: int) -> TrainState:
        return jax.jit(self._init, out_shardings=replicated(self.mesh))(np.uint32(seed))

    def bank(self, state: TrainState) -> Bank:
        """As the sampler takes it."""
        return self._open(state)[0][0]

    def compile(self, state: TrainState) -> None:
        """The programs that all updates use. Those for a row length wait until an episode needs them."""
        own, rate = self._open(state)
        gradient, _ = self.learner.gradient(own[0], [], Phase("echo", 1.0))
        jax.block_until_ready(self.learner.step(own, gradient, rate))

    def update(self, state: TrainState) -> tuple[TrainState, dict[str, float]]:
        """`state` is not donated, so it can still be saved while the update runs."""
        learner, worker = self.learner, self.worker
        key, update = tuple(np.asarray(state.key).tolist()), int(state.update) + 1
        position = int(np.asarray(state.position))
        phase = phase_at(update, learner.loss, self.schedule, self.intrinsic)
        own, rate = self._open(state)
        bank, learner.tokens = own[0], 0
        generator = np.random.default_rng([*key, update])
        if self.demonstrations and phase.objective == "imitation":
            first = (update - 1 - self.schedule.observe_updates) * self.rollout.worlds
            chats = self.demonstrations(range(first, first + self.rollout.worlds))
            return self._close(
                state, self._supervise(own, rate, chats, phase, generator), np.int32(0)
            ), self.metrics
        player = self._scripted_player(phase, update)
        self.tell_progress(state)
        worker.sampler.usage()  # an evaluation's work is not this update's

        signal = partial(intrinsic_signal, self.intrinsic.signal, learner, bank, rate)
        vocabulary, cuts_last = self.model.shape.vocabulary, worker.world.ranks_cuts_last
        loss = learner.losses[phase.objective]
        advantage_filter = AdvantageFilter(
            phase, learner.loss, self.filters, vocabulary, bool(player), signal, cuts_last, loss.estimator
        )
        # A scripted player would only repeat itself in a group.
        group_size = 1 if player else self.rollout.group_size

        def play(numbers: range) -> list[Trajectory]:
            tasks = {n: worker.world.training_task(key[0] >> 1, position + n) for n in numbers}
            members = [(n, member) for n in numbers for member in range(group_size)]
            keys = [(TRAINING, *key, position + n, member) for n, member in members]
            tries = worker.play([tasks[n] for n, _ in members], keys, bank, player)
            groups = (tries[first : first + group_size] for first in range(0, len(tries), group_size))
            return advantage_filter.trajectories(
                [[one for own in group for one in own] for group in groups], numbers[0]
            )

        trajectories, groups = fill_batch(
            play, self.rollout.worlds, group_size, self.filters, first=update == 1
        )
        trajectories = advantage_filter.standardised(trajectories)
        examples = [
            advantage_filter.example(one.transcript, one.advantage) for one in trajectories if not one.dropped
        ]
        metrics = measure.episode_metrics(trajectories)
        if examples and phase.reinforces and (loss.needs_reference or self.log_base_kl):
            reference = learner.zeros_like(bank) if state.reference is None else self._only(state.reference)
            base = self._sampled_under(reference, examples)
            examples = [
                example._replace(reference=found) for example, found in zip(examples, base, strict=True)
            ]
            metrics["base_kl"] = measure.kl_from_sampler(examples, base)
        own, steps = self._learn(own, rate, examples, phase, generator)
        metrics |= measure.step_metrics(steps, phase)
        if examples and not player:
            metrics["sampled_entropy"] = measure.sampled_entropy(examples)
            if self.log_update_kl and not metrics["skipped_steps"]:
                metrics["update_kl"] = measure.kl_from_sampler(
                    examples, self._sampled_under(own[0], examples)
                )

        acting = worker.sampler.usage()
        metrics |= {
            "lr": float(rate),
            "echo": phase.echo,
            "tokens": acting["tokens_computed"] + learner.tokens,
        }
        metrics |= {f"acting/{name}": value for name, value in acting.items()} | dict(worker.world.usage())
        self.trajectories, self.metrics = trajectories, metrics
        return self._close(state, own, np.int32(groups)), metrics

    def tell_progress(self, state: TrainState) -> None:
        self.worker.world.progress = Progress(
            int(state.update), self.updates, int(np.asarray(state.position))
        )

    def _supervise(
        self,
        own: Trained,
        rate: jax.Array,
        chats: Sequence[Transcript],
        phase: Phase,
        generator: np.random.Generator,
    ) -> Trained:
        examples = [Example(chat, chat.sampled, np.zeros_like(chat.body)) for chat in chats]
        own, steps = self._learn(own, rate, examples, phase, generator)
        counts = {"trained_episodes": len(chats), "decisions": sum(len(chat.turns) for chat in chats)}
        counts |= {"env_steps": 0, "tokens": self.learner.tokens}
        self.trajectories, self.metrics = (
            [],
            measure.step_metrics(steps, phase) | counts | {"lr": float(rate)},
        )
        return own

    def _scripted_player(self, phase: Phase, update: int) -> str | None:
        if update <= self.schedule.observe_updates:
            return self.schedule.observe_player
        teacher = self.learner.loss.teacher
        return teacher or self.worker.world.players[0] if phase.objective == "imitation" else None

    def _sampled_under(self, bank: Bank, examples: Sequence[Example]) -> list[np.ndarray]:
        episodes = [example.transcript for example in examples]
        sampled = [Example(episode, episode.sampled, np.zeros_like(episode.body)) for episode in episodes]
        return self.learner.log_probabilities(bank, sampled)

    def _learn(
        self,
        own: Trained,
        rate: jax.Array,
        examples: Sequence[Example],
        phase: Phase,
        generator: np.random.Generator,
    ) -> tuple[Trained, list[dict[str, float]]]:
        """The learner's old log-probabilities come free in the first step. Later steps need a pass."""
        learner, own_ratio = self.learner, self.learner.losses[phase.objective].own_ratio
        count, later = min(learner.optim.minibatches or 1, len(examples)), examples
        if own_ratio and count * learner.optim.epochs > 1:
            scored = zip(examples, self._sampled_under(own[0], examples), strict=True)
            later = [one._replace(transcript=replace(one.transcript, logprobs=old)) for one, old in scored]
        steps: list[dict[str, Any]] = []
        for _ in range(learner.optim.epochs if examples else 0):
            for numbers in np.array_split(generator.permutation(len(examples)), count):
                minibatch = [(later if steps else examples)[number] for number in sorted(numbers)]
                gradient, sums = learner.gradient(own[0], minibatch, phase, own_ratio and not steps)
                own, outcome = learner.step(own, gradient, rate)
                steps.append(sums | outcome | {"written": sum(one.written.sum() for one in minibatch)})
        return own, jax.tree.map(float, jax.device_get(steps))

    def _init(self, seed: jax.Array) -> TrainState:
        bank_key, run_key = jax.random.split(jax.random.key(seed))
        bank = init_bank(bank_key, self.model.shape, self.learner.agent.lora, head=False)
        banks, optimizer = jax.tree.map(lambda leaf: leaf[None], (bank, self.learner.optimizer.init(bank)))
        return TrainState(banks, optimizer, jax.random.key_data(run_key), jnp.int32(0), None, jnp.int32(0))

    def _own_and_rate(self, state: TrainState) -> tuple[Trained, jax.Array]:
        own = jax.tree.map(lambda leaf: leaf[0], (state.banks, state.optimizer))
        return own, self.learner.optimizer.learning_rate(state.update)


def _next_state(state: TrainState, own: Trained, groups: jax.Array) -> TrainState:
    assert state.position is not None
    banks, optimizer = jax.tree.map(lambda leaf: leaf[None], own)
    return state._replace(
        banks=banks, optimizer=optimizer, update=state.update + 1, position=state.position + groups
    )


def intrinsic_signal(
    signal: str, learner: WriteLearner, bank: Bank, rate: jax.Array, episodes: Sequence[Transcript]
) -> list[float | None]:
    """`surprise` is 1 less the probability. `progress` is its rise in a trial step on these episodes' ECHO
    loss, and 0 where it falls. That step starts from a fresh optimizer, and is discarded.

    Each lies between 0 and 1. An episode gets the mean over its replies, and not the sum, which would reward
    long episodes. It is None for an episode in which the world never replied.
    """
    examples = [
        Example(episode, np.zeros_like(episode.sampled), observed_tokens(episode, learner.loss.echo_roles))
        for episode in episodes
    ]

    def probabilities(bank: Bank) -> list[np.ndarray]:
        return list(map(reply_probabilities, examples, learner.log_probabilities(bank, examples)))

    before = probabilities(bank)
    if signal == "surprise":
        return [_mean(1 - own) for own in before]
    gradient, _ = learner.gradient(bank, examples, Phase("echo", 1.0))
    (trial, _), _ = learner.step((bank, learner.fresh_optimizer(bank)), gradient, rate)
    return [_mean(np.maximum(new - old, 0)) for old, new in zip(before, probabilities(trial), strict=True)]


def reply_probabilities(example: Example, log_probabilities: np.ndarray) -> np.ndarray:
    """The geometric mean of its tokens' probabilities, for each message of the world with observed ones."""
    spans = (slice(*span) for span in example.transcript.spans)
    replies = (log_probabilities[span][example.observed[span]] for span in spans)
    return np.exp([reply.mean(dtype=np.float64) for reply in replies if len(reply)])


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
