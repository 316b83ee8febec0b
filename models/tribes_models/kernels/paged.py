"""Attention over a paged KV cache. It reads whole pages, and only as far as the slots are filled."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tribes_models.kernels import Kernels
from tribes_models.kernels.blockwise import MASKED_SCORE, OnlineSoftmax, matmul_f32
from tribes_models.loops import max_over_shards


class SharedPages(NamedTuple):
    """Groups of rows whose slots start with equal pages, as replies to one prompt do."""

    groups: Any  # [groups, members] rows. The first member's pages are read for all
    places: Any  # [rows] each row's index in the flattened `groups`
    pages: Any  # how many are equal within every group


class Pages(NamedTuple):
    """One layer's view of the cache, for the rows of one forward pass."""

    keys: Array  # [repeats, slots, pages, kv heads, page size, head dim], in `stored_dtype`
    values: Array
    repeat: Array
    slots: Array  # [rows]
    filled: Array  # [rows] the tokens in each row's slot, the new ones included; 0 for an unused row
    shared: SharedPages | None = None


def stored_dtype(kernels: Kernels, dtype: Any) -> Any:
    """A CPU stores bfloat16 as its bits: to write into such an array, XLA would convert all of it."""
    return jnp.uint16 if kernels.float32_results and dtype == jnp.bfloat16 else dtype


def to_stored(x: Array, dtype: Any) -> Array:
    return x.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else x


def from_stored(x: Array, dtype: Any) -> Array:
    return x.view(jnp.bfloat16).astype(dtype) if x.dtype == jnp.uint16 else x


def paged_attention(q: Array, pages: Pages, newest: Array, oldest: Array | None) -> OnlineSoftmax:
    """`q` is [rows, kv heads, queries, dim]. Each sees the offsets `oldest` to `newest` [rows, queries]."""
    size, softmax = pages.keys.shape[4], OnlineSoftmax.empty(q)
    first: int | Array = 0
    end = max_over_shards(jnp.maximum(1, -(-pages.filled.max() // size)))
    if oldest is not None:  # skip the pages before every slot's window
        first = -max_over_shards(-jnp.where(pages.filled > 0, oldest[:, 0].clip(0) // size, end - 1).min())
    elif pages.shared is not None:
        first, softmax = pages.shared.pages, _attend_to_shared(q, pages, pages.shared)
    fullest = pages.slots[pages.filled.argmax()]

    def add_page(n: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        # Rows that have no such page all read the same one, which is then in the processor's cache.
        scores, values = _read(q, pages, jnp.where(pages.filled > n * size, pages.slots, fullest), n)
        offsets = n * size + jnp.arange(size)
        visible = offsets <= newest[:, None, :, None]
        if oldest is not None:
            visible &= offsets >= oldest[:, None, :, None]
        return softmax.add(jnp.where(visible, scores, MASKED_SCORE), values)

    with jax.named_scope("key_blocks"):
        return jax.lax.fori_loop(first, end, add_page, softmax)


def _attend_to_shared(q: Array, pages: Pages, shared: SharedPages) -> OnlineSoftmax:
    """Cascade attention: a group's queries meet a shared page in one matmul, so it is read once."""
    (groups, members), (_, heads, queries, dim) = shared.groups.shape, q.shape
    q, slots = (
        q[shared.groups].swapaxes(1, 2).reshape(groups, heads, -1, dim),
        pages.slots[shared.groups[:, 0]],
    )
    softmax = jax.lax.fori_loop(
        0, shared.pages, lambda n, own: own.add(*_read(q, pages, slots, n)), OnlineSoftmax.empty(q)
    )
    group, member = jnp.divmod(shared.places, members)
    return jax.tree.map(lambda x: x.reshape(groups, heads, members, queries, -1)[group, :, member], softmax)


def _read(q: Array, pages: Pages, slots: Array, n: Array) -> tuple[Array, Array]:
    """The scores and values of page `n` of these slots."""
    keys, values = (
        from_stored(x.at[pages.repeat, slots, n].get(mode="promise_in_bounds"), q.dtype) for x in pages[:2]
    )
    return matmul_f32(q, keys.mT) * q.shape[-1] ** -0.5, values


def decode_attention(kernels: Kernels, q: Array, pages: Pages, oldest: Array | None = None) -> OnlineSoftmax:
    """`paged_attention` where all of a row's queries are those of its newest token. `oldest` is [rows]."""
    fused = kernels.fused_for("decode_attention")
    if not fused:
        return paged_attention(
            q, pages, pages.filled[:, None] - 1, None if oldest is None else oldest[:, None]
        )
    by_page = OnlineSoftmax(*fused(q, pages, jnp.zeros_like(pages.filled) if oldest is None else oldest))
    peak = by_page.peak.max(axis=2)
    rescale = jnp.exp(by_page.peak - peak[:, :, None])
    return OnlineSoftmax(peak, *((x * rescale).sum(axis=2) for x in by_page[1:]))
