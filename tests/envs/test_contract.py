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


def test_keys_give_different_games_and_random_actions_cover_every_option(env):
    (state, start), keys = jax.jit(env.reset)(jax.random.key(0)), jax.random.split(jax.random.key(1), 200)
    actions = jax.jit(jax.vmap(env.random_action, (0, None)))(keys, state)
    for column, question in enumerate(env.wording().questions):
        answers, on_offer = np.asarray(actions)[..., column], range(question.size)
        if question.menu:
            answers = answers[:, 0]
            on_offer = np.flatnonzero(env.facts(start.obs)[0, np.array(question.menu)])
        assert np.unique(answers).tolist() == list(on_offer)
    if env.name != "diplomacy":  # which always starts alike
        starts = [jax.tree.leaves(jax.jit(env.reset)(key)[0]) for key in keys[:3]]
        assert not any(all(map(np.array_equal, *pair)) for pair in itertools.combinations(starts, 2))
