"""Menus of a fixed size over any number of orders: the last entries of a full one open submenus."""

import jax
import jax.numpy as jnp


def entry_bounds(count: jax.Array, size: int, capacity: jax.Array) -> jax.Array:
    """[..., size + 1]: of `count` [...] orders, entry n stands for those from bound n up to the next.

    One entry can lead to `capacity` orders. Up to a quarter of the entries open submenus, or more if the
    orders need that, so that holds and moves stay in the first menu.
    """

    def submenus_of(orders: jax.Array | int) -> jax.Array:
        return -((size - count) // jnp.maximum(orders - 1, 1))

    wanted = jnp.maximum(submenus_of(capacity), jnp.minimum(submenus_of(size), max(1, size // 4)))
    submenus = jnp.where((count > size) & (capacity > 1), jnp.minimum(wanted, size), 0)[..., None]
    direct, entries = jnp.minimum(count[..., None], size - submenus), jnp.arange(size + 1, dtype=jnp.int32)
    behind = (count[..., None] - direct) * jnp.clip(entries - direct, 0, submenus)
    return jnp.minimum(entries, direct) + behind // jnp.maximum(submenus, 1)
