"""The starting states and the draws follow the distributions in the rules, in both implementations."""

import random
from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats

from tests.envs.tribes import reference
from tribes_jax.envs.tribes import chance
from tribes_jax.envs.tribes.settings import TribesSettings

SETTINGS = TribesSettings(start_berry_chance=0.4, stag_return_chance=0.3)
SAMPLES = 2400
KEYS = np.random.default_rng(0).integers(0, 2**32, (SAMPLES, 2), np.uint32)
UNLIKELY = 1e-4


@pytest.fixture(scope="module", params=["compiled", "reference"])
def starts(request):
    """The cell of each unit, the berries, the cell of each stag, and the toxic colour."""
    if request.param == "compiled":
        state = jax.device_get(jax.jit(jax.vmap(partial(chance.start, SETTINGS)))(KEYS))
        return state.cell, state.berries, state.stag_cell, state.toxic
    rng = random.Random(0)
    worlds = [reference.reset(SETTINGS, rng) for _ in range(SAMPLES)]
    rows = [([u.cell for u in w.units], w.berries, [s.cell for s in w.stags], w.toxic) for w in worlds]
    return tuple(map(np.array, zip(*rows, strict=True)))


@pytest.fixture(scope="module", params=["compiled", "reference"])
def draws(request):
    if request.param == "compiled":
        return jax.device_get(jax.jit(jax.vmap(partial(chance.draw, SETTINGS)))(KEYS))
    rng = random.Random(0)
    return reference.Draws(*map(np.array, zip(*(reference.draw(SETTINGS, rng) for _ in KEYS), strict=True)))


def assert_follows(values, chances):
    seen = np.bincount(np.ravel(values).astype(int), minlength=len(chances))
    assert stats.chisquare(seen, np.multiply(chances, seen.sum())).pvalue > UNLIKELY


def assert_uniform(values, outcomes):
    assert_follows(values, np.full(outcomes, 1 / outcomes))


def assert_orders_are_uniform(triples):
    _, order = np.unique(triples.argsort(-1), axis=0, return_inverse=True)
    assert_uniform(order, 6)


def test_factions_are_dealt_the_corners_and_spread_over_them(starts):
    row, column = np.divmod(starts[0].reshape(SAMPLES, 4, 20), 9)
    assert (row != 4).all() and (column != 4).all()
    corner = 2 * (row // 5) + column // 5
    assert (corner == corner[..., :1]).all()
    deals, deal = np.unique(corner[..., 0], axis=0, return_inverse=True)
    assert (np.sort(deals) == range(4)).all()
    assert_uniform(deal, 24)
    assert_uniform(row % 5 * 4 + column % 5, 16)


def test_berries_start_binomial_and_the_colours_independent(starts):
    one = stats.binom.pmf(range(5), 4, 0.4)
    assert_follows(starts[1][:, 0] * 5 + starts[1][:, 1], np.outer(one, one).ravel())


def test_stags_and_the_toxic_colour_start_uniform(starts):
    assert starts[2].shape == (SAMPLES, 3)
    assert_uniform(starts[2], 81)
    assert_uniform(starts[3], 2)


@pytest.mark.parametrize(("chance_of_one", "berries"), [(0, 0), (1, 250)])
def test_a_certain_start(chance_of_one, berries):
    settings = TribesSettings(size=2, units=1, max_berries=250, start_berry_chance=chance_of_one)
    assert (np.asarray(jax.jit(partial(chance.start, settings))(KEYS[0]).berries) == berries).all()


def test_lots_never_tie_and_favour_no_slot(draws):
    assert (np.diff(np.sort(draws.lot)) > 0).all()
    assert_uniform(draws.lot.argmin(-1), 80)
    assert_uniform(draws.lot.argmax(-1), 80)
    ranks = draws.lot.argsort(-1).argsort(-1)
    assert_uniform(ranks[:, 0] // 10 * 8 + ranks[:, 1] // 10, 64)


@pytest.mark.parametrize("gap", [1, 2, 4, 8, 20])
def test_every_order_of_three_units_is_equally_likely(draws, gap):
    starts = [unit for unit in range(80 - 2 * gap) if unit // gap % 3 == 0]  # triples that share no unit
    assert_orders_are_uniform(draws.lot[:, np.add.outer(starts, [0, gap, 2 * gap])].reshape(-1, 3))


def test_the_other_draws(draws):
    assert_uniform((draws.regrow * 20).astype(int), 20)
    assert_uniform(draws.stag_cell, 81)
    assert_follows(draws.flip * 2 + draws.stag_returns[:, 0], np.outer([0.9, 0.1], [0.7, 0.3]).ravel())
