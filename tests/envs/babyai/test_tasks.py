"""The 112 benchmark tasks."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from scripts import make_babyai_tasks
from tests.envs.babyai import reference
from tribes_jax.envs.babyai import tasks, view
from tribes_jax.envs.babyai.levels import FAMILIES, NAMES, level_name
from tribes_jax.envs.babyai.mission import mission_text
from tribes_jax.errors import InputError


def test_the_file_is_what_the_script_makes():
    assert (
        Path(tasks.__file__).with_name(tasks.FILE).read_text(encoding="utf-8")
        == make_babyai_tasks.file_text()
    )


def test_the_last_seed_of_each_family_is_held_out():
    assert [task[:3] for task in tasks.tasks()] == [(n, FAMILIES[n // 4], 1234 + n % 4) for n in range(112)]
    assert [task.id for task in tasks.tasks() if task.held_out] == list(range(3, 112, 4))


def test_missions_and_levels_are_agentboards(reference_data):
    lines = (reference_data / "babyai" / "test.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    states = [reference.row(tasks.task_states(), task.id) for task in tasks.tasks()]
    assert [(mission_text(state.mission), NAMES[state.level]) for state in states] == [
        (row["goal"], level_name(row["additional_info"]["subtask"])) for row in rows
    ]


def test_a_traced_id_starts_the_task_as_minigrid_does():
    def start(task):
        state = tasks.task_state(task)
        return state, view.image(state)

    states, images = jax.device_get(reference.quick_jit(jax.vmap(start))(np.arange(112)))
    for task in tasks.tasks():
        env, state = make_babyai_tasks.benchmark_env(task.id), reference.row(states, task.id)
        np.testing.assert_array_equal(images[task.id], env.gen_obs()["image"])
        assert (mission_text(state.mission), task.mission, state.max_steps) == (
            env.mission,
            env.mission,
            env.max_steps,
        )
    np.testing.assert_equal(jax.device_get(tasks.task_state(57)), reference.row(states, 57))


@pytest.mark.parametrize("task", [-1, 112, 1.0, "3"])
def test_an_unknown_task_is_refused(task):
    with pytest.raises(InputError, match="from 0 to 111"):
        tasks.task_state(task)
