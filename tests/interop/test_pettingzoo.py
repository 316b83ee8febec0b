"""Tribes behind PettingZoo: that library's own checks, and the JAX world as the reference."""

import copy
import pickle

import jax
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo.test import parallel_api_test, parallel_seed_test
from pettingzoo.utils import parallel_to_aec

import tribes_jax
from tribes_jax.errors import InputError
from tribes_jax.interop import parallel_env

pytestmark = pytest.mark.filterwarnings("error")

# One set for every test, so one compilation. Units die at different times, and some outlast the clock.
SMALL = {"size": 3, "units": 3, "ticks": 8, "symbols": 2, "start_energy": 6, "max_energy": 9}


def small():
    return parallel_env(**SMALL)


def waiting(env):
    return dict.fromkeys(env.agents, (0, 0, 0))


def test_api():
    parallel_api_test(small(), num_cycles=20)


def test_seeding():
    parallel_seed_test(small)


def test_a_seed_fixes_the_episodes_after_it_too():
    def starts(seed):
        env, found = small(), []
        for given in (seed, None):
            env.reset(seed=given)
            found.append(tuple(env.state()))
        return found

    assert starts(1) == starts(1)
    assert len({*starts(1), *starts(2), *starts(None), *starts(None)}) == 8


def test_episodes_are_the_worlds_own():
    env, world, random = small(), tribes_jax.make("tribes", **SMALL), np.random.default_rng(0)
    reset, step, endings = jax.jit(world.reset), jax.jit(world.step), set()
    names = [f"faction_{faction}_unit_{unit}" for faction in range(4) for unit in range(3)]

    def compare(observations, state, timestep):
        for agent, obs in observations.items():
            assert obs in env.observation_space(agent)
            for name, field in timestep.obs._asdict().items():
                assert obs[name].dtype == np.int32 and obs[name].flags.writeable
                assert obs[name].tolist() == np.ravel(field[names.index(agent)]).tolist()
        assert env.state() in env.state_space
        assert env.state().tolist() == [value for field in state for value in np.ravel(field)]

    for seed in range(4):
        observations, _ = env.reset(seed=seed)
        state, timestep = jax.device_get(reset(jax.random.fold_in(env.episode.key, 0)))
        assert list(observations) == env.agents == names
        compare(observations, state, timestep)
        while acted := env.agents:
            action = random.integers([10, 3, 3], size=(12, 3), dtype=np.int32)
            # The dead are given actions as well, which must make no difference.
            observations, rewards, terminated, truncated, _ = env.step(dict(zip(names, action, strict=True)))
            key = jax.random.fold_in(env.episode.key, int(state.tick) + 1)
            state, timestep = jax.device_get(step(key, state, action))
            assert list(observations) == acted
            compare(observations, state, timestep)
            for agent in acted:
                unit = names.index(agent)
                assert rewards[agent] == timestep.reward[unit]
                assert terminated[agent] == (not timestep.obs.alive[unit])
                assert truncated[agent] == (timestep.truncated and timestep.obs.alive[unit])
                endings.add((terminated[agent], truncated[agent]))
        assert timestep.terminated or timestep.truncated
        assert env.step({}) == ({}, {}, {}, {}, {})
    assert endings == {(False, False), (True, False), (False, True)}


def test_it_converts_to_turns():
    env = parallel_to_aec(small())
    env.reset(seed=0)
    for _ in env.agent_iter():
        _, _, terminated, truncated, _ = env.last()
        env.step(None if terminated or truncated else (0, 0, 0))
    assert env.agents == []


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_plays_on_alike(copied):
    env = small()
    env.reset(seed=0)
    env.step(waiting(env))
    twin = copied(env)
    assert data_equivalence(env.step(waiting(env)), twin.step(waiting(twin)), exact=True)
    assert data_equivalence(env.reset(), twin.reset(), exact=True)


@pytest.mark.parametrize(
    "action", [(10, 0, 0), (0, 3, 0), (0, 0, -1), (2**32, 0, 0), (0, 0), 0, (1.0, 0, 0), (0, (0,), 0), None]
)
def test_a_bad_action_is_refused_and_changes_nothing(action):
    env = small()
    env.reset(seed=0)
    before = env.state()
    with pytest.raises(InputError, match=r"action of faction_2_unit_1 .* say from 0 to 2"):
        env.step(waiting(env) | {"faction_2_unit_1": action})
    assert env.state().tolist() == before.tolist()


def test_other_mistakes():
    env = small()
    for early in (lambda: env.step({}), env.state):
        with pytest.raises(ResetNeeded, match=r"Call reset\(\) first"):
            early()
    env.reset()
    with pytest.raises(InputError, match="faction_0_unit_0 is alive and has no action"):
        env.step({})
    with pytest.raises(InputError, match="no agent 'faction_0_unit_3'"):
        env.step(waiting(env) | {"faction_0_unit_3": (0, 0, 0)})
    with pytest.raises(InputError, match="Give a dict"):
        env.step(np.zeros((12, 3), int))
    with pytest.raises(InputError, match="has no setting 'sise'"):
        parallel_env(sise=3)
    with pytest.raises(InputError, match="no render_mode 'human'"):
        parallel_env(render_mode="human")
