"""The environment interface of the `choose` agent: pure JAX functions, with units on an array axis."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.envs.spec import EnvSpec
from tribes_jax.errors import InputError, RunError

# A score that is never reported. If it is not 0, a user's rules failed, and `world.faults[it - 1]` says how.
FAULT = "_fault"


class TimeStep(NamedTuple):
    obs: Any  # a pytree whose leaves all lead with [units]; `obs.alive` marks the units that decide
    reward: jax.Array  # [units] float32
    terminated: jax.Array  # [] bool: the episode ended by its own rules
    truncated: jax.Array  # [] bool: the episode ran out of ticks


class Question(NamedTuple):
    name: str  # one word; in the prompt, the answer is read at it
    text: str
    options: tuple[str, ...]
    # A menu replaces fixed options by ones that depend on the state. It lists the last fact of each entry.
    # An entry is legal unless that fact is 0, and the answer is the entry's index in this tuple.
    # There are two or more consecutive entries, with equally many facts each, after at least one other fact.
    # A legal entry has no 0 in its first fact either. A world with a menu asks no other question.
    menu: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return len(self.options or self.menu)


class Wording(NamedTuple):
    """A world's prompt. A fact is a discrete feature of an observation, with a phrase for each value."""

    rules: tuple[str, ...]  # sentences
    phrases: tuple[tuple[str, ...], ...]  # [facts][values]
    questions: tuple[Question, ...]


class Channel(NamedTuple):
    """A communication channel: a question whose answer only changes some facts of the next tick."""

    question: int  # its option 0 sends nothing
    facts: tuple[int, ...]  # value 0 of each stands for nothing
    to_others: bool  # the facts are other units', as with speech; else the unit's own, as with a note


class PrivilegedState(NamedTuple):
    """What an asymmetric critic sees beyond a unit's facts.

    The first column is the world's secret: a hidden variable that all units share and no action changes,
    such as which berry is toxic. The value of the facts depends on it.
    """

    sizes: tuple[int, ...]  # [columns] how many values each takes
    read: Callable[[Any], jax.Array]  # state -> [units, columns] uint8
    channels: tuple[Channel, ...] = ()
    secrets: tuple[str, ...] = ()  # the first column's values in words, if messages may tell of them

    @property
    def spoken(self) -> list[int]:
        """The questions whose answers other units hear."""
        return [channel.question for channel in self.channels if channel.to_others]


# (key, obs) -> [units, questions] int32
Player = Callable[[jax.Array, Any], jax.Array]


class World(ABC):
    """One world, as pure functions. Units sit on an array axis, team by team."""

    name: str
    spec: EnvSpec
    version: int  # incremented by any change in behaviour
    ticks: int  # steps in the longest episode
    teams: tuple[str, ...]
    team_size: int
    individual_weights: tuple[float, ...]  # [teams] the weight of a unit's own return against the team's
    players: Mapping[str, Player]  # scripted; in a competitive world the best first
    competitive: bool = False  # playing each other does not show how good its teams are
    team_of_seat: Mapping[str, str] = MappingProxyType({})  # if settings choose which seats are trained
    # One action may take this many ticks, as with submenus. They all get the advantage of the first.
    ticks_per_action: int = 1
    task_names: tuple[str, ...] = ()  # kinds of episode, which an evaluation reports separately
    benchmark_tasks: int | None = None  # how many held-out tasks there are, if they are a fixed set
    faults: tuple[str, ...] = ()  # see FAULT

    @abstractmethod
    def reset(self, key: jax.Array) -> tuple[Any, TimeStep]: ...

    @abstractmethod
    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        """Play `action` [units, questions]. There is no auto-reset: a finished world is frozen."""

    @abstractmethod
    def random_action(self, key: jax.Array, state: Any) -> jax.Array: ...

    @abstractmethod
    def scores(self, timestep: TimeStep) -> dict[str, jax.Array]:
        """What this tick adds to each of the episode's scores, [teams] float32."""

    @abstractmethod
    def wording(self) -> Wording: ...

    @abstractmethod
    def facts(self, obs: Any) -> jax.Array:
        """[units, facts] uint8 or uint16: which of its phrases in `wording()` each fact takes."""

    @abstractmethod
    def privileged_state(self) -> PrivilegedState: ...

    def punctuated_wording(self) -> Wording:
        """`wording()` with its states as sentences, which a pretrained base is used to."""
        return self.wording()

    def measures(self, state: Any, action: jax.Array, next_state: Any) -> Mapping[str, Any]:
        """What a step adds to each measure, for each unit or for all. Only evaluations compute them."""
        return {}

    def task_index(self, state: Any) -> jax.Array:
        """[] int32: the episode's index in `task_names`."""
        return jnp.int32(0)

    def reset_task(self, number: jax.Array) -> tuple[Any, TimeStep]:
        """Start one of the `benchmark_tasks`."""
        raise NotImplementedError


def checked_action(action: Any, shape: tuple[int, ...], meaning: str) -> jax.Array:
    action = jnp.asarray(action)
    if action.shape != shape or not jnp.issubdtype(action.dtype, jnp.integer):
        raise InputError(
            f"The action is {action.dtype} of shape {action.shape}; give integers of shape {shape}: "
            f"{meaning}. Use jax.vmap to step several worlds."
        )
    return action


def fault_in(world: World, scores: Mapping[str, Any]) -> str | None:
    """On the host: how a user's rules failed, if they did in any of these episodes."""
    number = round(float(np.max(scores.get(FAULT, 0))))
    return world.faults[number - 1] if number else None


def without_faults(world: Any, scores: Mapping[str, Any]) -> dict[str, Any]:
    """On the host: the episodes' scores without FAULT. Raises if any episode had a fault."""
    if fault := fault_in(world, scores):
        raise RunError(f"{fault} Fix the world; `check_world` helps to find the cause.")
    return {name: score for name, score in scores.items() if name != FAULT}
