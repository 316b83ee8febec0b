"""The policy loss of both agents: an objective's formula, the KL penalty and the entropy bonus."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from tribes_jax.rl.advantages import find_estimator
from tribes_jax.rl.objectives import find_objective
from tribes_jax.rl.settings import LossSettings
from tribes_jax.rl.user_functions import import_checked


class Actions(NamedTuple):
    """What an objective sees. Every array is [sequences, length].

    With `write` a sequence is an episode, and an action a token. With `choose` a sequence is one unit's
    decision, and an action its answer to one question.
    """

    log_probability: jax.Array  # under the current weights; gradients flow through it
    sampled_log_probability: jax.Array  # under the weights that sampled the action
    advantage: jax.Array
    mask: Any = None  # bool: False for padding and for the world's tokens, whose log-probabilities are 0
    entropy: Any = None  # of the distribution that the action was drawn from; gradients flow through it
    reference_log_probability: Any = None  # under the base, or the adapter of a warm start

    @property
    def log_ratio(self) -> jax.Array:
        return self.log_probability - self.sampled_log_probability


class Counts(NamedTuple):
    """Of the whole minibatch over all devices, so that the losses of its microbatches simply add up."""

    sequences: Any
    actions: Any
    max_length: Any  # the most actions that a sequence could have


Losses = tuple[jax.Array, Any]  # for each action: the loss, and whether it was clipped


def clipped_ratio(actions: Actions, settings: Any) -> Losses:
    """PPO's surrogate: -min(r A, clip(r) A)."""
    ratio, advantage = jnp.exp(actions.log_ratio), actions.advantage
    low, high = 1 - settings.clip, 1 + settings.clip_high
    clipped = jnp.where(advantage > 0, ratio > high, ratio < low)
    return -advantage * jnp.where(clipped, jnp.clip(ratio, low, high), ratio), clipped


def gspo(actions: Actions, settings: Any) -> Losses:
    """The same with one ratio for each sequence: the geometric mean of its actions' ratios."""
    mean = actions.log_ratio.sum(axis=-1, keepdims=True) / _lengths(actions)
    sequences = actions._replace(log_probability=mean, sampled_log_probability=jnp.zeros_like(mean))
    return clipped_ratio(sequences, settings)


def cispo(actions: Actions, settings: Any) -> Losses:
    """REINFORCE with a truncated importance weight, so that clipped actions keep a gradient."""
    ratio, high = jnp.exp(jax.lax.stop_gradient(actions.log_ratio)), 1 + settings.clip_high
    return -jnp.minimum(ratio, high) * actions.advantage * actions.log_probability, ratio > high


def importance(actions: Actions, settings: Any) -> Losses:
    """The importance-weighted policy gradient, unclipped, as Tinker defines it."""
    return -actions.advantage * jnp.exp(actions.log_ratio), False


def dppo(actions: Actions, settings: Any) -> Losses:
    """Prime-RL's default, whose trust region bounds the change in probability and not the ratio."""
    gap = jnp.exp(actions.log_probability) - jnp.exp(actions.sampled_log_probability)
    masked = jnp.where(actions.advantage > 0, gap > settings.mask_high, gap < -settings.mask_low)
    penalty = settings.sampler_kl * actions.log_ratio**2
    return jnp.where(masked, 0, importance(actions, settings)[0]) + penalty, masked


FORMULAS: dict[str, Callable[[Actions, Any], Losses]] = {
    "clipped_ratio": clipped_ratio,
    "gspo": gspo,
    "cispo": cispo,
    "importance": importance,
    "dppo": dppo,
    "cross_entropy": lambda actions, _: (-actions.log_probability, False),
    "nothing": lambda actions, _: (jnp.zeros_like(actions.log_probability), False),
}


def k3(log_ratio: jax.Array) -> jax.Array:
    """From log(q / p) of a sample of p, an estimate of KL(p || q) that is unbiased and never negative."""
    return jnp.expm1(log_ratio) - log_ratio


class PolicyLoss:
    """One objective under a run's settings. Building it imports and checks the user's functions."""

    def __init__(self, settings: LossSettings, kind: str, objective: str | None = None) -> None:
        self.name = objective or settings.objective_for(kind)
        self.objective = find_objective(self.name)
        self.settings: Any = settings.resolved(kind, self.name)
        self.reinforces = self.objective.advantage is not None
        self.own_ratio = self.reinforces and not self.objective.to_sampler
        self.estimator = find_estimator(self.settings.advantage or "group_mean")
        self._formula = FORMULAS.get(self.objective.formula)
        # The entropy's gradient and the reference policy cost extra work, so they are computed on demand.
        self.needs_entropy = self.reinforces and bool(self.settings.entropy)
        self.needs_reference = self.reinforces and settings.base_kl > 0
        if self._formula is None:
            self._use(self.objective.formula, settings.flag("objective"))
        elif self.reinforces and settings.custom:
            self._use(settings.custom, settings.flag("custom"))

    def __call__(
        self, actions: Actions, counts: Counts, entropy_coefficient: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Each action's share of the minibatch's loss, and whether it was clipped; 0 outside the mask.

        A scheduled `entropy_coefficient` replaces `loss.entropy`.
        """
        chex.assert_rank(actions.mask, 2)
        chex.assert_equal_shape(jax.tree.leaves(actions))
        settings, mask = self.settings, actions.mask
        # Masked before any exp, whose overflow would reach the gradient through a `where`.
        actions = jax.tree.map(lambda leaf: jnp.where(mask, leaf, 0), actions)._replace(
            mask=mask, advantage=actions.advantage * settings.advantage_scale
        )
        assert self._formula is not None
        loss, clipped = self._formula(actions, settings)
        chex.assert_shape(loss, (len(mask), {1, mask.shape[1]}))
        if self.reinforces and settings.base_kl:
            loss += settings.base_kl * k3(actions.reference_log_probability - actions.log_probability)
        divisor = {
            "token": counts.actions,
            "sequence": counts.sequences * _lengths(actions),
            "constant": counts.sequences * counts.max_length,
            "sum": 1,
        }[settings.normalisation]
        loss /= jnp.maximum(divisor, 1)
        if self.reinforces and (settings.entropy or entropy_coefficient is not None):
            coefficient = settings.entropy if entropy_coefficient is None else entropy_coefficient
            loss -= coefficient * actions.entropy / jnp.maximum(counts.actions, 1)  # always a mean, as in TRL
        return jnp.where(mask, loss, 0).astype(jnp.float32), mask & clipped

    def _use(self, name: str, flag: str) -> None:
        array: Any = jax.ShapeDtypeStruct((3, 5), jnp.float32)
        example = Actions(array, array, array, jax.ShapeDtypeStruct((3, 5), bool), array, array)
        need = "a loss for each action, [sequences, length], or for each sequence, [sequences, 1]"
        function = import_checked(name, flag, (example,), "one Actions", (3, {1, 5}), need)
        self._formula = lambda actions, _: (function(actions), False)

        traced = jax.make_jaxpr(lambda actions: function(actions))(example).jaxpr
        used = [*traced.outvars, *(variable for equation in traced.eqns for variable in equation.invars)]
        reads = Actions(*(any(given is variable for variable in used) for given in traced.invars))  # type: ignore[arg-type]
        self.needs_entropy |= reads.entropy
        self.needs_reference |= reads.reference_log_probability


def _lengths(actions: Actions) -> jax.Array:
    return jnp.maximum(actions.mask.sum(axis=-1, keepdims=True), 1)
