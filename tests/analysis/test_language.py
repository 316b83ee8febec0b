"""The instruments for language and memory, on players whose answers are known."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tribes_jax
from tribes_jax.analysis.scores import summarise
from tribes_jax.recipes.tribes import interventions, language
from tribes_jax.rl.choose.rollout import Decisions
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import MeshSettings

SYMBOLS = 4


def copier(key, obs):
    """Says a random symbol, and takes the act whose number is the symbol that it hears most from kin."""
    heard = jnp.where(obs.heard_kin.any(axis=1), 1 + obs.heard_kin.argmax(axis=1), 0)
    say = 1 + (jax.random.bits(key, heard.shape, jnp.uint32) % SYMBOLS).astype(jnp.int32)
    return jnp.stack([heard, say, 0 * heard], axis=1)


@pytest.fixture(scope="module")
def world():
    world = tribes_jax.make("tribes", size=5, units=6, ticks=32, symbols=SYMBOLS)

    def noter(key, obs):
        """A forager on its first tick, and a rememberer as soon as it finds its own note."""
        plays = [world.players[name](key, obs) for name in ("rememberer", "forager")]
        return jnp.where(obs.note[:, None] > 0, *plays).at[:, 2].set(1)

    world.players = {**world.players, "copier": copier, "noter": noter}
    return world


@pytest.fixture(scope="module")
def mesh():
    return make_mesh(MeshSettings(), jax.devices()[:1])


@pytest.fixture(scope="module")
def play(world, mesh):
    names = {name: name for name in ("forager", "rememberer", "talker", "noter")}
    evaluator = interventions.evaluator(world, names, mesh, 64)
    return lambda name, under="intact": evaluator.play([name] * 4, 0, interventions.INTERVENTIONS[under])


def same(first, second):
    return np.array_equal(first.scores["lifetime"], second.scores["lifetime"])


def test_muting_takes_a_talker_down_to_a_rememberer_and_leaves_a_rememberer_unchanged(play):
    assert same(play("talker", "muted"), play("rememberer"))
    assert same(play("rememberer", "muted"), play("rememberer"))
    assert play("talker").scores["lifetime"].mean() > play("rememberer").scores["lifetime"].mean() + 0.01


def test_each_wipe_takes_its_own_memory_and_no_other(play):
    forager = play("forager")
    assert same(play("rememberer", "meal_wiped"), forager)
    assert same(play("rememberer", "memory_wiped"), forager)
    assert same(play("rememberer", "note_wiped"), play("rememberer"))
    assert same(play("noter", "note_wiped"), forager)
    assert not same(play("noter"), forager)
    assert play("noter", "meal_wiped").series["note"][..., 1].any()
    assert not play("noter", "memory_wiped").series["note"][..., 1].any()


def test_scrambling_keeps_silence_and_makes_symbols_uniform(play):
    assert not play("rememberer", "scrambled").series["said"][..., 1:].any()
    said = play("talker", "scrambled").series["said"][..., 1:].sum(axis=(0, 1, 2))
    assert said / said.sum() == pytest.approx([1 / SYMBOLS] * SYMBOLS, abs=0.03)


def test_muting_strangers_changes_only_those_who_listen_to_them(world, mesh, play):
    assert same(play("talker", "strangers_muted"), play("talker"))
    seen = jax.eval_shape(world.reset, jax.random.key(0))[1].obs
    seen = jax.tree.map(lambda leaf: np.ones((1, *leaf.shape), leaf.dtype), seen)

    def report(keys, obs):
        return Decisions(jnp.stack([obs.heard_kin, obs.heard_strangers, obs.heard_kin], axis=-1)[:, :, 0])

    muted = interventions.intervene(world, report, interventions.INTERVENTIONS["strangers_muted"])
    assert muted(jax.random.split(jax.random.key(0), 1), seen).actions[0, 0].tolist() == [1, 0, 1]


def test_a_talkers_dictionary_is_right_unless_the_colour_flipped_since_its_meal(world, play):
    for under, expected in (("intact", 0.9), ("scrambled", 0.5)):
        rows = language.dictionaries(world, play("talker", under))
        assert [row["accuracy"]["mean"] for row in rows] == pytest.approx([expected] * 16, abs=0.05)
    assert {row["accuracy"]["mean"] for row in language.dictionaries(world, play("forager"))} == {None}


def test_a_dictionary_is_scored_on_other_worlds_than_it_was_fitted_on():
    said = np.zeros((2, 2, 3, 2), int)  # [worlds, factions, messages, colours]; colour n is toxic in world n
    said[[0, 1], 0, 1, [0, 1]] = 1  # the first faction always says A, which is right in the world of the fit
    said[[0, 1], 1, [1, 2], [0, 1]] = 1  # the second has a symbol for each world
    played = SimpleNamespace(messages={1: said})
    rows = language.dictionaries(SimpleNamespace(teams="ab"), played)
    found = {row["dictionary"] + row["speakers"]: row["accuracy"]["mean"] for row in rows}
    assert found == {"aa": 0, "ab": 0.25, "ba": 0.25, "bb": 0.5}


def test_an_evaluation_counts_each_symbol_under_each_toxic_colour(world, play):
    played = play("talker")
    found = summarise(world, played)["teams"]["faction_1"]["dictionary"]
    said, toxic = played.series["said"][:, :, 1].astype(int), played.series["toxic"]
    assert list(found) == ["say"] and list(found["say"]["silence"]) == ["red is toxic", "blue is toxic"]
    expected = [[said[toxic == colour, symbol].sum() for colour in (0, 1)] for symbol in range(SYMBOLS + 1)]
    assert [list(row.values()) for row in found["say"].values()] == expected


def test_a_copier_has_influence_ln_k_and_its_random_symbols_mean_nothing(world, mesh):
    found = language.study(world, "copier", mesh, 16, seed=0)
    for row in found["influence"]:
        if (row["speakers"], row["question"]) == ("kin", "act"):
            assert row["uniform"]["mean"] == pytest.approx(np.log(SYMBOLS), abs=1e-5)
            assert 1 < row["as_heard"]["mean"] <= np.log(SYMBOLS + 1)
        else:  # it is deaf to strangers, and what it says is chance
            assert row["uniform"] == row["as_heard"] == {"mean": 0, "low": 0, "high": 0}
    assert [row["effect"] for row in found["symbols"][:5]] == [None, "north", "east", "south", "west"]
    assert not any(row["meaning"] for row in found["symbols"])
    assert all(abs(row["excess"]) < 0.005 for row in found["information"] if row["channel"] == "said")
