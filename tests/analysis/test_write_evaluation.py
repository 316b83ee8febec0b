import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from tribes_jax.analysis.write_evaluation import compare, held_out_set, summarise
from tribes_jax.envs.spec import SHARE, EnvSpec
from tribes_jax.envs.text_protocol import Outcome, Task
from tribes_jax.errors import InputError, RunError


def world(tasks):
    return SimpleNamespace(
        name="babyai",
        spec=EnvSpec("BabyAI", {"progress": SHARE}),
        scores=("progress", "reward"),
        measures=(),
        kind_of=lambda task: task.name if tasks else task.data["level"],
        prompts=lambda tasks: None,
        benchmark_tasks=tasks,
        held_out_task=lambda seed, number: Task(f"level {number % 2}", {"seed": seed, "number": number}),
    )


def evaluation(scores, seed=0):
    """`scores` is [rollouts, tasks], with NaN for an error."""
    rollouts, tasks = np.shape(scores)
    outcomes = [
        Outcome({}, {}, "error", "down")
        if np.isnan(score)
        else Outcome({"goal": score, "cost": -1}, {"progress": score}, "game_done")
        for score in np.ravel(scores)
    ]
    found = summarise(world(tasks), held_out_set(world(tasks), 99, rollouts, seed), outcomes)
    return json.loads(json.dumps(found, allow_nan=False))


def test_a_fixed_set_is_played_in_rounds_and_a_generated_one_once():
    assert [task.data["number"] for task in held_out_set(world(2), 99, 3).episode_tasks] == [0, 1] * 3
    assert [task.data["number"] for task in held_out_set(world(None), 4, 3).episode_tasks] == [0, 1, 2, 3]


def test_the_task_is_the_unit_and_errors_have_no_score():
    found = evaluation([[0.5, 0.2, 0.4], [0.7, np.nan, 0.4]])
    low, high = stats.ttest_1samp([-0.4, -0.8, -0.6], 0).confidence_interval()
    assert found["metrics"]["reward"] == pytest.approx({"mean": -0.6, "low": low, "high": high})
    assert list(found["metrics"]) == ["progress", "reward"]
    assert found["details"]["reward/cost"]["mean"] == -1
    assert found["tasks"]["level 0"]["progress"]["mean"] == pytest.approx(0.5)
    assert found["episode_scores"]["progress"] == [0.5, 0.2, 0.4, 0.7, None, 0.4]
    assert found["stops"] == {"error": 1, "game_done": 5}
    with pytest.raises(RunError, match="down"):
        evaluation([[np.nan]])


def test_the_paired_test_is_scipys_on_the_tasks_means():
    before, after = np.random.default_rng(0).random((2, 3, 28))
    expected = stats.ttest_rel(after.mean(axis=0), before.mean(axis=0))
    low, high = expected.confidence_interval()
    assert compare(evaluation(before), evaluation(after))["progress"] == pytest.approx(
        {"mean": (after - before).mean(), "low": low, "high": high, "p_value": expected.pvalue, "tasks": 28}
    )


def test_a_gain_with_zero_variance_gets_the_sign_test():
    none, every = evaluation(np.zeros((1, 5))), evaluation(np.ones((2, 5)))
    assert compare(none, every)["progress"]["p_value"] == stats.binomtest(5, 5).pvalue
    assert compare(none, none)["progress"]["p_value"] == 1


def test_only_the_same_tasks_can_be_paired():
    with pytest.raises(InputError, match="different tasks"):
        compare(evaluation([[0, 1]]), evaluation([[0, 1]], seed=1))
    with pytest.raises(InputError, match="text policies"):
        compare({"metrics": {}}, evaluation([[0, 1]]))
