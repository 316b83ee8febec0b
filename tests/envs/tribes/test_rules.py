"""Cases worked out from the rules with their default numbers, on a 5×5 map with four units a faction."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tribes_jax
from tribes_jax.envs.tribes import chance, rules
from tribes_jax.envs.tribes.observe import observe
from tribes_jax.envs.tribes.state import BLUE, RED, Act, State
from tribes_jax.errors import InputError

ENV = tribes_jax.make("tribes", size=5, units=4, cells_per_stag=12)
SETTINGS, MIDDLE = ENV.settings, 12


class Unit(NamedTuple):
    faction: int
    act: int = Act.WAIT
    energy: int = 10
    cell: int = MIDDLE
    say: int = 0
    remember: int = 0


@jax.jit
def advance(state, action, draws):
    state, reward = rules.advance(SETTINGS, state, action, draws)
    return state, reward, observe(SETTINGS, state)


@functools.cache
def blank_state():
    shapes = jax.eval_shape(ENV.reset, jax.random.key(0))[0]
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


class Tick:
    """One tick among `units`, listed in order of lot; the rest are dead. Blue is toxic, and luck is nil."""

    def __init__(self, *units, red=0, blue=0, stags=0, tick=0, **draws):
        state: State = jax.tree.map(np.copy, blank_state())
        state.meal_colour[:], state.toxic[...], state.tick[...] = -1, BLUE, tick
        state.berries[:, MIDDLE] = red, blue
        state.stag_cell[:], state.stag_alive[:stags] = MIDDLE, True
        self.action, lot = np.zeros((16, 3), np.int32), np.arange(100, 116, dtype=np.int32)
        # Filled from each faction's last slot, so that the order of slots is not the order of lots.
        self.slots = [
            4 * unit.faction + 3 - sum(other.faction == unit.faction for other in units[:order])
            for order, unit in enumerate(units)
        ]
        for order, (slot, unit) in enumerate(zip(self.slots, units, strict=True)):
            state.cell[slot], state.energy[slot], lot[slot] = unit.cell, unit.energy, order
            self.action[slot] = unit.act, unit.say, unit.remember
        nil = np.full((2, 25), 0.999, np.float32), np.zeros(2, bool), np.zeros(2, np.int32), np.False_
        self.draws, self.state = chance.Draws(lot, *nil)._replace(**draws), state
        self.again()

    def again(self, action=None):
        action = self.action if action is None else np.broadcast_to(np.int32(action), (16, 3))
        self.state, self.reward, self.obs = jax.device_get(advance(self.state, action, self.draws))
        return self

    def of(self, values):
        return values[self.slots].tolist()

    @property
    def energy(self):
        return self.of(self.state.energy)


def test_berries_go_to_the_lowest_lots_and_only_the_served_remember():
    tick = Tick(
        *(Unit(faction, Act.EAT_RED) for faction in (2, 0, 0, 1)), Unit(3, Act.EAT_BLUE), red=2, blue=3
    )
    assert tick.energy == [15, 15, 9, 9, 5]
    assert tick.state.berries[:, MIDDLE].tolist() == [0, 2]
    assert tick.of(tick.obs.meal_colour) == [RED, RED, -1, -1, BLUE]
    assert tick.of(tick.obs.meal_fed) == [True, True, False, False, False]
    assert tick.of(tick.obs.meal_age) == [0, 0, 0, 0, 0]
    assert tick.of(tick.again(0).again(0).obs.meal_age) == [2, 2, 0, 0, 2]


def test_a_meal_is_judged_before_the_season_flips():
    tick = Tick(Unit(0, Act.EAT_RED), red=2, flip=np.True_)
    assert (tick.energy, tick.state.toxic) == ([15], RED)
    assert tick.again().energy == [10]


@pytest.mark.parametrize(
    ("hunters", "stags", "energy", "left"),
    [(2, 1, 1, 1), (3, 1, 13, 0), (5, 1, 8, 0), (5, 2, 15, 0), (3, 0, 1, 0)],
)
def test_hunters_of_any_faction_share_each_stag(hunters, stags, energy, left):
    tick = Tick(*(Unit(i % 4, Act.HUNT, energy=2) for i in range(hunters)), Unit(3), stags=stags)
    assert tick.energy == [energy] * hunters + [9]
    assert tick.state.stag_alive.sum() == left


def test_a_stag_killed_this_tick_may_return_at_once_and_a_living_one_stays():
    luck = {"stag_returns": np.ones(2, bool), "stag_cell": np.int32([3, 4])}
    killed = Tick(*[Unit(0, Act.HUNT)] * 3, stags=1, **luck).state
    assert (killed.stag_cell.tolist(), killed.stag_alive.all()) == ([3, 4], True)
    assert Tick(Unit(0), stags=1, **luck).state.stag_cell.tolist() == [MIDDLE, 4]


@pytest.mark.parametrize(
    ("units", "energy"),
    [
        pytest.param(
            [Unit(0, Act.GIVE), Unit(0, energy=8), Unit(0, energy=7)], [6, 7, 9], id="to the weakest"
        ),
        pytest.param([Unit(0, Act.GIVE), Unit(0), Unit(0)], [6, 12, 9], id="lowest lot among equals"),
        pytest.param([Unit(0, Act.GIVE, 5), Unit(0, Act.GIVE, 9)], [4, 8], id="swap"),
        pytest.param([Unit(0, Act.GIVE), Unit(0, Act.GIVE), Unit(0, energy=1)], [6, 6, 6], id="gifts stack"),
        pytest.param([Unit(0, Act.GIVE, 4), Unit(0)], [3, 9], id="too weak"),
        pytest.param([Unit(0, Act.GIVE), Unit(1), Unit(0, cell=0)], [9, 9, 9], id="no kin here"),
        pytest.param([Unit(0, Act.GIVE), Unit(0, energy=0)], [9, 0], id="not to the dead"),
        pytest.param([Unit(0, Act.GIVE), Unit(0, Act.EAST)], [6, 12], id="before the move"),
    ],
)
def test_giving(units, energy):
    assert Tick(*units).energy == energy


@pytest.mark.parametrize(
    ("units", "energy"),
    [
        pytest.param([Unit(0, Act.ATTACK), Unit(0), Unit(1)], [11, 9, 5], id="idle kin count"),
        pytest.param([Unit(0, Act.ATTACK), Unit(0, Act.ATTACK), Unit(1)], [11, 11, 1], id="blows stack"),
        pytest.param([Unit(0, Act.ATTACK), Unit(1, Act.ATTACK)], [7, 7], id="even numbers"),
        pytest.param([Unit(0, Act.ATTACK), Unit(0), Unit(1), Unit(2)], [7, 9, 9, 9], id="strangers add up"),
        pytest.param([Unit(0, Act.ATTACK), Unit(0), Unit(1, cell=0)], [9, 9, 9], id="no stranger here"),
        pytest.param(
            [Unit(0, Act.ATTACK), Unit(0, energy=0), Unit(1)], [7, 0, 9], id="dead kin do not count"
        ),
        pytest.param([Unit(0, Act.ATTACK), Unit(0), Unit(1, Act.NORTH)], [11, 9, 5], id="no fleeing"),
        pytest.param(
            [Unit(0, Act.ATTACK), Unit(0, energy=2), Unit(0), Unit(1), Unit(2, energy=9)],
            [11, 1, 9, 9, 4],
            id="the weakest stranger",
        ),
    ],
)
def test_attacking(units, energy):
    assert Tick(*units).energy == energy


def test_changes_are_summed_before_energy_is_clipped():
    tick = Tick(
        Unit(1, Act.EAT_RED, 2),
        Unit(0, Act.EAT_RED, 23),
        Unit(0, Act.ATTACK),
        Unit(2, cell=0, energy=1),
        red=2,
    )
    assert tick.energy == [3, 24, 11, 0]
    np.testing.assert_allclose(tick.of(tick.reward), [0.1 + 1 / 6] * 3 + [-1 / 6], rtol=1e-6)


def test_moves_stop_at_the_edge():
    moves = (Act.NORTH, Act.EAST, Act.SOUTH, Act.WEST)
    tick = Tick(
        *(Unit(faction, act, cell=cell) for faction, cell in enumerate((MIDDLE, 4, 20)) for act in moves)
    )
    assert tick.of(tick.state.cell) == [7, 13, 17, 11, 4, 4, 9, 3, 15, 21, 20, 20]


@pytest.mark.parametrize(
    ("red", "luck", "after"), [(1, 0.019, 1), (1, 0.021, 0), (3, 0.319, 3), (3, 0.321, 2)]
)
def test_regrowth_depends_on_what_is_left_after_eating(red, luck, after):
    tick = Tick(Unit(0, Act.EAT_RED), red=red, blue=4, regrow=np.full((2, 25), luck, np.float32))
    assert tick.state.berries[:, MIDDLE].tolist() == [after, 4]


def test_sight():
    others = Unit(0, cell=11), Unit(0, cell=12), Unit(1, cell=6), Unit(2, cell=6), Unit(3, cell=10, energy=1)
    tick = Tick(Unit(0, cell=11), Unit(3, cell=20), *others, red=3, blue=1, stags=2)
    obs = tick.obs
    assert tick.of(obs.red)[0] == [0, 0, 3, 0, 0]
    assert tick.of(obs.blue)[0] == [0, 0, 1, 0, 0]
    assert tick.of(obs.stag)[0] == [False, False, True, False, False]
    assert tick.of(obs.kin)[0] == [1, 0, 1, 0, 0]
    assert tick.of(obs.strangers)[0] == [0, 2, 0, 0, 0]
    assert tick.of(obs.off_map)[:2] == [[False] * 5, [False, False, False, True, True]]


def test_hearing_goes_by_where_living_speakers_stand_after_the_move_and_lasts_a_tick():
    tick = Tick(
        Unit(0, cell=0, say=1),
        Unit(0, cell=12, say=8),  # two cells away, diagonally
        Unit(0, Act.WEST, cell=3, say=8),  # steps into range
        Unit(0, Act.SOUTH, cell=10, say=2),  # steps out of it
        Unit(1, cell=0, say=5),
        Unit(2, cell=1, say=5),
        Unit(3, cell=1, say=6, energy=1),  # dies
        Unit(3, cell=4, say=7),  # next to cell 5 in memory, and far from it on the map
        Unit(3, cell=5),
    )
    assert tick.of(tick.obs.heard_kin)[0] == [0, 0, 0, 0, 0, 0, 0, 2]
    assert tick.of(tick.obs.heard_strangers)[0] == [0, 0, 0, 0, 2, 0, 0, 0]
    assert tick.of(tick.obs.heard_kin)[-1] == [0] * 8
    assert not tick.again(0).obs.heard_strangers.any()


def test_a_note_stays_until_it_is_overwritten():
    tick = Tick(Unit(0, remember=8), Unit(0))
    assert tick.of(tick.again(0).obs.note) == [8, 0]
    assert tick.of(tick.again([0, 0, 3]).obs.note) == [3, 3]


@pytest.mark.parametrize("stray", [-1, 10, 256 + 5, -256 + 5, 2**31 - 1])
def test_an_answer_out_of_range_is_a_wait_a_silence_or_a_keep(stray):
    def second_tick(action):
        return Tick(Unit(0, say=2, remember=2), Unit(0), red=4).again(action).state

    jax.tree.map(np.testing.assert_array_equal, second_tick(stray), second_tick(0))


@pytest.mark.parametrize("action", [np.zeros(16, int), np.zeros((2, 16, 3), int), np.zeros((16, 3))])
def test_an_action_of_the_wrong_shape_or_type_is_refused(action):
    with pytest.raises(InputError, match=r"give integers of shape \(16, 3\)"):
        ENV.step(jax.random.key(0), blank_state(), action)


def test_the_two_endings_are_told_apart():
    def endings(energy, tick):
        return tuple(map(bool, rules.ended(SETTINGS, Tick(Unit(0, energy=energy), tick=tick).state)))

    assert endings(energy=2, tick=62) == (False, False)
    assert endings(energy=2, tick=63) == (False, True)
    assert endings(energy=1, tick=5) == endings(energy=1, tick=63) == (True, False)


crowds = st.lists(
    st.builds(
        Unit,
        st.integers(0, 3),
        st.sampled_from(Act),
        st.integers(0, 24),
        st.sampled_from([11, 12]),
        st.integers(0, 8),
        st.integers(0, 8),
    ),
    min_size=1,
    max_size=12,
).filter(lambda units: all(sum(unit.faction == faction for unit in units) <= 3 for faction in range(4)))
properties = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@properties
@given(crowds, st.integers(0, 3), st.sampled_from(Act))
def test_a_dead_unit_changes_nothing_and_observes_nothing(units, faction, act):
    ground = {"red": 1, "blue": 2, "stags": 1}
    without = Tick(*units, **ground)
    haunted = Tick(Unit(faction, act, energy=0, say=1, remember=1), *units, **ground)
    for left, right in zip((*without.obs, without.reward), (*haunted.obs, haunted.reward), strict=True):
        assert haunted.of(right)[1:] == without.of(left)
    blank = haunted.obs._replace(meal_colour=haunted.obs.meal_colour + 1)
    assert not any(leaf[haunted.slots[0]].any() for leaf in (*blank, haunted.reward))


@properties
@given(crowds, st.permutations(range(4)))
def test_no_faction_is_favoured(units, renamed):
    ground = {"red": 1, "blue": 2, "stags": 1}
    first = Tick(*units, **ground)
    second = Tick(*(unit._replace(faction=renamed[unit.faction]) for unit in units), **ground)
    assert [first.of(leaf) for leaf in first.obs] == [second.of(leaf) for leaf in second.obs]
