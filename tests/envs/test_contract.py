"""Our worlds pass the contract test that users are offered. BabyGrid has its own, as no model plays it."""

import itertools

import jax
import numpy as np
import pytest

from tribes_jax import envs
from tribes_jax.envs.contract import check_choose_world, check_text_world

SMALL = {
    "tribes": {},
    "babyai": {"level": ("GoToLocalS6N3",), "max_turns": 4},
    "diplomacy": {"phases": 3, "opponents": ("random",)},
}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("babyai", "diplomacy")]


@pytest.fixture(scope="module", params=["tribes", *SLOW])
def env(request):
    return envs.SETTINGS[request.param](**SMALL[request.param]).world()


def test_it_keeps_the_contract_and_describes_itself(env):
    check_choose_world(env)
    assert type(env.settings) is envs.SETTINGS[env.name]
    assert env.version >= 1
    assert jax.eval_shape(lambda key: env.facts(env.reset(key)[1].obs), jax.random.key(0)).dtype == np.uint8
    assert set(env.players) <= set(env.settings.players)
    assert len(env.individual_weights) == len(set(env.teams)) == len(env.teams)


@pytest.mark.parametrize("name", SLOW)
def test_its_text_game_keeps_the_contract(name):
    world = envs.SETTINGS[name](**SMALL[name]).text_world()
    check_text_world(world)
    assert set(world.players) <= set(envs.SETTINGS[name].players)


def test_reset_and_step_give_the_same_types_with_64_bits_too(env):
    with jax.enable_x64():
        key = jax.random.key(0)
        start = jax.eval_shape(lambda key: env.reset(key), key)
        stepped = jax.eval_shape(lambda state: env.step(key, state, env.random_action(key, state)), start[0])
    assert stepped == start
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(stepped))


def test_random_actions_cover_every_option(env):
    (state, start), keys = jax.jit(env.reset)(jax.random.key(0)), jax.random.split(jax.random.key(1), 200)
    actions = jax.jit(jax.vmap(env.random_action, (0, None)))(keys, state)
    for column, question in enumerate(env.wording().questions):
        answers, on_offer = np.asarray(actions)[..., column], range(question.size)
        if question.menu:
            answers = answers[:, 0]
            on_offer = np.flatnonzero(env.facts(start.obs)[0, np.array(question.menu)])
        assert np.unique(answers).tolist() == list(on_offer)


@pytest.fixture(scope="module")
def step(env):
    return jax.jit(
        lambda key, state: env.step(key, state, env.random_action(jax.random.fold_in(key, 1), state))
    )


def test_different_keys_give_different_worlds(env, step):
    keys, reset = jax.random.split(jax.random.key(0), 3), jax.jit(env.reset)
    firsts = [jax.tree.leaves(step(jax.random.fold_in(key, 1), reset(key)[0])[0]) for key in keys]
    for left, right in itertools.combinations(firsts, 2):
        assert not all(map(np.array_equal, left, right))


def test_a_cond_can_choose_between_reset_and_step(env, step):
    key, other = jax.random.split(jax.random.key(0))
    state, _ = jax.jit(env.reset)(other)
    either = jax.jit(lambda restart: jax.lax.cond(restart, lambda k, _: env.reset(k), step, key, state))
    jax.tree.map(np.testing.assert_array_equal, either(True), jax.jit(env.reset)(key))
    jax.tree.map(np.testing.assert_array_equal, either(False), step(key, state))


def test_nothing_is_scored_past_the_end(env, step):
    if env.name == "tribes":
        pytest.skip("its survivors stay alive, and its scores are summed over `ticks` only")
    state, _ = jax.jit(env.reset)(jax.random.key(0))
    for key in jax.random.split(jax.random.key(1), env.ticks + 2):
        state, timestep = step(key, state)
    assert not any(score.any() for score in env.scores(timestep).values())
