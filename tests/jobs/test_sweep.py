"""Sweeps that start trainers."""

import signal
import sys

import filelock
import pytest

from tests.jobs.running import (
    PATIENCE,
    ROOT,
    SMALL,
    STAND_IN,
    contents,
    process,
    read,
    state,
    updates,
    wait_until,
)
from tests.jobs.written import edit, write_run
from tribes_jax.cli import sweep as command
from tribes_jax.cli.main import main
from tribes_jax.config.presets import load_config
from tribes_jax.jobs.sweep import job

# The stand-in trainer, but seed 0 fails and seed 1 is killed.
FLAKY = f"""
import os, runpy, sys
if any(word.endswith("seed=0") for word in sys.argv):
    sys.exit("error: The disk is full.")
if any(word.endswith("seed=1") for word in sys.argv):
    os.kill(os.getpid(), 9)
runpy.run_module({STAND_IN[1]!r}, run_name="__main__")
"""
HANGING = f"""
import sys
from tribes_jax.cli import main, sweep
sweep.TRAINER = (sys.executable, *{STAND_IN!r}, "--hang-at", "3")
sys.exit(main.main())
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    """A sweep whose members are checked in this process, where JAX has started already."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(job, "in_own_process", lambda function, *arguments, if_killed: function(*arguments))

    def run(line, trainer=STAND_IN):
        monkeypatch.setattr(command, "TRAINER", (sys.executable, *trainer))
        status = main(["sweep", *map(str, SMALL), "--out", str(tmp_path / "out"), *line.split()])
        return status, "".join(capsys.readouterr())

    return run


def test_failed_members_do_not_stop_the_rest_and_finished_ones_are_skipped(sweep, tmp_path):
    out = tmp_path / "out"
    (out / ".locks").mkdir(parents=True)
    with filelock.FileLock(out / ".locks/seed=2"):
        status, said = sweep("--seeds 0-3", ("-c", FLAKY))
    assert status == 1 and said.startswith("Devices: ")
    assert said.partition("1 of 4 finished.\n")[2].splitlines()[:3] == [
        "  seed=0  failed: The disk is full.",
        "  seed=1  failed: it was killed by signal 9, perhaps out of memory",
        "  seed=2  another sweep is training it",
    ]
    assert updates(out / "seed=3") == [1, 2, 3, 4, 5, 6] and read(out / "seed=3/config.json")["seed"] == 3

    before = contents(out / "seed=3")
    status, said = sweep("--seeds 0-3 --shard 4/4", ("-c", "raise SystemExit('started')"))
    assert status == 0 and "1 of 1 finished" in said and contents(out / "seed=3") == before
    assert list(read(out / "members.json")["members"]) == [f"seed={seed}" for seed in range(4)]


@pytest.mark.parametrize(
    ("ending", "expected", "summary"),
    [
        ("sys.exit(143)", 143, "not started"),
        ("sys.exit(130)", 130, "not started"),
        ("os.kill(os.getpid(), 15)", 143, "not started"),
        # The sweep is told to pause, and passes that on to a trainer that cannot save.
        (
            "signal.signal(15, lambda *_: sys.exit('error: Full.')); "
            "os.kill(os.getppid(), 15); time.sleep(900)",
            1,
            "failed: Full.",
        ),
    ],
)
def test_a_members_pause_is_the_sweeps_and_no_failure(sweep, ending, expected, summary):
    status, said = sweep("--seeds 0-1", ("-c", f"import os, signal, sys, time; {ending}"))
    assert status == expected and "Member 2" not in said
    assert f"Paused. 0 of 2 finished.\n  seed=0  {summary}\n" in said


def test_every_member_is_checked_before_any_trains(sweep, tmp_path):
    status, said = sweep("--grid model.base tiny ./nowhere")
    assert status == 2 and "is not a folder" in said and not contents(tmp_path)
    status, said = sweep("--grid mesh.model 1 3")
    assert status == 2 and "Member mesh.model=3_seed=0: " in said and not contents(tmp_path)


def test_a_setting_without_effect_is_warned_of_once(sweep):
    status, said = sweep("--seeds 0-1 --loss.echo 0.3 --dry-run")
    assert status == 0 and said.count("--loss.echo has no effect") == 1


def test_a_member_from_another_version_of_the_world_is_refused(sweep, tmp_path):
    run = write_run(tmp_path / "out/seed=0", config=load_config(SMALL[1]))
    assert sweep("--seeds 0")[0] == 0
    edit(run / "provenance.json", world={"name": "tribes", "version": 0})
    status, said = sweep("--seeds 0")
    assert status == 2 and "another version of the world" in said


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_pauses_the_member_and_the_same_command_goes_on(number, sweep, tmp_path):
    out, output = tmp_path / "out", tmp_path / "output"
    with process(("-c", HANGING), "sweep", *SMALL, "--seeds", "0-1", "--out", out, output=output) as child:
        try:
            wait_until(lambda: "update 2/6" in output.read_text(), child, output)
        finally:
            child.send_signal(number)
        assert child.wait(PATIENCE) == 128 + number
    assert "Paused. 0 of 2 finished.\n  seed=0  at update 2 of 6\n  seed=1  not started" in output.read_text()
    assert sweep("--seeds 0-1 --shard 1/2 --updates 7")[0] == 0
    assert updates(out / "seed=0") == [1, 2, 3, 4, 5, 6, 7] and not (out / "seed=1").exists()
    (resume,) = read(out / "seed=0/provenance.json")["resumes"]
    assert (resume["update"], resume["changed"]) == (2, {"updates": [6, 7]})


@pytest.mark.slow
def test_two_shards_at_once_give_the_runs_that_train_gives_and_a_report(tmp_path):
    out, tribes = (
        tmp_path / "out",
        ("-c", "import sys; from tribes_jax.cli.main import main; sys.exit(main())"),
    )
    flags = (*SMALL, "--updates", 2, "--eval.episodes", 4)
    shard = ("sweep", *flags, "--seeds", "0-1", "--out", out, "--shard")
    with (
        process(tribes, *shard, "1/2", output=tmp_path / "1") as first,
        process(tribes, *shard, "2/2", output=tmp_path / "2") as second,
    ):
        assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0), (tmp_path / "1").read_text()
    with process(
        tribes, "train", *flags, "--seed", 1, "--out", tmp_path / "a", output=tmp_path / "3"
    ) as alone:
        assert alone.wait(PATIENCE) == 0
    assert state(out / "seed=1") == state(tmp_path / "a") != state(out / "seed=0")
    assert main(["report", str(out), "--out", str(out / "report"), "--no-scripted"]) == 0
    assert ",lifetime,2,2,true," in (out / "report/groups.csv").read_text()
