"""Baselines by turn, the league's pool, and the ratings of cross-play."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from tests.runs.traces import trace
from tribes_jax.analysis.ratings import ELO, bradley_terry, elo_ratings, round_robin
from tribes_jax.rl.league import draw_opponents, new_league, with_snapshot
from tribes_jax.rl.settings import FilterSettings, LossSettings
from tribes_jax.rl.team_settings import LeagueSettings
from tribes_jax.rl.write.groups import AdvantageFilter, fill_batch
from tribes_jax.rl.write.schedule import Phase


def paid(*rewards):
    """A transcript with one reply before each of these rewards."""
    own = trace(0, replies=["go"] * len(rewards)).transcript
    earned = tuple(np.cumsum([0, *rewards[:-1]]).tolist())
    return replace(own, outcome=own.outcome._replace(rewards={"game": sum(rewards)}, earned=earned))


def advantage_filter(**loss):
    return AdvantageFilter(Phase("dppo", 0.0), LossSettings(**loss), FilterSettings(), 1000, False, None)


def test_a_reply_is_credited_with_the_discounted_rewards_that_follow_it():
    own = advantage_filter(turn_discount=0.5)
    # The returns are [2, 2, 4], [1, 0] and [0].
    found = own.trajectories([[paid(1, 0, 4), paid(1, 0), paid(0)]], 0)
    assert [one.turn_advantages for one in found] == [(1, 1, 0), (0, -1), (-1,)]
    assert [one.dropped for one in found] == [None] * 3
    example = own.example(found[1])
    assert example.advantage[example.written].tolist() == [0, 0, 0, -1, -1, -1]
    whole = advantage_filter().trajectories([[paid(1, 0, 4), paid(1, 0), paid(0)]], 0)
    assert [(one.advantage, one.turn_advantages) for one in whole] == [(3, ()), (-1, ()), (-2, ())]


def test_a_speaker_that_had_no_turn_is_not_in_the_baseline():
    found = advantage_filter().trajectories(
        [[replace(paid(9), turns=(), sampled=np.zeros(9, bool)), paid(1), paid(3)]], 0
    )
    assert [(one.advantage, one.dropped) for one in found] == [(None, "empty"), (-1, None), (1, None)]


def test_the_batch_size_counts_episodes_and_keeps_their_speakers_together():
    def play(numbers):
        seats = [advantage_filter().trajectories([[paid(n), paid(0)] for n in numbers], numbers[0])] * 2
        return sorted((one for own in seats for one in own), key=lambda one: (one.group, one.episode))

    found, groups = fill_batch(play, 4, 2, FilterSettings())
    assert (
        groups == 4
        and [one.dropped for one in found] == ["zero_advantage"] * 4 + [None] * 8 + ["surplus"] * 4
    )


def test_the_pool_holds_the_newest_snapshots_and_one_seat_of_each_group_learns():
    league, key = new_league({"lora": jnp.zeros(3)}, 3), jax.random.key_data(jax.random.key(0))
    draw = jax.jit(
        lambda league, update: draw_opponents(league, key, update, 600, 3, LeagueSettings(share=0.3))
    )
    for update in range(1, 10):
        league = with_snapshot(league, {"lora": jnp.full(3, update, float)}, jnp.int32(update), 2)
        expected = set(range(0, update + 1, 2)[-3:])
        assert set(league.updates.tolist()) - {-1} == expected
        assert {own for n in range(20) for own in draw(league, n)[0]["lora"].tolist()} == expected
    frozen = np.asarray(draw(league, 0)[1])
    assert not frozen.all(axis=1).any() and frozen.mean(axis=0) == pytest.approx([0.2] * 3, abs=0.05)


def test_ratings_recover_known_strengths_and_their_intervals_cover_them():
    strengths, generator = np.array([-1.0, 0.2, 0.8]), np.random.default_rng(0)
    chances = expit(strengths[:, None] - strengths)
    assert bradley_terry(chances) == pytest.approx(strengths)
    covered = []
    for seed in range(40):
        wins = np.triu(generator.random((200, 3, 3)) < chances, 1)
        wins = (wins + np.tril(1 - wins.mT, -1) + np.eye(3) / 2).transpose(1, 2, 0)
        covered += [
            own["low"] < true < own["high"]
            for own, true in zip(elo_ratings(wins, seed), ELO * strengths, strict=True)
        ]
    assert 0.88 < np.mean(covered) < 1


def test_a_seat_s_advantage_cancels_and_a_player_that_never_loses_has_a_finite_rating():
    def play(lineup):
        rewards = np.tile([{"best": 9.0}.get(name, 0.0) + seat for seat, name in enumerate(lineup)], (500, 1))
        rewards[0] = np.nan if "b" in lineup else rewards[0]
        return rewards

    found = round_robin(["a", "b", "best"], 3, play, 0)
    assert [own["win_rate"]["mean"] for own in found["pairs"]] == [0.5, 0.5, 0, 0.5, 0.5, 0, 1, 1, 0.5]
    assert all(own["elo"]["high"] - own["elo"]["low"] > 100 for own in found["ratings"])
    a, b, best = (own["elo"]["mean"] for own in found["ratings"])
    assert (
        a == pytest.approx(b)
        and best - a == pytest.approx(400 * np.log10(999))
        and found["failed_episodes"] == 1
    )
