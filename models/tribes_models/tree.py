"""Several sequences in one row, as a prefix tree: the tokens that they begin with in common appear once.

The tokens are in depth-first order, so their depths alone say what the tree is. A token sees itself and its
ancestors. The depths 0 1 2 2 0 1 hold the sequences of the places (0, 1, 2), (0, 1, 3) and (4, 5).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Tree(NamedTuple):
    depths: jax.Array  # [batch, length]
    ends: jax.Array  # [batch, length]: the first place after each token's descendants
    # [batch, length, reach]: the nearest ancestors, oldest first. Below a root they count on from -1.
    ancestors: jax.Array

    @classmethod
    def of(cls, depths: jax.Array, reach: int) -> "Tree":
        length = depths.shape[1]
        places = jnp.arange(length)
        closes = (places[:, None] > places) & (depths[:, :, None] <= depths[:, None])
        ends = jnp.where(closes, places[:, None], length).min(axis=1)
        wanted = depths[..., None] + jnp.arange(-reach, 0)
        found = sees(places[None], ends)[:, :, None] & (depths[:, None, None] == wanted[..., None])
        return cls(depths, ends, jnp.where(wanted < 0, wanted, (found * places).sum(axis=-1)))


def sees(places: jax.Array, ends: jax.Array) -> jax.Array:
    """[1 or batch, count] and [1 or batch, length] -> [1 or batch, count, length] bool"""
    return (places[:, :, None] >= jnp.arange(ends.shape[1])) & (places[:, :, None] < ends[:, None])
