"""The clipped policy gradient with an entropy bonus."""

import jax
import jax.numpy as jnp

from tribes_jax.agents.choose import chosen_log_probabilities
from tribes_jax.rl.rollout import Decisions
from tribes_jax.rl.settings import LossSettings

TERMS = ("loss", "entropy", "kl", "clipped", "log_ratio_size")


def clipped_policy_loss(
    log_probabilities: jax.Array, decisions: Decisions, advantages: jax.Array, settings: LossSettings
) -> dict[str, jax.Array]:
    """Each of `TERMS` for each decision, from [decisions, questions, options]. Only "loss" is minimised.

    With `advantages` [decisions] a unit's answers share a ratio; with [decisions, questions] each has one.
    """
    assert decisions.log_probabilities is not None
    log_ratio = chosen_log_probabilities(log_probabilities, decisions.actions) - decisions.log_probabilities
    if advantages.ndim == 1:
        log_ratio, advantages = log_ratio.sum(axis=-1, keepdims=True), advantages[:, None]
    ratio = jnp.exp(log_ratio)
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - settings.clip, 1 + settings.clip) * advantages)
    entropy = -(jnp.exp(log_probabilities) * log_probabilities).sum(axis=(-2, -1))
    return {
        "loss": -gain.sum(axis=-1) - settings.entropy * entropy,
        "entropy": entropy,
        "kl": (jnp.expm1(log_ratio) - log_ratio).sum(axis=-1),  # unbiased, and never negative
        "clipped": (jnp.abs(ratio - 1) > settings.clip).any(axis=-1).astype(jnp.float32),
        "log_ratio_size": jnp.abs(log_ratio.sum(axis=-1)),
    }
