"""Grouped-query attention with RoPE, and optionally a sliding window, q/k norms and an output gate."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from tribes_models.kernels import Kernels
from tribes_models.kernels.blockwise import MASKED_SCORE, Visibility, blockwise_attention
from tribes_models.kernels.paged import Pages, decode_attention, paged_attention, to_stored
from tribes_models.kernels.products import per_row_product
from tribes_models.layers import LayerLora, Linear, RmsNorm, project_each
from tribes_models.layout import BatchLayout, append_tokens, tree_mask
from tribes_models.parameters import Scope
from tribes_models.rope import frequencies
from tribes_models.shape import Shape

SHORTEST_FUSED_ROW = 257  # in a shorter row, attention is cheap next to the projections
LONGEST_FUSED_TREE = 2**15  # its mask is whole in memory: 2 GiB at this length
_UNLIMITED = 2**30  # the window of a global layer that is scanned with sliding ones

Window = int | Array | None  # how many tokens a query sees, itself included; None for all


class KeysValues(NamedTuple):
    keys: Array  # [1 or batch, length, kv heads, head dim]
    values: Array


class SlotKeysValues(NamedTuple):
    """What the rows of one forward pass continue, in a slot cache."""

    pages: Pages
    offsets: Array  # [rows, length] each token's index in its slot
    prefix: KeysValues | None  # the shared prefix, with a row for each adapter
    adapter_ids: Array  # [rows]


class Attention(nnx.Module):
    def __init__(self, scope: Scope, shape: Shape) -> None:
        self.shape, self.kernels = shape, scope.kernels
        hidden, heads, kv_heads, dim = shape.hidden, shape.heads, shape.kv_heads, shape.head_dim
        queries = heads * dim * (2 if shape.gated_attention else 1)
        self.sliding = any(layer in shape.sliding_layers for layer in scope.layers or ())
        linear = partial(Linear, bias=shape.qkv_bias)
        self.q_proj = linear(scope / "q_proj", hidden, queries, split=(0, heads))
        self.k_proj = linear(scope / "k_proj", hidden, kv_heads * dim, split=(0, kv_heads))
        self.v_proj = linear(scope / "v_proj", hidden, kv_heads * dim, split=(0, kv_heads))
        self.o_proj = Linear(scope / "o_proj", heads * dim, hidden, split=(1, heads))
        if shape.qk_norm:
            self.q_norm = RmsNorm(scope / "q_norm", dim, shape)
            self.k_norm = RmsNorm(scope / "k_norm", dim, shape)

    def __call__(
        self, x: Array, lora: LayerLora, past: KeysValues | SlotKeysValues | None, layout: BatchLayout
    ) -> tuple[Array, KeysValues | None]:
        shape, (batch, length, _) = self.shape, x.shape
        if layout.read_at is None:
            q, k, v = project_each([self.q_proj, self.k_proj, self.v_proj], x, lora)
        else:
            q, (k, v) = self.q_proj(layout.read(x), lora), project_each([self.k_proj, self.v_proj], x, lora)
        reads = q.shape[1]
        q = q.reshape(batch, reads, shape.heads, -1)
        q, gate = q[..., : shape.head_dim], q[..., shape.head_dim :]
        k, v = (part.reshape(batch, length, shape.kv_heads, -1) for part in (k, v))
        if shape.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if shape.query_scalar not in (0, shape.head_dim):  # every kernel divides by sqrt(head_dim)
            q = (q.astype(jnp.float32) * (shape.head_dim / shape.query_scalar) ** 0.5).astype(q.dtype)
        sliding = self.sliding if layout.sliding is None else layout.sliding
        q = rotate(q, layout.read(layout.positions), shape, sliding)
        new = KeysValues(rotate(k, layout.positions, shape, sliding), v)

        window: Window = shape.window if self.sliding else None
        if layout.sliding is not None:
            window = jnp.where(layout.sliding, shape.window, _UNLIMITED)
        if isinstance(past, SlotKeysValues):
            output, cache = attend_in_slots(self.kernels, q, new, past, layout, window)
        else:
            if length + (0 if past is None else past.keys.shape[1]) <= shape.window:
                window = None  # it hides nothing, so a fused kernel can serve
            output, cache = attend_in_rows(self.kernels, q, new, past, layout, window), extend(past, new)
        if shape.gated_attention:
            output = output * jax.nn.sigmoid(gate)
        return self.o_proj(output.reshape(batch, reads, -1), lora), cache if layout.keep_cache else None


def rotate(x: Array, positions: Array, shape: Shape, sliding: bool | Array) -> Array:
    """Rotary embedding of [batch, length, heads, head dim], pairing dimension i with i + rotary_dim / 2."""
    half = shape.rotary_dim // 2
    if isinstance(sliding, bool):
        speeds, factor = frequencies(shape, sliding)
    else:
        speeds, factor = jax.tree.map(
            partial(jnp.where, sliding), frequencies(shape, True), frequencies(shape)
        )
    angles = positions[:, :, None, None].astype(jnp.float32) * speeds

    def wave(function: Callable) -> Array:
        values = function(angles)
        return (values if shape.rope_attention_factor == 1 else values * factor).astype(x.dtype)

    cos, sin = wave(jnp.cos), wave(jnp.sin)
    if shape.rotary_dim == shape.head_dim:
        # Equivalent, in a form that a CPU vectorises. The barrier stops XLA from recomputing the angles.
        cos, sin = jax.lax.optimization_barrier((jnp.stack([cos, cos], -2), jnp.stack([-sin, sin], -2)))
        halves = x.reshape(*x.shape[:-1], 2, half)
        return (halves * cos + jnp.flip(halves, -2) * sin).reshape(x.shape)
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def attend_in_rows(
    kernels: Kernels,
    q: Array,
    new: KeysValues,
    past: KeysValues | None,
    layout: BatchLayout,
    window: Window = None,
) -> Array:
    """Chooses plain, fused or blockwise attention, so that a long row's scores are never all in memory."""
    length, tree = new.keys.shape[1], layout.tree
    causal = layout.read_at is None and layout.cache_mask is None and window is None
    suits = causal and length >= SHORTEST_FUSED_ROW and (tree is None or length <= LONGEST_FUSED_TREE)
    fused = kernels.fused_for("attention") if suits else None
    # Fused and blockwise attention copy a shared cache for each row, which pays only for long rows.
    if q.shape[1] <= kernels.longest_plain_row and not (fused and past is None):
        return attend(q, new, past, layout, window)
    keys, values = extend(past, new)
    total, cached = keys.shape[1], keys.shape[1] - length
    real = jnp.ones((1, cached), bool) if layout.cache_mask is None else layout.cache_mask
    ends = _join(real * total, jnp.full((1, length), total) if tree is None else cached + tree.ends)
    if fused:  # its causal mask starts at the first key, so the cached tokens get queries too
        padded = jnp.pad(q, [(0, 0), (cached, 0), (0, 0), (0, 0)])
        return fused(padded, keys, values, None if tree is None else ends)[:, cached:]
    if layout.read_at is not None:  # scatter the queries back to their positions
        every = jnp.zeros((len(q), length, *q.shape[2:]), q.dtype)
        q = every.at[jnp.arange(len(q))[:, None], layout.read_at].set(q)
    positions = None if window is None else _join(jnp.cumsum(real, axis=1) - 1, layout.positions)
    visibility = Visibility(ends, positions, window)
    return layout.read(blockwise_attention(q, keys, values, visibility, kernels.attention_block))


def _join(cached: Array, new: Array) -> Array:
    """Either may have one row for all."""
    return append_tokens(cached, jnp.broadcast_to(new, (max(len(cached), len(new)), new.shape[1])))


def attend(
    q: Array, new: KeysValues, past: KeysValues | None, layout: BatchLayout, window: Window = None
) -> Array:
    """One softmax over new and cached keys, scored separately so that a shared cache is not copied."""
    batch, reads, heads, dim = q.shape
    length, kv_heads = new.keys.shape[1:3]
    group = heads // kv_heads
    q = _group_by_kv_head(q, kv_heads)
    index = jnp.arange(length)
    queries_at = jnp.repeat(index[None] if layout.read_at is None else layout.read_at, group, axis=1)
    causal = (
        queries_at[:, :, None] >= index if layout.tree is None else tree_mask(queries_at, layout.tree.ends)
    )
    parts: list[tuple[KeysValues, Array | None]] = [(new, causal)]
    if past is not None:
        parts.append((past, None if layout.cache_mask is None else layout.cache_mask[:, None]))
    if window is not None:
        # By position and not by index: a tree has other branches in between, and a cache has gaps.
        oldest = jnp.repeat(layout.read(layout.positions), group, axis=1)[..., None] - window + 1
        parts[0] = new, causal & (layout.positions[:, None] >= oldest)
        if past is not None:
            real = jnp.ones((1, past.keys.shape[1]), bool) if layout.cache_mask is None else layout.cache_mask
            parts[1] = past, real[:, None] & (jnp.cumsum(real, axis=1)[:, None] - 1 >= oldest)

    scores = []  # each [kv heads, batch, reads x group, keys]
    for (keys, _), visible in parts:
        score = per_row_product(q, keys.transpose(2, 0, 3, 1)) * dim**-0.5
        scores.append(score if visible is None else jnp.where(visible, score, MASKED_SCORE))
    peak = reduce(jnp.maximum, (jax.lax.stop_gradient(score).max(axis=-1, keepdims=True) for score in scores))
    weights = [jnp.exp(score - peak) for score in scores]
    output = sum(
        per_row_product(weight.astype(q.dtype), values.transpose(2, 0, 1, 3))
        for weight, ((_, values), _) in zip(weights, parts, strict=True)
    ) / sum(weight.sum(axis=-1, keepdims=True) for weight in weights)
    output = jnp.asarray(output, q.dtype).reshape(kv_heads, batch, reads, -1)
    return jnp.moveaxis(output, 0, 2).reshape(batch, reads, heads, dim)


def _group_by_kv_head(q: Array, kv_heads: int) -> Array:
    """-> [kv heads, batch, length x group, dim], a layout in which no matmul needs a transpose."""
    batch, length, _, dim = q.shape
    return jnp.moveaxis(q.reshape(batch, length, kv_heads, -1), 2, 0).reshape(kv_heads, batch, -1, dim)


def attend_in_slots(
    kernels: Kernels, q: Array, new: KeysValues, past: SlotKeysValues, layout: BatchLayout, window: Window
) -> tuple[Array, KeysValues]:
    """Write the packed keys and values into their slots, then attend to the slots and to the prefix."""
    assert layout.packing is not None
    pages, (rows, length), heads = past.pages, past.offsets.shape, q.shape[2]
    _, count, _, kv_heads, size, dim = pages.keys.shape
    # Writes past the end are dropped.
    slots = jnp.where(layout.packing.valid, pages.slots[layout.packing.rows], count)
    page, place = jnp.divmod(layout.pack(past.offsets).T, size)
    where = pages.repeat, slots[:, None], page, jnp.arange(kv_heads), place
    store = KeysValues(
        *(
            old.at[where].set(to_stored(x[0], old.dtype), mode="drop")
            for old, x in zip(pages[:2], new, strict=True)
        )
    )
    pages = pages._replace(keys=store.keys, values=store.values)

    q = _group_by_kv_head(layout.unpack(q), kv_heads)
    newest = jnp.repeat(past.offsets, heads // kv_heads, axis=1)
    oldest = None if window is None else newest - window + 1
    if length == 1:
        softmax = decode_attention(kernels, q.swapaxes(0, 1), pages, None if oldest is None else oldest[:, 0])
    else:
        softmax = paged_attention(q.swapaxes(0, 1), pages, newest, oldest)
    softmax = jax.tree.map(lambda x: x.swapaxes(0, 1), softmax)
    if past.prefix is not None:
        keys, values = (x if len(x) == 1 else x[past.adapter_ids] for x in past.prefix)
        scores = per_row_product(q, keys.transpose(2, 0, 3, 1)) * dim**-0.5
        if oldest is not None:
            scores = jnp.where(np.arange(-keys.shape[1], 0) >= oldest[..., None], scores, MASKED_SCORE)
        softmax = softmax.add(scores, values.transpose(2, 0, 1, 3), per_row_product)
    output = softmax.numerator / jnp.maximum(softmax.denominator, 1)  # only an unused row's is less
    output = output.astype(q.dtype).reshape(kv_heads, rows, length, -1)
    return layout.pack(jnp.moveaxis(output, 0, 2)).reshape(1, -1, heads, dim), store


def extend(past: KeysValues | None, new: KeysValues) -> KeysValues:
    return new if past is None else jax.tree.map(append_tokens, past, new)
