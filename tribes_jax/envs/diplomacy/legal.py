"""Every legal order of a position, as a packed mask. It runs in JAX or NumPy, and does not import JAX.

Orders that differ only in one location form a set, and so three words. The mask keeps just the words that
can ever hold an order, sorted by kind and then by province. Bit b of word w stands for the order
`FIRST[w] + b * STRIDE[w]` in the province `PLACE[w]`.
"""

from typing import NamedTuple

import numpy as np

from tribes_jax.envs.diplomacy import board
from tribes_jax.envs.diplomacy.bits import BIT, WORDS, pack, unpack
from tribes_jax.envs.diplomacy.board import ARMY, FLEET, HERE, NO_UNIT, NOBODY, PROVINCE_OF, SEAS, SHORES
from tribes_jax.envs.diplomacy.routes import NO_ROUTE, ROUTES, SEA_BIT
from tribes_jax.envs.diplomacy.state import Array, Kind, State, gather


class _Words(NamedTuple):
    """The words of one kind of order."""

    place: np.ndarray
    row: np.ndarray  # the target of a supported move, or the source of a convoy
    word: np.ndarray  # which of a set's three
    possible: np.ndarray


MOVE_SETS = pack(board.MOVES)  # [unit type, location, words]
_REACH_SETS = pack(board.REACHES)
_INTO = pack(board.REACHES.transpose(0, 2, 1))  # [unit type, province, words] the locations that reach it
_ALL_COASTS = pack(board.PART_OF.T)  # [provinces, words]


def _route_sets(chosen: np.ndarray) -> np.ndarray:
    """[..., from, to, route] bool to [..., route, from, words]."""
    return pack(np.moveaxis(chosen & (ROUTES != NO_ROUTE), -1, -3))


_ROUTED = _route_sets(ROUTES != NO_ROUTE)  # [route, from, words]
_THROUGH = _route_sets(ROUTES & SEA_BIT[:SEAS, None, None, None] != 0)  # [sea, route, from, words]


def _possible_words() -> list[_Words]:
    either = np.bitwise_or.reduce
    own, homes = BIT.T[HERE], (board.HOME != NOBODY)[:, None]
    moves = pack(board.PART_OF.T @ board.MOVES.any(axis=0))
    by_sea = either(_ROUTED)
    supportable = (either(_INTO) | by_sea) & ~_ALL_COASTS[:, None]
    sets = {
        Kind.HOLD: own,
        Kind.MOVE: moves,
        Kind.MOVE_VIA_CONVOY: by_sea,
        Kind.SUPPORT_HOLD: pack(board.BORDERS),
        Kind.SUPPORT_MOVE: supportable * board.BORDERS[..., None],
        Kind.CONVOY: either(_THROUGH, axis=1),
        Kind.RETREAT: moves,
        Kind.DISBAND: own,
        Kind.BUILD_ARMY: own * homes,
        Kind.BUILD_FLEET: (_ALL_COASTS & pack(board.STANDS[FLEET])) * homes,
    }
    tables = [sets[kind].reshape(len(sets[kind]), -1, len(BIT)) for kind in Kind]
    return [_Words(*np.nonzero(table), table[table != 0]) for table in tables]  # type: ignore[call-arg]


def _first_orders(kind: Kind, words: _Words) -> tuple[np.ndarray, np.ndarray]:
    source = words.row if kind == Kind.CONVOY else words.place
    first = np.stack([np.full_like(source, kind), source, words.row], axis=-1)
    varies = np.array([False, kind in (Kind.SUPPORT_HOLD, Kind.SUPPORT_MOVE), kind != Kind.SUPPORT_MOVE])
    return np.where(varies, 32 * words.word[:, None], first), np.broadcast_to(varies, first.shape)


_WORDS = _possible_words()
PLACE = np.concatenate([words.place for words in _WORDS]).astype(np.int32)
FIRST, STRIDE = (
    np.concatenate(part).astype(np.int32) for part in zip(*map(_first_orders, Kind, _WORDS), strict=True)
)
# [kinds * provinces + 1] where the words of each kind and province begin
BEGIN = np.searchsorted(FIRST[:, 0] * len(HERE) + PLACE, range(len(Kind) * len(HERE) + 1)).astype(np.int32)


def _word_key(kind: Array, place: Array, row: Array, word: Array) -> Array:
    return ((kind * len(HERE) + place) * len(HERE) + row) * WORDS + word


_KEYS = np.concatenate([_word_key(int(kind), *_WORDS[kind][:3]) for kind in Kind]).astype(np.int32)  # sorted

# Only coastal provinces have convoy routes, and they all lie in the first two words of a set.
_SHORE_ROUTED = _ROUTED[:, SHORES, :2].reshape(len(_ROUTED), -1)
_SHORE_THROUGH = _THROUGH[:, :, SHORES, :2].reshape(SEAS, len(_ROUTED), -1)


# The routes that pass each sea, then those that avoid it, and then all of them.
_ROUTE_FILTERS = np.concatenate([_SHORE_THROUGH, _SHORE_ROUTED & ~_SHORE_THROUGH, _SHORE_ROUTED[None]])
_VIAS, _SUPPORTS, _CONVOYS = (_WORDS[kind] for kind in (Kind.MOVE_VIA_CONVOY, Kind.SUPPORT_MOVE, Kind.CONVOY))


def legal_mask(state: State) -> Array:
    """[words] uint32: the legal orders of all powers."""
    xp = state.xp
    orders, moving, winter = state.orderers() != NOBODY, state.is_movement, state.is_winter
    unit = xp.where(orders & moving, state.unit, NO_UNIT)
    site, retreats = orders & winter & (state.unit == NO_UNIT), orders & ~moving & ~winter
    moves, reach = (gather(sets, unit, state.location) for sets in (MOVE_SETS, _REACH_SETS))
    is_army = unit == ARMY
    armies, occupied = pack(is_army), pack(unit != NO_UNIT)
    fleets = pack((unit[PROVINCE_OF] == FLEET) & (state.location[PROVINCE_OF] == np.arange(len(PROVINCE_OF))))

    broken = xp.where((unit[:SEAS] == FLEET)[:, None, None], np.uint32(0), _SHORE_THROUGH)
    live = _SHORE_ROUTED & ~xp.bitwise_or.reduce(broken, axis=0)

    linked = xp.bitwise_or.reduce(live & _ROUTE_FILTERS, axis=1).reshape(-1)

    def by_sea(route_filter: np.ndarray | int, shore: np.ndarray, word: np.ndarray) -> Array:
        """The coastal provinces that a chain of fleets links to `shore`."""
        exists = (shore >= SHORES.start) & (shore < SHORES.stop) & (word < 2)
        column = (2 * (shore - SHORES.start) + word) * exists
        return gather(linked, route_filter * live.shape[1] + column) & exists * ~np.uint32(0)

    def whole(kind: Kind, places: Array) -> Array:
        return _WORDS[kind].possible * gather(places, _WORDS[kind].place)

    def part(kind: Kind, sets: Array) -> Array:
        return gather(sets.reshape(-1), WORDS * _WORDS[kind].place + _WORDS[kind].word)

    place, target, word, possible = _SUPPORTS
    movers = gather(xp.stack([armies, fleets], axis=1), word)
    landing = _INTO[ARMY, target, word] | by_sea(SEAS + np.minimum(place, SEAS), target, word)
    arriving = (movers[:, 0] & landing | movers[:, 1] & _INTO[FLEET, target, word]) & possible
    in_reach = gather(reach.reshape(-1), WORDS * place + target // 32) & BIT[target // 32, target] != 0
    words = {
        Kind.HOLD: whole(Kind.HOLD, orders & ~retreats),
        Kind.MOVE: part(Kind.MOVE, moves),
        Kind.MOVE_VIA_CONVOY: by_sea(2 * SEAS, _VIAS.place, _VIAS.word) * gather(is_army, _VIAS.place),
        Kind.SUPPORT_HOLD: part(Kind.SUPPORT_HOLD, reach & occupied),
        Kind.SUPPORT_MOVE: arriving * in_reach,
        Kind.CONVOY: by_sea(_CONVOYS.place, _CONVOYS.row, _CONVOYS.word) * gather(is_army, _CONVOYS.row),
        Kind.RETREAT: part(Kind.RETREAT, (state.retreats * retreats).T),
        Kind.DISBAND: whole(Kind.DISBAND, orders & ~moving & ~site),
        Kind.BUILD_ARMY: whole(Kind.BUILD_ARMY, site),
        Kind.BUILD_FLEET: whole(Kind.BUILD_FLEET, site),
    }
    return xp.concatenate([words[kind] for kind in Kind])


def order_at(word: Array, bit: Array) -> Array:
    """[..., 3] the order that a bit of the mask stands for."""
    xp = word.__array_namespace__()
    kind, source, target = xp.moveaxis(gather(FIRST, word) + bit[..., None] * gather(STRIDE, word), -1, 0)
    return xp.stack([kind, gather(PROVINCE_OF, source), target], axis=-1)


def bit_of(state: State, place: Array, order: Array) -> tuple[Array, Array]:
    """The word and the bit of a legal `order` [..., 3] in `place`: the inverse of `order_at`."""
    xp = state.xp
    kind, source, target = xp.moveaxis(order, -1, 0)
    supports = kind == Kind.SUPPORT_MOVE
    row = xp.where(supports, target, xp.where(kind == Kind.CONVOY, source, 0))
    word, bit = xp.divmod(xp.where(supports, gather(state.location, source), target), 32)
    return xp.searchsorted(xp.asarray(_KEYS[:-1]), _word_key(kind, place, row, word)), bit


def listed(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On the host, the provinces [n] and the orders [n, 3] in a mask."""
    word, bit = np.divmod(np.flatnonzero(unpack(mask)), 32)
    return PLACE[word], order_at(word, bit)
