"""The whole job with the real trainer, in this process."""

import contextlib
import copy
import dataclasses
import functools
import io
import json

import jax
import numpy as np
import pytest

from tests.jobs.running import TRAINED, metrics, read, state, train
from tribes_jax.analysis import evaluate
from tribes_jax.config.presets import load_config
from tribes_jax.methods.choose import build
from tribes_jax.runs.checkpoints import digest, leaves
from tribes_jax.runs.folder import adapter_snapshots, checkpoints, evaluations, open_run
from tribes_jax.runs.weights import read_banks

EVALUATED = (*TRAINED, "--eval.episodes", 4, "--eval.every", 3)


@pytest.fixture(scope="module", autouse=True)
def compile_once():
    """Every start gets the first one's compiled programs, and the summary has one scripted player."""
    build_trainer, trainers = build.build_trainer, {}

    def shared_trainer(config, base):
        kind = (config.env, config.mesh)
        if kind not in trainers:
            trainer = trainers[kind] = build_trainer(config, base)
            trainer.init = functools.cache(trainer.init)
            compile_now = functools.cache(functools.partial(trainer.compile, trainer.init(0)))
            trainer.compile = lambda state: compile_now()
        return trainers[kind]

    make_evaluator, evaluators = evaluate.Evaluator, {}

    def shared_evaluator(world, *more):
        return evaluators.setdefault(id(world), make_evaluator(world, *more))

    def only_random(world, episodes, opponent, play=evaluate.scripted_scores):
        world = copy.copy(world)  # the jobs share it
        world.players = {"random": world.players["random"]}
        return play(world, episodes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "scripted_scores", only_random)
        patch.setattr(build, "build_trainer", shared_trainer)
        patch.setattr(evaluate, "Evaluator", shared_evaluator)
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, compile_once):
    """The folder and the output of six updates."""
    folder, output = tmp_path_factory.mktemp("unbroken") / "run", io.StringIO()
    with contextlib.redirect_stdout(output):
        assert train(*EVALUATED, "--out", folder, "--checkpoint.every", 3) == 0
    return folder, output.getvalue()


def test_the_run_folder_follows_the_contract(unbroken):
    folder, _ = unbroken
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [record["update"] for record in records] == [1, 2, 3, 4, 5, 6]
    for record in records:
        assert all(isinstance(value, int | float) for value in record.values())
        assert record["env_steps_per_s"] == record["env_steps"] / record["seconds"] > 0
        assert record["tokens_per_s"] == record["tokens"] / record["seconds"] > 0
        assert np.isfinite(record["loss"])
    assert read(folder / "latest.json")["update"] == 6
    assert list(checkpoints(folder)) == [3, 6]
    assert [path.name for path in evaluations(folder).values()] == [f"evaluation-000{n}.json" for n in "036"]
    assert set(read(folder / "evaluation-0006.json")["metrics"]["lifetime"]) == {"mean", "low", "high"}
    provenance = read(folder / "provenance.json")
    assert provenance["base"]["weight_digest"].startswith("sha256:")
    assert provenance["packages"]["jax"] == jax.__version__
    assert (provenance["world"]["name"], provenance["devices"]["count"]) == ("tribes", 4)
    assert all(
        read(path)["format_version"] == (4 if path.stem == "config" else 1) for path in folder.glob("*.json")
    )
    assert "update 6/6" in (folder / "logs/train.log").read_text()


def test_config_json_is_resolved_and_works_as_config(unbroken):
    config = load_config(unbroken[0] / "config.json")
    given = load_config(TRAINED[1], {"eval.episodes": 4, "eval.every": 3, "checkpoint.every": 3})
    assert config.model.dtype == "float32" and config.model.revision
    assert config.agent == dataclasses.replace(given.agent, punctuation=False)
    assert dataclasses.replace(config, model=given.model, agent=given.agent) == given


def test_the_output_has_devices_compile_time_speed_and_a_summary(unbroken):
    lines = unbroken[1].splitlines()
    assert lines[0].startswith("Devices: 4 × cpu (simulated")
    assert any(line.startswith("Compiled the update in") for line in lines)
    assert sum("decisions/s" in line and "left" in line for line in lines) == 6
    table = [line[4:].rsplit(maxsplit=4)[0] for line in lines[-4:-1]]
    assert sorted(table) == ["agents at update 0", "agents at update 6", "random"]
    assert "\x1b" not in unbroken[1]


def test_three_and_three_updates_equal_six_bit_for_bit(unbroken, tmp_path):
    folder, _ = unbroken
    assert train(*EVALUATED, "--out", tmp_path, "--updates", 3) == 0
    assert state(tmp_path) == state(f"{folder}@3") != state(folder)
    assert train("--resume", tmp_path, "--updates", 6) == 0
    assert state(tmp_path) == state(folder)
    assert metrics(tmp_path) == metrics(folder)
    assert read(tmp_path / "evaluation-0006.json") == read(folder / "evaluation-0006.json")


def test_a_fork_goes_the_same_way_unless_its_seed_differs(unbroken, tmp_path):
    folder, _ = unbroken
    fork = ("--resume", f"{folder}@3", "--eval.episodes", 0, "--out")
    assert train(*fork, tmp_path / "same") == train(*fork, tmp_path / "other", "--seed", 1) == 0
    assert (state(tmp_path / "same"), metrics(tmp_path / "same")) == (state(folder), metrics(folder))
    assert metrics(tmp_path / "other")[:3] == metrics(folder)[:3]
    assert metrics(tmp_path / "other")[3] != metrics(folder)[3]
    assert read(tmp_path / "same/provenance.json")["forked_from"]["update"] == 3
    assert list(evaluations(tmp_path / "same")) == [0, 3]


def test_the_restored_state_is_identical_on_another_mesh(unbroken, tmp_path):
    assert train("--resume", unbroken[0], "--out", tmp_path, "--mesh.model", 2, "--eval.episodes", 0) == 0
    assert read(tmp_path / "provenance.json")["devices"]["mesh"] == {"data": 2, "model": 2}
    assert state(tmp_path) == state(unbroken[0])


def test_the_last_snapshot_holds_the_last_weights(unbroken):
    folder, _ = unbroken
    assert list(adapter_snapshots(folder)) == [6]
    assert digest(read_banks(folder / "adapters/step_6").banks) == digest(open_run(folder).banks())


@pytest.mark.parametrize("within", ["", "adapters/step_6"])
def test_a_warm_start_keeps_the_weights_across_map_sizes_and_resets_the_rest(unbroken, tmp_path, within):
    folder, _ = unbroken
    flags = ("--env.size", 7, "--updates", 0, "--eval.episodes", 0)
    assert train("--warm-start", folder / within, "--out", tmp_path, *flags) == 0
    old, new = open_run(folder).arrays(), open_run(tmp_path).arrays()
    assert digest(new["banks"]) == digest(old["banks"])
    assert any(array.any() for _, array in leaves(old["optimizer"]))
    assert not any(array.any() for _, array in leaves(new["optimizer"]))
    assert new["update"] == 0
    record, config = read(tmp_path / "warm-start.json"), read(tmp_path / "config.json")
    assert (record["update"], record["config"]["env"]["size"], record["notes"]) == (6, 5, [])
    assert (config["env"]["size"], config["lora"]["rank"]) == (7, 2)


def test_non_finite_gradients_stop_the_run_and_cost_it_nothing(unbroken, tmp_path, monkeypatch, capsys):
    build_trainer = build.build_trainer

    def poisoned(config, base):
        trainer = build_trainer(config, base)
        update = trainer.update

        def poison_from_third(state):
            if state.update == 2:
                monkeypatch.setattr(trainer, "model", jax.tree.map(lambda leaf: leaf * np.nan, trainer.model))
            return update(state)

        monkeypatch.setattr(trainer, "update", poison_from_third)
        return trainer

    monkeypatch.setattr(build, "build_trainer", poisoned)
    assert train(*TRAINED, "--out", tmp_path) == 1
    assert "last good state is that of update 2" in capsys.readouterr().err
    assert [record["skipped_steps"] for record in metrics(tmp_path)] == [0, 0, 8, 8, 8]
    monkeypatch.undo()
    assert train("--resume", tmp_path) == 0
    assert state(tmp_path) == state(unbroken[0])


def test_profile_writes_a_trace(unbroken, tmp_path):
    assert train(*TRAINED, "--out", tmp_path, "--updates", 1, "--profile") == 0
    assert [path.stat().st_size > 0 for path in tmp_path.glob("profile/**/*.xplane.pb")] == [True]


@pytest.mark.slow
def test_memory_is_flat_and_nothing_recompiles_over_500_updates(unbroken, tmp_path, monkeypatch):
    psutil = pytest.importorskip("psutil")
    from tribes_jax.jobs.train.display import Display

    compiled, samples, show = [], {}, Display.update

    def count(event, *_, **__):
        if "/compile/" in event:
            compiled.append(event)

    def sample(display, record, total):
        samples[record["update"]] = (
            len(compiled),
            len(jax.live_arrays()),
            psutil.Process().memory_info().rss,
        )
        show(display, record, total)

    monkeypatch.setattr(Display, "update", sample)
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        assert train(*EVALUATED, "--out", tmp_path, "--updates", 500, "--eval.every", 25) == 0
        jax.jit(lambda x: x + 1)(1)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert samples[1][0] == samples[500][0] < len(compiled)
    assert samples[500][1] <= samples[100][1]
    early, late = (np.median([samples[n][2] for n in range(start, start + 50)]) for start in (101, 451))
    assert late - early < 25e6
