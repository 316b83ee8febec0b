"""The gated delta rule in chunks, in float32.

For each token the state S [key dim, value dim] decays by exp(g), is corrected by
k (beta (v - S'k))', and is then read with q. Within a chunk all the corrections come
from one triangular system, so no state is ever formed for a single token.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tribes_models.span import per_row_product

CHUNK = 64
LONGEST_SINGLE_CHUNK = 256
LARGEST_DIRECT_INVERSE = 20


def delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    state: jax.Array | None,
    keep_state: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """q, k, v: [heads, batch, length, dim]; g, beta: [heads, batch, length].

    `state` is [heads, 1 or batch, key dim, value dim]. Returns outputs like `v`, and the last state.
    """
    heads, batch, length, key_dim = k.shape
    # A second chunk would need a state for each row, where short rows can all read one.
    shared = state is not None and state.shape[1] == 1 and not keep_state
    if length <= (LONGEST_SINGLE_CHUNK if shared else CHUNK):
        return _chunk(q, k, v, g, beta, state, keep_state)

    chunks = -(-length // CHUNK)
    size = -(-length // chunks)

    def cut(x: jax.Array) -> jax.Array:  # padding has g = beta = 0, which leaves the state alone
        x = jnp.pad(x, [(0, 0), (0, 0), (0, chunks * size - length)] + [(0, 0)] * (x.ndim - 3))
        return jnp.moveaxis(x.reshape(heads, batch, chunks, size, *x.shape[3:]), 2, 0)

    def advance(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array | None, jax.Array]:
        q, k, v, g, beta = chunk
        output, next_state = _chunk(q, k, v, g, beta, state, True)
        return next_state, output

    start = jnp.broadcast_to(jnp.float32(0) if state is None else state, (heads, batch, key_dim, v.shape[-1]))
    last, outputs = jax.lax.scan(advance, start, tuple(map(cut, (q, k, v, g, beta))))  # type: ignore[arg-type]
    outputs = jnp.moveaxis(outputs, 0, 2).reshape(heads, batch, chunks * size, -1)
    return outputs[:, :, :length], last if keep_state else None


def _chunk(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    state: jax.Array | None,
    keep_state: bool,
) -> tuple[jax.Array, jax.Array | None]:
    length = k.shape[2]
    causal = np.tri(length, dtype=bool)
    log_kept = jnp.cumsum(g, axis=-1)
    # Masked before exp: above the diagonal the difference overflows, and would poison the gradient.
    decay = jnp.exp(jnp.where(causal, log_kept[..., :, None] - log_kept[..., None, :], -jnp.inf))
    kept = jnp.exp(log_kept)[..., None]

    if state is not None:
        v = v - kept * per_row_product(k, state)
    overlap = jnp.einsum("hbid,hbjd->hbij", k, k) * decay * beta[..., None]
    corrections = solve_unit_lower(
        jnp.where(np.tri(length, k=-1, dtype=bool), overlap, 0), beta[..., None] * v
    )
    output = (jnp.einsum("hbid,hbjd->hbij", q, k) * decay) @ corrections
    if state is not None:
        output += kept * per_row_product(q, state)
    if not keep_state:
        return output, None
    written = jnp.einsum("hbtk,hbtv->hbkv", k * decay[..., -1, :, None], corrections)
    return output, written if state is None else written + kept[:, :, -1:] * state


@jax.custom_jvp
def solve_unit_lower(lower: jax.Array, right: jax.Array) -> jax.Array:
    """x with (I + lower) x = right, for a strictly lower-triangular `lower`."""
    return _inverse(lower) @ right


@solve_unit_lower.defjvp
def _solve_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(primals[0])
    solution = inverse @ primals[1]
    return solution, inverse @ (tangents[1] - tangents[0] @ solution)


def _inverse(lower: jax.Array) -> jax.Array:
    """(I + lower)^-1 by block substitution, halving until the blocks are small.

    Repeated squaring would be shorter, but loses all accuracy when keys repeat.
    """
    size = lower.shape[-1]
    if size <= LARGEST_DIRECT_INVERSE:
        return _eliminate(lower)
    half = -(-size // 2)
    lower = jnp.pad(lower, [(0, 0)] * (lower.ndim - 2) + [(0, size % 2)] * 2)
    # Stacked behind the heads, which may be split over devices and so must stay the first axis.
    halves = jnp.stack([lower[..., :half, :half], lower[..., half:, half:]], axis=-3)
    top, bottom = jnp.unstack(_inverse(halves), axis=-3)
    corner = -bottom @ lower[..., half:, :half] @ top
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])[..., :size, :size]


def _eliminate(lower: jax.Array) -> jax.Array:
    """(I + lower)^-1 a column at a time. The matrices are small and many, so they go on the fastest axis."""
    size = lower.shape[-1]
    columns = lower.reshape(-1, size, size).T  # [column, row, matrices]

    def eliminate_column(n: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - columns[n][:, None] * inverse[n]

    identity = jnp.broadcast_to(jnp.eye(size)[..., None], columns.shape)
    return jnp.moveaxis(jax.lax.fori_loop(0, size - 1, eliminate_column, identity), -1, 0).reshape(
        lower.shape
    )
