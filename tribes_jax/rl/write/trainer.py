"""One update of the `write` agent: fill a batch with episodes, then each team learns from its part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.agents.banks import Bank, init_bank
from tribes_jax.agents.write.sampler import Adapters
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import Lineup, Player, Progress
from tribes_jax.rl.league import draw_opponents, new_league, with_snapshot
from tribes_jax.rl.mesh import replicated
from tribes_jax.rl.optimizer import Trained
from tribes_jax.rl.settings import FilterSettings, IntrinsicSettings, RolloutSettings, ScheduleSettings
from tribes_jax.rl.state import TrainState
from tribes_jax.rl.team_settings import LeagueSettings
from tribes_jax.rl.write import metrics as measure
from tribes_jax.rl.write.batches import Example
from tribes_jax.rl.write.episodes import TRAINING, RolloutWorker
from tribes_jax.rl.write.groups import AdvantageFilter, Trajectory, fill_batch
from tribes_jax.rl.write.intrinsic import intrinsic_signal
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
    league: LeagueSettings = field(default_factory=LeagueSettings)
    trajectories: list[Trajectory] = field(default_factory=list, init=False)  # of the last update
    metrics: dict[str, float] = field(default_factory=dict, init=False)  # likewise

    def __post_init__(self) -> None:
        self.mesh, self.model = self.learner.mesh, self.learner.model
        self.max_in_flight = self.worker.sampler.slots
        self.teams = self.worker.world.teams
        self._seats = [n for n, player in enumerate(self.worker.world.lineup) if player.learns]
        jit = partial(jax.jit, out_shardings=replicated(self.mesh))
        self._open, self._close = jit(self._by_team_and_rate), jit(self._next_state)
        self._by_team, self._opponents = jit(self._unstack), jit(self._draw_opponents)

    def init(self, seed: int) -> TrainState:
        return jax.jit(self._init, out_shardings=replicated(self.mesh))(np.uint32(seed))

    def bank(self, state: TrainState, team: int = 0) -> Bank:
        return self._by_team(state.banks)[team]

    def adapters(self, state: TrainState) -> Adapters:
        """For evaluation. They are as many as in training, so that the sampler need not compile again."""
        banks = self._by_team(state.banks)
        return self._adapters(banks, banks if state.league else [])

    def compile(self, state: TrainState) -> None:
        """The programs that all updates use. Those for a row length wait until an episode needs them."""
        (own, *_), rate = self._open(state)
        gradient, _ = self.learner.gradient(own[0], [], Phase("echo", 1.0))
        jax.block_until_ready(self.learner.step(own, gradient, rate))

    def update(self, state: TrainState) -> tuple[TrainState, dict[str, float]]:
        """`state` is not donated, so it can still be saved while the update runs."""
        learner, worker, update = self.learner, self.worker, int(state.update) + 1
        phase = phase_at(update, learner.loss, self.schedule, self.intrinsic)
        (trained, rate), learner.tokens = self._open(state), 0
        generator = np.random.default_rng([*np.asarray(state.key).tolist(), update])
        if self.demonstrations and phase.objective == "imitation":
            first = (update - 1 - self.schedule.observe_updates) * self.rollout.worlds
            chats = self.demonstrations(range(first, first + self.rollout.worlds))
            trained = self._supervise(trained, rate, chats, phase, generator)
            return self._close(state, trained, np.int32(0)), self.metrics
        teacher = self._scripted_player(phase, update)
        self.tell_progress(state)
        worker.sampler.usage()  # an evaluation's work is not this update's

        filters = [self._filter(phase, teacher, bank, rate) for bank, _ in trained]
        trajectories, groups, metrics = self._collect(state, [bank for bank, _ in trained], filters, teacher)
        examples = []
        for team, own_filter in zip(self.teams, filters, strict=True):
            own = [n for n, one in enumerate(trajectories) if self._team_of(one.transcript.speaker) == team]
            for number, one in zip(own, own_filter.standardised([trajectories[n] for n in own]), strict=True):
                trajectories[number] = one
            examples.append([own_filter.example(trajectories[n]) for n in own if not trajectories[n].dropped])
        metrics = (
            measure.episode_metrics(trajectories) | measure.seat_metrics(trajectories, worker.world) | metrics
        )
        metrics |= self._learn_all(state, trained, rate, examples, phase, generator, sampled=not teacher)

        acting = worker.sampler.usage()
        metrics |= {
            "lr": float(rate),
            "echo": phase.echo,
            "tokens": acting["tokens_computed"] + learner.tokens,
        }
        metrics |= {f"acting/{name}": value for name, value in acting.items()} | dict(worker.world.usage())
        self.trajectories, self.metrics = trajectories, metrics
        return self._close(state, trained, np.int32(groups)), metrics

    def _filter(self, phase: Phase, teacher: str | None, bank: Bank, rate: jax.Array) -> AdvantageFilter:
        learner, cuts_last = self.learner, self.worker.world.ranks_cuts_last
        signal = partial(intrinsic_signal, self.intrinsic.signal, learner, bank, rate)
        vocabulary, estimator = self.model.shape.vocabulary, learner.losses[phase.objective].estimator
        return AdvantageFilter(
            phase, learner.loss, self.filters, vocabulary, bool(teacher), signal, cuts_last, estimator
        )

    def _collect(
        self, state: TrainState, banks: list[Bank], filters: list[AdvantageFilter], teacher: str | None
    ) -> tuple[list[Trajectory], int, dict[str, float]]:
        """The trajectories of the seats that learn, how many groups were played, and the league's metrics."""
        world, key, position = (
            self.worker.world,
            np.asarray(state.key).tolist(),
            int(np.asarray(state.position)),
        )
        # A scripted player would only repeat itself in a group.
        size = 1 if teacher else self.rollout.group_size
        snapshots, frozen = self._opponents(state) if state.league else ([], None)
        adapters, frozen = self._adapters(banks, snapshots), None if teacher else jax.device_get(frozen)

        def lineup(group: int) -> Lineup:
            taken = () if frozen is None else np.array(self._seats)[frozen[group]]
            return tuple(
                own._replace(kind="snapshot") if n in taken else own for n, own in enumerate(world.lineup)
            )

        def play(numbers: range) -> list[Trajectory]:
            tasks = {n: world.training_task(key[0] >> 1, position + n) for n in numbers}
            lineups = {n: lineup(n) for n in numbers}
            members = [(n, member) for n in numbers for member in range(size)]
            keys = [(TRAINING, *key, position + n, member) for n, member in members]
            tries = self.worker.play(
                [tasks[n] for n, _ in members], keys, adapters, [lineups[n] for n, _ in members], teacher
            )
            groups = {
                n: [one for own in tries[place * size : (place + 1) * size] for one in own]
                for place, n in enumerate(numbers)
            }
            found = []
            for seat in self._seats:  # each has its own baseline, even where seats share an adapter
                own = [[one[seat] for one in groups[n]] if lineups[n][seat].learns else [] for n in numbers]
                found += filters[self.teams.index(self._team_of(seat))].trajectories(own, numbers[0])
            return sorted(found, key=lambda one: (one.group, one.episode))

        trajectories, groups = fill_batch(
            play, self.rollout.worlds, size, self.filters, first=not state.update
        )
        against = [
            one.transcript.reward
            for one in trajectories
            if frozen is not None and frozen[one.group].any() and not one.transcript.outcome.error
        ]
        return trajectories, groups, {"league_reward": float(np.mean(against))} if against else {}

    def _learn_all(
        self,
        state: TrainState,
        trained: list[Trained],
        rate: jax.Array,
        examples: Sequence[Sequence[Example]],
        phase: Phase,
        generator: np.random.Generator,
        *,
        sampled: bool,
    ) -> dict[str, float]:
        """Replaces each team in `trained` by what it learns from its `examples`. Returns the metrics."""
        loss, steps = self.learner.losses[phase.objective], []
        references = None if state.reference is None else self._by_team(state.reference)
        under_base, under_new = [], []
        for team, own in enumerate(examples):
            if own and phase.reinforces and (loss.needs_reference or self.log_base_kl):
                reference = references[team] if references else self.learner.zeros_like(trained[team][0])
                under_base += (base := self._sampled_under(reference, own))
                own = [one._replace(reference=found) for one, found in zip(own, base, strict=True)]
            trained[team], own_steps = self._learn(trained[team], rate, own, phase, generator)
            steps.append(own_steps)
            if own and sampled and self.log_update_kl:
                under_new += self._sampled_under(trained[team][0], own)
        every, metrics = [one for own in examples for one in own], measure.step_metrics(steps, phase)
        if under_base:
            metrics["base_kl"] = measure.kl_from_sampler(every, under_base)
        if every and sampled:
            metrics["sampled_entropy"] = measure.sampled_entropy(every)
        if under_new and not metrics["skipped_steps"]:
            metrics["update_kl"] = measure.kl_from_sampler(every, under_new)
        return metrics

    def _team_of(self, speaker: int) -> str:
        return self.worker.world.lineup[speaker].team

    def _adapters(self, banks: Sequence[Bank], snapshots: Sequence[Bank]) -> Adapters:
        kinds = ("team", banks), ("snapshot", snapshots)
        return {
            Player(kind, team=team): self.learner.agent.adapter(bank)
            for kind, own in kinds
            for team, bank in zip(self.teams, own, strict=False)
        }

    def tell_progress(self, state: TrainState) -> None:
        self.worker.world.progress = Progress(
            int(state.update), self.updates, int(np.asarray(state.position))
        )

    def _supervise(
        self,
        trained: Sequence[Trained],
        rate: jax.Array,
        chats: Sequence[Transcript],
        phase: Phase,
        generator: np.random.Generator,
    ) -> list[Trained]:
        """Every team learns from all the chats."""
        examples = [Example(chat, chat.sampled, np.zeros_like(chat.body)) for chat in chats]
        trained, steps = zip(
            *(self._learn(own, rate, examples, phase, generator) for own in trained), strict=True
        )
        counts = {"trained_episodes": len(chats), "decisions": sum(len(chat.turns) for chat in chats)}
        counts |= {"env_steps": 0, "tokens": self.learner.tokens}
        self.trajectories, self.metrics = (
            [],
            measure.step_metrics(steps, phase) | counts | {"lr": float(rate)},
        )
        return list(trained)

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
        keys = [bank_key, *(jax.random.fold_in(bank_key, team) for team in range(2, len(self.teams) + 1))]
        own = [init_bank(key, self.model.shape, self.learner.agent.lora, head=False) for key in keys]
        banks, optimizer = _stack([(bank, self.learner.optimizer.init(bank)) for bank in own])
        key, league = jax.random.key_data(run_key), new_league(banks, self.league.size)
        return TrainState(banks, optimizer, key, jnp.int32(0), position=jnp.int32(0), league=league)

    def _unstack(self, tree: Any) -> list[Any]:
        return [jax.tree.map(itemgetter(team), tree) for team in range(len(self.teams))]

    def _by_team_and_rate(self, state: TrainState) -> tuple[list[Trained], jax.Array]:
        return self._unstack((state.banks, state.optimizer)), self.learner.optimizer.learning_rate(
            state.update
        )

    def _draw_opponents(self, state: TrainState) -> tuple[list[Bank], jax.Array]:
        assert state.league
        groups = self.rollout.worlds * self.filters.max_batches  # more than any update plays
        banks, frozen = draw_opponents(
            state.league, state.key, state.update, groups, len(self._seats), self.league
        )
        return self._unstack(banks), frozen

    def _next_state(self, state: TrainState, trained: list[Trained], groups: jax.Array) -> TrainState:
        assert state.position is not None
        (banks, optimizer), update = _stack(trained), state.update + 1
        league = with_snapshot(state.league, banks, update, self.league.every)
        position = state.position + groups
        return state._replace(
            banks=banks, optimizer=optimizer, update=update, position=position, league=league
        )


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
