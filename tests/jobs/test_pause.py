"""Signals to real processes whose devices are stuck in an update that never ends."""

import shlex
import signal

import pytest

from tests.jobs.running import (
    PATIENCE,
    SMALL,
    STAND_IN,
    process,
    read,
    train,
    two_processes,
    updates,
    wait_until,
)
from tribes_jax.runs.folder import checkpoints, open_run


def assert_paused_at_2(folder):
    assert list(checkpoints(folder)) == [2] == [read(folder / "latest.json")["update"]]
    assert open_run(folder).arrays()["update"] == 2
    assert updates(folder) == [1, 2]
    assert (folder / "adapters/step_2/STABLE").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_saves_the_last_finished_update_and_says_how_to_go_on(stand_in, tmp_path, number):
    folder, output = tmp_path / "it's a run", tmp_path / "output"
    with process(STAND_IN, "--hang-at", 3, *SMALL, "--out", folder, "--devices", 4, output=output) as child:
        wait_until(lambda: "hanging" in output.read_text(), child, output)
        child.send_signal(number)
        child.send_signal(number)  # make and Slurm both pass a signal on, so it often comes twice
        assert child.wait(PATIENCE) == 128 + number
    assert_paused_at_2(folder)
    *_, message, command = output.read_text().splitlines()
    assert message.startswith("Paused with update 2 saved") and "Traceback" not in output.read_text()
    assert train(*shlex.split(command)[2:]) == 0
    assert updates(folder) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_signal_during_start_up_leaves_nothing(tmp_path):
    folder, output = tmp_path / "run", tmp_path / "output"
    with process(STAND_IN, *SMALL, "--out", folder, output=output) as child:
        wait_until(folder.exists, child, output, interval=0.001)
        child.terminate()
        assert child.wait(PATIENCE) == 143
    assert "Stopped before training began" in output.read_text() and not folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize("other_is_killed", [False, True])
def test_a_signal_to_one_process_pauses_the_whole_job(tmp_path, other_is_killed):
    folder, outputs = tmp_path / "run", [tmp_path / "0.txt", tmp_path / "1.txt"]
    with two_processes(STAND_IN, "--hang-at", 3, *SMALL, "--out", folder, outputs=outputs) as (leader, other):
        wait_until(lambda: all("hanging" in output.read_text() for output in outputs), leader, outputs[0])
        if other_is_killed:
            other.kill()
            leader.terminate()
        else:
            other.terminate()
            assert other.wait(PATIENCE) == 143, outputs[1].read_text()
        assert leader.wait(PATIENCE) == 143, outputs[0].read_text()
    assert_paused_at_2(folder)
    assert "Paused with update 2 saved" in outputs[0].read_text()
