"""The compiled world beside the plain Python one: the same start, actions and draws, tick by tick."""

import functools
from collections import Counter

import jax
import numpy as np
import pytest

import tribes_jax
from tests.envs.tribes import reference
from tribes_jax.envs.tribes import chance
from tribes_jax.envs.tribes.observe import Observation

OTHER_NUMBERS = {
    "symbols": 3,
    "hearing_range": 1,
    "start_energy": 20,
    "max_energy": 31,
    "living_cost": 2,
    "max_berries": 7,
    "start_berry_chance": 0.3,
    "berry_gain": 9,
    "toxic_loss": 3,
    "regrow_chance": 0.3,
    "regrow_per_berry": 0.05,
    "flip_chance": 0.3,
    "cells_per_stag": 2,
    "hunters_needed": 2,
    "stag_energy": 17,
    "stag_return_chance": 0.4,
    "gift": 5,
    "give_above": 8,
    "attack_damage": 6,
    "attack_gain": 1,
    "attack_loss": 7,
    "alive_reward": 0.25,
    "energy_per_reward": 3.5,
}
# Every count and sum here is past what 8 bits hold, and most numbers are at their limits.
LARGE_NUMBERS = {
    "symbols": 64,
    "hearing_range": 64,
    "start_energy": 250,
    "max_energy": 250,
    "max_berries": 250,
    "berry_gain": 250,
    "toxic_loss": 200,
    "cells_per_stag": 1,
    "stag_energy": 1000,
    "gift": 200,
    "give_above": 200,
    "attack_damage": 250,
}
CASES = {
    "default": {},
    "crowded and odd": {"size": 3, "units": 9, "ticks": 30, "cells_per_stag": 2, "regrow_chance": 0.4},
    "even, other numbers": {"size": 4, "units": 7, "ticks": 24, **OTHER_NUMBERS},
    "large numbers": {"size": 2, "units": 300, "ticks": 5, **LARGE_NUMBERS},
    # Energies, berries and meal ages touch 127, where the narrowest type ends.
    "edge of int8": {
        "size": 2,
        "units": 1,
        "ticks": 127,
        "hearing_range": 0,
        "start_energy": 127,
        "max_energy": 127,
        "max_berries": 127,
        "start_berry_chance": 1.0,
        "living_cost": 0,
    },
}
# Weights of: wait, four moves, eat red, eat blue, hunt, give, attack, and acts out of range.
MIXES = [
    [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1],
    [0, 1, 1, 1, 1, 9, 9, 0, 0, 0, 0],
    [0, 1, 1, 1, 1, 1, 1, 14, 0, 0, 0],
    [0, 1, 1, 1, 1, 2, 2, 0, 12, 0, 0],
    [0, 2, 2, 2, 2, 2, 2, 2, 2, 12, 0],
]
EVERY_RULE = {
    "fed",
    "sick",
    "lost a berry by lot",
    "kill",
    "second kill on a cell",
    "too few hunters",
    "gift",
    "gift from the weakest",
    "too weak to give",
    "nobody to give to",
    "blow",
    "second blow",
    "failed attack",
    "nobody to attack",
    "full",
    "death",
    "step off the map",
    "stag returns",
    "flip",
    "terminated",
    "truncated",
}


def as_reference(settings, state):
    state = jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), state)
    fields = ("cell", "energy", "said", "note", "meal_colour", "meal_fed", "meal_age")
    units = [
        reference.Unit(i // settings.units, **{name: getattr(state, name)[i] for name in fields})
        for i in range(settings.all_units)
    ]
    stags = [reference.Stag(*stag) for stag in zip(state.stag_cell, state.stag_alive, strict=True)]
    return reference.World(units, state.berries, stags, state.toxic, state.tick)


def pick_actions(rng, settings, mix):
    units, strays = settings.all_units, [-1, -251, 65, 256 + 5, 2**31 - 1, -(2**31)]
    act = rng.choice(len(mix), units, p=np.divide(mix, sum(mix)))
    act = np.where(act == 10, rng.choice([10, *strays], units), act)
    # Symbol 1 is common so that many say it together.
    symbols = rng.integers(0, settings.symbols + 2, (2, units))
    symbols = np.choose(
        rng.choice(4, (2, units), p=[0.4, 0.2, 0.3, 0.1]), [symbols, 0, 1, rng.choice(strays)]
    )
    return np.stack([act, *symbols], -1).astype(np.int32)


def assert_same(settings, world, rewards, state, timestep):
    compiled = as_reference(settings, state)
    compiled.events = world.events
    assert compiled == world
    seen = reference.observe(settings, world)
    for name in Observation._fields:
        assert np.asarray(getattr(timestep.obs, name)).tolist() == [getattr(unit, name) for unit in seen], (
            name
        )
    np.testing.assert_allclose(timestep.reward, rewards, rtol=1e-6, atol=1e-6)
    assert timestep.terminated == reference.terminated(world)
    assert timestep.truncated == reference.truncated(settings, world)


@functools.cache
def compare(case):
    """Play both worlds to one tick past the end, with each mix of acts. Returns the rules that fired."""
    env = tribes_jax.make("tribes", **CASES[case])
    settings, events = env.settings, Counter()
    reset = jax.jit(env.reset)
    step = jax.jit(lambda key, state, action: (*env.step(key, state, action), chance.draw(settings, key)))
    for seed, mix in enumerate(MIXES):
        rng = np.random.default_rng(seed)
        keys = rng.integers(0, 2**32, (settings.ticks + 2, 2), np.uint32)
        state, timestep = jax.device_get(reset(keys[0]))
        world = as_reference(settings, state)
        assert_same(settings, world, 0, state, timestep)
        for key in keys[1:]:
            actions = pick_actions(rng, settings, mix)
            state, timestep, draws = jax.device_get(step(key, state, actions))
            draws = reference.Draws(**{name: leaf.tolist() for name, leaf in draws._asdict().items()})
            rewards = reference.step(settings, world, actions.tolist(), draws)
            assert_same(settings, world, rewards, state, timestep)
        events += world.events + Counter(["terminated" if timestep.terminated else "truncated"])
    return events


@pytest.mark.parametrize("case", CASES)
def test_state_observation_and_reward_agree_at_every_tick(case):
    assert compare(case)["fed"] > 0


def test_every_rule_fired_with_the_default_numbers():
    assert set(compare("default") + compare("crowded and odd")) == EVERY_RULE


def test_every_rule_fired_with_other_numbers():
    assert set(compare("even, other numbers")) | {"terminated"} == EVERY_RULE
