"""What a user writes. docs/extending.md is the manual."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.typing import ArrayLike

from tribes_jax.envs.protocol import Wording


class Observation(NamedTuple):
    alive: Array  # [units] bool: who decides in this tick
    facts: Array  # [units, facts] integers: which of its phrases each fact takes


class ChooseWorld(ABC):
    """Rules for `--agent.kind choose`, as pure JAX functions of one world. Units are in team order."""

    ticks: int  # an episode is cut off after this many
    teams: tuple[str, ...] = ("policy",)  # each trains an adapter and a head of its own
    team_size: int = 1
    individual_weight: float = 1.0  # the share of a unit's own return in what it trains on, beside its team's
    version: int = 1  # raise it when the rules change, and older runs refuse to resume

    @abstractmethod
    def wording(self) -> Wording:
        """The rules in sentences, the phrases of each fact, and the questions."""

    @abstractmethod
    def start(self, key: Array) -> Any:
        """The first state: any pytree of arrays."""

    @abstractmethod
    def observe(self, state: Any) -> Observation: ...

    @abstractmethod
    def advance(self, key: Array, state: Any, action: Array) -> tuple[Any, ArrayLike, ArrayLike]:
        """Play `action` [units, questions]. Returns the state, [units] rewards, and whether it is over."""

    def scores(self, state: Any) -> Mapping[str, ArrayLike]:
        """Numbers to report beside the reward, from an episode's last state."""
        return {}

    def scripted(self) -> Mapping[str, Callable[[Array, Observation], ArrayLike]]:
        """Players to compare with, as `(key, observation) -> action`. `random` is added."""
        return {}


class WriteWorld(ABC):
    """Rules for `--agent.kind write`, in plain Python. Draw all luck from `rng`, which a group shares."""

    turns: int  # an episode is cut off after this many replies
    instructions: str = ""  # the system message
    version: int = 1

    @abstractmethod
    def start(self, rng: random.Random) -> Any:
        """The first state: any object."""

    @abstractmethod
    def observe(self, state: Any) -> str:
        """The message that the model answers next."""

    @abstractmethod
    def advance(self, rng: random.Random, state: Any, reply: str) -> tuple[Any, float, bool]:
        """Play `reply`, which may be any text. Returns the state, the reward, and whether it is over."""

    def menu(self, state: Any) -> Sequence[str]:
        """The legal replies, if they can be listed. `--agent.menu` holds the model to them."""
        return ()

    def scores(self, state: Any) -> Mapping[str, float]:
        """Numbers to report beside the reward, from an episode's last state."""
        return {}

    def scripted(self) -> Mapping[str, Callable[[random.Random, Any], str]]:
        """Players to compare with or imitate, as `(rng, state) -> reply`, the best first.

        A world with a menu also gets `random`.
        """
        return {}
