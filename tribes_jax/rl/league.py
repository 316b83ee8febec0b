"""The league: a pool of earlier weights in the training state, and the draw of an update's opponents."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from tribes_jax.agents.banks import Bank
from tribes_jax.rl.team_settings import LeagueSettings

EMPTY = -1
_KEY_TAG = 2**31 - 1  # no update has this number, so the league's draws are independent of the episodes'


class League(NamedTuple):
    banks: Bank  # leaves lead with [snapshots, teams]
    updates: jax.Array  # [snapshots] int32: after which update each was taken, or EMPTY


def new_league(banks: Bank, size: int) -> League | None:
    """A pool with only `banks` in it."""
    if not size:
        return None
    pool = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape), leaf.dtype).at[0].set(leaf), banks)
    return League(pool, jnp.full(size, EMPTY, jnp.int32).at[0].set(0))


def with_snapshot(league: League | None, banks: Bank, update: jax.Array, every: int) -> League | None:
    """If a snapshot is due after `update`, it replaces the oldest."""
    if league is None:
        return None
    oldest, due = league.updates.argmin(), update % every == 0
    return jax.tree.map(
        lambda pool, new: pool.at[oldest].set(jnp.where(due, new, pool[oldest])),
        league,
        League(banks, update),
    )


def draw_opponents(
    league: League, key: jax.Array, update: jax.Array, groups: int, seats: int, settings: LeagueSettings
) -> tuple[Bank, jax.Array]:
    """One snapshot for each team, drawn uniformly; and [groups, seats] bool, the seats that they play.

    With one snapshot of a team in each update, the sampler holds twice the adapters for a pool of any size.
    """
    run_key = jax.random.fold_in(jax.random.wrap_key_data(key), _KEY_TAG)
    snapshot_key, seat_key = jax.random.split(jax.random.fold_in(run_key, update))
    teams = jax.tree.leaves(league.banks)[0].shape[1]
    filled = (league.updates != EMPTY).sum()  # the pool fills in order
    chosen = jax.random.randint(snapshot_key, (teams,), 0, filled)
    # The seat that always learns rotates, so that every team gets as much data.
    learns = (jnp.arange(groups) + update)[:, None] % seats == jnp.arange(seats)
    frozen = jax.random.bernoulli(seat_key, settings.share, (groups, seats)) & ~learns
    return jax.tree.map(lambda pool: pool[chosen, jnp.arange(teams)], league.banks), frozen
