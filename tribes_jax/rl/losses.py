"""The losses on what an agent did, for `choose` and for `write`, and the user's own in their place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tribes_jax.errors import InputError
from tribes_jax.imports import import_callable
from tribes_jax.rl.settings import LossSettings


class Actions(NamedTuple):
    """What a loss knows of each action: a unit's answers, or a written token. All have one shape."""

    log_probability: jax.Array  # under the weights that are learning; gradients flow through it
    sampled_log_probability: jax.Array  # when the action was taken
    advantage: jax.Array

    @property
    def log_ratio(self) -> jax.Array:
        return self.log_probability - self.sampled_log_probability


def clipped_ratio(actions: Actions, clip: float) -> tuple[jax.Array, jax.Array]:
    """PPO's loss, and where the advantage has stopped pushing."""
    ratio, advantage = jnp.exp(actions.log_ratio), actions.advantage
    held = jnp.where(advantage > 0, ratio > 1 + clip, ratio < 1 - clip)
    return -advantage * jnp.where(held, jnp.clip(ratio, 1 - clip, 1 + clip), ratio), held


def dppo(actions: Actions, settings: LossSettings) -> tuple[jax.Array, jax.Array]:
    """Prime-RL's default, which holds a token by the change in its probability, and not by the ratio."""
    gap = jnp.exp(actions.log_probability) - jnp.exp(actions.sampled_log_probability)
    held = jnp.where(actions.advantage > 0, gap > settings.mask_high, gap < -settings.mask_low)
    return jnp.where(held, 0, importance(actions)) + settings.sampler_kl * actions.log_ratio**2, held


def importance(actions: Actions) -> jax.Array:
    """Tinker's."""
    return -actions.advantage * jnp.exp(actions.log_ratio)


def own_loss(settings: LossSettings) -> Callable[[Actions], jax.Array] | None:
    """The function that `loss.custom` names, tried on shapes alone."""
    if settings.custom is None:
        return None
    flag = settings.flag("custom")
    function = import_callable(settings.custom, flag)
    array: Any = jax.ShapeDtypeStruct((3, 5), jnp.float32)
    try:
        result = jax.eval_shape(lambda actions: function(actions), Actions(array, array, array))
    except (TypeError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{flag} {settings.custom} must be a JAX function of one Actions: {cause}") from None
    if getattr(result, "shape", None) != array.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        raise InputError(
            f"{flag} {settings.custom} must return a loss for each action, with no sum or mean. For actions "
            f"of the shape {array.shape} it returns {result}."
        )
    return function
