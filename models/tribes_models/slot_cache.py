"""A preallocated KV cache for continuous batching: one slot per sequence, after a shared prefix.

A forward pass takes a few tokens from some slots. They are packed for the projections, so padding costs
work only in attention and the DeltaNet. If the cache is donated, `feed` and `copy_slots` write in place.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from tribes_models.attention import KeysValues, SlotKeysValues
from tribes_models.decoder import Cache, LanguageModel
from tribes_models.deltanet import DeltaNetCache
from tribes_models.kernels import XLA, Kernels
from tribes_models.kernels.delta_step import SlotStates
from tribes_models.kernels.paged import Pages, SharedPages, from_stored, stored_dtype, to_stored
from tribes_models.layout import BatchLayout, OneTokenEach, Packing
from tribes_models.loops import max_over_shards
from tribes_models.lora import Lora
from tribes_models.parameters import MODEL_AXIS
from tribes_models.shape import ATTENTION, Shape

SMALLEST_PAGE = 16


class SlotCache(NamedTuple):
    """For each layer of the period, arrays that start with [repeats, slots].

    Keys and values end with [pages, kv heads, page size, head dim], and a recurrent state with
    [heads, dim, dim].
    """

    layers: tuple[Any, ...]
    last: Array  # [slots, hidden]: the final hidden state of each slot's last token


class Feed(NamedTuple):
    """Each row continues one slot. A row with no tokens changes nothing."""

    tokens: Array  # [rows, length], padded on the right
    counts: Array  # [rows] real tokens
    slots: Array  # [rows]
    starts: Array  # [rows] tokens already in the slot, not counting the prefix; 0 resets it
    adapter_ids: Array  # [rows] which adapter, and so which row of the prefix's cache


def page_size(tokens: int, kernels: Kernels) -> int:
    return min(kernels.attention_block, max(SMALLEST_PAGE, 1 << (tokens - 1).bit_length()))


def slot_length(tokens: int, kernels: Kernels) -> int:
    """A slot's capacity: `tokens`, rounded up to whole pages."""
    return -(-tokens // page_size(tokens, kernels)) * page_size(tokens, kernels)


def empty_cache(shape: Shape, dtype: Any, slots: int, tokens: int, kernels: Kernels = XLA) -> SlotCache:
    """With room in each slot for `tokens` tokens after the prefix."""
    lead, stored, page = (shape.repeats, slots), stored_dtype(kernels, dtype), page_size(tokens, kernels)

    def layer(kind: str) -> Any:
        if kind == ATTENTION:
            size = (*lead, -(-tokens // page), shape.kv_heads, page, shape.head_dim)
            return KeysValues(jnp.zeros(size, stored), jnp.zeros(size, stored))
        heads, key_dim, value_dim = shape.delta_value_heads, shape.delta_key_dim, shape.delta_value_dim
        widths = [shape.delta_key_heads * key_dim] * 2 + [heads * value_dim]
        history = tuple(jnp.zeros((*lead, shape.conv_window, width), stored) for width in widths)
        return DeltaNetCache(jnp.zeros((*lead, heads, key_dim, value_dim), jnp.float32), history)

    layers = tuple(map(layer, shape.layer_types[: shape.period]))
    return SlotCache(layers, jnp.zeros((slots, shape.hidden), dtype))


def cache_partition(shape: Shape, slot_axis: str, model_devices: int) -> SlotCache:
    """A `PartitionSpec` for each leaf: slots over `slot_axis`, and heads as the weights are sharded."""

    def by_head(heads: int, *before: None) -> PartitionSpec:
        split = model_devices > 1 and heads % model_devices == 0
        return (
            PartitionSpec(None, slot_axis, *before, MODEL_AXIS) if split else PartitionSpec(None, slot_axis)
        )

    attention = KeysValues(*[by_head(shape.kv_heads, None)] * 2)  # type: ignore[arg-type]
    deltanet = DeltaNetCache(by_head(shape.delta_value_heads), (PartitionSpec(None, slot_axis),) * 3)  # type: ignore[arg-type]
    layers = tuple(attention if t == ATTENTION else deltanet for t in shape.layer_types[: shape.period])
    return SlotCache(layers, PartitionSpec(slot_axis))  # type: ignore[arg-type]


def feed(
    model: LanguageModel,
    lora: Lora | None,
    prefix: Cache | None,
    cache: SlotCache,
    rows: Feed,
    width: int | None,
    shared_pages: SharedPages | None = None,
) -> SlotCache:
    """Prefill `rows`, of at most `width` tokens in all. `prefix` has one row for each adapter.

    With no `width` it is a decoding step: each row adds one token to a slot that is not empty.
    """
    chex.assert_shape([rows.counts, rows.slots, rows.starts, rows.adapter_ids], rows.tokens.shape[:-1])
    slots = jnp.where(rows.counts > 0, rows.slots, len(cache.last))  # writes past the end are dropped
    packing = Packing.of(rows.counts, rows.tokens.shape[1], width) if width else OneTokenEach.of(rows.counts)
    offsets = rows.starts[:, None] + jnp.arange(rows.tokens.shape[1])
    positions = packing.pack(offsets) + (0 if prefix is None else prefix.length)
    layout = BatchLayout(positions, rows.counts, None, None, True, packing)
    lora = model.adapter if lora is None else lora
    rank_mask = None if lora is None else lora.for_tokens(rows.adapter_ids[packing.rows]).rank_mask
    filled = jnp.where(rows.counts > 0, rows.starts + rows.counts, 0)

    def run_period(carry: tuple[Array, tuple], period: tuple) -> tuple[tuple[Array, tuple], None]:
        (x, stores), (repeat, layers), kept = carry, period, []
        for index, (store, (layer, factors, shared, sliding)) in enumerate(zip(stores, layers, strict=True)):
            if rank_mask is not None:
                factors = {path: {**factor, "rank_mask": rank_mask} for path, factor in factors.items()}
            experts = (model.experts[str(index)], repeat) if model.shape.is_sparse(index) else ()
            if isinstance(store, KeysValues):
                pages = Pages(*store, repeat, rows.slots, filled, shared_pages)
                past = SlotKeysValues(pages, offsets, shared, rows.adapter_ids)
                x, store = layer(x, factors, past, replace(layout, sliding=sliding), experts)
            else:
                states, histories = _deltanet_caches(store, repeat, shared, rows, x.dtype)
                own = states.swapaxes(0, 1) if width else SlotStates(store.state, repeat, slots)
                x, (states, histories) = layer(x, factors, DeltaNetCache(own, histories), layout, experts)
                write = partial(_write_rows, repeat, slots)
                states = write(store.state, states.swapaxes(0, 1)) if width else states
                store = DeltaNetCache(states, tuple(map(write, store.conv_state, histories)))
            kept.append(store)
        return (x, tuple(kept)), None

    shared = (None,) * len(cache.layers) if prefix is None else prefix.layers
    stacked = tuple(
        zip(model.layers, model.lora_by_layer(lora), shared, model.sliding_by_layer(), strict=True)
    )
    with model.precision():
        start = model.embed(packing.pack(rows.tokens)), cache.layers
        (x, layers), _ = jax.lax.scan(run_period, start, (jnp.arange(model.shape.repeats), stacked))
    last = model.final_norm(x[0, packing.offsets + jnp.maximum(rows.counts - 1, 0)] if width else x[0])
    return SlotCache(layers, cache.last.at[slots].set(last, mode="drop"))


def copy_slots(cache: SlotCache, copies: Array, count: Array) -> SlotCache:
    """The first `count` rows of `copies` are (source, target, start, end). Tokens before `start` agree."""
    chex.assert_shape(copies, (None, 4))

    def copy(leaf: Array, source: Array, target: Array, *page: Array) -> Array:
        sizes = (len(leaf), *[1] * (1 + len(page)), *leaf.shape[2 + len(page) :])
        rest: Any = (*page, *[0] * (leaf.ndim - 2 - len(page)))
        part = jax.lax.optimization_barrier(jax.lax.dynamic_slice(leaf, (0, source, *rest), sizes))
        return jax.lax.dynamic_update_slice(leaf, part, (0, target, *rest))

    def copy_slot(n: Array, cache: SlotCache) -> SlotCache:
        source, target, start, end = copies[n]

        def copy_layer(store: Any) -> Any:
            if not isinstance(store, KeysValues):
                return jax.tree.map(lambda leaf: copy(leaf, source, target), store)
            size = store.keys.shape[4]

            def copy_page(n: Array, store: KeysValues) -> KeysValues:
                return jax.tree.map(lambda leaf: copy(leaf, source, target, start // size + n), store)

            return jax.lax.fori_loop(0, max_over_shards(-(-end // size) - start // size), copy_page, store)

        return SlotCache(tuple(map(copy_layer, cache.layers)), cache.last.at[target].set(cache.last[source]))

    return jax.lax.fori_loop(0, count, copy_slot, cache)


def _deltanet_caches(
    store: DeltaNetCache, repeat: Array, prefix: DeltaNetCache | None, rows: Feed, dtype: Any
) -> DeltaNetCache:
    """Each row's, with the rows first. An empty slot starts from the prefix's."""

    def current(leaf: Array, first: Array | None = None) -> Array:
        fresh = (rows.starts == 0).reshape(-1, *[1] * (leaf.ndim - 2))
        first = 0 if first is None else first if len(first) == 1 else first[rows.adapter_ids]  # type: ignore[assignment]
        return jnp.where(fresh, first, from_stored(leaf[repeat, rows.slots], dtype))  # type: ignore[arg-type]

    firsts = () if prefix is None else (prefix._replace(state=prefix.state.swapaxes(0, 1)),)
    return jax.tree.map(current, store, *firsts)


def _write_rows(repeat: Array, slots: Array, store: Array, rows: Array) -> Array:
    return store.at[repeat, slots].set(to_stored(rows, store.dtype), mode="drop")
