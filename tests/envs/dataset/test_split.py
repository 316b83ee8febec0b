"""Held-out rows, and the order of training."""

import collections
import hashlib
import random

import numpy as np
import pytest
from scipy import stats

from tests.envs.dataset.data_files import user, write
from tribes_jax.envs.dataset.rows import read_prompts, save_rows
from tribes_jax.envs.dataset.split import epoch_index, split_rows
from tribes_jax.errors import InputError


def rows_of(prompts, name="train"):
    return read_prompts(save_rows([{"prompt": prompt} for prompt in prompts], name), "--f")


def numbered(count):
    return [f"q{at}" for at in range(count)]


def held_out(prompts, share=0.1):
    return {prompts[at] for at in split_rows(rows_of(prompts), None, share).test}


@pytest.mark.parametrize(
    ("count", "share", "held"),
    [(2, 0.1, 1), (2, 0.99, 1), (200, 0.1, 20), (200, 0.25, 50), (3000, 0.5, 1000)],
)
def test_a_share_is_held_out(count, share, held):
    rows = rows_of(numbered(count))
    split = split_rows(rows, None, share)
    assert split.test_rows is rows and len(split.test) == held
    assert sorted([*split.train, *split.test]) == list(range(count))
    assert split.notes == []


def test_the_readers_notes_are_passed_on(tmp_path):
    rows = read_prompts(write(tmp_path, "a.csv", "prompt,x\na,1\nb,007\n"), "--f")
    other = rows_of("c")
    assert len(rows.notes) == 1
    for train, test in ((rows, None), (rows, other), (other, rows)):
        assert split_rows(train, test, 0.1).notes == rows.notes


def test_equal_prompts_stay_together_in_any_order():
    rng = random.Random(0)
    for _ in range(50):
        prompts = ["q0", "q1", *rng.choices(numbered(rng.randrange(2, 60)), k=rng.randrange(100))]
        share = rng.uniform(0.01, 0.99)
        split = split_rows(rows_of(prompts), None, share)
        train, test = ({prompts[at] for at in side} for side in (split.train, split.test))
        assert train and test and not train & test and len(split.train) + len(split.test) == len(prompts)
        assert abs(len(split.test) - share * len(prompts)) <= max(collections.Counter(prompts).values())
        assert held_out(rng.sample(prompts, len(prompts)), share) == test


def test_held_out_rows_are_spread_over_the_file_and_mostly_stay_when_it_grows():
    held = held_out(numbered(2000))
    assert stats.kstest([int(prompt[1:]) / 2000 for prompt in held], "uniform").pvalue > 0.01
    assert len(held & held_out(numbered(2100))) > 180


def test_no_more_than_a_thousand_copies_of_a_prompt_are_scored():
    split = split_rows(rows_of(["a"] * 1300 + ["b"] * 1200), None, 0.1)
    assert split.train.tolist() == list(range(1300)) and split.test.tolist() == list(range(1300, 2300))
    assert "the first 1,000 are scored" in split.notes[0]


def test_test_prompts_are_not_trained_on():
    test = rows_of(["x", "c", "b", "b"], "test")
    split = split_rows(rows_of(["a", " b", [user("c")], "d", "b"]), test, 0.1)
    assert split.train.tolist() == [0, 3] and split.test_rows is test and split.test.tolist() == [0, 1, 2, 3]
    assert split.notes == [
        "3 training rows have a test prompt and are not trained on. The first is train, row 2 (test, row 3)."
    ]
    assert split_rows(rows_of(["a"]), test, 0.1).notes == []


def test_nothing_to_train_on_is_an_error():
    with pytest.raises(InputError, match="Every prompt of train is also in test"):
        split_rows(rows_of("ab"), rows_of("abc", "test"), 0.1)
    with pytest.raises(InputError, match="only one distinct prompt"):
        split_rows(rows_of(["a", "a "]), None, 0.1)


@pytest.mark.parametrize("share", [0, 1, -0.1, float("nan")])
def test_a_share_is_between_0_and_1(share):
    with pytest.raises(InputError, match="between 0 and 1"):
        split_rows(rows_of("abc"), None, share)


def epoch(seed, number, count):
    return tuple(epoch_index(seed, number * count + place, count) for place in range(count))


@pytest.mark.parametrize("count", [1, 2, 7, 64, 1001])
def test_each_epoch_has_each_row_once_in_an_order_of_its_own(count):
    orders = [epoch(seed, number, count) for seed in (0, 1, 11, 2**63) for number in (0, 1, 11, 10**12)]
    assert all(sorted(order) == list(range(count)) for order in orders)
    assert count < 64 or len(set(orders)) == len(orders)


def test_every_order_is_equally_likely():
    counts = collections.Counter(epoch(0, number, 4) for number in range(2400))
    assert len(counts) == 24 and stats.chisquare(list(counts.values())).pvalue > 0.01


def test_the_order_needs_no_numpy_and_no_history():
    """Resumes of stored runs depend on this very order."""
    for position in random.Random(0).sample(range(500), 100):
        draws = hashlib.shake_128(f"3 {position // 50}".encode()).digest(400)
        order = sorted(range(50), key=lambda at: int.from_bytes(draws[8 * at : 8 * at + 8], "little"))
        assert epoch_index(np.uint32(3), np.int64(position), 50) == order[position % 50]
