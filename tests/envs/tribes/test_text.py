import random

import jax
import numpy as np
import pytest

import tribes_jax
from benchmarks.python_world import facts as plain_facts
from tests.envs.tribes import reference
from tribes_jax.envs.tribes.observe import Observation


def observation(seen):
    return Observation(
        **{name: np.array([getattr(unit, name) for unit in seen]) for name in Observation._fields}
    )


def test_a_worked_observation_in_words():
    seen = reference.Seen(
        alive=True,
        energy=22,
        red=[0, 2, 0, 0, 4],
        blue=[3, 1, 0, 0, 0],
        kin=[7, 1, 0, 0, 3],
        strangers=[1, 2, 0, 0, 0],
        stag=[True, False, False, True, False],
        off_map=[False, False, True, False, False],
        heard_kin=[0, 1, 0, 5, 0, 0, 0, 0],
        heard_strangers=[0, 0, 0, 0, 0, 0, 0, 1],
        meal_colour=1,
        meal_fed=False,
        meal_age=2,
        note=3,
    )
    world = tribes_jax.make("tribes", symbols_shown=2)
    (chosen,) = jax.jit(world.facts)(observation([seen])).tolist()
    assert "".join(phrases[n] for phrases, n in zip(world.wording().phrases, chosen, strict=True)) == (
        "Energy 22 North two red one blue ally strangers East edge South stag West four red allies Note C"
        " stranger says H many allies say D ally says B Here stag many allies one stranger no red three blue"
        " Blue hurt lately"
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"size": 3, "symbols": 64, "symbols_shown": 3, "max_berries": 250, "max_energy": 250}],
    ids=["default", "limits"],
)
def test_facts_equal_a_plain_reading_and_each_has_a_phrase(settings):
    world, rng, seen = tribes_jax.make("tribes", **settings), random.Random(0), []
    rules = world.settings
    plain = reference.reset(rules, rng)
    for _ in range(12):
        actions = [
            [rng.randrange(n) for n in (10, rules.symbols + 1, rules.symbols + 1)] for _ in plain.units
        ]
        reference.step(rules, plain, actions, reference.draw(rules, rng))
        seen += reference.observe(rules, plain)
    found = np.asarray(jax.jit(world.facts)(observation(seen)))
    assert found.tolist() == [plain_facts(rules, unit) for unit in seen]
    assert (found < [len(phrases) for phrases in world.wording().phrases]).all()
    assert all(len(set(phrases)) == len(phrases) for phrases in world.wording().phrases)
