"""What the small learners need of a world."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np


class Encoder(NamedTuple):
    """One way to see a state: as a row of small integers."""

    values: Callable[[Any], jax.Array]  # state -> [columns] int32
    words: tuple[tuple[str, ...], ...]  # [columns][values] the token to hash; "" stands for none
    key: Callable[[Any], jax.Array]  # state -> [] int32 row of a table, or else [2] uint32 fingerprint
    rows: int | None = None  # how many rows, if the key is one
    per_episode: int | None = None  # the most states in one episode, if its length is not the only limit


class Rules(Protocol):
    """Hashable. Lanes whose rules are equal share their compiled programs."""

    def __hash__(self) -> int: ...

    @property
    def actions(self) -> int: ...

    @property
    def encoders(self) -> Mapping[str, Encoder]: ...

    def reset(self, key: jax.Array, level: jax.Array) -> Any:
        """A fresh state of one of the levels that these rules can draw."""

    def step(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        """The next state, the reward, and whether nothing follows it. A positive reward is a success."""

    def change(self, before: Any, after: Any) -> jax.Array:
        """[values] float32: what a predictor learns to tell of one step."""


class Lane(NamedTuple):
    """Episodes of one kind."""

    rules: Rules
    steps: int  # an episode is cut off here, and its last state keeps its value
    level: int = 0

    def state_shapes(self) -> Any:
        return _state_shapes(self.rules)


@functools.cache
def _state_shapes(rules: Rules) -> Any:
    return jax.eval_shape(rules.reset, jax.eval_shape(jax.random.key, 0), np.int32(0))
