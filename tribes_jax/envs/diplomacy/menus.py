"""The legal orders of a province by number, under `jax.jit`: for menus and for random play."""

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.envs.diplomacy.board import HERE
from tribes_jax.envs.diplomacy.legal import BEGIN, legal_mask, order_at
from tribes_jax.envs.diplomacy.state import Kind, State, all_hold, orderers

_BLOCK = 48


class Menus:
    """A mask of legal orders, numbered within each province in the order of `Kind`."""

    def __init__(self, mask: jax.Array) -> None:
        self._mask = mask
        self._before = _sums_before(
            jax.lax.population_count(mask)
        )  # [words and more] orders in earlier words
        bounds = self._before[BEGIN]
        self._first = bounds[:-1].reshape(len(Kind), -1)  # [kinds, provinces]
        self._sizes = bounds[1:].reshape(len(Kind), -1) - self._first
        self.counts = self._sizes.sum(axis=0, dtype=jnp.int32)  # [provinces]

    def pick(self, place: jax.Array | np.ndarray, number: jax.Array) -> jax.Array:
        """[..., 3] the order with that `number` in each `place`, or a HOLD if it has no such order."""
        rank, left = jnp.zeros_like(number), number
        for first, size in zip(self._first[:, place], self._sizes[:, place], strict=True):
            rank, left = jnp.where(left >= 0, first + left, rank), left - size
        word = jnp.searchsorted(self._before, rank, side="right").astype(jnp.int32) - 1
        order = order_at(word, _nth_bit(self._mask[word], rank - self._before[word]))
        return jnp.where(((number >= 0) & (left < 0))[..., None], order, jnp.asarray(all_hold())[place])


def places(state: State, power: int | jax.Array, most: int) -> jax.Array:
    """[most] the provinces in which `power` gives an order in this phase, and then -1."""
    return jnp.flatnonzero(orderers(state) == power, size=most, fill_value=-1).astype(jnp.int32)


def list_orders(state: State, places: jax.Array, most: int) -> tuple[jax.Array, jax.Array]:
    """The first `most` legal orders [places, most, 3] of each place, and how many [places] those are.

    Spare entries repeat the first. A place of -1 has none.
    """
    menus, place = Menus(legal_mask(state)), jnp.maximum(places, 0)
    counts = jnp.where(places >= 0, jnp.minimum(menus.counts[place], most), 0)
    numbers = jnp.arange(most, dtype=jnp.int32)
    return menus.pick(place[:, None], jnp.where(numbers < counts[:, None], numbers, 0)), counts


def with_orders(action: jax.Array, places: jax.Array, orders: jax.Array) -> jax.Array:
    """`action` with `orders` [places, 3] written in. A place of -1 is left out."""
    return jnp.asarray(action).at[jnp.where(places >= 0, places, len(HERE))].set(orders, mode="drop")


def _sums_before(counts: jax.Array) -> jax.Array:
    """Running totals as two small matrix products, which a CPU does several times faster than `cumsum`."""
    blocks = len(counts) // _BLOCK + 1
    table = jnp.pad(counts, (0, blocks * _BLOCK - len(counts))).astype(jnp.float32).reshape(blocks, _BLOCK)

    def before(values: jax.Array) -> jax.Array:
        earlier = np.triu(np.ones((values.shape[-1],) * 2, np.float32), 1)
        return jnp.matmul(values, earlier, precision="highest")

    inside = before(table)
    return (inside + before(inside[:, -1] + table[:, -1])[:, None]).astype(jnp.int32).reshape(-1)


def _nth_bit(word: jax.Array, n: jax.Array) -> jax.Array:
    """The position of the set bit that has `n` set bits below it."""
    position = jnp.zeros_like(word)
    for width in (16, 8, 4, 2, 1):
        below = jax.lax.population_count(word & ((jnp.uint32(1) << (position + width)) - 1))
        position = jnp.where(below.astype(jnp.int32) <= n, position + width, position)
    return position.astype(jnp.int32)
