"""A preallocated KV cache for continuous batching: one slot per sequence, after a shared prefix.

A forward pass takes a few tokens from some slots. They are packed for the projections, so padding costs
work only in attention and the DeltaNet. If the cache is donated, `feed` and `copy_slots` write in place.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from tribes_models.attention import KeysValues, SlotKeysValues, slot_block
from tribes_models.decoder import Cache, LanguageModel
from tribes_models.deltanet import DeltaNetCache
from tribes_models.kernels import XLA, Kernels
from tribes_models.layout import BatchLayout, Packing
from tribes_models.loops import max_over_shards
from tribes_models.lora import Lora
from tribes_models.parameters import MODEL_AXIS
from tribes_models.shape import ATTENTION, Shape


class SlotCache(NamedTuple):
    """For each layer of the period, arrays that start with [repeats, slots].

    Keys and values end with [kv heads, capacity, head dim], and a recurrent state with [heads, dim, dim].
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


def slot_length(tokens: int, kernels: Kernels) -> int:
    """A slot's capacity: `tokens`, rounded up to the blocks that attention reads."""
    block = min(kernels.attention_block, 1 << (tokens - 1).bit_length())
    return -(-tokens // block) * block


def empty_cache(shape: Shape, dtype: Any, slots: int, tokens: int, kernels: Kernels = XLA) -> SlotCache:
    """With room in each slot for `tokens` tokens after the prefix."""
    lead = shape.repeats, slots

    def layer(kind: str) -> Any:
        if kind == ATTENTION:
            size = (*lead, shape.kv_heads, slot_length(tokens, kernels), shape.head_dim)
            return KeysValues(jnp.zeros(size, dtype), jnp.zeros(size, dtype))
        heads, key_dim, value_dim = shape.delta_value_heads, shape.delta_key_dim, shape.delta_value_dim
        widths = [shape.delta_key_heads * key_dim] * 2 + [heads * value_dim]
        history = tuple(jnp.zeros((*lead, shape.conv_width - 1, width), dtype) for width in widths)
        return DeltaNetCache(jnp.zeros((*lead, heads, key_dim, value_dim), jnp.float32), history)

    layers = tuple(map(layer, shape.layer_types[: shape.period]))
    return SlotCache(layers, jnp.zeros((slots, shape.hidden), dtype))


def cache_partition(shape: Shape, slot_axis: str, model_devices: int) -> SlotCache:
    """A `PartitionSpec` for each leaf: slots over `slot_axis`, and heads as the weights are sharded."""

    def by_head(heads: int) -> PartitionSpec:
        split = model_devices > 1 and heads % model_devices == 0
        return PartitionSpec(None, slot_axis, MODEL_AXIS) if split else PartitionSpec(None, slot_axis)

    attention = KeysValues(*[by_head(shape.kv_heads)] * 2)  # type: ignore[arg-type]
    deltanet = DeltaNetCache(by_head(shape.delta_value_heads), (PartitionSpec(None, slot_axis),) * 3)  # type: ignore[arg-type]
    layers = tuple(attention if t == ATTENTION else deltanet for t in shape.layer_types[: shape.period])
    return SlotCache(layers, PartitionSpec(slot_axis))  # type: ignore[arg-type]


def feed(
    model: LanguageModel, lora: Lora | None, prefix: Cache | None, cache: SlotCache, rows: Feed, width: int
) -> SlotCache:
    """Prefill or decode `rows`, of at most `width` tokens in all. `prefix` has one row for each adapter."""
    chex.assert_shape([rows.counts, rows.slots, rows.starts, rows.adapter_ids], rows.tokens.shape[:-1])
    slots = jnp.where(rows.counts > 0, rows.slots, len(cache.last))  # writes past the end are dropped
    packing = Packing.of(rows.counts, rows.tokens.shape[1], width)
    offsets = rows.starts[:, None] + jnp.arange(rows.tokens.shape[1])
    positions = packing.pack(offsets) + (0 if prefix is None else prefix.length)
    layout = BatchLayout(positions, rows.counts, None, None, True, packing)
    lora = model.adapter if lora is None else lora
    rank_mask = None if lora is None else lora.for_tokens(rows.adapter_ids[packing.rows]).rank_mask
    filled = max_over_shards(jnp.where(rows.counts > 0, rows.starts + rows.counts, 0).max())
    earliest = None
    if model.shape.window:
        earliest = -max_over_shards(-jnp.where(rows.counts > 0, rows.starts, filled).min())

    def run_period(carry: tuple[Array, tuple], period: tuple) -> tuple[tuple[Array, tuple], None]:
        (x, stores), (repeat, layers), kept = carry, period, []
        for index, (store, (layer, factors, shared, sliding)) in enumerate(zip(stores, layers, strict=True)):
            if rank_mask is not None:
                factors = {path: {**factor, "rank_mask": rank_mask} for path, factor in factors.items()}
            experts = (model.experts[str(index)], repeat) if model.shape.is_sparse(index) else ()
            if isinstance(store, KeysValues):
                past = SlotKeysValues(
                    store, repeat, slots, offsets, filled, shared, rows.adapter_ids, earliest
                )
                x, store = layer(x, factors, past, replace(layout, sliding=sliding), experts)
            else:
                x, new = layer(x, factors, _deltanet_caches(store, repeat, shared, rows), layout, experts)
                new = _swap_heads_and_rows(new)
                store = jax.tree.map(lambda old, y: old.at[repeat, slots].set(y, mode="drop"), store, new)
            kept.append(store)
        return (x, tuple(kept)), None

    shared = (None,) * len(cache.layers) if prefix is None else prefix.layers
    stacked = tuple(
        zip(model.layers, model.lora_by_layer(lora), shared, model.sliding_by_layer(), strict=True)
    )
    with model.precision():
        start = model.embed(packing.pack(rows.tokens)), cache.layers
        (x, layers), _ = jax.lax.scan(run_period, start, (jnp.arange(model.shape.repeats), stacked))
    last = model.norm(x[0, packing.offsets + jnp.maximum(rows.counts - 1, 0)])
    return SlotCache(layers, cache.last.at[slots].set(last, mode="drop"))


def copy_slots(cache: SlotCache, copies: Array, count: Array, kernels: Kernels = XLA) -> SlotCache:
    """The first `count` rows of `copies` are (source, target, start, end). Tokens before `start` agree."""

    chex.assert_shape(copies, (None, 4))

    def copy(leaf: Array, source: Array, target: Array, at: Any = 0, size: int = 0) -> Array:
        sizes = (len(leaf), 1, leaf.shape[2], size or leaf.shape[3], *leaf.shape[4:])
        rest = (0, at) + (0,) * (leaf.ndim - 4)
        part = jax.lax.optimization_barrier(jax.lax.dynamic_slice(leaf, (0, source, *rest), sizes))
        return jax.lax.dynamic_update_slice(leaf, part, (0, target, *rest))

    def copy_slot(n: Array, cache: SlotCache) -> SlotCache:
        source, target, first, end = copies[n]

        def copy_layer(store: Any) -> Any:
            if not isinstance(store, KeysValues):
                return jax.tree.map(lambda leaf: copy(leaf, source, target), store)
            size = slot_block(kernels, store.keys.shape[3])

            def copy_block(block: Array, store: KeysValues) -> KeysValues:
                start = first // size * size + block * size
                return jax.tree.map(lambda leaf: copy(leaf, source, target, start, size), store)

            return jax.lax.fori_loop(0, max_over_shards(-(-end // size) - first // size), copy_block, store)

        return SlotCache(tuple(map(copy_layer, cache.layers)), cache.last.at[target].set(cache.last[source]))

    return jax.lax.fori_loop(0, count, copy_slot, cache)


def _deltanet_caches(
    store: DeltaNetCache, repeat: Array, prefix: DeltaNetCache | None, rows: Feed
) -> DeltaNetCache:
    def current(leaf: Array, first: Array | None = None) -> Array:
        fresh = (rows.starts == 0).reshape(-1, *[1] * (leaf.ndim - 2))
        first = 0 if first is None else first if len(first) == 1 else first[rows.adapter_ids]  # type: ignore[assignment]
        return jnp.where(fresh, first, leaf[repeat, rows.slots])  # type: ignore[arg-type]

    firsts = () if prefix is None else (_swap_heads_and_rows(prefix),)
    return _swap_heads_and_rows(jax.tree.map(current, store, *firsts))


def _swap_heads_and_rows(deltanet: DeltaNetCache) -> DeltaNetCache:
    return deltanet._replace(state=deltanet.state.swapaxes(0, 1))
