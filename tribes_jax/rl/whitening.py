"""A preconditioner for the pointer head: Adam steps as if the head read whitened hidden states.

A pretrained base gives nearly the same hidden state for every observation, and what tells them apart lies
in directions of little variance. Unaided, Adam's steps along the common part drown those directions.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.choose import ChooseAgent
from tribes_jax.envs.protocol import World
from tribes_jax.rl.keys import training_keys
from tribes_jax.rl.rollout import Decisions, play
from tribes_models.decoder import LanguageModel

SAMPLE_SIZE = 256  # decisions
SAMPLE_BATCH = 16
DAMPING = 0.1  # added to each direction's variance, as a share of the mean variance within a question


class Whitening(NamedTuple):
    """The whitened state is `matrix @ (hidden - mean)`. Weights stay those that read the plain state."""

    mean: jax.Array  # [hidden]
    matrix: jax.Array  # [hidden, hidden], symmetric

    def whitened_gradient(self, gradient: Bank) -> Bank:
        query = gradient["head"]["query"]
        centred = query["weight"] - query["bias"][:, None] * self.mean
        return _with_query(gradient, _product(centred, self.matrix), query["bias"])

    def plain_step(self, step: Bank) -> Bank:
        """The transpose of `whitened_gradient`."""
        query = step["head"]["query"]
        weight = _product(query["weight"], self.matrix)
        return _with_query(step, weight, query["bias"] - _product(weight, self.mean))


def fit_whitening(states: jax.Array) -> Whitening:
    """ZCA whitening of [decisions, questions, hidden]."""
    states = states.astype(jnp.float32)
    mean = states.mean(axis=(0, 1))
    centred = (states - mean).reshape(-1, len(mean))
    variances, directions = jnp.linalg.eigh(_product(centred.T, centred) / len(centred))
    # The second term keeps the matrix finite in a world where all units always see the same.
    damping = DAMPING * states.var(axis=0).mean() + 1e-5 * jnp.square(states).mean()
    scaled = directions * jax.lax.rsqrt(jnp.maximum(variances, 0) + damping)
    return Whitening(mean, _product(scaled, directions.T))


def sample_states(
    world: World, agent: ChooseAgent, model: LanguageModel, bank: Bank, key: jax.Array
) -> jax.Array:
    """[SAMPLE_SIZE, questions, hidden]: what the head reads in decisions drawn from random play."""
    counts = jnp.array(agent.prompt.option_counts)

    def at_random(keys: jax.Array, obs: Any) -> Decisions:
        shape = (obs.alive.shape[1], len(counts))
        actions = jax.vmap(lambda key: jax.random.randint(key, shape, 0, counts))(keys)
        return Decisions(actions, jax.vmap(world.facts)(obs))

    play_key, draw_key = jax.random.split(key)
    worlds = -(-SAMPLE_SIZE // (len(world.teams) * world.team_size))
    rollout, _ = play(world, at_random, training_keys(play_key, worlds, group_size=1))
    alive, facts = rollout.alive.ravel(), rollout.decisions.facts
    assert facts is not None
    drawn = jax.random.choice(draw_key, alive.size, (SAMPLE_SIZE // SAMPLE_BATCH, SAMPLE_BATCH), p=alive)
    read = partial(agent.decision_states, model, bank, agent.prefix(model, bank))
    states = jax.lax.map(read, facts.reshape(alive.size, -1)[drawn])
    return states.reshape(SAMPLE_SIZE, *states.shape[2:])


def _with_query(bank: Bank, weight: jax.Array, bias: jax.Array) -> Bank:
    return bank | {"head": bank["head"] | {"query": {"weight": weight, "bias": bias}}}


# On a GPU the default precision would lose the small directions beside the large ones.
_product = partial(jnp.matmul, precision="highest")
