"""A hash table that gives each key a row, and the counts behind surprise and progress."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

BUCKET = 8  # keys in a cache line
_PLACES = np.arange(1, BUCKET + 1, dtype=np.uint32) << 4
NOWHERE = np.int32(2**30)  # a row past every table: writing to it does nothing


def read(table: jax.Array, *index: jax.Array | np.ndarray) -> jax.Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(table: jax.Array, index: object, value: jax.Array) -> jax.Array:
    return table.at[index].set(value, mode="drop", wrap_negative_indices=False)


def add(table: jax.Array, index: object, value: jax.Array) -> jax.Array:
    return table.at[index].add(value, mode="drop", wrap_negative_indices=False)


def rows_for(keys: int) -> int:
    """Some row always stays empty, which ends every search."""
    return (keys // BUCKET + 1) * BUCKET


def no_keys(rows: int) -> jax.Array:
    """[buckets, 2, BUCKET] uint32. The first word of a key is never 0."""
    return jnp.zeros((rows // BUCKET, 2, BUCKET), jnp.uint32)


def find(keys: jax.Array, key: jax.Array) -> jax.Array:
    """The row that has `key`, or else the empty one that `claim` may give it."""
    buckets = np.uint32(len(keys))

    def search(bucket: jax.Array) -> tuple[jax.Array, jax.Array]:
        bucket = bucket % buckets
        first, second = read(keys, bucket)
        # A bucket fills from its front. Plain arithmetic has no branch for the processor to guess wrongly.
        same = 1 - jnp.minimum((first ^ key[0]) | (second ^ key[1]), 1)
        found = (same * _PLACES + jnp.minimum(first, 1)).sum(dtype=jnp.uint32).astype(jnp.int32)
        return bucket, jnp.where(found > BUCKET, (found >> 4) - 1, found)

    home = (key[0] * np.uint32(0x9E3779B1) + key[1]) * np.uint32(0x85EBCA6B) >> 4
    bucket, place = jax.lax.while_loop(lambda at: at[1] == BUCKET, lambda at: search(at[0] + 1), search(home))
    return bucket.astype(jnp.int32) * BUCKET + place


def claim(keys: jax.Array, row: jax.Array, key: jax.Array) -> jax.Array:
    return put(keys, (row // BUCKET, slice(None), row % BUCKET), key)


class Counts(NamedTuple):
    tries: jax.Array  # [states * actions] int32: how often an action was taken in a state
    keys: jax.Array  # of (state and action, next state)
    outcomes: jax.Array  # [rows] int32


class Tally(NamedTuple):
    """Where one step is to be counted."""

    pair: jax.Array
    row: jax.Array
    key: jax.Array


def no_counts(pairs: int, steps: int) -> Counts:
    rows = rows_for(steps)
    return Counts(jnp.zeros(pairs, jnp.int32), no_keys(rows), jnp.zeros(rows, jnp.int32))


def novelty(
    counts: Counts, pair: jax.Array, next_state: jax.Array, counted: jax.Array
) -> tuple[jax.Array, jax.Array, Tally]:
    """Surprise is 1 - p(outcome), and progress is how much p rises once this step is counted."""
    key = jnp.stack([pair + 1, next_state]).astype(jnp.uint32)
    row = find(counts.keys, key)
    tries = read(counts.tries, pair).astype(jnp.float32)
    surprise = 1 - read(counts.outcomes, row) / jnp.maximum(tries, 1)
    tally = Tally(jnp.where(counted, pair, NOWHERE), jnp.where(counted, row, NOWHERE), key)
    return surprise, surprise / (tries + 1), tally


def count(counts: Counts, tally: Tally) -> Counts:
    return Counts(
        add(counts.tries, tally.pair, jnp.int32(1)),
        claim(counts.keys, tally.row, tally.key),
        add(counts.outcomes, tally.row, jnp.int32(1)),
    )
