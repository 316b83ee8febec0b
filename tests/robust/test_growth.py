"""Ten times the input costs at most about ten times the calls, the memory and the bytes read or written."""

import cProfile
import pstats
import sys
import tracemalloc
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest

from tests.jobs.written import write_run
from tests.runs.traces import trace
from tribes_jax.analysis import seeds, statistics, write_evaluation
from tribes_jax.cli.main import main
from tribes_jax.config.presets import load_config
from tribes_jax.envs.spec import EnvSpec
from tribes_jax.envs.text_protocol import Outcome, Task
from tribes_jax.envs.tribes.viewer import TribesViewer
from tribes_jax.envs.tribes.viewer.pictures import Painter
from tribes_jax.envs.viewer import Viewer
from tribes_jax.files import write_json
from tribes_jax.jobs.replay import encode
from tribes_jax.jobs.report import job as report
from tribes_jax.jobs.sweep.file import SweepFile
from tribes_jax.jobs.sweep.grid import plan_members
from tribes_jax.methods.choose.method import record_episode
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.runs import folder as layout
from tribes_jax.runs.records import write_records
from tribes_jax.runs.tables import write_rows
from tribes_jax.runs.writer import RunWriter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes of a process")

MOST = 12  # lists grow in steps, and numbers get longer


def costs(job):
    def moved():
        counts = psutil.Process().io_counters()
        return counts.read_chars + counts.write_chars

    before = moved()
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile:
            job()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return {"bytes": moved() - before, "memory": peak, "calls": pstats.Stats(profile).total_calls}


@pytest.fixture
def grows_evenly(tmp_path):
    """`prepare(folder, size)` returns the job to measure."""

    def check(prepare, usual):
        prepare(tmp_path / "imports", usual)()
        small, large = (costs(prepare(tmp_path / str(size), size)) for size in (usual, 10 * usual))
        growth = {name: round(large[name] / small[name], 1) for name in small}
        assert max(growth.values()) <= MOST, growth

    return check


def test_the_measure_tells_a_square_from_a_line(grows_evenly):
    grows_evenly(lambda _, size: lambda: sum(abs(n) for n in range(size)), 100)
    with pytest.raises(AssertionError):
        grows_evenly(lambda _, size: lambda: sum(abs(n) for n in range(size * size)), 20)


def reporting(folder):
    def job():
        seeds._distinct_resamples.cache_clear()
        report.report([str(folder / "runs")], folder / "report", scripted=False)

    return job


@pytest.mark.parametrize("pictures", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_report_of_long_runs(grows_evenly, monkeypatch, pictures):
    def prepare(folder, updates):
        for seed in range(3):
            write_run(folder / f"runs/{seed}", settings={"seed": seed, "updates": updates, "eval.every": 10})
        return reporting(folder)

    if not pictures:
        monkeypatch.setattr(report, "draw", lambda section: {})
    grows_evenly(prepare, 100)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["seed", "optim.warmup_updates"])
def test_a_report_of_a_large_sweep(grows_evenly, monkeypatch, axis):
    def prepare(folder, runs):
        members = {f"{axis}={n}": {"variant": "plain"} for n in range(runs)}
        for number, name in enumerate(members):
            write_run(folder / "runs" / name, number / runs, {axis: number, "updates": 1})
        write_json(folder / "runs/members.json", {"format_version": 1, "members": members})
        return reporting(folder)

    monkeypatch.setattr(report, "draw", lambda section: {})
    grows_evenly(prepare, 12)


def test_planning_a_sweep_and_looking_at_its_folder(grows_evenly):
    def prepare(folder, count):
        for member in plan_members(SweepFile(), None, {"updates": 1}, {"seed": f"1-{count}"})[::2]:
            write_run(folder / member.name, config=member.config)
        line = ["sweep", "--seeds", f"1-{count}", "--updates", "1", "--out", str(folder), "--dry-run"]
        return lambda: main(line) == 0 or pytest.fail("refused")

    grows_evenly(prepare, 10)


@pytest.mark.parametrize("longer", ["run", "batch", "episodes"])
def test_a_text_policys_records(grows_evenly, longer):
    def prepare(folder, size):
        sizes = {"run": 1, "batch": 2, "episodes": 2, longer: size}
        traces = [trace(n % 3 / 2, ["go"] * sizes["episodes"], task=str(n)) for n in range(sizes["batch"])]
        folder.mkdir()

        def train():
            for update in range(1, sizes["run"] + 1):
                write_records(folder, update, traces, {"loss": 0.5}, episodes=longer != "run")

        return train

    grows_evenly(prepare, 100)


def test_opening_and_rewinding_a_run(grows_evenly):
    def prepare(folder, updates):
        write_run(folder, settings={"updates": updates, "eval.every": 10})
        for name in layout.TABLES:
            write_rows(folder / name, [{"step": str(n + 1), "loss": "0.5"} for n in range(updates)])
        for update in range(0, updates, 10):
            layout.checkpoint_path(folder, update).mkdir()
            layout.rollouts_path(folder, update).mkdir(parents=True)

        def rewind():
            writer = RunWriter(folder, new=False)
            assert writer.rewind(layout.open_run(f"{folder}@{updates // 2}").update)
            writer.close()

        return rewind

    grows_evenly(prepare, 100)


def test_the_statistics_of_many_episodes(grows_evenly):
    def prepare(_, episodes):
        generator = np.random.default_rng(0)
        world = SimpleNamespace(scores=("reward",), benchmark_tasks=None, kind_of=lambda task: "toy")
        vars(world).update(
            spec=EnvSpec("Toy"), measures=(), prompts=lambda tasks: [task.name for task in tasks]
        )
        tasks = write_evaluation.HeldOutSet([Task(str(n), {}) for n in range(episodes)], episodes, 0)
        outcomes = [Outcome({"goal": reward}, {}, "game_done") for reward in generator.random(episodes)]
        said, hidden = generator.integers(9, size=(episodes, 8, 9)), generator.integers(2, size=(episodes, 8))

        def summarise():
            result = write_evaluation.summarise(world, tasks, outcomes)
            write_evaluation.compare(result, result)
            statistics.information_against_shuffled(said, hidden, 0)

        return summarise

    grows_evenly(prepare, 256)


@pytest.fixture(scope="module")
def long_episode():
    """Of 640 ticks, in which nobody starves."""
    config = load_config(None, {"env.size": 4, "env.units": 1, "env.ticks": 640, "env.living_cost": 0})
    world = config.env.world()
    teams = [{"name": team, "individual_weight": 1, "player": "idle"} for team in world.teams]
    about = {"generator": "", "env": config.stored_env(), "seed": 0, "episode": 0, "random_weights": False}
    mesh = make_mesh(config.mesh, jax.devices()[:1])
    record = (
        about | {"teams": teams} | record_episode(world, TribesViewer().snapshot, ["idle"] * 4, mesh, 0, 0)
    )
    assert len(record["frames"]) == 641
    return record


def ending(record, ticks):
    return record | {"env": record["env"] | {"ticks": ticks}, "frames": record["frames"][-ticks - 1 :]}


@pytest.mark.parametrize(
    ("viewer", "suffix"),
    [
        (TribesViewer(), ".html"),
        (TribesViewer(), ".json"),
        (Viewer(), ".html"),
        pytest.param(Viewer(), ".gif", marks=pytest.mark.slow),
    ],
)
def test_a_replay_of_many_ticks(grows_evenly, long_episode, viewer, suffix):
    def prepare(_, ticks):
        return partial(encode, ending(long_episode, ticks), viewer, suffix)

    grows_evenly(prepare, 64)


def test_a_frame_of_a_gif_costs_the_same_however_long_the_past(long_episode):
    painters = {ticks: Painter(ending(long_episode, ticks)) for ticks in (213, 639)}
    painters[213].picture(0)
    short, long = (costs(partial(painter.picture, ticks))["calls"] for ticks, painter in painters.items())
    assert long < 1.2 * short
