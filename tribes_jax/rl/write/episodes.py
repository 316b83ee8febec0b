"""The rollout worker: it plays tasks to the end, and retries an episode whose world fails."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.write.sampler import Sampler
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import LEARNER, Outcome, Reply, Task, TextWorld
from tribes_jax.errors import RunError
from tribes_models.progress import progress

TRAINING, HELD_OUT = 0, 1  # the first number of an episode's sampling key
SCRIPTED_AT_ONCE = 256


@dataclass(frozen=True)
class RolloutWorker:
    world: TextWorld
    sampler: Sampler
    retries: int
    batch: int | None = None  # the most episodes that the world scores at once; by default all

    def play(
        self,
        tasks: Sequence[Task],
        keys: Sequence[tuple[int, ...]],
        bank: Bank | None,
        player: str | None = None,
    ) -> list[list[Transcript]]:
        """Every attempt at each task. All but the last ended in an error, and so may that one."""
        tries: list[list[Transcript]] = [[] for _ in tasks]
        waiting = list(range(len(tasks)))
        for attempt in range(self.retries + 1):
            own_keys = [(*keys[number], attempt) for number in waiting]
            played = self.sampler.play(self.world, [tasks[n] for n in waiting], own_keys, bank, player=player)
            for number, episode in zip(waiting, played, strict=True):
                tries[number].append(episode)
                check_finite(self.world, episode.task, episode.outcome)
                if not np.isfinite(episode.logprobs).all():
                    raise RunError("The model's logits are not finite. Check its weights, or use float32.")
            waiting = [number for number in waiting if tries[number][-1].outcome.error]
            if not waiting:
                break
        return self._scored(tries)

    def _scored(self, tries: list[list[Transcript]]) -> list[list[Transcript]]:
        played, size = [own for own in tries if not own[-1].outcome.error], self.batch or len(tries) or 1
        for finished in (played[first : first + size] for first in range(0, len(played), size)):
            episodes = [own[-1] for own in finished]
            ids: list[list[int]] = [
                own.ids[own.turns[0].start : own.turns[-1].stop].tolist() if own.turns else []
                for own in episodes
            ]
            outcomes = self.world.score(
                [own.task for own in episodes], [own.outcome for own in episodes], ids
            )
            for own, outcome in zip(finished, outcomes, strict=True):
                own[-1] = replace(own[-1], outcome=outcome)
        if jax.process_count() > 1:
            _check_same_everywhere(self.world, [own[-1].reward for own in tries])
        return tries

    def play_held_out(
        self, tasks: Sequence[Task], seed: int, bank: Bank | None, player: str | None = None, first: int = 0
    ) -> list[list[Transcript]]:
        """Sampling depends only on the seed and the episode's index, so evaluations can be paired."""
        return self.play(tasks, [(HELD_OUT, seed, first + n) for n in range(len(tasks))], bank, player)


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


def scripted_outcomes(world: TextWorld, tasks: Sequence[Task], player: str, retries: int) -> list[Outcome]:
    """For a world without opponent adapters. It needs no tokenizer, and so applies no token limit."""
    outcomes: list[Outcome] = []
    with progress(f"Playing {player}", len(tasks), "episodes") as task:
        for first in range(0, len(tasks), SCRIPTED_AT_ONCE):
            episodes = world.start(tasks[first : first + SCRIPTED_AT_ONCE])
            while running := [episode for episode in episodes if episode.requests]:
                world.advance(
                    running, [[Reply(LEARNER, episode.scripted_reply(player))] for episode in running]
                )
            outcomes += [check_finite(world, episode.task, episode.outcome()) for episode in episodes]
            task.done = len(outcomes)
    failed = [number for number, outcome in enumerate(outcomes) if outcome.error]
    if failed and retries:
        again = scripted_outcomes(world, [tasks[number] for number in failed], player, retries - 1)
        for number, outcome in zip(failed, again, strict=True):
            outcomes[number] = outcome
    return outcomes
