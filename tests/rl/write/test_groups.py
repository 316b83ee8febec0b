import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rl.write.made_up import transcript
from tribes_jax.errors import RunError
from tribes_jax.rl.settings import FilterSettings, LossSettings
from tribes_jax.rl.write.batches import Example, observed_tokens, padded_lengths
from tribes_jax.rl.write.groups import AdvantageFilter, fill_batch, first_filter, group_advantages
from tribes_jax.rl.write.intrinsic import reply_probabilities
from tribes_jax.rl.write.metrics import episode_metrics, kl_from_sampler, sampled_entropy
from tribes_jax.rl.write.schedule import Phase

quick = settings(max_examples=50, deadline=None, derandomize=True, database=None)
REINFORCE = Phase("dppo", 0.0)


def advantage_filter(phase=REINFORCE, signal=None, **filters):
    return AdvantageFilter(phase, LossSettings(), FilterSettings(**filters), 1000, False, signal)


def fill(rewards, size=8, **filters):
    """`rewards(n)` are those of group n, with None for an error."""
    own, asked = advantage_filter(**filters), []

    def play(numbers):
        asked.extend(numbers)
        groups = [
            [transcript(r or 0, error="down" if r is None else None) for r in rewards(n)] for n in numbers
        ]
        return own.trajectories(groups, numbers[0])

    trajectories, groups = fill_batch(play, size, 4, own.filters)
    assert asked == list(range(groups))
    return trajectories, groups


def test_advantages_are_not_divided_by_the_spread():
    assert group_advantages([1, 0, 0, 0]) == [0.75, -0.25, -0.25, -0.25]
    assert group_advantages([100, 0]) == [50, -50]


@pytest.mark.parametrize("reward", [1 / 3, 0.2, 0.8, float(np.float32(1 / 3)), 0.0, -1e9 / 7])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_give_exact_zeros_and_are_filtered(reward, size):
    trajectories = advantage_filter().trajectories([[transcript(reward) for _ in range(size)]], 0)
    assert [(one.advantage, one.dropped) for one in trajectories] == [(0.0, "zero_advantage")] * size


def test_rewards_that_differ_only_in_how_they_were_summed_are_equal():
    assert group_advantages([0.1 + 0.2, 0.3]) == [0, 0]
    assert group_advantages([0.1 + 0.2 - 0.3, 0.0]) == [0, 0]
    thirds = [float(np.float32(n / 3)) for n in (1, 2, 3)]
    assert group_advantages(thirds)[1] == 0
    assert group_advantages([1e-9, 0]) == [5e-10, -5e-10]


@quick
@given(st.lists(st.integers(-50, 50), min_size=1, max_size=16))
def test_advantages_match_exact_arithmetic(tenths):
    exact = [(len(tenths) * own - sum(tenths)) / (10 * len(tenths)) for own in tenths]
    found = group_advantages([own / 10 for own in tenths])
    assert found == pytest.approx(exact, abs=1e-12)
    assert [own == 0 for own in found] == [own == 0 for own in exact]


def test_an_episode_at_the_mean_is_dropped_alone_and_an_error_is_no_part_of_the_mean():
    group = [transcript(0), transcript(0.5), transcript(1), transcript(100, error="down")]
    found = {
        one.transcript.reward: (one.advantage, one.dropped)
        for one in advantage_filter().trajectories([group], 0)
    }
    assert found == {0: (-0.5, None), 0.5: (0, "zero_advantage"), 1: (0.5, None), 100: (None, "error")}


def test_gibberish_needs_a_rare_token_and_long_odds():
    def fired(token, log_probability):
        own = np.array([5, token]), np.array([-30, log_probability])
        return first_filter(*own, 0.0, FilterSettings(gibberish=True), 150_000)

    limit = -math.log(150_000) - 2
    assert fired(100_001, limit - 0.01) == "gibberish"  # and not the later filter, which would fire too
    assert fired(100_000, limit - 0.01) == fired(100_001, limit + 0.01) == "zero_advantage"


def test_repetition_needs_an_unbroken_run():
    def fired(*probabilities, repetition=True):
        filters = FilterSettings(repetition=repetition, repetition_window=3)
        return first_filter(np.zeros(len(probabilities)), np.log(probabilities), 1.0, filters, 100)

    assert fired(0.5, 0.995, 0.995, 0.995) == fired(1, 1, 1, 0.5) == "repetition"
    assert fired(1, 1, 0.98, 1, 1) is fired(1, 1, 1, repetition=False) is None


def test_only_a_phase_that_reinforces_drops_equal_rewards():
    group = [transcript(1), transcript(1), transcript(1, parts=[("user", 2), ("assistant", 2)])]
    assert [one.dropped for one in advantage_filter(Phase("echo", 1.0)).trajectories([group], 0)] == [
        None,
        None,
        "empty",
    ]
    assert {one.dropped for one in advantage_filter(zero_advantage=False).trajectories([group], 0)} == {None}


def test_an_intrinsic_reward_moves_the_advantage_but_not_the_logged_reward():
    own = advantage_filter(Phase("dppo", 0.0, 0.1), signal=lambda episodes: [1.0, 0.0])
    trajectories = own.trajectories([[transcript(1), transcript(error="down"), transcript(1)]], 0)
    assert [one.advantage for one in trajectories] == pytest.approx([None, 0.05, -0.05])
    metrics = episode_metrics(trajectories)
    assert (metrics["reward"], metrics["reward/score"], metrics["intrinsic_reward"]) == (1, 1, 0.05)
    assert (metrics["episodes"], metrics["trained_episodes"], metrics["dropped/error"]) == (3, 2, 1)


def test_an_episode_that_the_world_never_answered_gets_its_groups_mean_signal():
    own = advantage_filter(Phase("dppo", 0.0, 0.1), signal=lambda episodes: [None, 0.9, 0.5, None, None])
    trajectories = own.trajectories([[transcript(1)] * 3, [transcript(1)] * 2], 0)
    assert [one.intrinsic for one in trajectories] == pytest.approx([0.07, 0.09, 0.05, 0, 0])
    assert [one.advantage for one in trajectories] == pytest.approx([0, 0.02, -0.02, 0, 0])


def test_refill_gives_exactly_the_batch():
    trajectories, groups = fill(lambda n: [0, 1, 1, 2] if n % 2 else [1] * 4, size=12)
    assert sum(one.dropped is None for one in trajectories) == 12
    assert [one.group for one in trajectories] == [n for n in range(groups) for _ in range(4)]
    trajectories, _ = fill(lambda n: [0, 0, 1, 3] if n == 0 else [0, 0, 0, 1])
    assert [one.dropped for one in trajectories[-5:]] == [None, None, "surplus", "surplus", "surplus"]


def test_without_refill_a_batch_shrinks_and_only_an_empty_one_is_played_again():
    trajectories, groups = fill(lambda n: [0, 0, 0, n == 5], refill=False)
    assert (groups, sum(one.dropped is None for one in trajectories)) == (6, 4)


def test_refill_is_bounded_and_takes_what_there_is():
    trajectories, groups = fill(lambda n: [0, 0, 0, n == 1], max_batches=3)
    assert (groups, sum(one.dropped is None for one in trajectories)) == (6, 4)


def test_nothing_to_train_on_stops_with_the_cause_and_a_cure():
    with pytest.raises(RunError, match=r"None of 80 episodes .*zero_advantage 80.*was 0.25.*--agent.menu"):
        fill(lambda n: [0.25] * 4)
    with pytest.raises(RunError, match=r"None of 8 episodes .*error 8.*last error was: down"):
        fill(lambda n: [None] * 4)
    with pytest.raises(RunError, match="not finite"):
        fill(lambda n: [0, 0, 1, math.inf])


def test_echo_reads_only_the_named_roles_after_the_first_reply():
    episode = transcript(parts=[("user", 1), ("assistant", 1), ("user", 2), ("system", 1)])
    assert np.flatnonzero(observed_tokens(episode, ["user"])).tolist() == [5, 6]
    assert np.flatnonzero(observed_tokens(episode, ["system"])).tolist() == [8]


def test_a_replys_probability_is_the_geometric_mean_of_its_tokens():
    episode = transcript(parts=[("user", 1), ("assistant", 1), ("user", 2), ("assistant", 1), ("user", 1)])
    log_probabilities = np.log([0.9] * 5 + [0.5, 0.125] + [0.9] * 3 + [0.8])
    example = Example(episode, episode.sampled, episode.body)
    assert reply_probabilities(example, log_probabilities) == pytest.approx([0.25, 0.8])


def test_kl_and_entropy_are_pooled_over_sampled_tokens():
    episodes = [transcript(parts=[("assistant", count)]) for count in (1, 3)]
    examples = [Example(episode, episode.sampled, episode.body) for episode in episodes]
    others = [np.float32([9, -1 + math.log(2)]), np.float32([9, -1, -1, -1])]
    assert kl_from_sampler(examples, others) == pytest.approx((1 - math.log(2)) / 4)
    assert sampled_entropy(examples) == 1


@quick
@given(st.integers(2, 40_000), st.integers(1, 8))
def test_padded_lengths_cover_every_row_with_bounded_waste(longest, per_doubling):
    lengths = padded_lengths(longest, per_doubling)
    assert longest <= lengths[-1] < longest + 256 and lengths[0] <= 256
    for shorter, longer in zip(lengths, lengths[1:], strict=False):  # noqa: RUF007
        assert longer <= shorter * 2 ** (1 / per_doubling) + 256
