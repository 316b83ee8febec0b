"""The `write` agent's tokens as `Actions`, ECHO beside them, and the statistics that its loss reports."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.rl.policy_loss import Actions, Counts, PolicyLoss
from tribes_models.vocabulary import Scores

Array = jax.Array | np.ndarray
LOSSES = ("loss", "policy_loss", "echo_loss")
SUMS = (*LOSSES, "entropy", "log_ratio", "log_ratio_size", "log_ratio_squared", "clipped")


class Targets(NamedTuple):
    """[sequences, length]. Each packed row has the same number of sequences."""

    written: Array  # bool: the policy's tokens, or its teacher's
    observed: Array  # bool: the world's tokens that ECHO predicts
    sampler: Array  # log-probabilities when sampled
    reference: Array  # and under the reference policy
    advantage: Array
    copies: Array  # [sequences, 1]: identical episodes are one sequence, which counts this many times
    places: Any = None  # each token's index in its packed row


class Scalars(NamedTuple):
    """What changes between optimizer steps. They are traced, so one compiled gradient serves every phase."""

    objective: np.int32  # an index into the policy losses
    counts: Counts
    echo: np.float32  # its weight over the minibatch's count of observed tokens
    detach: Any = False  # take the ratio to the current log-probabilities, so that it is exactly 1


def token_sums(
    policy_losses: Sequence[PolicyLoss], scores: Scores, targets: Targets, scalars: Scalars
) -> dict[str, jax.Array]:
    """Each of `SUMS` over a microbatch. Only "loss" is minimised."""
    advantage, written = jnp.broadcast_to(targets.advantage, scores.logprobs.shape), targets.written
    log_ratio = scores.logprobs - targets.sampler
    old = jnp.where(scalars.detach, jax.lax.stop_gradient(scores.logprobs), targets.sampler)
    actions = Actions(scores.logprobs, old, advantage, written, scores.entropy, targets.reference)
    loss, clipped = jax.lax.switch(scalars.objective, policy_losses, actions, scalars.counts)

    def total(values: jax.Array, where: Array = written) -> jax.Array:
        return jnp.where(where, targets.copies * values, 0).sum()

    policy, echo = total(loss), scalars.echo * total(-scores.logprobs, targets.observed)
    return {
        "loss": policy + echo,
        "policy_loss": policy,
        "echo_loss": echo,
        "entropy": total(scores.entropy),
        "log_ratio": total(log_ratio),
        "log_ratio_size": total(jnp.abs(log_ratio)),
        "log_ratio_squared": total(log_ratio**2),
        "clipped": total(clipped),
    }
