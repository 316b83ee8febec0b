"""The numbers that an update of the `write` agent logs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tribes_jax.envs.spec import REWARD_FUNCTION
from tribes_jax.envs.text_protocol import Outcome, TextWorld
from tribes_jax.rl.write.batches import Example
from tribes_jax.rl.write.groups import DROPS, Trajectory
from tribes_jax.rl.write.loss import LOSSES
from tribes_jax.rl.write.schedule import Phase


def episode_scores(outcome: Outcome) -> dict[str, float]:
    """The return, each of its parts and the world's metrics."""
    parts = {f"reward/{name}": float(value) for name, value in outcome.rewards.items()}
    metrics = {name: float(value) for name, value in outcome.metrics.items()}
    return metrics | {"reward": sum(parts.values())} | parts


def score_of(scores: Mapping[str, float], name: str) -> float | None:
    """A score that an episode lacks is 0, but None for a reward function, which then did not apply."""
    return scores.get(name, None if name.startswith(REWARD_FUNCTION) else 0.0)


def _mean(scores: Iterable[float | None]) -> float:
    return float(np.mean([score for score in scores if score is not None]))


def episode_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """Means over all trajectories but the errors: those that the filters keep are a biased sample."""
    valid = [trajectory for trajectory in trajectories if not trajectory.transcript.outcome.error]
    rows = [episode_scores(trajectory.transcript.outcome) for trajectory in valid]
    names = dict.fromkeys(name for row in rows for name in row)
    drops = [trajectory.dropped for trajectory in trajectories]
    turns = [turn for trajectory in valid for turn in trajectory.transcript.turns]
    return {
        **{name: _mean(score_of(row, name) for row in rows) for name in names},
        "intrinsic_reward": float(np.mean([trajectory.intrinsic for trajectory in valid])),
        "episodes": len({(own.group, own.episode) for own in trajectories}),
        "trained_episodes": len({(own.group, own.episode) for own in trajectories if not own.dropped}),
        **{f"dropped/{name}": drops.count(name) for name in DROPS},
        "overflowed_episodes": sum(trajectory.transcript.overflowed for trajectory in valid),
        "cut_replies": sum(trajectory.transcript.cut_replies for trajectory in valid),
        "decisions": len(turns),
        "env_steps": sum(turn.played for turn in turns),
    }


def seat_metrics(trajectories: Sequence[Trajectory], world: TextWorld) -> dict[str, float]:
    """Each trained seat's scores, in a world with several speakers."""
    rows = defaultdict(list)
    for transcript in (own.transcript for own in trajectories if not own.transcript.outcome.error):
        rows[world.speakers[transcript.speaker]].append(episode_scores(transcript.outcome))
    seats = (seat for seat in world.speakers if rows[seat] and world.speakers[1:])
    return {
        f"{seat}/{name}": _mean(row[name] for row in rows[seat]) for seat in seats for name in world.scores
    }


def step_metrics(by_team: Sequence[Sequence[Mapping[str, float]]], phase: Phase) -> dict[str, float]:
    """From each optimizer step's sums and its count of "written" tokens. Skipped steps are left out."""
    steps = [step for own in by_team for step in own]
    firsts = [first for own in by_team for first in [step for step in own if step["taken"]][:1]]
    taken = [step for step in steps if step["taken"]]

    def per_token(name: str, over: Sequence[Mapping[str, float]] = taken) -> float:
        return sum(step[name] for step in over) / max(sum(step["written"] for step in over), 1)

    metrics = {
        name: sum(step[name] for step in taken) / max(len(taken), 1) for name in (*LOSSES, "grad_norm")
    }
    if steps and phase.objective != "echo":
        metrics["entropy"] = per_token("entropy")
    if steps and phase.reinforces:
        metrics |= {
            "sampled_kl": per_token("log_ratio_squared") / 2,
            "sampled_log_ratio": per_token("log_ratio"),
            "clipped": per_token("clipped"),
            # A team's first step is on-policy, so any log ratio there is numerical error.
            "sampler_drift": per_token("log_ratio_size", firsts),
        }
    return metrics | {"steps": len(steps), "skipped_steps": len(steps) - len(taken)}


def sampled_entropy(examples: Sequence[Example]) -> float:
    return -_over_sampled(examples, [example.transcript.logprobs for example in examples])


def kl_from_sampler(examples: Sequence[Example], log_probabilities: Sequence[np.ndarray]) -> float:
    """KL(sampler || other) for each sampled token, by the k3 estimator."""
    pairs = zip(examples, log_probabilities, strict=True)
    gaps = [other.astype(np.float64) - example.transcript.logprobs for example, other in pairs]
    return _over_sampled(examples, [np.expm1(gap) - gap for gap in gaps])


def _over_sampled(examples: Sequence[Example], values: Sequence[np.ndarray]) -> float:
    own = [value[example.transcript.sampled] for example, value in zip(examples, values, strict=True)]
    return float(np.concatenate(own).sum(dtype=np.float64) / max(sum(map(len, own)), 1))
