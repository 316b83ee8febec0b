"""Indexing into a province's legal orders under `jax.jit`, for menus and for random play."""

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.envs.diplomacy.board import HERE
from tribes_jax.envs.diplomacy.legal import BEGIN, bit_of, legal_mask, order_at
from tribes_jax.envs.diplomacy.state import Kind, State, all_hold, gather

_BLOCK = 16
# A binary search through the words of one kind and province.
_STRIDES = 1 << np.arange(int(np.diff(BEGIN).max()).bit_length(), dtype=np.int32)[::-1]


class Menus:
    """A mask of legal orders, numbered within each province in the order of `Kind`."""

    def __init__(self, mask: jax.Array) -> None:
        self._mask = mask
        self._before = _sums_before(jax.lax.population_count(mask))  # the count of orders before each word
        bounds = self._before[BEGIN]
        self._first = bounds[:-1].reshape(len(Kind), -1)  # [kinds, provinces]
        self._sizes = bounds[1:].reshape(len(Kind), -1) - self._first
        self.counts = self._sizes.sum(axis=0, dtype=jnp.int32)  # [provinces]

    def number(self, state: State, place: jax.Array, order: jax.Array) -> jax.Array:
        """The inverse of `pick`, and -1 for an order that is not legal."""
        word, bit = bit_of(state, place, order)
        lower = gather(self._mask, word) & ((jnp.uint32(1) << bit.astype(jnp.uint32)) - 1)
        rank = gather(self._before, word) + jax.lax.population_count(lower).astype(jnp.int32)
        kinds_before = (jnp.cumsum(self._sizes, axis=0) - self._sizes)[order[..., 0], place]
        number = kinds_before + rank - self._first[order[..., 0], place]
        legal = (number < self.counts[place]) & (self.pick(place, number) == order).all(axis=-1)
        return jnp.where(legal & (number >= 0), number, -1)

    def pick(self, place: jax.Array | np.ndarray, number: jax.Array) -> jax.Array:
        """[..., 3] the order with that `number` in each `place`, or a HOLD if it has no such order."""
        rank, word, left = jnp.zeros_like(number), jnp.zeros_like(number), number
        begins = jnp.asarray(BEGIN[:-1].reshape(len(Kind), -1))
        for kind_parts in zip(self._first, self._sizes, begins, strict=True):
            first, size, begin = (part if place is HERE else part[place] for part in kind_parts)
            rank, word = jnp.where(left >= 0, first + left, rank), jnp.where(left >= 0, begin, word)
            left -= size

        def halve(word: jax.Array, stride: jax.Array | np.ndarray) -> tuple[jax.Array, None]:
            further = jnp.minimum(word + stride, len(self._mask) - 1)
            return jnp.where(gather(self._before, further) <= rank, further, word), None

        word, _ = jax.lax.scan(halve, word, _STRIDES)
        order = order_at(word, _nth_bit(gather(self._mask, word), rank - gather(self._before, word)))
        exists = (number >= 0) & (number < self.counts[place])
        return jnp.where(exists[..., None], order, jnp.asarray(all_hold())[place])


def places(state: State, power: int | jax.Array, most: int) -> jax.Array:
    """[most] the provinces in which `power` gives an order in this phase, and then -1."""
    return jnp.flatnonzero(state.orderers() == power, size=most, fill_value=-1).astype(jnp.int32)


def list_orders(state: State, places: jax.Array, most: int) -> tuple[jax.Array, jax.Array]:
    """The first `most` legal orders [places, most, 3] of each place, and their count [places].

    Padding repeats the first order. A place of -1 has none.
    """
    menus, place = Menus(legal_mask(state)), jnp.maximum(places, 0)
    counts = jnp.where(places >= 0, jnp.minimum(menus.counts[place], most), 0)
    numbers = jnp.arange(most, dtype=jnp.int32)
    return menus.pick(place[:, None], jnp.where(numbers < counts[:, None], numbers, 0)), counts


def with_orders(action: jax.Array, places: jax.Array, orders: jax.Array) -> jax.Array:
    """`action` with `orders` [places, 3] written in. A place of -1 is left out."""
    return jnp.asarray(action).at[jnp.where(places >= 0, places, len(HERE))].set(orders, mode="drop")


def _sums_before(counts: jax.Array) -> jax.Array:
    """An exclusive cumulative sum, computed blockwise as small matmuls. The result is padded."""
    blocks = len(counts) // _BLOCK + 1
    table = jnp.pad(counts, (0, blocks * _BLOCK - len(counts))).astype(jnp.float32).reshape(blocks, _BLOCK)
    inside = jnp.matmul(table, np.triu(np.ones((_BLOCK, _BLOCK), np.float32), 1), precision="highest")
    if blocks > 1:
        inside = inside.astype(jnp.int32) + _sums_before(inside[:, -1] + table[:, -1])[:blocks, None]
    return inside.astype(jnp.int32).reshape(-1)


def _nth_bit(word: jax.Array, n: jax.Array) -> jax.Array:
    """The position of the set bit that has `n` set bits below it."""
    position = jnp.zeros_like(word)
    for width in (16, 8, 4, 2, 1):
        below = jax.lax.population_count(word & ((jnp.uint32(1) << (position + width)) - 1))
        position = jnp.where(below.astype(jnp.int32) <= n, position + width, position)
    return position.astype(jnp.int32)
