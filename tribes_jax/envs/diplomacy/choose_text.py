"""The prompt of the `choose` agent for one unit: its position, and a menu of its legal orders."""

import jax
import jax.numpy as jnp

from tribes_jax.envs.diplomacy import board
from tribes_jax.envs.diplomacy.board import LOCATIONS, NO_UNIT, NOBODY, PROVINCE_OF
from tribes_jax.envs.diplomacy.bots import moves_to_a_centre
from tribes_jax.envs.diplomacy.state import Kind, State
from tribes_jax.envs.protocol import Question, Wording

RULES = (
    "You give one order in a game of Diplomacy.",
    " Your power owns each supply centre that it stands on when autumn ends.",
    " Own as many as you can.",
)
_PHASES = ("Spring moves.", "Spring retreats.", "Autumn moves.", "Autumn retreats.", "Winter.")
_ADJUSTMENTS = ("", " Build one.", " Build two.", " Build several.", " Disband one.", " Disband several.")
_UNITS = (" Empty", " Army in", " Fleet in")
_NAMES = tuple(f" {name}" for name in LOCATIONS)
_VERBS = {
    Kind.HOLD: "\nStay in",
    Kind.MOVE: "\nMove to",
    Kind.MOVE_VIA_CONVOY: "\nSail to",
    Kind.SUPPORT_HOLD: "\nSupport",
    Kind.SUPPORT_MOVE: "\nSupport from",
    Kind.CONVOY: "\nConvoy from",
    Kind.RETREAT: "\nRetreat to",
    Kind.DISBAND: "\nDisband in",
    Kind.BUILD_ARMY: "\nBuild an army in",
    Kind.BUILD_FLEET: "\nBuild a fleet in",
}
# An order ends with a note on its target: what it is worth, and who is there.
_WORTH = ("no centre", "own centre", "free centre", "foreign centre")
_HOLDERS = ("", ", friend there", ", enemy there", ", enemy near")
_NOTES = tuple(f" ({worth}{holder})" for worth in _WORTH for holder in _HOLDERS)
_ORDER = (
    ("", *(_VERBS[kind] for kind in Kind)),
    ("", *(f" {name} to" for name in board.PROVINCES)),
    ("", *_NAMES),
)
# A submenu's entry shows its first order. It takes the place of a note.
_SUBMENU = " and the next orders"


# A hint follows the note. Value 0 is for an empty entry.
_HINTS = ("", "", " one", " two", " three", " enemy")
_HINT_RULES = (
    " A number after an order counts the further moves, up to three, to a centre that you lack.",
    " The word enemy after it means that it helps another power's unit.",
)


def wording(menu_size: int, *, submenus: bool, hints: bool) -> Wording:
    state = (_PHASES, _ADJUSTMENTS, _UNITS, _NAMES)
    entry = (*_ORDER, ("", *_NOTES, *[_SUBMENU] * submenus), *[_HINTS] * hints)
    ends = tuple(len(state) + len(entry) * (number + 1) - 1 for number in range(menu_size))
    question = Question("order", "Which order?", (), ends)
    return Wording(RULES + _HINT_RULES * hints, (*state, *entry * menu_size), (question,))


def wanted_centres(state: State, power: int | jax.Array) -> jax.Array:
    """[provinces] bool"""
    return board.IS_CENTRE & (state.centre != power)


def facts(
    state: State, power: jax.Array, places: jax.Array, orders: jax.Array, sizes: jax.Array, hints: bool
) -> jax.Array:
    """[places, facts] uint8. Entries stand for `sizes` [places, entries] orders, from `orders` on."""
    kind, source, target = jnp.unstack(orders, axis=-1)
    from_elsewhere = (kind == Kind.SUPPORT_MOVE) | (kind == Kind.CONVOY)
    note = jnp.where(sizes > 1, len(_NOTES), _notes(state, power)[jnp.asarray(PROVINCE_OF)[target]])
    unit = jnp.where(state.is_retreat, state.dislodged_unit, state.unit)[places]
    hint = [_hints(state, power, unit, orders) * (sizes == 1)] if hints else []
    entries = jnp.stack([kind, jnp.where(from_elsewhere, source, -1), target, note, *hint], axis=-1) + 1
    entries *= sizes[..., None] > 0

    due = jnp.where(state.is_winter, state.adjustments()[power], 0)
    own = jnp.broadcast_arrays(
        state.phase,
        jnp.where(due < 0, 3 + jnp.minimum(-due, 2), jnp.minimum(due, 3)),
        unit,
        jnp.where(state.is_retreat, state.dislodged_location, state.location)[places],
    )
    return jnp.column_stack([*own, entries.reshape(len(places), -1)]).astype(jnp.uint8)


def _notes(state: State, power: int | jax.Array) -> jax.Array:
    """[provinces] indices into `_NOTES`."""
    worth = board.IS_CENTRE * jnp.where(state.centre == power, 1, jnp.where(state.centre == NOBODY, 2, 3))
    enemy = (state.unit != NO_UNIT) & (state.owner != power)
    threatened = (jnp.asarray(board.REACHES)[state.unit, state.location] & enemy[:, None]).any(axis=0)
    holder = jnp.where(enemy, 2, jnp.where(state.owner == power, 1, 3 * threatened))
    return worth * len(_HOLDERS) + holder


def _hints(state: State, power: jax.Array, unit: jax.Array, orders: jax.Array) -> jax.Array:
    """[places, entries] indices into `_HINTS[1:]`, for each place's type of `unit`."""
    kind, source, target = jnp.unstack(orders, axis=-1)
    moves = moves_to_a_centre(state, power)
    built = jnp.where(kind == Kind.BUILD_FLEET, board.FLEET, board.ARMY)
    distance = moves[jnp.where(unit[:, None] == NO_UNIT, built, unit[:, None]), target]
    helps = (kind == Kind.SUPPORT_HOLD) | (kind == Kind.SUPPORT_MOVE) | (kind == Kind.CONVOY)
    return jnp.where(helps, 4 * (state.owner[source] != power), jnp.minimum(distance, 3))
