"""The episodes of one update: play groups, compute advantages, filter, and refill the batch."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, zip_longest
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
    """One speaker's part in an episode of an update, whether or not it was trained on."""

    transcript: Transcript
    group: int  # within the update
    advantage: float | None  # None after an error, and in a phase with no policy gradient
    dropped: str | None  # one of DROPS
    intrinsic: float = 0.0  # what was added to its reward for the advantage
    episode: int = 0  # within the group
    turn_advantages: tuple[float, ...] = ()  # with `loss.turn_discount`, for each reply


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

    def example(self, trajectory: Trajectory) -> Example:
        episode = trajectory.transcript
        written = episode.sampled & (self.phase.objective != "echo")
        observed = observed_tokens(episode, self.loss.echo_roles if self.phase.echo else ())
        if not trajectory.turn_advantages:
            return Example(episode, written, observed, trajectory.advantage or 0.0)
        by_token = np.zeros(len(written), np.float32)
        for turn, advantage in zip(episode.turns, trajectory.turn_advantages, strict=True):
            by_token[turn.start : turn.stop] = advantage
        return Example(episode, written, observed, by_token)

    def trajectories(self, groups: Sequence[Sequence[Transcript]], first: int) -> list[Trajectory]:
        """A group is one speaker's transcripts. Those with an error or no turn are not in its baseline."""

        def counts(episode: Transcript) -> bool:
            return not episode.outcome.error and _had_a_turn(episode)

        flat = [episode for group in groups for episode in group if counts(episode)]
        signals = iter(self.signal(flat) if self.phase.intrinsic and flat else [0.0] * len(flat))
        found = []
        for number, group in enumerate(groups, start=first):
            members = [Trajectory(own, number, None, None, episode=n) for n, own in enumerate(group)]
            found += [
                own._replace(dropped=_why_left_out(own)) for own in members if not counts(own.transcript)
            ]
            valid = [own for own in members if counts(own.transcript)]
            bonuses = [self.phase.intrinsic * own for own in _filled_in([next(signals) for _ in valid])]
            valid = self._with_advantages(
                [own._replace(intrinsic=n) for own, n in zip(valid, bonuses, strict=True)]
            )
            found += [own._replace(dropped=self._drop(own)) for own in valid]
        return found

    def standardised(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        """If the estimator asks for it, over the advantages that are trained on."""
        if not (self.phase.reinforces and self.estimator.standardised and trajectories):
            return trajectories
        parts = [own.turn_advantages or (own.advantage or 0.0,) for own in trajectories]
        sizes = list(map(len, parts))
        kept = np.repeat([not own.dropped for own in trajectories], sizes)
        scaled = np.split(standardise(np.concatenate(parts), kept)[0], np.cumsum(sizes)[:-1])
        return [
            own if own.dropped else _with(own, new.tolist(), by_turn=bool(own.turn_advantages))
            for own, new in zip(trajectories, scaled, strict=True)
        ]

    def _with_advantages(self, group: list[Trajectory]) -> list[Trajectory]:
        episodes, discount = [own.transcript for own in group], self.loss.turn_discount
        rewards = [own.transcript.reward + own.intrinsic for own in group]
        if not all(map(math.isfinite, rewards)):
            raise RunError(f"A reward on the task {episodes[0].task.name} is not finite: {rewards}.")
        if not self.phase.reinforces:
            return group
        rewards = _with_truncated_last(rewards, episodes) if self.truncated_last else rewards
        returns = [
            [reward] if discount is None else turn_returns(episode, reward, discount)
            for episode, reward in zip(episodes, rewards, strict=True)
        ]
        # A reply's baseline is over the episodes of its group that reached the same turn.
        by_turn = [
            iter(group_advantages([own for own in column if own is not None], self.estimator))
            for column in zip_longest(*returns)
        ]
        return [
            _with(own, [next(turn) for turn in by_turn[: len(turns)]], by_turn=discount is not None)
            for own, turns in zip(group, returns, strict=True)
        ]

    def _drop(self, trajectory: Trajectory) -> str | None:
        if not self.example(trajectory).length:
            return "empty"
        if self.scripted:
            return None
        episode = trajectory.transcript
        tokens, log_probabilities = episode.ids[episode.sampled], episode.logprobs[episode.sampled]
        largest = max(trajectory.turn_advantages, key=abs, default=trajectory.advantage)
        return first_filter(tokens, log_probabilities, largest, self.filters, self.vocabulary)


def _with(trajectory: Trajectory, advantages: Sequence[float], *, by_turn: bool) -> Trajectory:
    """By turn, its `advantage` is that of its first reply."""
    first = advantages[0] if advantages else 0.0
    return trajectory._replace(advantage=first, turn_advantages=tuple(advantages) if by_turn else ())


def _had_a_turn(episode: Transcript) -> bool:
    return bool(episode.sampled.any() or episode.overflowed)


def _why_left_out(trajectory: Trajectory) -> str:
    outcome = trajectory.transcript.outcome
    return "empty" if not outcome.error else UNSCORED if outcome.stop == UNSCORED else "error"


def turn_returns(episode: Transcript, reward: float, discount: float) -> list[float]:
    """The discounted return from each reply on. What `reward` adds to the world's follows the last reply."""
    earned = list(episode.outcome.earned[: len(episode.turns)])
    earned += [earned[-1] if earned else 0.0] * (len(episode.turns) - len(earned))
    rewards = np.diff([*earned, reward]).tolist()
    return list(accumulate(reversed(rewards), lambda later, own: own + discount * later))[::-1]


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

    An episode's trajectories are adjacent, and it counts toward `size` if any is trained on.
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
        for _, parts in groupby(play(range(groups, groups + more)), lambda own: (own.group, own.episode)):
            episode = [
                own._replace(dropped=own.dropped or "surplus") if kept == size else own for own in parts
            ]
            kept += any(own.dropped is None for own in episode)
            trajectories += episode
        groups += more
        if all(trajectory.dropped == "error" for trajectory in trajectories):
            break
    if not kept and (first or _drops(trajectories)[0][0] != "zero_advantage"):
        raise RunError(_why_nothing(trajectories))
    return trajectories, groups


def _drops(trajectories: Sequence[Trajectory]) -> list[tuple[str, int]]:
    """The commonest first. Episodes with no reward, and speakers with no turn, are no fault beside others."""
    spoke = [own for own in trajectories if own.dropped != "empty" or _had_a_turn(own.transcript)]
    counts = Counter(str(trajectory.dropped) for trajectory in spoke or trajectories).most_common()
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
    total = sum(count for _, count in counts)
    return f"None of {total:,} episodes can be trained on ({listed}). {seen} {DROPS[counts[0][0]]}"
