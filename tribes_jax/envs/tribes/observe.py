"""What each unit sees, hears and remembers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.envs.tribes.settings import FACTIONS, TribesSettings
from tribes_jax.envs.tribes.state import BLUE, NO_MEAL, RED, State, factions
from tribes_jax.envs.tribes.tables import count, read

# Here, north, east, south, west.
_ROW_STEP = np.array([0, -1, 0, 1, 0], np.int32)
_COLUMN_STEP = np.array([0, 0, 1, 0, -1], np.int32)


class Observation(NamedTuple):
    """An axis of 5 is here, north, east, south, west. A dead unit's rows are blank.

    Each integer has the narrowest signed type that holds it: widen it before doing arithmetic.
    """

    alive: jax.Array  # [units] bool
    energy: jax.Array  # [units]
    red: jax.Array  # [units, 5] berries
    blue: jax.Array  # [units, 5]
    kin: jax.Array  # [units, 5] living, and itself left out
    strangers: jax.Array  # [units, 5]
    stag: jax.Array  # [units, 5] bool
    off_map: jax.Array  # [units, 5] bool
    heard_kin: jax.Array  # [units, symbols] column 0 counts those who said symbol 1
    heard_strangers: jax.Array  # [units, symbols]
    meal_colour: jax.Array  # [units] -1 none yet, 0 red, 1 blue
    meal_fed: jax.Array  # [units] bool
    meal_age: jax.Array  # [units] ticks since
    note: jax.Array  # [units] 0 is blank


def observe(settings: TribesSettings, state: State) -> Observation:
    size, cells, alive = settings.size, settings.cells, state.energy > 0
    row, column = jnp.divmod(state.cell[:, None], size)
    row, column = row + _ROW_STEP, column + _COLUMN_STEP
    on_map = (row >= 0) & (row < size) & (column >= 0) & (column < size)
    visible = on_map & alive[:, None]
    near = jnp.where(on_map, row * size + column, 0)  # [units, 5]

    first_band = factions(settings) * cells
    bands = count(FACTIONS * cells, first_band + state.cell, alive)
    kin = read(bands, first_band[:, None] + near) * visible
    everyone = read(count(cells, state.cell, alive), near) * visible
    heard_kin, heard_strangers = _hear(settings, state)
    return Observation(
        alive=alive,
        energy=state.energy,
        red=read(state.berries[RED], near) * visible,
        blue=read(state.berries[BLUE], near) * visible,
        kin=kin - (alive[:, None] & (np.arange(5) == 0)),
        strangers=everyone - kin,
        stag=(read(count(cells, state.stag_cell, state.stag_alive), near) > 0) & visible,
        off_map=~on_map & alive[:, None],
        heard_kin=heard_kin,
        heard_strangers=heard_strangers,
        meal_colour=jnp.where(alive, state.meal_colour, NO_MEAL),
        meal_fed=state.meal_fed & alive,
        meal_age=state.meal_age * alive,
        note=state.note * alive,
    )


def _hear(settings: TribesSettings, state: State) -> tuple[jax.Array, jax.Array]:
    """[units, symbols] how many kin, and how many strangers, said each symbol within earshot."""
    size, symbols, alive = settings.size, settings.symbols, state.energy > 0
    symbol = state.said.astype(jnp.int32) - 1
    band = state.cell * FACTIONS + factions(settings)
    slot = band * symbols + jnp.maximum(symbol, 0)
    voices = count(settings.cells * FACTIONS * symbols, slot, alive & (symbol >= 0)).reshape(size, size, -1)
    for axis in (0, 1):
        voices = _window_sum(voices, axis, min(settings.hearing_range, size - 1))
    kin = read(voices.reshape(-1, symbols), band)
    everyone = read(voices.reshape(-1, FACTIONS, symbols), state.cell).sum(1, dtype=kin.dtype)
    own = symbol[:, None] == jnp.arange(symbols)
    return (kin - own) * alive[:, None], (everyone - kin) * alive[:, None]


def _window_sum(table: jax.Array, axis: int, reach: int) -> jax.Array:
    padded = jnp.pad(table, [(reach, reach) if index == axis else (0, 0) for index in range(table.ndim)])
    length = table.shape[axis]
    first, *rest = (jax.lax.slice_in_dim(padded, at, at + length, axis=axis) for at in range(2 * reach + 1))
    return sum(rest, first)
