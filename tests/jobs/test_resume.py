"""Resuming, forking and rewinding, with an update that costs nothing."""

import dataclasses
import json
import shutil

import pytest

from tests.jobs.running import SMALL, contents, metrics, read, refusal, state, train, updates
from tribes_jax.config.history import periods
from tribes_jax.config.presets import override, stored_config
from tribes_jax.config.resume import fit_mesh
from tribes_jax.config.schema import Config
from tribes_jax.methods.choose import build
from tribes_jax.runs.folder import adapter_snapshots, checkpoints, open_run


@pytest.fixture
def run(stand_in, tmp_path):
    """Six updates, with checkpoints of 2, 4 and 6."""
    folder = tmp_path / "my run"
    assert train(*SMALL, "--out", folder, "--checkpoint.every", 2) == 0
    return folder


def edit(path, section, **values):
    stored = read(path)
    stored[section] |= values
    path.write_text(json.dumps(stored))


def test_changed_settings_are_listed_and_kept(run, capsys):
    assert train("--resume", run, "--updates", 7, "--optim.lr", "1e-4") == 0
    listed = [line.strip() for line in capsys.readouterr().out.splitlines() if "changed:" in line]
    assert listed == ["changed: --updates 6 -> 7", "changed: --optim.lr 0.003 -> 0.0001"]
    assert read(run / "config.json")["optim"]["lr"] == 1e-4
    (entry,) = read(run / "provenance.json")["resumes"]
    assert (entry["update"], entry["changed"]) == (6, {"updates": [6, 7], "optim.lr": [0.003, 1e-4]})


def test_the_first_command_works_again_with_resume_added(run, capsys):
    before = state(run)
    assert train(*SMALL, "--out", run, "--checkpoint.every", 2, "--resume", run) == 0
    output = capsys.readouterr().out
    assert "changed:" not in output and "raise --updates" in output
    assert (state(run), updates(run)) == (before, [1, 2, 3, 4, 5, 6])


def test_what_would_corrupt_the_run_is_refused_and_changes_nothing(run, capsys):
    before = contents(run)
    for flags, cause in [
        (("--lora.rank", 4), "--lora.rank would change from 2 to 4"),
        (("--lora.alpha", 4), "--lora.alpha would change"),
        (("--lora.targets", "q_proj"), "--lora.targets would change"),
        (("--agent.layout", "kev"), "--agent.layout would change"),
        (("--model.base", "other/base"), "--model.base would change from tiny to other/base"),
        (("--model.revision", "abc123"), "--model.revision would change"),
        (("--model.random-weights",), "--model.random-weights would change"),
        (("--optim.algorithm", "muon"), "--optim.algorithm would change"),
        (("--critic.enabled",), "--critic.enabled would change"),
        (("--seed", 1), "Add --out"),
        (("--updates", 5), "Give 6 or more"),
        (("--warm-start", run), "not both"),
    ]:
        assert cause in refusal(capsys, "--resume", run, *flags)
    assert "Choose from 2, 4, 6" in refusal(capsys, "--resume", f"{run}@3")
    assert "does not exist" in refusal(capsys, "--resume", run / "missing")
    assert contents(run) == before


@pytest.mark.parametrize(
    ("name", "section", "values", "cause"),
    [
        ("provenance.json", "world", {"version": 0}, "from tribes version 0"),
        ("provenance.json", "base", {"weight_digest": "sha256:0"}, "not those that it was trained on"),
        ("provenance.json", "base", {"revision": "v0"}, "revision would change from v0"),
        ("config.json", "lora", {"rank": 3}, "does not fit these settings"),
    ],
)
def test_a_run_of_another_world_base_or_rank_is_refused(run, capsys, name, section, values, cause):
    edit(run / name, section, **values)
    before = contents(run)
    assert cause in refusal(capsys, "--resume", run, "--updates", 8)
    assert contents(run) == before


def test_a_critic_is_not_resumed_on_other_facts(run, capsys):
    edit(run / "config.json", "critic", enabled=True)
    flags = ("--env.max-energy", 34, "--env.max-berries", 3)  # its table would keep its length
    assert "--env.max-energy, --env.max-berries" in refusal(capsys, "--resume", run, *flags)


def test_a_fork_remembers_the_settings_that_its_parent_trained_with(run, tmp_path):
    assert train("--resume", run, "--updates", 8, "--optim.lr", 0.5) == 0
    assert train("--resume", run, "--out", tmp_path / "fork", "--updates", 9, "--optim.lr", 0.25) == 0
    fork = open_run(tmp_path / "fork")
    history = periods(fork, stored_config(fork.config(), "fork"))
    rates = [(period.after, period.settings["optim.lr"]) for period in history]
    assert rates[0][0] == 0 and rates[0][1] < 0.25 and rates[1:] == [(6, 0.5), (8, 0.25)]


def test_a_base_folder_may_move(stand_in, tmp_path):
    shutil.copytree(build.resolve(Config())[1].folder, tmp_path / "base")
    assert train(*SMALL, "--out", tmp_path / "run", "--model.base", tmp_path / "base", "--updates", 1) == 0
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert train("--resume", tmp_path / "run", "--model.base", moved, "--updates", 2) == 0
    assert updates(tmp_path / "run") == [1, 2]


@pytest.mark.parametrize("lost", [[6], [2, 4, 6]])
def test_after_a_kill_each_update_is_recorded_once(run, lost):
    expected = (state(run), metrics(run))
    for update in lost:
        (run / f"checkpoints/{update}").rename(run / f"checkpoints/{update}.orbax-checkpoint-tmp")
    (run / "adapters/step_6/STABLE").unlink()
    if 2 in lost:
        (run / "latest.json").unlink()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"update": 7, "lo')
    assert train("--resume", run) == 0
    assert (state(run), metrics(run)) == expected
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["2", "4", "6"]
    assert (run / "adapters/step_6/STABLE").exists()


def test_going_back_in_place_keeps_what_came_later(run):
    last = state(run)
    assert train("--resume", f"{run}@2", "--updates", 3) == 0
    assert (updates(run), list(checkpoints(run)), list(adapter_snapshots(run))) == ([1, 2, 3], [2, 3], [3])
    (aside,) = (run / "superseded").iterdir()
    assert (state(aside), updates(aside)) == (last, [1, 2, 3, 4, 5, 6])


def test_a_fork_leaves_its_source_alone(run, tmp_path):
    before = contents(run)
    assert train("--resume", f"{run}@4", "--out", tmp_path / "fork", "--updates", 5) == 0
    assert updates(tmp_path / "fork") == [1, 2, 3, 4, 5]
    assert contents(run) == before


def test_a_damaged_checkpoint_is_named_and_the_one_offered_works(run, capsys):
    last = state(run)
    (run / "checkpoints/6/manifest.ocdbt").write_bytes(b"")
    message = refusal(capsys, "--resume", run)
    assert f"{run / 'checkpoints/6'} is damaged" in message and f"'{run}@4'" in message
    assert train("--resume", f"{run}@4") == 0
    assert state(run) == last


@pytest.mark.parametrize(
    ("stored", "given", "devices", "expected"),
    [
        ((2, 2), {}, 4, (2, 2)),
        ((2, 2), {}, 1, (None, 1)),
        ((2, 2), {}, 8, (None, 2)),
        ((None, 4), {}, 2, (None, 2)),
        ((4, 1), {"mesh.model": 2}, 4, (None, 2)),
        ((2, 2), {"mesh.data": 4}, 4, (4, 1)),
        ((None, 1), {"mesh.model": 3}, 4, (None, 3)),
    ],
)
def test_a_stored_mesh_bends_to_the_devices_but_a_flag_does_not(stored, given, devices, expected):
    old = override(Config(), dict(zip(("mesh.data", "mesh.model"), stored, strict=True)))
    assert dataclasses.astuple(fit_mesh(old, override(old, given), devices).mesh) == expected
