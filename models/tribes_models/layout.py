"""How a batch's tokens are laid out: what every layer needs to know besides the hidden states."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array


@struct.dataclass
class Tree:
    """Several sequences in one row, as a prefix tree (a trie), so that a shared prefix is computed once.

    The tokens are in depth-first order, so their depths define the tree. A token attends to itself and its
    ancestors. The depths 0 1 2 2 0 1 hold the sequences at the indices (0, 1, 2), (0, 1, 3) and (4, 5).
    """

    depths: Array  # [batch, length]
    ends: Array  # [batch, length]: the first index after each token's descendants
    # [batch, length, window]: the nearest ancestors, oldest first. Negative indices are in the cache.
    ancestors: Array
    # If set, sequences start and fork only at multiples of this, and none forks twice. So the DeltaNet can
    # run a chunk at a time, as a long row needs.
    chunk: int = struct.field(pytree_node=False, default=0)

    @classmethod
    def from_parents(cls, depths: Array, ends: Array, parents: Array, window: int, chunk: int) -> "Tree":
        """A root's parent is -1."""
        ancestors = [parents]
        for _ in range(window - 1):
            nearest = ancestors[0]
            ancestors.insert(0, jnp.where(nearest < 0, nearest - 1, take_tokens(parents, nearest.clip(0))))
        return cls(depths, ends, jnp.stack(ancestors, axis=-1)[..., :window], chunk)

    @classmethod
    def of(cls, depths: Array, window: int) -> "Tree":
        """For short rows: it compares all pairs of tokens."""
        length = depths.shape[1]
        index = jnp.arange(length)
        closes = (index[:, None] > index) & (depths[:, :, None] <= depths[:, None])
        ends = jnp.where(closes, index[:, None], length).min(axis=1)
        levels = depths[..., None] + jnp.arange(-window, 0)  # the ancestors' depths
        found = tree_mask(index[None], ends)[:, :, None] & (depths[:, None, None] == levels[..., None])
        return cls(depths, ends, jnp.where(levels < 0, levels, (found * index).sum(axis=-1)))


def tree_mask(index: Array, ends: Array) -> Array:
    """Attention mask: [1 or batch, count] and [1 or batch, length] -> [1 or batch, count, length] bool"""
    return (index[:, :, None] >= jnp.arange(ends.shape[1])) & (index[:, :, None] < ends[:, None])


class Packing(NamedTuple):
    """Converts between padded rows [rows, length, ...] and their real tokens packed, [1, width, ...]."""

    rows: Array  # [width] the row and column that each packed token came from
    columns: Array
    valid: Array  # [width] bool
    offsets: Array  # [rows] where each row starts among the packed tokens
    length: int

    @classmethod
    def of(cls, counts: Array, length: int, width: int) -> "Packing":
        ends, index = jnp.cumsum(counts), jnp.arange(width)
        rows = jnp.minimum((index[:, None] >= ends).sum(axis=1), len(counts) - 1)
        offsets = ends - counts
        return cls(rows, jnp.minimum(index - offsets[rows], length - 1), index < ends[-1], offsets, length)

    def pack(self, x: Array) -> Array:
        return x[self.rows, self.columns][None]

    def unpack(self, x: Array) -> Array:
        return x[0].at[self.offsets[:, None] + jnp.arange(self.length)].get(mode="clip")


class OneTokenEach(Packing):
    """The `Packing` of a decoding step. An unused row keeps its place, so nothing is gathered."""

    @classmethod
    def of(cls, counts: Array, *_: int) -> "OneTokenEach":
        index = jnp.arange(len(counts))
        return cls(index, jnp.zeros_like(index), counts > 0, index, 1)

    def pack(self, x: Array) -> Array:
        return x.swapaxes(0, 1)

    unpack = pack


@struct.dataclass
class BatchLayout:
    """Rows are padded on the right, so the causal mask alone keeps real tokens from seeing padding."""

    positions: Array  # [1 or batch, length], counting the cached tokens
    lengths: Array | None  # [batch] real tokens; None if all are real
    cache_mask: Array | None  # [1 or batch, cached length], True on real tokens; None if all are
    read_at: Array | None  # [batch, reads]: the only positions to compute outputs at; None for all
    keep_cache: bool = struct.field(pytree_node=False)
    packing: Packing | None = None  # if set, the layers' inputs and `positions` are packed; `lengths` is not
    tree: Tree | None = None  # if set, each row is a prefix tree
    sliding: Array | None = None  # whether this layer has the window, in a scan over layers with and without

    def pack(self, x: Array) -> Array:
        return x if self.packing is None else self.packing.pack(x)

    def unpack(self, x: Array) -> Array:
        return x if self.packing is None else self.packing.unpack(x)

    def read(self, x: Array) -> Array:
        """[batch, length, ...] -> [batch, reads, ...]"""
        return x if self.read_at is None else take_tokens(x, self.read_at)


def take_tokens(x: Array, index: Array) -> Array:
    """`x[b, index[b]]` for each row b, from [1 or batch, length, ...] and [batch, count]."""
    index = index.reshape(index.shape + (1,) * (x.ndim - 2))
    return jnp.take_along_axis(x, index, axis=1, mode="promise_in_bounds")


def append_tokens(old: Array, new: Array) -> Array:
    """[1 or batch, m, ...] and [batch, n, ...] -> [batch, m + n, ...]"""
    return jnp.concatenate([jnp.broadcast_to(old, (len(new), *old.shape[1:])), new], axis=1)
