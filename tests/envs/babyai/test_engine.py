"""What `tribes_jax.make("babyai")` promises."""

import gymnasium
import jax
import numpy as np
import pytest
from minigrid.envs.babyai.core import verifier

import tribes_jax
from tests.envs.babyai import reference
from tribes_jax.envs.babyai.engine import BabyAI
from tribes_jax.envs.babyai.levels import NAMES
from tribes_jax.envs.babyai.state import FULL
from tribes_jax.errors import InputError

WORLDS = 16


@pytest.fixture(scope="module")
def env():
    return tribes_jax.make("babyai", level="BabyAI-GoToObjS6-v1")


def world_keys():
    return jax.random.split(jax.random.key(0), WORLDS)


@pytest.fixture(scope="module")
def episodes(env):
    """[worlds, ticks + 2] actions, states and timesteps of random play, which so runs past its end."""

    def episode(key):
        def tick(state, key):
            action = env.random_action(key, state)
            state, timestep = env.step(key, state, action)
            return state, (action, state, timestep)

        return jax.lax.scan(tick, env.reset(key)[0], jax.random.split(key, env.ticks + 2))[1]

    return jax.device_get(reference.quick_jit(jax.vmap(episode))(world_keys()))


def types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("levels", [["GoToLocal"], NAMES], ids=["one", "all"])
def test_reset_step_and_from_minigrid_give_the_same_types(levels, x64):
    env = BabyAI(levels)
    with jax.enable_x64(x64):
        key = jax.random.key(0)
        state, timestep = jax.eval_shape(env.reset, key)
        stepped = jax.eval_shape(lambda state: env.step(key, state, env.random_action(key, state)), state)
        taken = env.from_minigrid(reference.make("GoToLocal"))
    assert types(stepped) == types((state, timestep))
    assert types(taken) == types(state)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(stepped))
    assert types(timestep.obs.image) == ((7, 7, 3), np.uint8, False)
    assert types(timestep[1:]) == (((), np.float32, False), ((), bool, False), ((), bool, False))


def test_one_world_at_a_time_equals_vmap_and_scan_and_is_traced_once(env, episodes):
    traces, key = [], world_keys()[1]
    step = reference.quick_jit(lambda *arguments: traces.append(None) or env.step(*arguments))
    state, first = reference.quick_jit(env.reset)(key)
    assert not (first.reward or first.terminated or first.truncated)
    for tick, action in enumerate(episodes[0][1]):
        state, timestep = step(key, state, action)
        expected = reference.row(episodes[1:], (1, tick))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), (state, timestep), expected)
    assert len(traces) == 1


def test_an_episode_ends_in_time_and_then_stays_as_it_is(env, episodes):
    actions, states, timesteps = episodes
    assert np.unique(actions).tolist() == list(range(7))
    done = timesteps.terminated | timesteps.truncated
    assert done[:, env.ticks - 1 :].all()
    assert timesteps.terminated.any() and timesteps.truncated.any()
    for world, end in enumerate(done.argmax(axis=1)):
        assert not timesteps.reward[world, end + 1 :].any()
        for leaf in jax.tree.leaves((states, timesteps._replace(reward=None))):
            assert (leaf[world, end:] == leaf[world, end]).all()


def test_different_keys_give_different_worlds(episodes):
    assert len({grid.tobytes() for grid in episodes[1].grid[:, 0]}) > WORLDS - 3


def test_arrays_are_as_small_as_the_levels_allow():
    assert BabyAI("GoToLocal").capacity == (8, 8, 8)
    assert BabyAI(["GoToObj", "UnlockToUnlock"]).capacity == (16, 8, 5)
    assert BabyAI(NAMES, FULL).capacity == FULL


@pytest.mark.parametrize(
    ("changes", "shape"),
    [({}, (22, 22)), pytest.param({"room_size": 12, "num_dists": 50}, (34, 34), marks=pytest.mark.slow)],
)
def test_it_takes_over_a_level_larger_than_its_own(env, changes, shape):
    gym_env = reference.reset(gymnasium.make("BabyAI-GoTo-v0", **changes), 1)  # with its wrappers
    state = env.from_minigrid(gym_env)
    assert (state.grid.shape, NAMES[state.level]) == (shape, "GoTo")
    for action in (2, 1, np.int64(2), np.array(0)):
        state, timestep = env.step(None, state, action)
        np.testing.assert_array_equal(timestep.obs.image, gym_env.step(action)[0]["image"])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (lambda: "BabyAI-GoToLocal-v0", "given a str"),
        (lambda: gymnasium.make("CartPole-v1"), "given a CartPoleEnv"),
        (lambda: gymnasium.make("BabyAI-GoToLocal-v0"), "reset"),
        (lambda: reference.make("MiniGrid-Unlock-v0"), "rules of its own"),
        (lambda: reference.make("GoToLocal", agent_view_size=5), "agent_view_size 5"),
    ],
)
def test_it_refuses_what_it_could_not_play_exactly(env, given, words):
    with pytest.raises(InputError, match=words):
        env.from_minigrid(given())


def test_it_refuses_minigrids_other_verifier(env, monkeypatch):
    monkeypatch.setattr(verifier, "use_done_actions", "1")
    with pytest.raises(InputError, match="BABYAI_DONE_ACTIONS"):
        env.from_minigrid(reference.make("GoToLocal"))


@pytest.mark.parametrize("action", [7, -1, 1.5, np.int64(9), [1, 2], np.zeros(1, int), "left", None])
def test_a_bad_action_is_refused(env, action):
    with pytest.raises(InputError, match="action"):
        env.step(None, reference.state_of(reference.make("GoToObj")), action)


def test_it_needs_a_level():
    with pytest.raises(InputError, match="no level"):
        BabyAI([])
