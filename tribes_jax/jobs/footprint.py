"""The memory that training takes on one device, from shapes alone."""

import math
from typing import Any

import jax

from tribes_models.shape import Shape
from tribes_models.weights import abstract_model


def weight_bytes(shape: Shape, dtype: str, mesh: Any = None) -> int:
    """What one device holds of the base."""
    return sum(map(_own_bytes, jax.tree.leaves(abstract_model(shape, dtype, mesh))))


def _own_bytes(leaf: Any) -> int:
    shape = leaf.shape if leaf.sharding is None else leaf.sharding.shard_shape(leaf.shape)
    return math.prod(shape) * leaf.dtype.itemsize
