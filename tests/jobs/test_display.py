import io
import sys

import pytest

from tribes_jax.envs.tribes.settings import TribesSettings
from tribes_jax.jobs.train.display import Display
from tribes_jax.runs.log import RunLog
from tribes_jax.terminal import duration

RECORD = {"update": 1, "steps": 1, "loss": 0.25, "lifetime": 0.5, "seconds": 30.0, "decisions_per_s": 1234.0}


class ClosedPipe(io.StringIO):
    def write(self, text):
        raise BrokenPipeError


@pytest.fixture
def display(tmp_path):
    log = RunLog()
    log.open(tmp_path / "train.log")
    yield Display(log, TribesSettings.world_spec, random_weights=False)
    log.close()


def test_a_closed_pipe_loses_nothing_from_the_log(display, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", ClosedPipe())
    display.update(RECORD, 5)
    assert "update 1/5  loss +0.2500  lifetime 0.500  30.0 s" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(("rate", "shown"), [(1234.0, "1,234"), (9.97, "10"), (2.34, "2.3"), (0.213, "0.21")])
def test_a_slow_update_is_not_shown_as_no_speed(display, capsys, rate, shown):
    display.update(RECORD | {"decisions_per_s": rate}, 5)
    assert f"  {shown} decisions/s" in capsys.readouterr().out


def test_durations():
    assert [duration(n) for n in (0.04, 59.99, 3599.6, 90_000)] == [
        "0.0 s",
        "1 min 00 s",
        "1 h 00 min",
        "25 h 00 min",
    ]
