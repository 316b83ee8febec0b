"""From the rewards of a round robin to a win matrix and Elo ratings."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy.special import expit

from tribes_jax.analysis.statistics import SHARE, Interval, mean_interval
from tribes_jax.errors import RunError

RESAMPLES = 1000
ELO = 400 / np.log(10)  # points for one logit
_NEWTON_STEPS = 30
_NEVER = 1e-9  # the least win rate, so that the fit stays solvable

# A player's name for each seat -> rewards [episodes, seats], NaN where the episode failed.
Play = Callable[[tuple[str, ...]], np.ndarray]


def lineups(players: Sequence[str], seats: int) -> list[tuple[str, ...]]:
    """Each player alone in each seat, among each player."""
    every = (_alone(own, seat, other, seats) for own, other, seat in product(players, players, range(seats)))
    return list(dict.fromkeys(every))


def round_robin(players: Sequence[str], seats: int, play: Play, seed: int) -> dict[str, Any]:
    """A player beats each other seat that ends with less reward, and a tie counts half.

    All lineups play the same held-out episodes, so an episode is one sample of the whole matrix.
    """
    wins, rewards = [], []
    for own, other, seat in product(players, players, range(seats)):
        found = play(_alone(own, seat, other, seats))
        wins.append(np.sign(found[:, [seat]] - np.delete(found, seat, axis=1)).mean(axis=1) / 2 + 0.5)
        rewards.append(found[:, seat])
    shape = (len(players), len(players), seats, -1)
    won, earned = (np.reshape(own, shape).mean(axis=2) for own in (wins, rewards))  # [row, column, episodes]
    if not (whole := np.isfinite(won).all(axis=(0, 1))).any():
        raise RunError("No episode was played to its end by all the pairs. See `tribes eval` for the error.")
    won, earned = (won[..., whole] + 1 - won[..., whole].swapaxes(0, 1)) / 2, earned[..., whole]
    pairs = [
        {
            "player": players[row],
            "opponent": players[column],
            "win_rate": mean_interval(won[row, column], SHARE),
            "reward": mean_interval(earned[row, column]),
        }
        for row, column in np.ndindex(won.shape[:2])
    ]
    ratings = [
        {"player": name, "elo": own} for name, own in zip(players, elo_ratings(won, seed), strict=True)
    ]
    return {"pairs": pairs, "ratings": ratings, "failed_episodes": int((~whole).sum())}


def elo_ratings(wins: np.ndarray, seed: int) -> list[Interval]:
    """From [players, players, episodes], with 95% intervals by a Bayesian bootstrap over the episodes.

    Each pair also gets half a win and half a loss, which is Jeffreys' prior. So a player that never loses has
    a finite rating, and an interval with a width.
    """
    generator, episodes = np.random.default_rng(seed), wins.shape[-1]
    weights = generator.exponential(size=(RESAMPLES, episodes))
    prior = generator.gamma(0.5, size=(RESAMPLES, *wins.shape[:2]))
    totals = np.einsum("re,abe->rab", weights, wins) + prior
    resampled = ELO * bradley_terry(np.clip(totals / (totals + totals.mT), _NEVER, 1 - _NEVER))
    estimate = ELO * bradley_terry((wins.sum(axis=-1) + 0.5) / (episodes + 1))
    columns = estimate.tolist(), *np.quantile(resampled, [0.025, 0.975], axis=0).tolist()
    return [{"mean": own, "low": low, "high": high} for own, low, high in zip(*columns, strict=True)]


def bradley_terry(win_rates: np.ndarray) -> np.ndarray:
    """[..., players, players] -> [..., players] the maximum-likelihood logits, with mean 0."""
    logits, identity = np.zeros(win_rates.shape[:-1]), np.eye(win_rates.shape[-1])
    for _ in range(_NEWTON_STEPS):
        expected = expit(logits[..., None] - logits[..., None, :])
        variance = expected * (1 - expected)
        # The constant pins the mean, which the likelihood leaves free.
        curvature = identity * variance.sum(axis=-1, keepdims=True) - variance + 1
        logits += np.linalg.solve(curvature, (win_rates - expected).sum(axis=-1, keepdims=True))[..., 0]
    return logits


def _alone(own: str, seat: int, other: str, seats: int) -> tuple[str, ...]:
    return tuple(own if number == seat else other for number in range(seats))
