"""The losses of an agent that writes, token by token.

The phase arrives as numbers, so one compiled gradient serves every objective and every ECHO weight.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.rl.losses import Actions, clipped_ratio, dppo, importance, own_loss
from tribes_jax.rl.settings import OBJECTIVES, POLICY_GRADIENTS, LossSettings
from tribes_jax.rl.write.schedule import Phase
from tribes_models.vocabulary import Scores

Array = jax.Array | np.ndarray
LOSSES = ("loss", "policy_loss", "echo_loss")
SUMS = (*LOSSES, "entropy", "log_ratio", "log_ratio_size", "log_ratio_squared", "clipped")


class Targets(NamedTuple):
    """What the loss knows of each scored token. All broadcast to one shape."""

    written: Array  # bool: the learner's, or its teacher's
    observed: Array  # bool: the world's, and predicted by ECHO
    sampler: Array  # its log-probability when it was sampled
    base: Array  # and under the bare base
    advantage: Array
    copies: Array  # equal episodes are scored once, and count this many times


class Weights(NamedTuple):
    """Scalars. Each part is divided by a count over the whole minibatch, so microbatches simply add up."""

    objective: np.int32  # its place in OBJECTIVES
    written: np.float32
    observed: np.float32
    base_kl: np.float32  # beside the objective


def weigh(phase: Phase, settings: LossSettings, written: int, observed: int) -> Weights:
    """`written` and `observed` count the minibatch's tokens. Tinker's loss is a sum, and the rest means."""
    return Weights(
        np.int32(OBJECTIVES.index(phase.objective)),
        np.float32(1 if phase.objective == "importance" else 1 / max(written, 1)),
        np.float32(phase.echo / max(observed, 1)),
        np.float32(settings.base_kl * phase.reinforces),
    )


def token_loss(
    scores: Scores, targets: Targets, weights: Weights, settings: LossSettings
) -> dict[str, jax.Array]:
    """Each of `SUMS` over these tokens. Only "loss" is minimised."""
    # Masked before any exp, whose overflow would reach the gradient through a `where`.
    own, sampler, base = (
        jnp.where(targets.written, value, 0) for value in (scores.logprobs, targets.sampler, targets.base)
    )
    actions = Actions(own, sampler, jnp.broadcast_to(targets.advantage * settings.advantage_scale, own.shape))
    log_ratio, never = actions.log_ratio, jnp.zeros(own.shape, bool)
    objectives = {  # the loss, and whether the advantage has stopped pushing
        "dppo": dppo(actions, settings),
        "importance": (importance(actions), never),
        "clipped": clipped_ratio(actions, settings.clip),
        "imitation": (-own, never),
        "echo": (jnp.zeros_like(own), never),
    }
    if custom := own_loss(settings):
        objectives |= dict.fromkeys(POLICY_GRADIENTS, (custom(actions).astype(own.dtype), never))
    choices = zip(*(objectives[name] for name in OBJECTIVES), strict=True)
    loss, held = (jax.lax.select_n(jnp.asarray(weights.objective), *choice) for choice in choices)
    to_base = jnp.where(weights.base_kl > 0, base - own, 0)
    loss += weights.base_kl * (jnp.expm1(to_base) - to_base)

    def total(values: jax.Array, where: Array = targets.written) -> jax.Array:
        return jnp.where(where, targets.copies * values, 0).sum()

    policy = weights.written * total(loss)
    echo = weights.observed * total(-scores.logprobs, targets.observed)
    return {
        "loss": policy + echo,
        "policy_loss": policy,
        "echo_loss": echo,
        "entropy": total(scores.entropy),
        "log_ratio": total(log_ratio),
        "log_ratio_size": total(jnp.abs(log_ratio)),
        "log_ratio_squared": total(log_ratio**2),
        "clipped": total(held),
    }
