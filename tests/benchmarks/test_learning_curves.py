"""The README's example is the one that is measured, and both trainers are scored on the same rows."""

import pytest

import tribes_jax
from benchmarks import learning_curves
from examples import smallest_number
from tests.manual.pages import ROOT, blocks
from tribes_jax.api import _overrides
from tribes_jax.config.presets import load_config


def test_the_readme_shows_the_example(monkeypatch):
    given = {}
    monkeypatch.setattr(tribes_jax, "train", given.update)
    (code,) = (text for language, text in blocks(ROOT / "README.md") if language == "python")
    exec(code, {})
    (correct,) = given["env"]["rewards"]
    given["env"]["rewards"] = [smallest_number.correct]
    assert given == smallest_number.settings | {"out": "runs/smallest"}
    batch = {"completions": ["12\n", "120", "3 12", ""], "answer": ["12"] * 4}
    assert correct(**batch) == smallest_number.correct(**batch) == [True, False, False, False]


def test_the_format_is_scored_apart_from_the_answer():
    found = learning_curves.scores(["Which is smallest: 31, 20, 45 or 77?"] * 4, ["20.", "31", "2", "No"])
    expected = {"correct": 0.25, "half_interval": 0.49, "listed": 0.5, "correct_among_listed": 0.5}
    assert found == pytest.approx(expected)


def test_trl_gets_the_rows_of_our_split(tmp_path):
    config = load_config(None, _overrides({"env": smallest_number.settings["env"]}))
    world, (train, test) = (
        config.env.text_world(),
        learning_curves._split(smallest_number.rows, config, tmp_path),
    )
    held_out = world.prompts([world.held_out_task(0, n) for n in range(world.benchmark_tasks)])
    epoch = world.prompts([world.training_task(0, n) for n in range(len(train))])
    assert held_out == [row["prompt"] for row in test]
    assert sorted(epoch) == sorted(row["prompt"] for row in train)
