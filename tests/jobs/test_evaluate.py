import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import tribes_jax
from tests.runs.made_up import SMALL, make_run, quick_export
from tribes_jax.analysis import evaluate
from tribes_jax.analysis.scores import summarise
from tribes_jax.analysis.statistics import mean_interval
from tribes_jax.cli.main import main
from tribes_jax.config.presets import load_config
from tribes_jax.envs.tribes.events import events
from tribes_jax.recipes.tribes import ledger
from tribes_jax.rl.keys import EpisodeKeys, fold_each, held_out_keys
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import MeshSettings


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated") / "run"
    make_run(folder, updates=(2, 3))
    return folder


def evaluated(out, *flags):
    assert main(["eval", *map(str, flags), "--out", str(out)]) == 0
    return json.loads(out.read_text())


def means(intervals):
    return {name: interval["mean"] for name, interval in intervals.items()}


def test_idle_units_live_exactly_until_their_energy_is_gone(tmp_path, capsys):
    result = evaluated(tmp_path / "idle.json", "--policy", " Idle", "--episodes", 5, "--env.units", 2)
    assert result["metrics"]["lifetime"] == pytest.approx({"mean": 15 / 64, "low": 15 / 64, "high": 15 / 64})
    assert result["teams"]["faction_3"]["answers"]["act"]["wait"] == 5 * 2 * 16
    assert (result["episodes"], result["format_version"]) == (5, 1)
    assert capsys.readouterr().out.startswith("Devices:")
    for group in (result["all"], *result["teams"].values()):
        assert group["survival"]["low"] == [1] * 15 + [0] * 49
        assert means(group["deaths"])["starvation"] == means(group["answer_shares"]["say"])["silence"] == 1
        assert means(group["energy"]["sinks"])["living"] == 16
        social = {"equality": None, "sustainability": None, "never_fed": 1, "peace": 1}
        assert social.items() <= means(group["social"]).items()
    assert result["all"]["social"]["efficiency"]["mean"] == pytest.approx(8 * (1.5 - 16 / 6) / 64)


@pytest.mark.slow
def test_the_details_agree_with_a_plain_count_in_any_chunks_on_any_devices(monkeypatch):
    world, seats = (
        tribes_jax.make("tribes", size=4, units=4, ticks=30),
        ["raider", "hunter", "random", "raider"],
    )
    entrants = {name: name for name in seats}

    def described(devices):
        mesh = make_mesh(MeshSettings(), jax.devices()[:devices])
        evaluator = evaluate.Evaluator(
            world, entrants, mesh, 7, on_tick=lambda tick: ledger.on_tick(world, tick)
        )
        played = evaluator.play(seats, 5)
        ledger.describe(world, played, result := summarise(world, played))
        return result

    result = described(1)
    monkeypatch.setattr(evaluate, "UNITS_AT_ONCE", 16)
    assert jax.tree.leaves(described(4)) == pytest.approx(jax.tree.leaves(result), rel=1e-5)

    @jax.jit
    def step(keys, number, state, obs):
        luck, own = (fold_each(data[None], number)[0] for data in keys)
        action = jnp.concatenate(
            [world.players[name](own, obs)[4 * n : 4 * n + 4] for n, name in enumerate(seats)]
        )
        return *world.step(luck, state, action), events(world.settings, luck, state, action)

    plain, reset = [], jax.jit(lambda keys: world.reset(fold_each(keys.world[None], 0)[0]))
    for keys in map(EpisodeKeys._make, zip(*jax.device_get(held_out_keys(5, np.arange(7))), strict=True)):
        (state, timestep), ticks = reset(keys), []
        for number in range(1, 31):
            state, timestep, happened = step(keys, number, state, timestep.obs)
            food = np.add(happened.energy["berries"], happened.energy["stags"])
            ticks.append([state.energy, food, happened.struck, happened.deaths["attacked"]])
        energy, food, struck, killed = np.array(ticks).swapaxes(0, 1)[:, :, 4:8]  # [ticks, faction 1's units]
        eaten = food.sum(axis=0)
        plain.append(
            {
                "survival": (energy > 0).mean(axis=1),
                "change": energy[-1].mean() - 16,
                "equality": 1 - np.abs(eaten[:, None] - eaten).sum() / (8 * eaten.sum()),
                "peace": 1 - np.mean(struck | killed.cumsum(axis=0)),
                "meal_ticks": [1 + np.flatnonzero(own).mean() for own in food.T if own.any()],
                "berries": np.sum(state.berries),
            }
        )
    meal_ticks = np.concatenate([episode.pop("meal_ticks") for episode in plain])
    mean = {name: np.mean([episode[name] for episode in plain], axis=0) for name in plain[0]}
    team = result["teams"]["faction_1"]
    social, (gained, lost) = (
        means(team["social"]),
        (sum(means(side).values()) for side in team["energy"].values()),
    )
    assert team["survival"]["mean"] == pytest.approx(mean["survival"])
    assert team["lifetime"]["mean"] == pytest.approx(mean["survival"].mean())
    assert sum(means(team["deaths"]).values()) == pytest.approx(1 - mean["survival"][-1])
    assert gained - lost == pytest.approx(mean["change"])
    assert team["deaths"]["attacked"]["mean"] > 0
    assert [social["equality"], social["peace"]] == pytest.approx([mean["equality"], mean["peace"]])
    assert social["sustainability"] == pytest.approx(meal_ticks.mean())
    assert result["map"]["berries"]["mean"][-1] == pytest.approx(mean["berries"])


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


@pytest.mark.parametrize("kind", ["run", pytest.param("export", marks=pytest.mark.slow)])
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


@pytest.mark.parametrize("key", ["seats", "metrics"])
def test_a_file_with_only_part_of_an_evaluation_is_not_overwritten(key, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps({"format_version": 1, key: []}))
    assert main(["eval", "--policy", "idle", "--out", str(tmp_path / "other.json")]) == 2


def test_the_interval_is_students():
    samples = np.random.default_rng(0).random(7)
    low, high = scipy.stats.ttest_1samp(samples, 0).confidence_interval(0.95)
    assert mean_interval(samples) == pytest.approx({"mean": samples.mean(), "low": low, "high": high})
    assert mean_interval(samples[:1]) == {"mean": samples[0], "low": None, "high": None}


def test_the_output_ends_on_each_seats_score(tmp_path, capsys):
    flags = ("--env.size", 4, "--env.units", 2, "--env.ticks", 4, "--episodes", 2)
    evaluated(tmp_path / "a.json", "--seats", "idle", "idle", "idle", "random", *flags)
    title, *_, last = capsys.readouterr().out.splitlines()[-6:]
    assert title.startswith("Held-out scores") and last.split()[:3] == ["faction_3", "(random)", "lifetime"]
