"""The `choose` agent's decisions as `Actions`, and the statistics that its loss reports."""

import chex
import jax
import jax.numpy as jnp

from tribes_jax.agents.choose.agent import NO_SUCH_OPTION, chosen_log_probabilities
from tribes_jax.rl.choose.rollout import Decisions
from tribes_jax.rl.policy_loss import Actions, Counts, PolicyLoss, k3

TERMS = ("loss", "entropy", "kl", "base_kl", "clipped", "log_ratio_size", "off_menu")


def decision_terms(
    policy_loss: PolicyLoss,
    log_probabilities: jax.Array,
    decisions: Decisions,
    advantages: jax.Array,
    count: jax.Array | int = 1,
    reference: jax.Array | None = None,
    first_step: jax.Array | bool = False,
    entropy_coefficient: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """Each of `TERMS` for each decision. "loss" is its share of a minibatch of `count` decisions.

    `log_probabilities` and `reference` are [decisions, questions, options]. The base has no pointer head, so
    without a `reference` that policy is uniform. `advantages` is [decisions], or with a critic [decisions,
    questions]. In the `first_step` on a rollout, the weights are still those that sampled it.
    """
    shape, joint = decisions.actions.shape, policy_loss.objective.joint
    chex.assert_shape(log_probabilities, (*shape, None))
    chex.assert_shape(advantages, shape[: advantages.ndim])
    assert decisions.log_probabilities is not None
    on_offer = log_probabilities > NO_SUCH_OPTION / 2
    if reference is None:
        reference = jnp.broadcast_to(-jnp.log(on_offer.sum(axis=-1, keepdims=True)), on_offer.shape)
    # A scripted teacher is not held to the menu. Decisions that the agent could not make are not learned.
    on_menu = chosen_log_probabilities(on_offer, decisions.actions).all(axis=-1, keepdims=True)
    parts = [
        chosen_log_probabilities(log_probabilities, decisions.actions),
        decisions.log_probabilities,
        -(jnp.exp(log_probabilities) * log_probabilities).sum(axis=-1),
        chosen_log_probabilities(reference, decisions.actions),
    ]
    if joint and advantages.ndim == 1:
        parts = [part.sum(axis=-1, keepdims=True) for part in parts]
    current, sampled, entropy, base = parts
    advantage, mask = (
        jnp.broadcast_to(x, current.shape) for x in (advantages.reshape(shape[0], -1), on_menu)
    )
    old = jnp.where(policy_loss.own_ratio & first_step, jax.lax.stop_gradient(current), sampled)
    actions = Actions(current, old, advantage, mask, entropy, base)
    count, length = jnp.reshape(count, (-1, 1)), 1 if joint else shape[1]
    loss, clipped = policy_loss(actions, Counts(count, count * length, length), entropy_coefficient)

    terms = {"loss": loss, "entropy": entropy, "off_menu": ~on_menu}
    if policy_loss.reinforces:  # a teacher's answers were not sampled, and have no ratio
        log_ratio, settings = current - sampled, policy_loss.settings
        if joint:  # PPO's usual clip fraction, whatever the advantage's sign
            change = jnp.expm1(actions.log_ratio)
            clipped = (change < -settings.clip) | (change > settings.clip_high)
        terms |= {
            "kl": k3(log_ratio),
            "base_kl": k3(base - current),
            "clipped": clipped.any(axis=-1, keepdims=True),
            "log_ratio_size": jnp.abs(log_ratio.sum(axis=-1, keepdims=True)),
        }
    return {name: terms.get(name, jnp.zeros_like(loss)).sum(axis=-1, dtype=jnp.float32) for name in TERMS}
