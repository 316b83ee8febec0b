"""Scripted players, under `jax.jit`. Each maps a key and a state to legal orders for all seven powers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.envs.diplomacy import bits, board
from tribes_jax.envs.diplomacy.board import ARMY, FLEET, HERE, NO_UNIT, NOBODY, POWERS, PROVINCE_OF
from tribes_jax.envs.diplomacy.legal import legal_mask
from tribes_jax.envs.diplomacy.menus import Menus
from tribes_jax.envs.diplomacy.rules import first_few
from tribes_jax.envs.diplomacy.state import Kind, Phase, State, all_hold, count_by_power
from tribes_jax.errors import InputError

Bot = Callable[[jax.Array, State], jax.Array]
_Pair = tuple[jax.Array, jax.Array]

_POWERS = np.arange(len(POWERS), dtype=np.int8)[:, None]
_CENTRES = np.flatnonzero(board.IS_CENTRE).astype(np.int32)
_ARMY_SHARE = 0.6  # of the greedy bot's builds
# DumbBot's weights for a place itself and for what lies one to nine moves away.
_SPRING_WEIGHTS = np.array([100, 1000, 30, 10, 6, 5, 4, 3, 2, 1], np.float32)
_LATER_WEIGHTS = np.array([1000, 100, 30, 10, 6, 5, 4, 3, 2, 1], np.float32)

_UNCLAIMED, _UNDECIDED = -1, -2
_EXCLUDED = np.float32(-1e30)


def hold(key: jax.Array, state: State) -> jax.Array:
    """No orders: units hold, dislodged ones disband, and nothing is built."""
    return jnp.asarray(all_hold())


def random(key: jax.Array, state: State) -> jax.Array:
    state = jax.tree.map(jnp.asarray, state)
    return draw(key, state, legal_mask(state))


def draw(key: jax.Array, state: State, legal: jax.Array) -> jax.Array:
    """A uniformly random order from the mask `legal` in each province. So are winter's sites and units."""
    menus, noise = Menus(legal), jax.random.bits(key, HERE.shape, jnp.uint32)
    number = ((noise >> 9) % jnp.maximum(menus.counts, 1).astype(jnp.uint32)).astype(jnp.int32)
    winter = state.is_winter
    action = menus.pick(HERE, jnp.where(winter & (state.unit != NO_UNIT), menus.counts - 1, number))
    wanted = jnp.where(winter & (action[:, 0] != Kind.HOLD), state.orderers(), NOBODY)
    counts = first_few(wanted, (noise & 511) << 7 | HERE.astype(np.uint32), jnp.abs(state.adjustments()))
    return jnp.where((counts | ~winter)[:, None], action, all_hold())


def moves_to_a_centre(state: State, power: jax.Array | np.ndarray) -> jax.Array:
    """[..., unit type, location]: to the nearest centre that `power`, [] or [powers, 1], lacks."""
    lacks = (state.centre[_CENTRES] != power)[..., None, None, :]
    return jnp.where(lacks, board.DISTANCE[..., _CENTRES].astype(np.int8), board.UNREACHABLE).min(axis=-1)


def greedy(key: jax.Array, state: State) -> jax.Array:
    """Each unit heads for the nearest centre that its power lacks, an empty one first. It never supports."""
    state = jax.tree.map(jnp.asarray, state)
    tie_key, build_key = jax.random.split(key)
    distance = moves_to_a_centre(state, _POWERS)
    owner = state.owner[PROVINCE_OF]
    foreign, own = ((owner != NOBODY) & (owner != _POWERS))[:, None], (owner == _POWERS)[:, None]
    value = -4 * distance.astype(jnp.float32) - 2 * foreign + 2 * (own & (distance == 0))
    value += jax.random.uniform(tie_key, value.shape[1:], jnp.float32)

    wants_army = (jax.random.uniform(build_key, HERE.shape, jnp.float32) < _ARMY_SHARE)[PROVINCE_OF]
    wanted_type = (np.arange(3)[:, None] == ARMY) == wants_army
    value += 40 * (state.is_winter & (owner == NOBODY) & wanted_type)
    return orders_from(
        key, state, Valuation(value, jnp.zeros((len(POWERS), len(HERE)), jnp.int32), randomness=0)
    )


def dumbbot(key: jax.Array, state: State) -> jax.Array:
    """After David Norman's DumbBot: a centre's value is its owner's size, diffused to nearby provinces.

    It supports where rivals are near, and never convoys.
    """
    state = jax.tree.map(jnp.asarray, state)
    neutral = (board.IS_CENTRE & (state.centre == NOBODY)).sum(dtype=jnp.int32)
    centres = jnp.append(count_by_power(state.centre), neutral).astype(jnp.float32)  # NOBODY reads the last
    size = centres**2 + 4 * centres + 16

    covers = jnp.asarray(board.REACHES)[state.unit, state.location] | np.eye(len(HERE), dtype=bool)
    near = (state.owner == _POWERS).astype(jnp.float32) @ covers.astype(jnp.float32)  # [powers, provinces]
    others = (_POWERS != _POWERS.T)[..., None]
    rivals = (others * near).max(axis=1)
    owned = state.centre == _POWERS
    attack = (board.IS_CENTRE & ~owned) * size[state.centre]
    defence = owned * (others * (near > 0) * size[:-1, None]).max(axis=1)

    spring = state.phase <= Phase.SPRING_RETREATS
    worth = jnp.where(spring | state.is_winter, 700 * attack + 300 * defence, 600 * attack + 400 * defence)
    spreading = (board.MOVES | np.eye(len(PROVINCE_OF), dtype=bool)).astype(np.float32) / 5

    def diffuse(carry: _Pair, weight: jax.Array) -> tuple[_Pair, None]:
        total, layer = carry
        further = jnp.einsum("pul,ulm->pum", layer, spreading, precision="highest")
        return (total + weight * layer, further), None

    local = 1000 * jnp.where(state.is_winter, defence, near - rivals)[:, None, PROVINCE_OF]
    layer = worth[:, None, PROVINCE_OF] * board.STANDS
    weights = jnp.where(spring, _SPRING_WEIGHTS, _LATER_WEIGHTS)
    (value, _), _ = jax.lax.scan(diffuse, (jnp.broadcast_to(local, layer.shape), layer), weights)
    return orders_from(key, state, Valuation(value, rivals.astype(jnp.int32), randomness=0.5))


BOTS: Mapping[str, Bot] = {"hold": hold, "random": random, "greedy": greedy, "dumbbot": dumbbot}


def bot_orders(key: jax.Array, state: State, names: Sequence[str]) -> jax.Array:
    """The action in which each power is played by the bot that `names` [powers] gives it."""
    if isinstance(names, str) or len(names) != len(POWERS) or not set(names) <= set(BOTS):
        raise InputError(
            f"The bots are {names!r}. Name one for each of the 7 powers, from {', '.join(BOTS)}."
        )
    state, action = jax.tree.map(jnp.asarray, state), hold(key, state)
    for number, (name, bot) in enumerate(BOTS.items()):
        if name in names:
            plays = jnp.array([*(each == name for each in names), False])[state.orderers()]
            action = jnp.where(plays[:, None], bot(jax.random.fold_in(key, number), state), action)
    return action


def merge(state: State, power: int | jax.Array, own: jax.Array, others: jax.Array) -> jax.Array:
    """The orders of `power` from the action `own`, and all the rest from `others`."""
    return jnp.where((state.orderers() == power)[:, None], own, others)


def _padded(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true columns of each row, padded to one length, and which of them are not padding."""
    columns = np.argsort(~table, axis=-1, kind="stable")[..., : table.sum(axis=-1).max()]
    return columns.astype(np.int32), np.take_along_axis(table, columns, axis=-1)


# [unit type, location, 12] where a unit can be after its move, and [provinces, 3] a province with its coasts.
_OPTIONS, _IS_OPTION = _padded(board.MOVES | np.eye(len(PROVINCE_OF), dtype=bool))
_SITES, _IS_SITE = _padded(board.PART_OF.T)


class Valuation(NamedTuple):
    """A power's valuation of the provinces, which the greedy bot and DumbBot turn into orders."""

    value: jax.Array  # [powers, unit type, locations] float32: of having such a unit there
    rivals: jax.Array  # [powers, provinces] foreign units near enough to matter; where 0, nobody supports
    randomness: float  # the probability of skipping a target for an equally good one


def orders_from(key: jax.Array, state: State, valuation: Valuation) -> jax.Array:
    """An action for all powers."""
    return jnp.where(state.is_winter, _adjustments(state, valuation.value), _moves(key, state, valuation))


def _moves(key: jax.Array, state: State, valuation: Valuation) -> jax.Array:
    """Moves or retreats. A power's units choose one by one, so that no two head for the same province.

    The best placed go first: a unit that wants a friend's province then knows whether the friend leaves it.
    """
    moving = state.is_movement
    owner = jnp.where(state.is_winter, NOBODY, state.orderers())
    unit = jnp.where(moving, state.unit, state.dislodged_unit)
    location = jnp.where(moving, state.location, state.dislodged_location)
    options = jnp.asarray(_OPTIONS)[unit, location]  # [provinces, 12]
    aims = jnp.asarray(PROVINCE_OF)[options]
    stays = aims == HERE[:, None]
    allowed = jnp.asarray(_IS_OPTION)[unit, location] & (
        moving | bits.contains(state.retreats[..., None], options)
    )
    values = valuation.value[owner[:, None], unit[:, None], options]
    rivals = moving * valuation.rivals[owner[:, None], aims]
    standing = valuation.value[owner, unit, location]

    def order(place: jax.Array, choice: jax.Array, friend: jax.Array) -> jax.Array:
        """Go to that option, or support the `friend` that has claimed it."""
        aim, supports = aims[place, choice], (friend >= 0) & (friend != place)
        alone = jnp.where(stays[place, choice], Kind.HOLD, jnp.where(moving, Kind.MOVE, Kind.RETREAT))
        kind = jnp.where(supports, jnp.where(friend == aim, Kind.SUPPORT_HOLD, Kind.SUPPORT_MOVE), alone)
        target = jnp.where(kind == Kind.HOLD, place, jnp.where(supports, aim, options[place, choice]))
        return jnp.stack([kind, jnp.where(supports, friend, place), target], axis=-1).astype(jnp.int32)

    def turn(key: jax.Array, waiting: jax.Array, claims: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """One unit of one power. `claims` [provinces] says which of its units will end up in each."""
        place = jnp.where(waiting, standing, _EXCLUDED).argmax().astype(jnp.int32)
        friend = jnp.where(stays[place], _UNCLAIMED, claims[aims[place]])
        needed = (friend >= 0) & (rivals[place] > (friend == aims[place]))
        usable = allowed[place] & ((friend == _UNCLAIMED) | needed)
        choice = _pick(key, jnp.where(usable, values[place], _EXCLUDED), valuation.randomness)
        chosen = order(place, choice, friend[choice])
        chosen = jnp.where(usable.any(), chosen, jnp.stack([jnp.int32(Kind.DISBAND), place, place]))
        ends_in = jnp.where((friend[choice] < 0) & usable.any(), aims[place, choice], place)
        claimed = jnp.where(ends_in == HERE, place, jnp.where(place == HERE, _UNCLAIMED, claims))
        return jnp.where(waiting.any(), place, len(HERE)), chosen, jnp.where(waiting.any(), claimed, claims)

    def one_each(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key, waiting, claims, action = carry
        keys = jax.random.split(key, len(POWERS) + 1)
        places, chosen, claims = jax.vmap(turn)(keys[1:], waiting, claims)
        waiting &= places[:, None] != HERE
        return keys[0], waiting, claims, action.at[places].set(chosen, mode="drop")

    waiting = owner == _POWERS
    claims = jnp.where(waiting, jnp.int32(_UNDECIDED), jnp.int32(_UNCLAIMED))
    start: tuple[Any, ...] = (key, waiting, claims, all_hold())
    *_, claims, action = jax.lax.while_loop(lambda carry: carry[1].any(), one_each, start)

    # A unit that only holds may as well support the best contested place within its reach.
    friends = claims[owner[:, None], aims]
    useful = allowed & ~stays & (friends >= 0) & (rivals > 0)
    best = jnp.where(useful, values, _EXCLUDED).argmax(axis=1)
    idle = (owner != NOBODY) & (action[:, 0] == Kind.HOLD) & useful.any(axis=1)
    return jnp.where(idle[:, None], order(jnp.asarray(HERE), best, friends[HERE, best]), action)


def _pick(key: jax.Array, values: jax.Array, randomness: float) -> jax.Array:
    """The index of the best value or, at random, of one that is nearly as good."""
    if not randomness:
        return values.argmax()
    ranked, choices = jax.lax.top_k(values, len(values))
    following = jnp.append(ranked[1:], _EXCLUDED)
    gap = (ranked - following) / jnp.maximum(jnp.abs(ranked), 1)
    passes = jax.random.uniform(key, ranked.shape, jnp.float32) < randomness - 5 * gap
    return choices[(passes & (following > _EXCLUDED)).argmin()]


def _adjustments(state: State, value: jax.Array) -> jax.Array:
    """Build the units that are worth most, or disband those that are worth least."""
    power, occupied = jnp.where(state.is_winter, state.orderers(), NOBODY), state.unit != NO_UNIT
    fleets = jnp.where(
        _IS_SITE & board.STANDS[FLEET][_SITES], value[power[:, None], FLEET, _SITES], _EXCLUDED
    )
    army, fleet = value[power, ARMY, HERE], fleets.max(axis=1)
    loss = jnp.where(occupied, value[power, state.unit, state.location], -jnp.maximum(army, fleet))
    earlier = (loss < loss[:, None]) | ((loss == loss[:, None]) & (HERE[:, None] > HERE))
    taken = first_few(power, earlier.sum(axis=1), jnp.abs(state.adjustments()))
    kind = jnp.where(occupied, Kind.DISBAND, jnp.where(fleet > army, Kind.BUILD_FLEET, Kind.BUILD_ARMY))
    target = jnp.where(kind == Kind.BUILD_FLEET, jnp.asarray(_SITES)[HERE, fleets.argmax(axis=1)], HERE)
    return jnp.where(taken[:, None], jnp.stack([kind, HERE, target], axis=-1).astype(jnp.int32), all_hold())
