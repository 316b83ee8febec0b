"""Objects with text `reset` and `step`."""

import asyncio
import random
import sqlite3
import threading
import time
from random import random as imported_draw
from types import SimpleNamespace

import numpy as np
import pytest

from tests.envs.scripted import play, shown
from tribes_jax.api import _overrides
from tribes_jax.config.presets import load_config
from tribes_jax.envs.external.steps import Step, read_reset, read_step
from tribes_jax.errors import InputError, RunError


def config(kind, **env):
    return load_config(None, _overrides({"env": {"name": kind, **env}}))


class Draws:
    """It draws from every global generator, and seeds them as GEM and TextArena do."""

    def __init__(self, turns=3):
        self.left = turns

    def reset(self, seed=None):
        random.seed(seed)
        np.random.seed(seed)
        return self.step("")[0], {}

    def step(self, action):
        first, self.left = random.random(), self.left - 1
        time.sleep(0.001)  # so that other episodes draw in between
        return f"{first:.4f} {imported_draw():.4f} {np.random.rand():.4f}", 1, self.left < 0, False, {}


def test_episodes_draw_as_they_would_alone_and_leave_the_global_state():
    before, functions = (
        (random.getstate(), np.random.get_state()[1].tolist()),
        (random.random, np.random.rand),
    )
    episodes = play(config(Draws, turns=4), lambda episode: "go", count=12)
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    assert functions == (random.random, np.random.rand)
    for episode in episodes:
        alone = Draws(4)
        expected = [alone.reset(episode.task.data["seed"])[0], *(alone.step("")[0] for _ in range(3))]
        assert [own.content for own in episode.messages if own.role == "user"] == expected
        assert (episode.reward, episode.outcome.stop) == (4, "game_done")


class Unseeded:
    async def reset(self):
        return str(random.random())

    async def step(self, action):
        await asyncio.sleep(0)
        return str(random.random()), 0.5, False


def test_a_group_shares_its_draws_even_with_no_seed_argument():
    def tasks(world):
        return [world.training_task(0, n // 2) for n in range(4)]

    episodes = play(config(Unseeded, max_episode_steps=2), lambda episode: "go", tasks)
    assert episodes[0].messages == episodes[1].messages != episodes[2].messages == episodes[3].messages
    assert (episodes[0].reward, episodes[0].outcome.stop) == (1, "max_turns")


class OwnGenerator(Unseeded):
    def __init__(self):
        self.generator = random.Random(0)

    def reset(self):
        return str(self.generator.random())


def test_an_environment_that_always_starts_alike_is_reported():
    assert "all start alike" in config(OwnGenerator).env.text_world().check()[0]
    assert config(Unseeded).env.text_world().check() == config(Draws).env.text_world().check() == []


def test_held_out_seeds_are_never_training_seeds():
    world = config(Draws).env.text_world()
    draw = (world.training_task, world.held_out_task)
    training, held_out = (
        {own(seed, n).data["seed"] for seed in range(3) for n in range(500)} for own in draw
    )
    assert len(training) == len(held_out) == 1500 and not training & held_out


class OneIsSlow:
    """The first episode's step ends only once the five others have played their three turns."""

    others = threading.Semaphore(0)

    def reset(self, seed):
        self.turns = 0
        return str(seed)

    def step(self, action):
        if action == "slow":
            return "", float(all(self.others.acquire(timeout=60) for _ in range(15))), True
        self.others.release()
        self.turns += 1
        return "on", 0, self.turns == 3


def test_a_slow_step_holds_up_no_other_episode():
    episodes = play(config(OneIsSlow), lambda own: "slow" if own.task.name.endswith("-0") else "go", count=6)
    assert episodes[0].reward == 1


class Database:
    closed = 0

    def reset(self):
        self.connection = sqlite3.connect(":memory:")  # it refuses calls from another thread
        return "Query."

    def step(self, action):
        if action == "hang":
            time.sleep(600)
        return "", self.connection.execute(action).fetchone()[0], True

    def close(self):
        self.connection.close()
        Database.closed += 1


def test_an_episode_keeps_to_one_thread_and_is_closed():
    before = Database.closed
    assert [own.reward for own in play(config(Database), lambda own: "<think>a</think>select 2")] == [2] * 4
    assert Database.closed == before + 4


def test_an_exception_fails_the_episode_and_a_hang_stops_the_run():
    (episode,) = play(config(Database), lambda own: "nonsense", count=1)
    assert "Database: step raised OperationalError" in episode.outcome.error
    with pytest.raises(RunError, match="Database: step did not return in 2 s"):
        play(config(Database, call_timeout=2), lambda own: "hang", count=1)


def make_draws(turns=2):
    return Draws(turns)


@pytest.mark.parametrize("named", [make_draws, Draws(2)], ids=["function", "instance"])
def test_a_function_or_an_instance_serves_too(named):
    found = config(named)
    assert found.agent.kind == "write"
    assert [own.reward for own in play(found, shown)] == [2] * 4


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (("a", 1, False), Step("a", 1)),
        (("a", np.float32(1), np.True_, {"x": 1}), Step("a", 1, True)),
        (("a", 1, False, True), Step("a", 1, False, True)),
        (("a", True, False, True, {"suffix": "b"}), Step("a\nb", 1, False, True)),
        ((None, 0, True), Step("", 0, True)),
        (SimpleNamespace(observation="a", reward=None, done=True), Step("a", 0, True)),
    ],
)
def test_the_shapes_of_a_step(result, expected):
    assert read_step(result, "Env") == expected


@pytest.mark.parametrize(
    "result", [None, ("a", 1), (np.zeros(2), 0, False), ("a", "1", False), (None, 0, False)]
)
def test_other_shapes_are_refused(result):
    with pytest.raises(InputError, match="Env: step returned"):
        read_step(result, "Env")
    with pytest.raises(InputError, match="Env: reset returned"):
        read_reset((result, {}), "Env")
