"""Tribes as a `World`."""

import inspect
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from tribes_jax.envs.protocol import (
    Player,
    PrivilegedState,
    TimeStep,
    Wording,
    World,
    checked_action,
)
from tribes_jax.envs.tribes import chance, rules, text
from tribes_jax.envs.tribes.observe import Observation, observe
from tribes_jax.envs.tribes.players import players
from tribes_jax.envs.tribes.privileged import privileged_state
from tribes_jax.envs.tribes.settings import TribesSettings
from tribes_jax.envs.tribes.state import Act, State, within_limits
from tribes_jax.errors import InputError


class Tribes(World):
    """One world. Its methods are pure: batch them with `jax.vmap` and compile them with `jax.jit`.

    To change a rule, override `start`, `advance`, `reward` or `observe`. See docs/extending.md.
    """

    settings_class = TribesSettings
    spec = TribesSettings.world_spec
    version = 1

    def __init__(self, settings: TribesSettings = TribesSettings()) -> None:  # noqa: B008 (it is frozen)
        if "state" in inspect.signature(self.scores).parameters:
            raise InputError("Tribes.scores() reads a time step. To report on states, override measures().")
        self.settings, self.name = settings, settings.name
        self.ticks = settings.ticks
        self.teams = tuple(f"faction_{index}" for index in range(settings.factions))
        self.team_size = settings.units
        self.individual_weights = settings.individual_weights
        self.players = dict(self.scripted())

    def start(self, key: jax.Array) -> State:
        return chance.start(self.settings, key)

    def advance(self, key: jax.Array, state: State, action: jax.Array) -> State:
        return rules.advance(self.settings, state, action, chance.draw(self.settings, key))[0]

    def reward(self, state: State, action: jax.Array, next_state: State) -> jax.Array:
        """[units]"""
        return rules.reward(self.settings, state, next_state)

    def observe(self, state: State) -> Observation:
        return observe(self.settings, state)

    def scripted(self) -> Mapping[str, Player]:
        return players(self.settings)

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Tribes, method)

    def reset(self, key: jax.Array) -> tuple[State, TimeStep]:
        state = self.start(key)
        if self.overrides("start"):
            state = within_limits(self.settings, state, like=chance.start(self.settings, key))
        return state, self._timestep(state, jnp.zeros(self.settings.all_units, jnp.float32))

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[State, TimeStep]:
        """Play `action` [units, 3]: act, say, remember. An answer out of range is a wait, silence or keep."""
        units = self.settings.all_units
        action = checked_action(action, (units, 3), "act, say and remember for each unit")
        over = jnp.logical_or(*rules.ended(self.settings, state))
        after = self.advance(key, state, action)
        if self.overrides("advance"):
            after = within_limits(self.settings, after, like=state)
            after = jax.tree.map(lambda old, new: jnp.where(over, old, new), state, after)
        reward = jnp.broadcast_to(self.reward(state, action, after), (units,)).astype(jnp.float32)
        return after, self._timestep(after, jnp.where(over, 0, reward))

    def random_action(self, key: jax.Array, state: State) -> jax.Array:
        """A uniform answer to each of the three questions."""
        options = jnp.array([len(Act), self.settings.symbols + 1, self.settings.symbols + 1], jnp.uint32)
        return (jax.random.bits(key, (self.settings.all_units, 3), jnp.uint32) % options).astype(jnp.int32)

    def scores(self, timestep: TimeStep) -> dict[str, jax.Array]:
        """Sum these over the `ticks` steps after a reset. Steps after the last unit's death add 0."""

        def by_faction(values: jax.Array) -> jax.Array:
            return values.reshape(*values.shape[:-1], -1, self.team_size).mean(-1, dtype=jnp.float32)

        return {
            "lifetime": by_faction(timestep.obs.alive) / self.ticks,
            "reward": by_faction(timestep.reward),
        }

    def wording(self) -> Wording:
        return text.wording(self.settings)

    def punctuated_wording(self) -> Wording:
        return text.wording(self.settings, stop=".")

    def facts(self, obs: Observation) -> jax.Array:
        return text.facts(self.settings, obs)

    def privileged_state(self) -> PrivilegedState:
        return privileged_state(self.settings)

    def _timestep(self, state: State, reward: jax.Array) -> TimeStep:
        return TimeStep(self.observe(state), reward, *rules.ended(self.settings, state))
