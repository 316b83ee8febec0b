"""The gated delta rule, in its chunkwise-parallel form.

For each token the state S [key dim, value dim] decays by exp(g), is corrected by
k (beta (v - S'k))', and is then read with q. Within a chunk all the corrections come
from one triangular system, so no state is ever formed for a single token. A token's correction depends on
its ancestors alone, so the same system with another mask serves a prefix tree.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tribes_models.kernels import Kernels
from tribes_models.kernels.products import per_row_product
from tribes_models.layout import Tree, tree_mask

CHUNK = 64
SHORTEST_TREE_CHUNK = 16
LONGEST_SINGLE_CHUNK = 256
SHORTEST_FUSED_ROW = 48
LARGEST_DIRECT_INVERSE = 20
NORM_EPS = 1e-6


class DeltaInputs(NamedTuple):
    q: Array  # [batch, length, heads, dim]; q and k are L2-normalised here
    k: Array
    v: Array
    g: Array  # [batch, length, heads] float32: the log of each token's decay
    log_beta: Array


def delta_rule(
    kernels: Kernels,
    tokens: DeltaInputs,
    state: Array | None,
    keep_state: bool,
    lengths: Array | None = None,
    ends: Array | None = None,
) -> tuple[Array, Array | None]:
    """Outputs like `v`, and the state after each row's `lengths` tokens. `ends` is that of a `Tree`.

    `state` is [heads, 1 or batch, key dim, value dim], in float32.
    """
    batch, length, heads, _ = tokens.k.shape
    valid = None if lengths is None else jnp.arange(length) < lengths[:, None]
    chunk = _chunk_function(kernels, length)
    # Within one chunk all rows can share the initial state. A second chunk would need one for each row.
    shared = state is not None and state.shape[1] == 1 and not keep_state
    longest, size = LONGEST_SINGLE_CHUNK if shared else CHUNK, CHUNK
    if chunk is not _plain_chunk:
        longest = size = LONGEST_SINGLE_CHUNK
    if length <= longest or ends is not None:
        return chunk(tokens, valid, state, keep_state, ends)

    chunks = -(-length // size)
    size = -(-length // chunks)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, chunks * size - length)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(batch, chunks, size, *x.shape[2:]), 1, 0)

    def advance(state: Array, inputs: tuple[DeltaInputs, Array]) -> tuple[Array, Array]:
        return chunk(*inputs, state, True, None)[::-1]

    valid = jnp.ones((batch, length), bool) if valid is None else valid
    last, outputs = jax.lax.scan(advance, _for_each_row(state, tokens), jax.tree.map(cut, (tokens, valid)))
    outputs = jnp.moveaxis(outputs, 0, 1).reshape(batch, chunks * size, heads, -1)
    return outputs[:, :length], last if keep_state else None


def tree_chunk(kernels: Kernels, length: int) -> int:
    """`Tree.chunk` for rows of this length. Smaller chunks need less padding, but run one after another."""
    longest = LONGEST_SINGLE_CHUNK if kernels.fused_for("delta_rule") else CHUNK
    return math.gcd(length, min(max(1 << (length // 16).bit_length() >> 1, SHORTEST_TREE_CHUNK), longest))


def delta_rule_by_chunks(kernels: Kernels, tokens: DeltaInputs, state: Array | None, tree: Tree) -> Array:
    """For a tree with a `chunk`. Each chunk continues the one before, the last fork, or `state`."""
    batch, size = len(tokens.k), tree.chunk
    chunk, initial = _chunk_function(kernels, size), _for_each_row(state, tokens)

    depths, ends = tree.depths[:, ::size], tree.ends[:, ::size]  # [batch, chunks]
    follows = depths == jnp.roll(depths, 1, axis=1) + size
    has_sibling = follows & (ends < jnp.roll(ends, 1, axis=1))
    flags = [flag.T[..., None, None] for flag in (depths == 0, follows, has_sibling)]

    # Running a chunk again costs less than stacking its residuals.
    @partial(jax.checkpoint, prevent_cse=False)
    def advance(states: tuple[Array, Array], inputs: tuple) -> tuple[tuple[Array, Array], Array]:
        (previous, fork), (own, is_root, follows, has_sibling) = states, inputs
        start = jnp.where(is_root, initial, jnp.where(follows, previous, fork))
        output, last = chunk(own, None, start, True, None)
        return (last, jnp.where(has_sibling, previous, fork)), output

    chunks = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(batch, -1, size, *x.shape[2:]), 1, 0), tokens)
    _, outputs = jax.lax.scan(advance, (initial, initial), (chunks, *flags))
    return jnp.moveaxis(outputs, 0, 1).reshape(tokens.v.shape)


def _chunk_function(kernels: Kernels, length: int) -> Any:
    fused = kernels.fused_for("delta_rule") if length >= SHORTEST_FUSED_ROW else None
    return partial(_fused_chunk, fused) if fused else _plain_chunk


def _for_each_row(state: Array | None, tokens: DeltaInputs) -> Array:
    batch, _, heads, key_dim = tokens.k.shape
    shape = heads, batch, key_dim, tokens.v.shape[-1]
    return jnp.zeros(shape, jnp.float32) if state is None else jnp.broadcast_to(state, shape)


def _plain_chunk(
    tokens: DeltaInputs, valid: Array | None, state: Array | None, keep_state: bool, ends: Array | None
) -> tuple[Array, Array | None]:
    """In float32."""
    q, k, v = (jnp.moveaxis(x.astype(jnp.float32), 2, 0) for x in tokens[:3])  # [heads, batch, length, dim]
    length, key_dim = k.shape[2:]
    q = q * (jax.lax.rsqrt(squared_norm(q)) * key_dim**-0.5)[..., None]
    k = k * jax.lax.rsqrt(squared_norm(k))[..., None]
    log_decay = jnp.moveaxis(_cumulative_decay(tokens.g, valid, ends), 2, 0)
    beta = jnp.moveaxis(jnp.exp(tokens.log_beta), 2, 0)[..., None]
    visible = np.tri(length, dtype=bool) if ends is None else tree_mask(jnp.arange(length)[None], ends)
    # Masked before exp: elsewhere the difference overflows, and makes the gradient NaN.
    decay = jnp.exp(jnp.where(visible, log_decay[..., :, None] - log_decay[..., None, :], -jnp.inf))
    state_decay = jnp.exp(log_decay)[..., None]

    if state is not None:
        v = v - state_decay * per_row_product(k, state)
    overlap = jnp.einsum("hbid,hbjd->hbij", k, k) * decay * beta
    corrections = solve_unit_lower(jnp.where(np.tri(length, k=-1, dtype=bool), overlap, 0), beta * v)
    output = (jnp.einsum("hbid,hbjd->hbij", q, k) * decay) @ corrections
    if state is not None:
        output += state_decay * per_row_product(q, state)
    output = jnp.moveaxis(output, 0, 2)
    return output, _last_state(k, corrections, log_decay, valid, state) if keep_state else None


def _fused_chunk(
    kernel: Any,
    tokens: DeltaInputs,
    valid: Array | None,
    state: Array | None,
    keep_state: bool,
    ends: Array | None,
) -> tuple[Array, Array | None]:
    """Matmuls take operands of the model's dtype, and accumulate in float32."""
    q, k, v, g, log_beta = tokens
    batch, length, heads, key_dim = k.shape
    log_decay = _cumulative_decay(g, valid, ends)
    # The norms of q and k are folded into the decay, as scalars for each token, so neither is copied.
    q_scale, k_scale = -0.5 * jnp.log(squared_norm(q) * key_dim), -0.5 * jnp.log(squared_norm(k))
    scalars = [log_decay + q_scale, log_decay + k_scale + log_beta, log_decay - k_scale, jnp.exp(log_beta)]
    start = jnp.zeros((heads, 1, key_dim, v.shape[-1])) if state is None else state
    ends = jnp.full((batch, length), length) if ends is None else ends
    output, corrections = kernel(q, k, v, jnp.stack(scalars), start, ends)
    if not keep_state:
        return output, None
    k = k * jnp.exp(k_scale)[..., None]
    k, corrections, log_decay = (jnp.moveaxis(x, 2, 0) for x in (k, corrections, log_decay))
    return output, _last_state(k, corrections, log_decay, valid, state)


def squared_norm(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32)).sum(axis=-1) + NORM_EPS


def _cumulative_decay(g: Array, valid: Array | None, ends: Array | None) -> Array:
    """[batch, length, heads]: the log of the decay from the chunk's start to each token."""
    g = g if valid is None else g * valid[..., None]
    if ends is None:
        return jnp.cumsum(g, axis=1)
    return jnp.matmul(tree_mask(jnp.arange(g.shape[1])[None], ends).astype(g.dtype), g, precision="highest")


def _last_state(
    k: Array, corrections: Array, log_decay: Array, valid: Array | None, state: Array | None
) -> Array:
    """Arguments lead with [heads, batch, length]. Padding neither decays the state nor writes to it."""
    left = jnp.exp(log_decay[..., -1:] - log_decay) * (1 if valid is None else valid)
    k = (k * left[..., None]).astype(corrections.dtype)
    written = jnp.einsum("hbtk,hbtv->hbkv", k, corrections, preferred_element_type=jnp.float32)
    return written if state is None else written + jnp.exp(log_decay[..., -1:, None]) * state


@jax.custom_jvp
def solve_unit_lower(lower: Array, right: Array) -> Array:
    """x with (I + lower) x = right, for a strictly lower-triangular `lower`."""
    return _inverse(lower) @ right


@solve_unit_lower.defjvp
def _solve_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    inverse = _inverse(primals[0])
    solution = inverse @ primals[1]
    return solution, inverse @ (tangents[1] - tangents[0] @ solution)


def _inverse(lower: Array) -> Array:
    """(I + lower)^-1 by block substitution, halving until the blocks are small.

    Repeated squaring would be shorter, but loses all accuracy when keys repeat.
    """
    size = lower.shape[-1]
    if size <= LARGEST_DIRECT_INVERSE:
        return _eliminate(lower)
    half = -(-size // 2)
    lower = jnp.pad(lower, [(0, 0)] * (lower.ndim - 2) + [(0, size % 2)] * 2)
    # Stacked behind the heads, which may be sharded and so must stay the first axis.
    halves = jnp.stack([lower[..., :half, :half], lower[..., half:, half:]], axis=-3)
    top, bottom = jnp.unstack(_inverse(halves), axis=-3)
    corner = -bottom @ lower[..., half:, :half] @ top
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])[..., :size, :size]


def _eliminate(lower: Array) -> Array:
    """(I + lower)^-1 a column at a time. The matrices are small and many, so they go on the fastest axis."""
    size = lower.shape[-1]
    columns = lower.reshape(-1, size, size).T  # [column, row, matrices]

    def eliminate_column(n: Array, inverse: Array) -> Array:
        return inverse - columns[n][:, None] * inverse[n]

    identity = jnp.broadcast_to(jnp.eye(size)[..., None], columns.shape)
    inverse = jax.lax.fori_loop(0, size - 1, eliminate_column, identity)
    return jnp.moveaxis(inverse, -1, 0).reshape(lower.shape)
