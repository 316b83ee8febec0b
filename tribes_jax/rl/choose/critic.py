"""The value function: a small network for each team, which also sees the world's privileged state."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from tribes_jax.envs.protocol import World
from tribes_jax.rl.mesh import across_worlds
from tribes_jax.rl.optimizer import Optimizer
from tribes_jax.rl.settings import CriticSettings, OptimSettings

Parameters = dict[str, jax.Array]

STEPS = 16  # optimizer steps on each rollout
OPTIMIZER = Optimizer(OptimSettings())


class CriticState(NamedTuple):
    """Leaves lead with [teams]."""

    weights: Parameters
    optimizer: optax.OptState


@dataclass(frozen=True, eq=False)
class Critic:
    """`facts` and `privileged_state` are [ticks, worlds, units, columns], of one device's worlds."""

    world: World
    settings: CriticSettings
    mesh: Mesh

    def init(self, key: jax.Array) -> CriticState:
        width, teams = self.settings.width, len(self.world.teams)
        table_key, hidden_key = jax.random.split(key)
        weights = {
            "table": 0.05 * jax.random.normal(table_key, (teams, self._starts[-1], width)),
            "hidden": jax.random.normal(hidden_key, (teams, width, width)) / width**0.5,
            "hidden_bias": jnp.zeros((teams, width)),
            "value": jnp.zeros((teams, width)),
            "value_bias": jnp.zeros(teams),
        }
        return CriticState(weights, jax.vmap(OPTIMIZER.init)(weights))

    def values(self, weights: Parameters, facts: jax.Array, privileged_state: jax.Array) -> jax.Array:
        """[ticks, worlds, units, 1 + channels]: the value, then the same with each channel's facts masked."""

        def of_tick(own: Parameters, facts: jax.Array, privileged_state: jax.Array) -> jax.Array:
            rows, table = self._rows(facts, privileged_state), own["table"]
            summed = [sum_of_rows(table, rows)]
            for channel in self.world.privileged_state().channels:
                columns = np.array(channel.facts)
                given = rows[..., columns]
                summed.append(summed[0] + (table[given - facts[..., columns]] - table[given]).sum(axis=-2))
            return jnp.stack([_value(own, inputs) for inputs in summed], axis=-1)

        def of_team(team: Any) -> jax.Array:
            return jax.lax.map(lambda tick: of_tick(team[0], *tick), team[1:])

        found = jax.lax.map(of_team, (weights, self._by_team(facts), self._by_team(privileged_state)))
        return jnp.moveaxis(found, 0, 2).reshape(*facts.shape[:3], -1)

    def fit(
        self,
        state: CriticState,
        facts: jax.Array,
        privileged_state: jax.Array,
        alive: jax.Array,
        targets: jax.Array,
    ) -> CriticState:
        """Step n learns from ticks n, n + STEPS and so on, a tick at a time, which bounds the memory."""
        ticks = len(alive)
        steps = min(STEPS, ticks)

        def fit_team(team: Any) -> CriticState:
            own, facts, privileged_state, alive, targets = team

            def squared_error(weights: Parameters, tick: jax.Array) -> jax.Array:
                inputs = sum_of_rows(weights["table"], self._rows(facts[tick], privileged_state[tick]))
                return jnp.where(alive[tick], (_value(weights, inputs) - targets[tick]) ** 2, 0).sum()

            def step(first: jax.Array, own: CriticState) -> CriticState:
                def add_tick(number: jax.Array, totals: Any) -> Any:
                    tick = first + number * steps
                    found = (jax.grad(squared_error)(own.weights, tick), alive[tick].sum())
                    return jax.tree.map(jnp.add, totals, found)

                zeros = (jax.tree.map(jnp.zeros_like, own.weights), 0)
                with jax.named_scope("critic_ticks"):
                    totals = jax.lax.fori_loop(0, (ticks - first + steps - 1) // steps, add_tick, zeros)
                return self._apply(own, *across_worlds(jax.lax.psum, totals, self.mesh))

            return jax.lax.fori_loop(0, steps, step, own)

        return jax.lax.map(fit_team, (state, *map(self._by_team, (facts, privileged_state, alive, targets))))

    def _apply(self, own: CriticState, gradient_sum: Parameters, count: jax.Array) -> CriticState:
        gradient = jax.tree.map(lambda leaf: leaf / jnp.maximum(count, 1), gradient_sum)
        trained, _ = OPTIMIZER.step(
            (own.weights, own.optimizer), gradient, jnp.float32(self.settings.lr), count > 0
        )
        return CriticState(*trained)

    @cached_property
    def _fact_sizes(self) -> np.ndarray:
        return np.array([len(phrases) for phrases in self.world.wording().phrases])

    @cached_property
    def _starts(self) -> np.ndarray:
        """Each column's first row in the table, and the table's length. Facts have rows for each value of the
        first privileged column."""
        sizes = self.world.privileged_state().sizes
        return np.cumsum([0, *(self._fact_sizes * sizes[0]), *sizes])

    def _rows(self, facts: jax.Array, privileged_state: jax.Array) -> jax.Array:
        conditioned = facts + privileged_state[..., :1].astype(jnp.int32) * self._fact_sizes
        return jnp.concatenate([conditioned, privileged_state], axis=-1) + self._starts[:-1]

    def _by_team(self, array: jax.Array) -> jax.Array:
        """[ticks, worlds, units, ...] -> [teams, ticks, worlds, team size, ...]"""
        split = array.reshape(*array.shape[:2], len(self.world.teams), -1, *array.shape[3:])
        return jnp.moveaxis(split, 2, 0)


@jax.custom_vjp
def sum_of_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """[rows, width] and [..., columns] indices -> [..., width]

    It loops over the columns in both directions. On a CPU, XLA would otherwise repeat all the gathers in
    each consumer, and make a table of gradients for each column.
    """

    def add(total: jax.Array, column: jax.Array) -> tuple[jax.Array, None]:
        return total + table[column], None

    zeros = jnp.zeros_like(rows, table.dtype, (*rows.shape[:-1], table.shape[1]))
    return jax.lax.scan(add, zeros, jnp.moveaxis(rows, -1, 0))[0]


def _table_gradient(inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, None]:
    def add(total: jax.Array, column: jax.Array) -> tuple[jax.Array, None]:
        return total.at[column].add(cotangent), None

    table, rows = inputs
    return jax.lax.scan(add, jnp.zeros_like(table), jnp.moveaxis(rows, -1, 0))[0], None


sum_of_rows.defvjp(lambda *inputs: (sum_of_rows(*inputs), inputs), _table_gradient)


def _value(weights: Parameters, inputs: jax.Array) -> jax.Array:
    hidden = jax.nn.relu(inputs)
    hidden += jax.nn.relu(hidden @ weights["hidden"] + weights["hidden_bias"])
    return hidden @ weights["value"] + weights["value_bias"]
