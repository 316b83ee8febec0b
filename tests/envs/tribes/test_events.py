import jax
import numpy as np
import pytest

import tribes_jax
from tribes_jax.envs.tribes.events import CAUSES, SINKS, SOURCES, choices, events
from tribes_jax.envs.tribes.observe import observe
from tribes_jax.envs.tribes.state import BLUE, Act

ENV = tribes_jax.make("tribes", size=2, units=4, gift=5)  # crowded, and a gift can take a unit's all
SETTINGS = ENV.settings
SHAPES = jax.eval_shape(ENV.reset, jax.random.key(0))[0]


@jax.jit
def tick(seed, state, acts):
    key, action = jax.random.key(seed), acts[:, None] * np.array([1, 0, 0])
    made = choices(SETTINGS, state.toxic, observe(SETTINGS, state), acts)
    return ENV.step(key, state, action)[0], events(SETTINGS, key, state, action), made


def blank():
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), SHAPES)


def on_one_cell(*units, red=4, stag=False):
    """Units are (faction, energy, act), and blue is toxic. The result is the first one's."""
    state, acts = blank(), np.zeros(16, np.int32)
    state.toxic[...], state.berries[:, 0], state.stag_alive[:] = BLUE, (red, 4), stag
    for number, (faction, energy, act) in enumerate(units):
        state.energy[4 * faction + number], acts[4 * faction + number] = energy, act
    _, happened, made = jax.device_get(tick(0, state, acts))
    return [cause for cause in CAUSES if happened.deaths[cause][0]], jax.tree.map(lambda leaf: leaf[0], made)


def test_the_books_balance_and_each_death_has_one_cause():
    generator, seen = np.random.default_rng(0), set()
    for seed in range(400):
        state = blank()
        state.toxic[...], state.stag_alive[:] = generator.integers(2), generator.integers(2)
        state.berries[:], state.cell[:] = generator.integers(5, size=(2, 4)), generator.integers(4, size=16)
        state.energy[:] = generator.choice([0, 0, 0, 1, 2, 3, 5, 6, 12, 24], 16)
        acts = generator.choice([*Act, Act.HUNT, Act.HUNT, Act.ATTACK], 16).astype(np.int32)
        after, happened, made = jax.device_get(tick(seed, state, acts))
        gained, lost = (sum(happened.energy[name] for name in names) for names in (SOURCES, SINKS))
        np.testing.assert_array_equal(gained - lost, after.energy - state.energy)
        np.testing.assert_array_equal(sum(happened.deaths.values()), (state.energy > 0) & (after.energy == 0))
        assert min(amount.min() for amount in happened.energy.values()) >= 0
        meals = (happened.energy["berries"] + happened.energy["poison"]) > 0
        assert happened.berries_eaten == meals.sum()
        assert happened.stags_killed == happened.energy["stags"].any()
        # An opportunity is exactly where the act has its effect.
        np.testing.assert_array_equal(made["giving"].taken, happened.energy["giving"] > 0)
        np.testing.assert_array_equal(made["raiding"].taken, happened.energy["raids"] > 0)
        assert made["hunting"].taken[happened.energy["stags"] > 0].all()
        seen |= {name for name, amount in happened.energy.items() if amount.any()}
        seen |= {f"died of {name}" for name, died in happened.deaths.items() if died.any()}
    assert seen == {*SOURCES, *SINKS, *(f"died of {name}" for name in CAUSES)}


RAIDERS = [(1, 10, Act.ATTACK), (1, 10, Act.WAIT)]


@pytest.mark.parametrize(
    ("units", "causes"),
    [
        ([(0, 1, Act.WAIT)], ["starvation"]),
        ([(0, 1, Act.EAT_BLUE), *RAIDERS], ["starvation"]),  # it would have died unharmed
        ([(0, 5, Act.EAT_BLUE)], ["poison"]),
        ([(0, 6, Act.EAT_BLUE)], []),
        ([(0, 9, Act.EAT_BLUE), *RAIDERS], ["attacked"]),  # equal harms
        ([(0, 3, Act.ATTACK), *RAIDERS], ["attacked"]),  # the greater harm
        ([(0, 3, Act.ATTACK), (1, 10, Act.WAIT)], ["failed_attacks"]),
        ([(0, 5, Act.GIVE), (0, 10, Act.WAIT)], ["giving"]),
    ],
)
def test_causes_of_death(units, causes):
    assert on_one_cell(*units)[0] == causes


@pytest.mark.parametrize(
    ("energy", "red", "act", "restraint", "plenty"),
    [
        (10, 1, Act.NORTH, (True, True), (False, False)),
        (10, 1, Act.EAT_RED, (True, False), (False, False)),
        (10, 2, Act.WAIT, (False, False), (True, True)),
        (5, 1, Act.WAIT, (False, False), (False, False)),  # starving
        (19, 1, Act.WAIT, (False, False), (False, False)),  # full
    ],
)
def test_restraint_is_leaving_a_last_safe_berry_that_one_has_room_for(energy, red, act, restraint, plenty):
    made = on_one_cell((0, energy, act), red=red)[1]
    assert (made["restraint"], made["leaving_plenty"]) == (restraint, plenty)


def test_a_stag_is_an_opportunity_only_with_enough_units_there():
    party = [(0, 10, Act.HUNT), (1, 10, Act.WAIT), (2, 10, Act.WAIT)]
    assert on_one_cell(*party, stag=True)[1]["hunting"] == (True, True)
    assert on_one_cell(*party[:2], stag=True)[1]["hunting"] == (False, False)
