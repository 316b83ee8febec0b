"""Worlds of a user's own: the shells, the contract test, and the settings that come from a factory."""

import dataclasses
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tribes_jax
from examples.signalling import Listening, Round, Signalling
from tests.jobs.running import refusal
from tribes_jax import InputError
from tribes_jax.cli.flags import Parser, parse_with_config
from tribes_jax.config.presets import load_config, stored_config
from tribes_jax.envs.own.settings import wrap_rules
from tribes_jax.envs.text_protocol import Reply
from tribes_jax.extend import ChooseWorld, Observation, Question, Wording, check_world

KEY = jax.random.key(0)
OWN = """
from examples.signalling import ChooseWorld, Signalling

def make(size=3, level="easy", noisy=False, shares=(0.5, 1.5), words=("a b",), bonus: float = 1, hook=None):
    return Signalling(size)

def needs(size): ...
def clashes(name="x"): ...
def gives_nothing(): ...
class Unfinished(ChooseWorld): ...
"""


class Shop(ChooseWorld):
    """Two buyers, each with a menu. It keeps a key in its state, and ends only by running out of ticks."""

    ticks, team_size = 3, 2

    def wording(self):
        wares = ("", " tea", " rice")
        return Wording("Buy.", [["Shop"], wares, wares], [Question("buy", "Which?", (), menu=(1, 2))])

    def start(self, key):
        return {"key": key, "sold": 0}

    def observe(self, state):
        return Observation(True, jnp.array([[0, 1, 2], [0, 0, 1]]))

    def advance(self, key, state, action):
        return {"key": key, "sold": state["sold"] + 2}, action[:, 0], False

    def scores(self, state):
        return {"sold": state["sold"]}


def changed(rules, **methods):
    return type("Changed", (rules,), methods)()


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The module `mine.world`, under the working folder."""
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/world.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("mine", "mine.world"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("rules", [Signalling(3), Listening(), Shop()])
def test_sound_worlds_keep_the_contract(rules):
    assert check_world(rules) is None


def test_the_shell_pays_and_scores_once_and_then_holds_still():
    world = tribes_jax.make("examples.signalling:Signalling", colours=4)
    state, timestep = world.reset(KEY)
    action, seen = np.array([[3, 0], [0, state.game.colour]]), []
    for _ in range(3):
        state, timestep = world.step(KEY, state, action)
        seen.append((timestep.obs.alive, timestep.reward, world.scores(timestep)["success"]))
    expected = [([0, 1], [0, 0], [0, 0]), ([0, 0], [1, 1], [1, 1]), ([0, 0], [0, 0], [0, 0])]
    np.testing.assert_array_equal(seen, expected)
    assert (state.tick, state.game.sign, timestep.terminated, timestep.truncated) == (2, 3, True, False)


def test_a_written_episode_sums_its_rewards_and_stops_at_its_turns():
    world = tribes_jax.make(f"{__name__}:Patient")
    (episode,) = world.start([world.training_task(0, 0)])
    while episode.requests:
        world.advance([episode], [[Reply(0, "<think>blue?</think>\nred")]])
    assert episode.outcome()[:4] == ({"game": 1.5}, {"success": 0.0}, "max_turns", None)
    assert world.players == ("insider", "random") and world.scores == ("reward", "success")


class Patient(Listening):
    turns = 3

    def advance(self, rng, state, reply):
        return state, 0.5 * (reply == "red"), False


@pytest.mark.parametrize(
    ("rules", "fault"),
    [
        (changed(Shop, observe=lambda *_: Observation(True, jnp.full((2, 3), 1))), "fact 0 has 1 phrases"),
        (changed(Shop, observe=lambda *_: Observation(True, jnp.array([[0, 1, 257]] * 2))), "fact 2 has"),
        (changed(Shop, observe=lambda *_: Observation(True, jnp.zeros((2, 3), int))), "nothing on its menu"),
        (changed(Shop, scripted=lambda _: {"rash": lambda *_: np.zeros((2, 1))}), "rash leaves the menu"),
        (changed(Shop, advance=lambda _, key, state, action: (state, jnp.nan, False)), "not finite"),
        (changed(Shop, scores=lambda *_: {"luck": jnp.nan}), "its luck is not finite"),
        (changed(Listening, observe=lambda *_: str(random.random())), "Take all randomness from `rng`"),
        (changed(Listening, scores=lambda _, state: {f"c{state[0]}": 1}), "differ in their scores"),
    ],
)
def test_the_contract_names_the_fault(rules, fault):
    with pytest.raises(AssertionError, match=fault):
        check_world(rules)


def test_the_contract_tries_replies_that_a_model_would_write():
    with pytest.raises(ValueError, match="invalid literal"):
        check_world(
            changed(
                Listening,
                scripted=lambda _: {},
                menu=lambda *_: (),
                advance=lambda _, rng, s, text: (s, int(text or 0), 1),
            )
        )


def test_scores_are_read_from_last_states_only():
    world = wrap_rules(
        changed(Patient, advance=lambda *_: ((0, 4), 1, True), scores=lambda _, s: {"rate": 1 / s[1]}), ""
    )
    cut, played = world.start([world.training_task(0, 0)] * 2)
    cut.overflow(0)
    world.advance([played], [[Reply(0, "red")]])
    assert [own.outcome().metrics for own in (cut, played)] == [{"rate": 0.25}] * 2


@pytest.mark.parametrize(
    ("rules", "fault"),
    [
        (changed(Signalling, ticks=None), "ticks is None"),
        (changed(Signalling, teams=("a/b",)), "teams has"),
        (changed(Signalling, teams="ab"), "teams has"),
        (changed(Signalling, scores=lambda *_: {"loss": 0}), "which training reports itself"),
        (changed(Signalling, observe=lambda *_: (True, 0)), "must return an Observation"),
        (changed(Signalling, observe=lambda *_: Observation(True, jnp.zeros(2, int))), r"must be \(2, 2\)"),
        (changed(Signalling, advance=lambda _, key, state, action: (state, 0.0)), "three things"),
        (changed(Signalling, advance=lambda *_: (Round(0, 0, 0.5, False), 0, True)), "shapes and dtypes"),
        (changed(Shop, wording=lambda _: Wording((), ["abc"], [Question("a", "b", ("x", "y"))])), "fact 0"),
        (
            changed(Shop, advance=lambda _, key, s, action: (s, 1 if action[0, 0] else 0, False)),
            "test_worlds.py, line",
        ),
        (Shop, "Give an instance"),
        (changed(Listening, turns=0), "turns is 0"),
        (changed(Listening, menu=lambda *_: "red"), "a sequence of strings"),
    ],
)
def test_a_mistake_in_the_rules_gets_one_message_before_any_work(rules, fault):
    with pytest.raises(InputError, match=fault):
        check_world(rules)


def test_a_factorys_arguments_are_flags_and_survive_being_stored(own):
    flags = "--env.size 4 --env.name ./mine/world.py:make --env.level hard --env.noisy"
    flags += " --env.bonus .5 --env.shares 1 2"
    config = parse_with_config(Parser("train", ""), flags.split())[1]
    given = {
        "name": "mine.world:make",
        "size": 4,
        "level": "hard",
        "noisy": True,
        "bonus": 0.5,
        "shares": (1.0, 2.0),
    }
    assert dataclasses.asdict(config.env) == given
    assert stored_config(config.to_json()) == config
    assert config.env.world().rules == Signalling(4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["mine.wrld:make"], "there is no module mine.wrld"),
        (["mine.world:mak"], "It defines: make, needs"),
        (["world"], "A world of your own is package.module:Class"),
        (["__main__:Lamp"], "defined in a script or notebook"),
        (["mine/world.py"], "give package.module:name"),
        (["mine.world:needs"], "'size' of mine.world:needs has no default"),
        (["mine.world:clashes"], "cannot be a flag"),
        (["mine.world:gives_nothing"], "no ChooseWorld and no WriteWorld"),
        (["mine.world:make", "--env.sise", "3"], "Did you mean --env.size?"),
        (["mine.world:make", "--env.size", "9"], "colours must be from 2 to 6"),
        (["mine.world:make", "--agent.kind", "write"], "Give --agent.kind choose"),
        (["examples.signalling:Listening", "--agent.kind", "choose"], "Give --agent.kind write"),
        (["mine.world:Unfinished"], "lacks advance, observe, start, wording"),
    ],
)
def test_bad_names_and_settings_are_refused(own, capsys, tmp_path, flags, message):
    assert message in refusal(capsys, "--env.name", *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["timeit:timeit", "tribes_jax.cli.main:main", "pathlib:Path"])
def test_a_stored_config_cannot_call_just_any_function(name):
    with pytest.raises(InputError, match="makes no world"):
        load_config(overrides={"env.name": name})
