"""Reward functions, as they are written for TRL and for verl."""

import asyncio
import math
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest

from tribes_jax.envs.dataset.rewards import RewardFunctions, TrainerState, function_names
from tribes_jax.errors import InputError, RunError
from tribes_jax.imports import name_of

ROWS = [{"prompt": f"q{n}", "answer": n} for n in range(3)]


def score(*functions, weights=(), rows=ROWS, completions=("0", "x", "2"), seconds=60):
    rewards = RewardFunctions(list(map(name_of, functions)), weights, rows[0], seconds)
    return rewards.score(rows, completions, [[7]] * len(rows), TrainerState(4, 10, 0.5)), rewards


def correct(completions, answer, **kwargs):
    return [float(text == str(own)) for text, own in zip(completions, answer, strict=True)]


async def even_only(answer, **kwargs):
    await asyncio.sleep(0)
    return [None if own % 2 else 3 for own in answer]


def test_weights_and_none():
    scored, _ = score(correct, even_only, weights=(2, -0.5))
    both = {"correct": 1, "even_only": 3}
    assert [own.rewards for own in scored] == [both, {"correct": 0}, both]
    assert [own.total for own in scored] == [0.5, 0, 0.5]


def test_a_function_gets_trls_keywords_and_cannot_change_anothers():
    seen = []

    def vandal(prompts, completions, **kwargs):
        prompts.clear()
        kwargs["answer"].reverse()
        return np.zeros(len(completions))

    def witness(**kwargs):
        seen.append(kwargs)
        kwargs["log_extra"]("guess", [np.int64(1), "b", None])
        kwargs["log_metric"]("hits", 1)
        kwargs["log_metric"]("hits", 2)
        return [math.nan, True, np.float32(0.5)]

    scored, rewards = score(vandal, witness)
    given = {key: own for key, own in seen[0].items() if not key.startswith("log_")}
    assert given == {
        "prompts": ["q0", "q1", "q2"],
        "completions": ["0", "x", "2"],
        "completion_ids": [[7]] * 3,
        "answer": [0, 1, 2],
        "trainer_state": TrainerState(global_step=4, max_steps=10, epoch=0.5),
    }
    assert [own.rewards.get("witness") for own in scored] == [None, 1, 0.5]
    assert scored[1].extra == {"guess": "b"}
    assert (rewards.logged_metrics(), rewards.logged_metrics()) == ({"logged/hits": 1.5}, {})


def test_trls_own_functions_run_unchanged():
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    texts = ["<think>\na\n</think>\nb", "b", "<think>a"]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    scored, _ = score(think_format_reward, get_soft_overlong_punishment(2, 2), completions=completions)
    assert [own.total for own in scored] == [0.5, -0.5, -0.5]


def test_lambdas_partials_and_instances():
    class Scaled:
        def __call__(self, completions):
            return [2] * len(completions)

    def constant(value, completions, **_):
        return [value] * len(completions)

    scored, _ = score(lambda completions: [1] * 3, partial(constant, value=4), Scaled())
    assert scored[0].rewards == {"lambda": 1, "constant": 4, "Scaled": 2}


def test_closures_are_named_by_their_code_and_values():
    def scaled(by):
        return lambda completions: [by] * len(completions)

    assert name_of(scaled(1)) == name_of(scaled(1)) != name_of(scaled(2))

    class Scaled:
        def __init__(self, scale):
            self.scale = scale

        def __call__(self, completions):
            return [self.scale] * len(completions)

    same, equal, other = Scaled(1), Scaled(1), Scaled(2)
    assert name_of(same) == name_of(equal) != name_of(other)
    assert score(scaled(1), scaled(2))[0][0].total == 3
    assert function_names(["a:f", "b:f", "a:g"]) == ["a.f", "b.f", "g"]


@pytest.mark.parametrize("is_async", [False, True])
def test_verls_compute_score(is_async):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(solution_str == ground_truth) + (data_source == "b")}

    async def later(data_source, solution_str, ground_truth, extra_info=None):
        return compute_score(data_source, solution_str, ground_truth)["score"]

    rows = [{"prompt": "q", "data_source": own, "reward_model": {"ground_truth": "0"}} for own in "aab"]
    assert [own.total for own in score(later if is_async else compute_score, rows=rows)[0]] == [1, 0, 1]


def test_async_functions_run_together():
    events = {}

    async def meet(own, other):
        events.setdefault(own, asyncio.Event()).set()
        await events.setdefault(other, asyncio.Event()).wait()
        return [1] * 3

    assert score(lambda: meet("a", "b"), lambda: meet("b", "a"))[0][0].total == 2


def test_a_function_may_use_its_own_alarm():
    def guarded(completions):
        before = signal.signal(signal.SIGALRM, signal.SIG_IGN)  # which only the main thread may do
        signal.signal(signal.SIGALRM, before)
        return [1] * 3

    assert score(guarded)[0][0].total == 1


def sleeps(completions):
    time.sleep(600)


def spins(completions):
    while True:
        try:  # noqa: SIM105
            sum(range(100))
        except Exception:
            pass


async def waits(completions):
    await asyncio.sleep(600)


@pytest.mark.parametrize("function", [sleeps, spins, waits])
def test_one_that_hangs_is_named(function):
    with pytest.raises(RunError, match=f"function {function.__name__} did not return in 0.2 s"):
        score(function, seconds=0.2)


def test_a_hang_is_named_outside_the_main_thread_too():
    errors = []

    def run():
        with pytest.raises(RunError) as caught:
            score(sleeps, seconds=0.1)
        errors.append(str(caught.value))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert "sleeps did not return" in errors[0]


def test_one_that_raises_is_named_with_its_line():
    def divides(answer):
        return [1 / own for own in answer]

    with pytest.raises(RunError, match=r"divides raised ZeroDivisionError.*\(test_rewards.py, line \d+\)"):
        score(divides)


@pytest.mark.parametrize(
    "result", [None, 1.0, [1, 2], "123", ["1", "2", "3"], [1, 2, math.inf], [[1], [2], [3]]]
)
def test_a_wrong_result_is_named(result):
    with pytest.raises(RunError, match="for each of the 3 completions"):
        score(lambda: result)


def test_a_missing_column_is_refused_before_any_call():
    with pytest.raises(InputError, match=r"needs the argument 'solution'.*answer"):
        RewardFunctions([name_of(lambda completions, solution: [])], (), ROWS[0], 1)
