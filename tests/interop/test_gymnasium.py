"""BabyAI and BabyGrid behind Gymnasium: that library's own checks, and the JAX worlds as the reference."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from minigrid import wrappers
from PIL import ImageColor

import tribes_jax
from tribes_jax.envs.babyai.viewer.drawing import COLOURS
from tribes_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

SMALL = {"BabyAI": {"level": "GoToObjS4"}, "BabyGrid": {"size": 4, "obstacles": 2, "max_steps": 12}}
both = pytest.mark.parametrize("name", SMALL)


def small(name, **more):
    return gym.make(f"tribes_jax.interop:tribes_jax/{name}-v0", **SMALL[name] | more)


@both
def test_api(name):
    check_env(small(name).unwrapped)


@both
def test_episodes_are_the_worlds_own(name):
    env, world, endings = small(name), tribes_jax.make(name, **SMALL[name]), set()
    reset, step = jax.jit(world.reset), jax.jit(world.step)
    env.action_space.seed(0)

    def compare(obs, state, timestep):
        assert obs in env.observation_space
        if name == "BabyAI":
            assert (obs["direction"], obs["mission"]) == (state.direction, world.mission_text(state))
            obs, timestep = obs["image"], timestep._replace(obs=timestep.obs.image)
        assert obs.flags.writeable and np.array_equal(obs, timestep.obs)

    for seed in range(12):
        obs, _ = env.reset(seed=seed)
        state, timestep = reset(jax.random.fold_in(env.unwrapped.episode.key, 0))
        compare(obs, state, timestep)
        while not (timestep.terminated or timestep.truncated):
            action = env.action_space.sample()
            obs, *outcome, _ = env.step(action)
            state, timestep = step(None, state, np.int32(action))
            compare(obs, state, timestep)
            assert outcome == [timestep.reward, timestep.terminated, timestep.truncated]
        endings.add(outcome[1])
        assert env.step(0)[1:4] == (0, *outcome[1:])
    assert endings == {True, False}


@both
def test_a_vector_of_environments_compiles_nothing_new(name, caplog):
    first = small(name)
    first.reset()
    first.step(0)
    respelled = {"BabyAI": {"level": ["BabyAI-GoToObjS4-v0"]}, "BabyGrid": {"toys": np.int64(3)}}[name]
    with jax.log_compiles():
        envs = gym.vector.SyncVectorEnv([lambda: small(name, **respelled)] * 8)
        envs.reset(seed=0)
        for _ in range(20):
            assert envs.step(envs.action_space.sample())[0] in envs.observation_space
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x)(0)  # shows that a compilation would have been seen
        assert "Compiling" in caplog.text


def test_other_settings_get_other_programs():
    assert small("BabyGrid").reset()[0].shape == (4, 4)
    assert small("BabyGrid", size=5, obstacles=0).reset()[0].shape == (5, 5)


@pytest.mark.parametrize("wrapper", ["ImgObs", "OneHotPartialObs", "FlatObs", "DictObservationSpace"])
def test_minigrids_observation_wrappers(wrapper):
    env = getattr(wrappers, f"{wrapper}Wrapper")(small("BabyAI"))
    assert env.reset(seed=0)[0] in env.observation_space
    assert env.step(2)[0] in env.observation_space


def test_missions_are_kept_out_of_shared_memory():
    with pytest.raises(InputError, match="shared_memory=False"):
        gym.vector.AsyncVectorEnv([lambda: small("BabyAI")], context="spawn")


def test_the_picture_shows_the_agent_where_it_is():
    env = small("BabyAI", render_mode="rgb_array")
    for seed in range(4):
        env.reset(seed=seed)
        picture, state = env.render(), env.unwrapped.episode.state
        assert picture.shape == (128, 128, 3)
        middle = picture[32 * int(state.y) + 16, 32 * int(state.x) + 16]
        assert tuple(middle) == ImageColor.getrgb(COLOURS["agent"])


def test_the_text_shows_the_grid():
    env = small("BabyGrid", render_mode="ansi")
    obs, _ = env.reset(seed=0)
    assert [
        [".#AGt*".index(mark) for mark in row.split()] for row in env.render().splitlines()
    ] == obs.tolist()


@both
def test_mistakes(name):
    env = small(name).unwrapped
    with pytest.raises(gym.error.ResetNeeded, match=r"Call reset\(\) first"):
        env.step(0)
    env.reset()
    for action in (-1, env.action_space.n, 2**32, 1.0, True, [1], "left", None):
        with pytest.raises(InputError, match=f"Give one integer from 0 to {env.action_space.n - 1}"):
            env.step(action)
    with pytest.raises(InputError, match="has no setting 'colour'"):
        small(name, colour=1)
    with pytest.raises(InputError, match="no render_mode 'svg'"):
        type(env)(render_mode="svg")


def test_babyai_takes_a_level_and_nothing_else():
    with pytest.raises(InputError, match="GoToNowhere"):
        small("BabyAI", level="GoToNowhere")
    with pytest.raises(InputError, match="'max_turns' belongs to BabyAI's text game"):
        small("BabyAI", max_turns=5)
