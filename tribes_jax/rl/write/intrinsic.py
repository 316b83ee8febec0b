"""Intrinsic rewards, from how well the model predicts the world's replies."""

from collections.abc import Sequence

import jax
import numpy as np

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.rl.write.batches import Example, observed_tokens
from tribes_jax.rl.write.learner import WriteLearner
from tribes_jax.rl.write.schedule import Phase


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
