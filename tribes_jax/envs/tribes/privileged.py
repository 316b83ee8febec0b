"""What the critic knows of Tribes beyond a unit's facts."""

import jax
import jax.numpy as jnp

from tribes_jax.envs.protocol import Channel, PrivilegedState
from tribes_jax.envs.tribes import text
from tribes_jax.envs.tribes.settings import TribesSettings
from tribes_jax.envs.tribes.state import State
from tribes_jax.envs.tribes.tables import count

BANDS = 16  # each count that the critic reads is discretised into this many bins
SAY, REMEMBER = 1, 2


def privileged_state(settings: TribesSettings) -> PrivilegedState:
    def read(state: State) -> jax.Array:
        safe, toxic = state.berries[1 - state.toxic], state.berries[state.toxic]
        heads = count(settings.cells, state.cell, state.energy > 0)
        stags = count(settings.cells, state.stag_cell, state.stag_alive)

        def near(table: jax.Array, reach: int) -> jax.Array:
            return _box_sum(table.reshape(settings.size, settings.size), reach).reshape(-1)[state.cell]

        # Under the default rules the divisors spread each count over the bins.
        columns = jnp.broadcast_arrays(
            state.toxic.astype(jnp.int32),
            (settings.ticks - state.tick.astype(jnp.int32)) // 2,
            near(safe, 1) * 2 // settings.max_berries,
            near(safe, 2) * 4 // (5 * settings.max_berries),
            near(toxic, 2) * 4 // (5 * settings.max_berries),
            near(heads, 1),
            near(heads, 2) // 2,
            near(stags, 2),
        )
        return jnp.minimum(jnp.stack(columns, axis=-1), BANDS - 1).astype(jnp.uint8)

    heard = tuple(range(text.NOTE_FACT + 1, text.NOTE_FACT + 1 + 2 * settings.symbols_shown))
    channels = (
        Channel(SAY, heard, to_others=True),
        Channel(REMEMBER, (text.NOTE_FACT,), to_others=False),
    )
    return PrivilegedState((2, *[BANDS] * 7), read, channels, ("red is toxic", "blue is toxic"))


def _box_sum(table: jax.Array, reach: int) -> jax.Array:
    size, table = len(table), jnp.pad(table.astype(jnp.int32), reach)
    rows = jnp.stack([table[at : at + size] for at in range(2 * reach + 1)]).sum(axis=0)
    return jnp.stack([rows[:, at : at + size] for at in range(2 * reach + 1)]).sum(axis=0)
