import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import tribes_jax
from tests.runs.made_up import SMALL, make_run, quick_export
from tribes_jax.analysis import evaluate
from tribes_jax.analysis.statistics import mean_interval
from tribes_jax.cli.main import main
from tribes_jax.jobs.presets import load_config


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated") / "run"
    make_run(folder, updates=(2, 3))
    return folder


def evaluated(out, *flags):
    assert main(["eval", *map(str, flags), "--out", str(out)]) == 0
    return json.loads(out.read_text())


def test_idle_units_live_exactly_until_their_energy_is_gone(tmp_path, capsys):
    result = evaluated(tmp_path / "idle.json", "--policy", " Idle", "--episodes", 5, "--env.units", 2)
    assert result["metrics"]["lifetime"] == pytest.approx({"mean": 15 / 64, "low": 15 / 64, "high": 15 / 64})
    assert result["teams"]["faction_3"]["answers"]["act"]["wait"] == 5 * 2 * 16
    assert (result["episodes"], result["format_version"]) == (5, 1)
    assert capsys.readouterr().out.startswith("Devices:")


def test_each_seat_is_played_by_its_own_player_and_an_export_plays_as_its_run(run, tmp_path):
    export = quick_export(run, tmp_path / "export")
    first, same, earlier = (
        evaluated(tmp_path / "seats.json", "--seats", "idle", source, "idle", source, "--episodes", 4)
        for source in (run, export, f"{run}@2")
    )
    assert first["env"] == json.loads(json.dumps(load_config(None, SMALL).to_json()["env"]))
    acts = [team["answers"]["act"] for team in first["teams"].values()]
    assert [sum(counts.values()) == counts["wait"] for counts in acts] == [True, False, True, False]
    assert first["teams"] == same["teams"] != earlier["teams"]
    assert (first["seats"][1]["update"], earlier["seats"][1]["update"]) == (3, 2)


@pytest.mark.parametrize("kind", ["run", "export"])
def test_the_script_takes_its_devices_and_a_checkpoint_named_like_a_player(kind, run, tmp_path):
    (tmp_path / "idle").symlink_to(run if kind == "run" else quick_export(run, tmp_path / "export"))
    command = [
        sys.executable,
        Path(__file__).parents[2] / "eval.py",
        "--checkpoint",
        "idle",
        "--devices",
        "2",
    ]
    subprocess.run([*command, "--episodes", "2", "--out", "out.json"], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "out.json").read_text())["seats"][0]["update"] == 3


def test_results_depend_on_the_seed_but_not_on_chunks_or_devices(tmp_path, monkeypatch):
    flags = ("--policy", "forager", "--episodes", 10, "--env.units", 2)
    whole = evaluated(tmp_path / "a.json", *flags)
    assert evaluated(tmp_path / "a.json", *flags, "--seed", 1)["metrics"] != whole["metrics"]
    monkeypatch.setattr(evaluate, "UNITS_AT_ONCE", 24)
    world = tribes_jax.make("tribes", units=2)
    world.players = {name: world.players[name] for name in ("idle", "forager")}
    in_chunks = evaluate.scripted_scores(world, 10)["forager"]
    assert in_chunks["metrics"]["lifetime"] == pytest.approx(whole["metrics"]["lifetime"])
    assert in_chunks["teams"]["faction_0"]["answers"] == whole["teams"]["faction_0"]["answers"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "Say who plays"),
        (["--policy", "talkr"], "nearest player is talker"),
        (["--policy", "idle", "--checkpoint", "x"], "not both"),
        (["--checkpoint", "no/such/run"], "does not exist"),
        (["--seats", "idle", "idle"], "give 4"),
        (["--policy", "idle", "--episodes", "0"], "--episodes"),
        (["--policy", "idle", "--out", "."], "is a folder"),
    ],
)
def test_bad_input_gets_one_message(flags, cause, capsys):
    assert main(["eval", *flags]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


def test_a_file_that_is_no_evaluation_is_not_overwritten(run):
    before = (run / "config.json").read_bytes()
    assert main(["eval", "--policy", "idle", "--out", str(run / "config.json")]) == 2
    assert (run / "config.json").read_bytes() == before


def test_the_interval_is_students():
    samples = np.random.default_rng(0).random(7)
    low, high = scipy.stats.ttest_1samp(samples, 0).confidence_interval(0.95)
    assert mean_interval(samples) == pytest.approx({"mean": samples.mean(), "low": low, "high": high})
    assert mean_interval(samples[:1]) == {"mean": samples[0], "low": None, "high": None}
