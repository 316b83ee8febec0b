"""The disk fills up at each write of a job in turn: one line says so, and the job can then be finished."""

import contextlib
import errno
import itertools
import os
import shutil
import sys

import pytest

from tests.jobs.running import SMALL, contents, metrics, state, train
from tribes_jax.cli.main import main
from tribes_jax.runs.folder import is_run

pytestmark = pytest.mark.usefixtures("stand_in")


class Disk:
    """Counts the files and folders that Python makes below `folder`, and refuses all but the first `room`."""

    folder, room, refused = None, 0, False

    def __call__(self, event, arguments):
        if self.folder is None or event not in ("open", "os.mkdir") or isinstance(arguments[0], int):
            return
        path = os.path.realpath(os.fsdecode(arguments[0]))
        writes = arguments[2] & (os.O_WRONLY | os.O_RDWR) if event == "open" else not os.path.isdir(path)  # noqa: PTH112
        if writes and path.startswith(str(self.folder)):
            self.room -= 1
            if self.room < 0:
                self.refused = True
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    @contextlib.contextmanager
    def holding(self, folder, room):
        self.folder, self.room, self.refused = folder, room, False
        try:
            yield
        finally:
            self.folder = None


@pytest.fixture(scope="module")
def disk():
    sys.addaudithook(disk := Disk())  # for good: a hook cannot be removed
    return disk


def each_failure(disk, capsys, folder, words, prepare=lambda: None):
    """Yields after each run of the command in a fresh `folder`, with room for one more write each time."""
    for room in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        prepare()
        capsys.readouterr()
        with disk.holding(folder, room):
            status = main([*map(str, words)])
        if not disk.refused:
            assert status == 0 and room > 0
            return
        lines = capsys.readouterr().err.splitlines()
        assert status in (1, 2) and len(lines) == 1 and "No space left" in lines[0], (room, status, lines)
        yield


@pytest.fixture
def run(tmp_path):
    assert train(*SMALL, "--out", tmp_path / "run", "--updates", 2, "--checkpoint.every", 1) == 0
    return tmp_path / "run"


@pytest.mark.slow
def test_a_new_run(disk, capsys, tmp_path, run):
    out = tmp_path / "disk" / "run"
    flags = (*SMALL, "--out", out, "--updates", 2, "--checkpoint.every", 1)
    for _ in each_failure(disk, capsys, out.parent, ("train", *flags)):
        assert (train("--resume", out) if is_run(out) else train(*flags)) == 0
        assert (state(out), metrics(out)) == (state(run), metrics(run))


@pytest.mark.slow
def test_a_rewind_keeps_the_later_checkpoint(disk, capsys, tmp_path, run):
    out, later = tmp_path / "disk" / "run", state(run)
    words = ("train", "--resume", f"{out}@1", "--updates", 1)
    for _ in each_failure(disk, capsys, out.parent, words, lambda: shutil.copytree(run, out)):
        assert main([*map(str, words)]) == 0 and state(out) == state(f"{run}@1")
        assert [state(path.parents[1]) for path in out.glob("superseded/*/checkpoints/2")] == [later]


@pytest.mark.slow
def test_a_fork_leaves_its_source_alone(disk, capsys, tmp_path, run):
    out, before = tmp_path / "disk" / "fork", contents(run)
    flags = ("--resume", f"{run}@1", "--out", out)
    for _ in each_failure(disk, capsys, out.parent, ("train", *flags)):
        assert (train("--resume", out) if is_run(out) else train(*flags)) == 0
        assert state(out) == state(run) and contents(run) == before


@pytest.mark.parametrize("form", ["native", "peft"])
def test_an_export_is_whole_or_absent(disk, capsys, tmp_path, run, form):
    out = tmp_path / "disk" / "export"
    for _ in each_failure(
        disk, capsys, out.parent, ("export", run, "--no-probes", "--format", form, "--out", out)
    ):
        assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (("eval", "--policy", "random", *SMALL, "--episodes", 4), "scores.json"),
        (("replay", "--seats", *["random"] * 4, *SMALL), "replay.html"),
    ],
)
def test_an_earlier_output_stays(disk, capsys, tmp_path, command, name):
    assert main([*map(str, (*command, "--out", tmp_path / name))]) == 0
    out = tmp_path / "disk" / name
    for _ in each_failure(
        disk, capsys, out.parent, (*command, "--out", out), lambda: shutil.copy(tmp_path / name, out)
    ):
        assert contents(out.parent) == {out: (tmp_path / name).read_bytes()}


@pytest.mark.slow
def test_a_report_can_be_made_again(disk, capsys, tmp_path, run):
    words = ("report", run, "--no-scripted", "--out", tmp_path / "disk" / "report")
    for _ in each_failure(disk, capsys, tmp_path / "disk", words):
        assert main([*map(str, words)]) == 0
