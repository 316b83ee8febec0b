"""Positive signalling: a speaker is rewarded for what its message tells about the world's secret.

The reward is log p(secret | message) - log p(secret), the gain of an ideal listener, with both estimated
from the team's own messages in this rollout. Nothing says which message shall stand for what, and nothing
pays a listener. After Eccles et al. (arXiv:1912.05676) and the speaking reward of Sarkar et al.
(arXiv:2502.06060).
"""

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.envs.protocol import World
from tribes_jax.rl.choose.returns import standardise_by_team
from tribes_jax.rl.choose.rollout import Rollout

PRIOR_COUNT = 1  # added for each pair of a secret and a message, so that a rare one earns little


def signalling_advantages(world: World, rollout: Rollout, cost: float) -> jax.Array:
    """[ticks, worlds, units, questions], standardised by team. It is 0 but for what is said to others."""
    assert rollout.privileged_state is not None
    privileged, questions, teams = world.privileged_state(), world.wording().questions, len(world.teams)
    team, secret = np.arange(teams).repeat(world.team_size), rollout.privileged_state[..., 0]
    advantages = [jnp.zeros(rollout.alive.shape)] * len(questions)
    for number in privileged.spoken:
        message = rollout.decisions.actions[..., number]
        counts = jnp.full((teams, privileged.sizes[0], questions[number].size), PRIOR_COUNT)
        counts = counts.at[team, secret, message].add(rollout.alive.astype(counts.dtype))
        rewards = signalling_rewards(counts, cost)[team, secret, message]
        advantages[number] = standardise_by_team(rewards, rollout.alive, teams)[0]
    return jnp.stack(advantages, axis=-1)


def signalling_rewards(counts: jax.Array, cost: float) -> jax.Array:
    """[teams, secrets, messages] counts -> the reward of each, in nats. Message 0 is silence.

    Silence earns 0 whatever it tells. Otherwise it becomes a word like any other, which no listener hears.
    """
    joint = counts / counts.sum(axis=(1, 2), keepdims=True)
    gain = jnp.log(joint / joint.sum(axis=1, keepdims=True) / joint.sum(axis=2, keepdims=True))[..., 1:]
    average = jnp.average(gain, (1, 2), joint[..., 1:], keepdims=True)
    return jnp.pad(gain - cost * average, ((0, 0), (0, 0), (1, 0)))
