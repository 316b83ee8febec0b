"""The learners that take one step of Q-learning at a time: a table, a linear map and a small network.

Learning is split in two. `judge` only reads the weights, and `absorb` only writes them. A loop that
absorbs first and reads afterwards never needs the old weights, so the compiler updates them in place.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from tribes_jax.agents.small.tables import NOWHERE, add, read


class View(NamedTuple):
    """A state, as one condition sees it."""

    row: jax.Array  # [] int32, in the tables
    places: Any = None  # [columns] uint16, for a learner with features
    vector: Any = None  # [width] float32, likewise


class Experience(NamedTuple):
    view: View
    action: jax.Array
    reward: jax.Array
    next_view: View
    discount: jax.Array  # 0 where nothing follows
    learns: jax.Array  # False during the delay
    predictor: jax.Array  # the weight of its loss
    change: Any  # what it is to predict, if there is one


class Learner(Protocol):
    def init(self, key: jax.Array) -> Any: ...

    def values(self, weights: Any, view: View) -> jax.Array:
        """[actions]"""

    def representation(self, weights: Any, view: View) -> jax.Array:
        """The hidden layer, or the action values where there is none."""

    def judge(self, weights: Any, step: Experience) -> tuple[Any, jax.Array]:
        """What to learn from one step, and its error. A lesson of zeros changes nothing."""

    def absorb(self, weights: Any, lesson: Any) -> Any: ...


def td_error(learner: Learner, weights: Any, step: Experience) -> jax.Array:
    target = step.reward + step.discount * learner.values(weights, step.next_view).max()
    return jnp.where(step.learns, target - read(learner.values(weights, step.view), step.action), 0)


@dataclass(frozen=True)
class Tabular:
    rows: int
    actions: int
    lr: float

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.zeros((self.rows, self.actions), jnp.float32)

    def values(self, weights: jax.Array, view: View) -> jax.Array:
        # Another world may have rows that this table lacks.
        return jnp.where(view.row < self.rows, read(weights, jnp.minimum(view.row, self.rows - 1)), 0)

    representation = values

    def judge(self, weights: jax.Array, step: Experience) -> tuple[Any, jax.Array]:
        error = td_error(self, weights, step)
        return (jnp.where(step.learns, step.view.row, NOWHERE), step.action, self.lr * error), error

    def absorb(self, weights: jax.Array, lesson: Any) -> jax.Array:
        row, action, gain = lesson
        return add(weights, (row, action), gain)


@dataclass(frozen=True)
class Linear:
    width: int
    actions: int
    lr: float

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.zeros((self.actions, self.width), jnp.float32)

    def values(self, weights: jax.Array, view: View) -> jax.Array:
        return weights @ view.vector

    representation = values

    def judge(self, weights: jax.Array, step: Experience) -> tuple[Any, jax.Array]:
        error = td_error(self, weights, step)
        return (step.action, self.lr * error * _share(step.view.vector)), error

    def absorb(self, weights: jax.Array, lesson: Any) -> jax.Array:
        return add(weights, *lesson)


@dataclass(frozen=True)
class Neural:
    """One tanh layer. Only the output weights start off zero."""

    width: int
    actions: int
    lr: float
    hidden: int
    hidden_lr: float
    init_scale: float

    def init(self, key: jax.Array) -> dict[str, jax.Array]:
        scale = self.init_scale
        return {
            "input": jnp.zeros((self.hidden, self.width), jnp.float32),
            "hidden_bias": jnp.zeros(self.hidden, jnp.float32),
            "output": jax.random.uniform(key, (self.actions, self.hidden), jnp.float32, -scale, scale),
            "output_bias": jnp.zeros(self.actions, jnp.float32),
        }

    def representation(self, weights: dict[str, jax.Array], view: View) -> jax.Array:
        return jnp.tanh(weights["input"] @ view.vector + weights["hidden_bias"])

    def values(self, weights: dict[str, jax.Array], view: View) -> jax.Array:
        return weights["output"] @ self.representation(weights, view) + weights["output_bias"]

    def judge(self, weights: dict[str, jax.Array], step: Experience) -> tuple[Any, jax.Array]:
        error, hidden = td_error(self, weights, step), self.representation(weights, step.view)
        inner = self.hidden_lr * error * read(weights["output"], step.action) * (1 - hidden**2)
        return (step.action, self.lr * error, hidden, inner, _share(step.view.vector)), error

    def absorb(self, weights: dict[str, jax.Array], lesson: Any) -> dict[str, jax.Array]:
        action, outer, hidden, inner, share = lesson
        return {
            "input": weights["input"] + inner[:, None] * share,
            "hidden_bias": weights["hidden_bias"] + inner,
            "output": add(weights["output"], action, outer * hidden),
            "output_bias": add(weights["output_bias"], action, outer),
        }


def _share(vector: jax.Array) -> jax.Array:
    return vector / jnp.maximum(vector.sum(), 1)
