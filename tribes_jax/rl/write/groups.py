"""The episodes of one update: play groups, compute advantages, filter, and refill the batch."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import UNSCORED
from tribes_jax.errors import RunError
from tribes_jax.rl.advantages import ADVANTAGES, Estimator, compiled, standardise
from tribes_jax.rl.settings import FilterSettings, LossSettings
from tribes_jax.rl.write.batches import Example, observed_tokens
from tribes_jax.rl.write.schedule import Phase
from tribes_jax.terminal import cut_counts

# Why a trajectory is not trained on, and the advice if that happens to all.
DROPS = {
    "error": "Fix what makes the world fail.",
    UNSCORED: "Give a reward function that applies to them.",
    "empty": "They hold no token to learn from: raise --agent.max-episode-tokens, or see --loss.echo-roles.",
    "gibberish": "Lower --agent.temperature or --optim.lr, or turn --filter.gibberish off.",
    "repetition": "Raise --filter.repetition-window, or turn --filter.repetition off.",
    "zero_advantage": (
        "All episodes in each group have the same reward. Use easier or harder tasks, --agent.menu, "
        "--schedule.imitate-updates, or a higher --rollout.group-size or --agent.temperature."
    ),
    "surplus": "",  # trainable, but the batch was full
}

# A reward is a sum of parts, so equal ones may differ in the last digits, even those of a float32.
_ROUNDING = 2.0**-22
_SMALLEST = 1e-6  # parts that cancel leave a residue beside a reward of 0


class Trajectory(NamedTuple):
    """An episode that was played for an update, whether or not it was trained on."""

    transcript: Transcript
    group: int  # within the update
    advantage: float | None  # None after an error, and in a phase with no policy gradient
    dropped: str | None  # one of DROPS
    intrinsic: float = 0.0  # what was added to its reward for the advantage


@dataclass(frozen=True)
class AdvantageFilter:
    """Computes advantages and applies the filters, for one phase."""

    phase: Phase
    loss: LossSettings
    filters: FilterSettings
    vocabulary: int
    scripted: bool  # then nothing was sampled, and the filters have nothing to read
    signal: Callable[[Sequence[Transcript]], Sequence[float | None]]  # the intrinsic one
    truncated_last: bool = False  # for a world whose return after truncation is only a placeholder
    estimator: Estimator = ADVANTAGES["group_mean"]

    def example(self, episode: Transcript, advantage: float | None) -> Example:
        written = episode.sampled & (self.phase.objective != "echo")
        observed = observed_tokens(episode, self.loss.echo_roles if self.phase.echo else ())
        return Example(episode, written, observed, advantage or 0.0)

    def trajectories(self, groups: Sequence[Sequence[Transcript]], first: int) -> list[Trajectory]:
        """An episode that ended in an error is left out of its group's baseline."""
        valid = [[episode for episode in group if not episode.outcome.error] for group in groups]
        flat = [episode for group in valid for episode in group]
        signals = iter(self.signal(flat) if self.phase.intrinsic and flat else [0.0] * len(flat))
        found = []
        for number, (group, episodes) in enumerate(zip(groups, valid, strict=True), start=first):
            found += [
                Trajectory(episode, number, None, UNSCORED if episode.outcome.stop == UNSCORED else "error")
                for episode in group
                if episode.outcome.error
            ]
            bonuses = [self.phase.intrinsic * own for own in _filled_in([next(signals) for _ in episodes])]
            rewards = [episode.reward + bonus for episode, bonus in zip(episodes, bonuses, strict=True)]
            if not all(map(math.isfinite, rewards)):
                raise RunError(f"A reward on the task {episodes[0].task.name} is not finite: {rewards}.")
            rewards = _with_truncated_last(rewards, episodes) if self.truncated_last else rewards
            advantages = group_advantages(rewards, self.estimator)
            for episode, own, bonus in zip(episodes, advantages, bonuses, strict=True):
                advantage = own if self.phase.reinforces else None
                found.append(Trajectory(episode, number, advantage, self._drop(episode, advantage), bonus))
        return found

    def standardised(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        """If the estimator asks for it, over the episodes that are trained on."""
        if not (self.phase.reinforces and self.estimator.standardised):
            return trajectories
        kept = np.array([not own.dropped for own in trajectories])
        scaled = standardise(np.array([own.advantage or 0.0 for own in trajectories]), kept)[0].tolist()
        pairs = zip(trajectories, scaled, strict=True)
        return [own if own.dropped else own._replace(advantage=advantage) for own, advantage in pairs]

    def _drop(self, episode: Transcript, advantage: float | None) -> str | None:
        if not self.example(episode, advantage).length:
            return "empty"
        if self.scripted:
            return None
        tokens, log_probabilities = episode.ids[episode.sampled], episode.logprobs[episode.sampled]
        return first_filter(tokens, log_probabilities, advantage, self.filters, self.vocabulary)


def group_advantages(
    rewards: Sequence[float], estimator: Estimator = ADVANTAGES["group_mean"]
) -> list[float]:
    """In float64. A reward at the group's mean gets exactly 0 where only rounding says otherwise."""
    if not rewards:
        return []
    mean, noise = math.fsum(rewards) / len(rewards), _ROUNDING * max(_SMALLEST, *map(abs, rewards))
    tied = np.abs(np.subtract(rewards, mean)) <= noise
    with jax.enable_x64(True):
        found = np.asarray(compiled(estimator)(np.where(tied, mean, rewards), np.ones_like(tied)))
    if not np.isfinite(found).all():
        raise RunError(f"--loss.advantage gave {found.tolist()} for the rewards {list(rewards)}.")
    return np.where(tied & (np.abs(found) <= noise), 0.0, found).tolist()


def first_filter(
    tokens: np.ndarray,
    log_probabilities: np.ndarray,
    advantage: float | None,
    settings: FilterSettings,
    vocabulary: int,
) -> str | None:
    """The name of the first filter that fires on an episode's sampled tokens."""
    if settings.gibberish:
        unlikely = log_probabilities < -math.log(vocabulary) - settings.gibberish_offset
        if np.any(unlikely & (tokens > settings.gibberish_token_id)):
            return "gibberish"
    if settings.repetition:
        certain = np.exp(log_probabilities) > settings.repetition_probability
        if _longest_run(certain) >= settings.repetition_window:
            return "repetition"
    return "zero_advantage" if settings.zero_advantage and advantage == 0 else None


def _longest_run(flags: np.ndarray) -> int:
    breaks = np.flatnonzero(np.concatenate([[True], ~flags, [True]]))
    return int(np.diff(breaks).max()) - 1


def _with_truncated_last(rewards: Sequence[float], episodes: Sequence[Transcript]) -> list[float]:
    """No episode ranks above one that was truncated less, even where all of them hit a token limit."""
    losses = [(own.overflowed, -len(own.played_turns) * own.overflowed, own.cut_replies) for own in episodes]
    pairs = list(zip(rewards, losses, strict=True))
    return [min([reward, *(other for other, less in pairs if less < loss)]) for reward, loss in pairs]


def _filled_in(signals: Sequence[float | None]) -> list[float]:
    """An episode with no signal gets its group's mean. A 0 would penalise a win in the first turn."""
    known = [signal for signal in signals if signal is not None]
    mean = math.fsum(known) / max(len(known), 1)
    return [mean if signal is None else signal for signal in signals]


def fill_batch(
    play: Callable[[range], list[Trajectory]],
    size: int,
    group_size: int,
    filters: FilterSettings,
    *,
    first: bool = True,
) -> tuple[list[Trajectory], int]:
    """`play` gives the trajectories of the groups with these numbers. Returns them all, and the groups used.

    How many are played at once follows only from the results so far, and so is the same on any mesh.
    If all advantages are 0, that is an error only in the `first` update. Later it may mean a solved world.
    """
    batch = size // group_size
    trajectories: list[Trajectory] = []
    groups = kept = 0
    while kept < (size if filters.refill else 1) and groups < batch * filters.max_batches:
        # Assume one more group passes the filter: an extra round is cheaper than wasted episodes.
        kept_per_group = (kept + group_size) / (groups + 1)
        wanted = math.ceil((size - kept) / kept_per_group) if filters.refill else batch
        more = min(wanted, batch, batch * filters.max_batches - groups)
        for trajectory in play(range(groups, groups + more)):
            surplus = trajectory.dropped is None and kept == size
            trajectories.append(trajectory._replace(dropped="surplus") if surplus else trajectory)
            kept += trajectories[-1].dropped is None
        groups += more
        if all(trajectory.dropped == "error" for trajectory in trajectories):
            break
    if not kept and (first or _drops(trajectories)[0][0] != "zero_advantage"):
        raise RunError(_why_nothing(trajectories))
    return trajectories, groups


def _drops(trajectories: Sequence[Trajectory]) -> list[tuple[str, int]]:
    """The commonest first. Episodes with no reward are no fault while others have one."""
    counts = Counter(str(trajectory.dropped) for trajectory in trajectories).most_common()
    return sorted(counts, key=lambda item: item[0] == UNSCORED)


def _why_nothing(trajectories: Sequence[Trajectory]) -> str:
    counts = _drops(trajectories)
    listed = ", ".join(f"{name} {count:,}" for name, count in counts)
    episodes = [trajectory.transcript for trajectory in trajectories]
    errors = [own.outcome.error for own in episodes if own.outcome.error]
    if counts[0][0] in ("error", UNSCORED):
        seen = f"The last error was: {errors[-1]}."
    else:
        rewards = [own.reward for own in episodes if not own.outcome.error]
        seen = f"Their mean reward was {np.mean(rewards):.3g}."
        overflowed = sum(own.overflowed for own in episodes)
        if cuts := cut_counts(overflowed, sum(own.cut_replies for own in episodes)):
            seen += f" There were {cuts}."
    return (
        f"None of {len(trajectories):,} episodes can be trained on ({listed}). {seen} {DROPS[counts[0][0]]}"
    )
