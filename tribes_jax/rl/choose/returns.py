"""From rewards to advantages: against a group's baseline, or by GAE from a critic's values.

Arrays lead with [ticks, worlds, units] unless a comment says otherwise.
"""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp

from tribes_jax.envs.protocol import World
from tribes_jax.rl.advantages import ADVANTAGES, Estimator, standardise
from tribes_jax.rl.settings import CriticSettings

TARGET_LAMBDA = 0.8  # of the TD(lambda) returns that the critic regresses on


def discounted_returns(rewards: jax.Array, discount: float) -> jax.Array:
    def earlier(later: jax.Array, reward: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = reward + discount * later
        return total, total

    return jax.lax.scan(earlier, jnp.zeros_like(rewards[0]), rewards, reverse=True)[1]


def mixed_advantages(
    returns: jax.Array,
    alive: jax.Array,
    individual_weights: Sequence[float],
    group_size: int,
    estimator: Estimator = ADVANTAGES["group_mean"],
) -> jax.Array:
    """w x the advantage of a unit's own return + (1 - w) x that of its team's, and 0 for the dead.

    A team's return is the mean over all its starting units. Returns are compared at the same tick over the
    worlds of a group: a unit's with the team's living units', and a team's with its own in the other worlds.
    """
    chex.assert_equal_shape([returns, alive])
    ticks, worlds, _ = returns.shape
    grouped = (ticks, worlds // group_size, group_size, len(individual_weights), -1)
    # [ticks, groups, teams, worlds of a group, units of a team]
    living, own = (jnp.reshape(x, grouped).swapaxes(2, 3) for x in (alive, jnp.where(alive, returns, 0)))
    individual = estimator(*(x.reshape(*x.shape[:3], -1) for x in (own, living))).reshape(own.shape)
    team = estimator(own.mean(axis=-1), jnp.ones(own.shape[:-1], bool))[..., None]
    weight = jnp.array(individual_weights)[:, None, None]
    mixed = jnp.where(living, weight * individual + (1 - weight) * team, 0)
    return mixed.swapaxes(2, 3).reshape(returns.shape)


def standardise_by_team(
    advantages: jax.Array, alive: jax.Array, teams: int, divisor: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Standardised over each team's decisions; and the standard deviations, or `divisor`, [teams]."""
    values, living = (jnp.reshape(x, (*x.shape[:2], teams, -1)) for x in (advantages, alive))
    scaled, std = standardise(values, living, (0, 1, 3), None if divisor is None else divisor[:, None])
    return scaled.reshape(advantages.shape), std.reshape(teams)


def td_errors(rewards: jax.Array, values: jax.Array, discount: float) -> jax.Array:
    """r + gamma V(next) - V. The value is 0 for the dead, and after the last tick."""
    return rewards + discount * _next_tick(values) - values


def value_targets(rewards: jax.Array, values: jax.Array, discount: float) -> jax.Array:
    return values + discounted_returns(td_errors(rewards, values, discount), discount * TARGET_LAMBDA)


def question_advantages(
    world: World,
    rewards: jax.Array,
    values: jax.Array,
    alive: jax.Array,
    discount: float,
    settings: CriticSettings,
) -> tuple[jax.Array, jax.Array]:
    """Standardised advantages [..., questions], and the first question's standard deviation, [teams].

    `values` is what `Critic.values` gives, and 0 for the dead. Each question gets an estimate of the mixed
    return without the terms that its answer cannot affect. Speech affects only the team's part and is
    standardised separately, so the individual weight w does not scale it, except to 0 at w = 1.
    """
    teams, size = len(world.teams), world.team_size
    weight = jnp.repeat(jnp.array(world.individual_weights), size)

    def team_sum(own: jax.Array) -> jax.Array:
        return jnp.repeat(own.reshape(*own.shape[:2], teams, size).sum(axis=-1), size, axis=-1)

    own = discounted_returns(td_errors(rewards, values[..., 0], discount), discount * settings.trace)
    acting, std = standardise_by_team(weight * own + (1 - weight) * team_sum(own) / size, alive, teams)
    advantages = [acting] * len(world.wording().questions)
    for number, channel in enumerate(world.privileged_state().channels, start=1):
        gain = discount * _next_tick(values[..., 0] - values[..., number])
        if channel.to_others:
            heard = (weight < 1) * (team_sum(gain) - gain)
            advantages[channel.question] = settings.speech_scale * standardise_by_team(heard, alive, teams)[0]
        else:
            mixed = (weight + (1 - weight) / size) * gain
            advantages[channel.question] = standardise_by_team(mixed, alive, teams, std)[0]
    return jnp.stack(advantages, axis=-1), std


def _next_tick(array: jax.Array) -> jax.Array:
    return jnp.concatenate([array[1:], jnp.zeros_like(array[:1])])
