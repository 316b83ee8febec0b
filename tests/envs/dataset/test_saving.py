"""Rows that are given in Python."""

import datetime
import os
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.envs.dataset.data_files import user
from tribes_jax.envs.dataset.rows import read_prompts, save_rows
from tribes_jax.errors import InputError

ROWS = [{"prompt": [user(f"q{at}")], "answer": at, "x": at / 7, "info": {"a": None}} for at in range(700)]
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("$python") | st.binary()
)
VALUES = st.recursive(
    LEAVES | st.dates() | st.timedeltas() | st.fractions(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES, inner),
    max_leaves=8,
)


def stored(rows):
    return list(read_prompts(save_rows(rows, "train"), "--env.train"))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_values_come_back_with_their_types(value):
    rows = [{"prompt": "a\r\nb", "x": value}]
    assert repr(stored(rows)) == repr(rows)


def test_rarer_values_come_back_too():
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5, 6, datetime.UTC)
    values = [{1, 2}, frozenset("a"), Decimal("1.50"), Fraction(1, 3), 1j, moment, moment.time(), "\ud83d"]
    rows = [{"prompt": "a", "x": value} for value in [*values, {"$python": ["tuple", []]}]]
    assert repr(stored(rows)) == repr(rows)
    arrays = {"prompt": np.str_("a"), "x": np.float32(0.5), "y": np.eye(2, dtype=int), "z": np.True_}
    assert repr(stored([arrays])) == repr([{"prompt": "a", "x": 0.5, "y": [[1, 0], [0, 1]], "z": True}])


@pytest.mark.parametrize(
    "view",
    [
        lambda data: data,
        lambda data: data.shuffle(seed=0).select(range(600)).filter(lambda row: row["answer"] % 9),
        lambda data: data.with_transform(lambda batch: {"prompt": list(map(str, batch["answer"]))}),
    ],
)
def test_a_dataset_gives_the_rows_that_it_shows(view):
    data = view(datasets.Dataset.from_list(ROWS))
    assert stored(data) == list(data)


def test_a_datasets_format_rounds_nothing_and_is_left_as_it_was():
    data = datasets.Dataset.from_list(ROWS).with_format("numpy")
    assert stored(data) == ROWS and data.format["type"] == "numpy"


def test_a_data_frame_gives_what_datasets_makes_of_it():
    columns = {"prompt": ["a", "b"], "n": [1, 2], "x": [0.1, None], "word": [None, "w"]}
    frame = pd.DataFrame(columns | {"day": pd.to_datetime(["2024-01-02", None]), "list": [np.arange(2)] * 2})
    assert repr(stored(frame[::-1])) == repr(list(datasets.Dataset.from_pandas(frame))[::-1])


def test_the_bytes_depend_only_on_the_rows():
    forms = ROWS, datasets.Dataset.from_list(ROWS), pd.DataFrame(ROWS)
    assert len({Path(save_rows(rows, f"rows {at}")).read_bytes() for at, rows in enumerate(forms)}) == 1
    first, second = save_rows(ROWS, "train"), save_rows(ROWS[1:], "train")
    assert (len(read_prompts(first, "--f")), len(read_prompts(second, "--f"))) == (700, 699)


def test_another_process_writes_the_same_bytes_and_leaves_nothing(tmp_path):
    code = (
        "from tribes_jax.envs.dataset.rows import save_rows;"
        "print(open(save_rows([{'prompt': 'a', 'x': set('abcdefgh')}], 'train')).read())"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | changes)
        for changes in ({"PYTHONHASHSEED": seed, "TMPDIR": str(tmp_path)} for seed in "12")
    )
    assert first == second and b'"h"' in first and not list(tmp_path.iterdir())


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: [ROWS[0], {"prompt": "a", "check": [len]}], "row 2: a value of the type builtin_function"),
        (lambda: [{"prompt": "a", "x": np.datetime64(1, "ns")}], "row 1: a value of the type datetime64"),
        (lambda: [{"prompt": "a", "x": pd.Timestamp(1)}], "row 1: a value of the type Timestamp"),
        (lambda: [{"prompt": "a", "x": circular()}], "row 1: a value holds itself"),
        (lambda: [{"prompt": "a", 0: 1}], "row 1: a column's name must be a string"),
        (lambda: ["a"], "row 1: a row must be a dict"),
        (lambda: [ROWS[0], {"prompt": ""}], "row 2: 'prompt' is empty"),
        (lambda: [], "has no rows"),
        (lambda: {"prompt": ["a"]}, "a list with a dict for each row"),
        (lambda: iter(ROWS), "of the type list_iterator"),
        (lambda: pd.DataFrame([["a", "b"]], columns=["prompt"] * 2), "'prompt' is there twice"),
        (lambda: datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)), r"as in data\['test'\]"),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "is a stream"),
    ],
)
def test_what_cannot_be_stored_is_refused(make, cause):
    with pytest.raises(InputError, match=f"^train.*{cause}"):
        stored(make())
