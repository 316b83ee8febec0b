"""The road from PettingZoo through SuperSuit to a vector trainer."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.test import parallel_api_test, parallel_seed_test

from tests.interop.test_pettingzoo import SMALL, small
from tribes_jax.interop import padded_env


@pytest.mark.filterwarnings("error")
def test_api_and_seeding():
    parallel_api_test(padded_env(**SMALL), num_cycles=20)
    parallel_seed_test(lambda: padded_env(**SMALL))


def vector(copies):
    supersuit = pytest.importorskip("supersuit")
    return supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(padded_env(**SMALL)), copies)


def test_supersuit_plays_the_same_games_through_deaths_to_the_last_tick():
    envs, plain, random, ends = vector(1), small(), np.random.default_rng(0), set()
    agents, fields = plain.possible_agents, plain.observation_space(plain.possible_agents[0])
    rows, _ = envs.reset(seed=3)
    for game in range(20):
        seen, _ = plain.reset(seed=None if game else 3)
        while plain.agents:
            for agent, row in zip(agents, rows, strict=True):
                assert (row == (spaces.flatten(fields, seen[agent]) if agent in plain.agents else 0)).all()
            actions = random.integers(envs.action_space.nvec, size=(len(agents), 3))
            seen, rewards, _, outlasted, _ = plain.step(dict(zip(agents, actions, strict=True)))
            rows, paid, terminated, truncated, _ = envs.step(actions)
            assert paid.tolist() == [rewards.get(agent, 0) for agent in agents]
            assert truncated.tolist() == [outlasted.get(agent, False) for agent in agents]
            assert (terminated + truncated == (not plain.agents)).all()
        ends.add(frozenset(terminated.tolist()))
    assert {0, 1} in ends  # a game with both dead and survivors


def test_copies_that_are_given_no_seed_play_different_games():
    rows, _ = vector(8).reset()
    assert len({copy.tobytes() for copy in np.split(rows, 8)}) > 1
