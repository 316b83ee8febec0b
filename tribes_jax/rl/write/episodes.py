"""The rollout worker: it plays tasks to the end, and retries an episode whose world fails."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from tribes_jax.agents.write.sampler import Adapters, Sampler
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import Episode, Lineup, Outcome, Reply, Task, TextWorld
from tribes_jax.errors import RunError
from tribes_models.progress import progress

TRAINING, HELD_OUT = 0, 1  # the first number of an episode's sampling key
SCRIPTED_AT_ONCE = 256


Tries = list[list[Transcript]]  # the attempts at one task, each by speaker


@dataclass(frozen=True)
class RolloutWorker:
    world: TextWorld
    sampler: Sampler
    retries: int
    batch: int | None = None  # the most episodes that the world scores at once; by default all
    frozen: Adapters = field(default_factory=dict)  # of the players that never change

    def play(
        self,
        tasks: Sequence[Task],
        keys: Sequence[tuple[int, ...]],
        adapters: Adapters,
        lineups: Sequence[Lineup] | None = None,
        teacher: str | None = None,
    ) -> list[Tries]:
        """All attempts at a task but the last ended in an error, and so may that one."""
        tries: list[Tries] = [[] for _ in tasks]
        lineups, waiting = lineups or [self.world.lineup] * len(tasks), list(range(len(tasks)))
        for attempt in range(self.retries + 1):
            own = (
                [tasks[n] for n in waiting],
                [(*keys[n], attempt) for n in waiting],
                [lineups[n] for n in waiting],
            )
            played = self.sampler.play_lineups(self.world, *own, {**adapters, **self.frozen}, teacher=teacher)
            for number, episode in zip(waiting, played, strict=True):
                tries[number].append(episode)
                for transcript in episode:
                    check_finite(self.world, transcript.task, transcript.outcome)
                    if not np.isfinite(transcript.logprobs).all():
                        raise RunError(
                            "The model's logits are not finite. Check its weights, or use float32."
                        )
            waiting = [number for number in waiting if tries[number][-1][0].outcome.error]
            if not waiting:
                break
        return self._scored(tries)

    def _scored(self, tries: list[Tries]) -> list[Tries]:
        played, size = (
            [own[-1] for own in tries if not own[-1][0].outcome.error],
            self.batch or len(tries) or 1,
        )
        for finished in (played[first : first + size] for first in range(0, len(played), size)):
            transcripts = [own for episode in finished for own in episode]
            ids: list[list[int]] = [
                own.ids[own.turns[0].start : own.turns[-1].stop].tolist() if own.turns else []
                for own in transcripts
            ]
            tasks, outcomes = [own.task for own in transcripts], [own.outcome for own in transcripts]
            scored = iter(self.world.score(tasks, outcomes, ids))
            for episode in finished:
                episode[:] = [replace(own, outcome=next(scored)) for own in episode]
        if jax.process_count() > 1:
            _check_same_everywhere(self.world, [one.reward for own in tries for one in own[-1]])
        return tries

    def play_held_out(
        self, tasks: Sequence[Task], seed: int, adapters: Adapters, lineup: Lineup, first: int = 0
    ) -> list[Tries]:
        """Sampling depends only on the seed and the episode's index, so evaluations can be paired."""
        keys = [(HELD_OUT, seed, first + n) for n in range(len(tasks))]
        return self.play(tasks, keys, adapters, [lineup] * len(tasks))


def _check_same_everywhere(world: TextWorld, rewards: Sequence[float]) -> None:
    """Each process scores every episode, and they would otherwise go on to train on different batches."""
    found = process_allgather(np.array(rewards, np.float32))
    if (found != found[0]).any():
        raise RunError(
            f"{world.name} gave the processes different rewards for the same episodes. Make its rewards "
            "deterministic, or train in one process."
        )


def check_finite(world: TextWorld, task: Task, outcome: Outcome) -> Outcome:
    values = {} if outcome.error else {**outcome.metrics, "reward": sum(outcome.rewards.values())}
    for name, value in values.items():
        if not math.isfinite(value):
            raise RunError(
                f"{world.name} gave a {name} that is not finite ({value}) on the task {task.name}."
            )
    return outcome


def scripted_outcomes(
    world: TextWorld, tasks: Sequence[Task], players: Sequence[str], retries: int
) -> list[list[Outcome]]:
    """By task and speaker, in a world without opponent adapters. It needs no tokenizer."""

    def replies(episode: Episode) -> list[Reply]:
        speakers = (request.speaker for request in episode.requests)
        return [Reply(n, episode.scripted_reply(players[n], n)) for n in speakers]

    outcomes: list[list[Outcome]] = []
    with progress(f"Playing {', '.join(dict.fromkeys(players))}", len(tasks), "episodes") as task:
        for first in range(0, len(tasks), SCRIPTED_AT_ONCE):
            episodes = world.start(tasks[first : first + SCRIPTED_AT_ONCE])
            while running := [episode for episode in episodes if episode.requests]:
                world.advance(running, list(map(replies, running)))
            outcomes += [
                [check_finite(world, episode.task, episode.outcome(n)) for n in range(len(players))]
                for episode in episodes
            ]
            task.done = len(outcomes)
    failed = [number for number, own in enumerate(outcomes) if own[0].error]
    if failed and retries:
        again = scripted_outcomes(world, [tasks[number] for number in failed], players, retries - 1)
        for number, own in zip(failed, again, strict=True):
            outcomes[number] = own
    return outcomes
