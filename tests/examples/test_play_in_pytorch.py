import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tribes_jax
from tests.runs.made_up import make_run, quick_export, read
from tribes_jax.jobs.export import export

pytest.importorskip("peft")

EXAMPLE = Path(__file__).parents[2] / "examples" / "play_in_pytorch.py"
WITHOUT_JAX = """
import runpy, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "tribes_jax", "tribes_models"]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def exported(folder, layout):
    make_run(folder / "run", {"agent.layout": layout, "agent.temperature": 1.5})
    export(folder / "run", folder / "out", "peft", with_base=True)
    return folder / "out"


def assert_plays_as_jax(output, folder, probes):
    decisions = [json.loads(line) for line in output.splitlines()]
    questions = [question for row in read(folder / "prompt.json")["rows"] for question in row["questions"]]
    assert len(questions) == 3
    for decision, probe in zip(decisions, probes, strict=True):
        assert decision["state"] == probe["text"]
        for question in questions:
            name = question["name"]
            np.testing.assert_allclose(
                decision["probabilities"][name], probe["probabilities"][name], atol=1e-4
            )
            assert decision["answers"][name] in question["options"]


def test_it_plays_the_shared_layout_where_jax_cannot_be_imported(tmp_path):
    folder = exported(tmp_path, "shared")
    command = [sys.executable, "-c", WITHOUT_JAX, EXAMPLE, folder, "faction_2"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_plays_as_jax(done.stdout, folder, read(folder / "probes.json")["teams"]["faction_2"])


def test_it_plays_a_users_own_units_in_the_kev_layout(tmp_path, monkeypatch, capsys):
    folder = exported(tmp_path, "kev")
    probes = read(folder / "probes.json")["teams"]["faction_1"][::-2]
    (tmp_path / "units.json").write_text(json.dumps([probe["facts"] for probe in probes]))
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(folder), "faction_1", str(tmp_path / "units.json")])
    capsys.readouterr()
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert_plays_as_jax(capsys.readouterr().out, folder, probes)


@pytest.mark.parametrize(("form", "with_base"), [("peft", False), ("vllm", True), ("native", True)])
def test_it_refuses_an_export_that_it_would_play_wrongly(tmp_path, monkeypatch, form, with_base):
    make_run(tmp_path / "run")
    folder = quick_export(tmp_path / "run", tmp_path / "out", form, with_base=with_base)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(folder)])
    with pytest.raises(SystemExit, match="--format peft --with-base"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_it_plays_a_whole_episode_in_which_each_team_has_its_own_adapter(tmp_path, monkeypatch, capsys):
    folder = exported(tmp_path, "shared")
    example = runpy.run_path(str(EXAMPLE))
    agent = example["Agent"](folder)
    for number, probes in enumerate(read(folder / "probes.json")["teams"].values()):
        found = agent.probabilities(number, [probe["facts"] for probe in probes])  # rows of unequal length
        for question, chances in zip(agent.questions, found, strict=True):
            expected = [probe["probabilities"][question["name"]] for probe in probes]
            np.testing.assert_allclose(chances, expected, atol=1e-4)

    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(folder), "--episode", "3"])
    capsys.readouterr()
    example["main"]()
    lines = capsys.readouterr().out.splitlines()
    ticks = [line for line in lines if line.startswith("tick ")]
    world = tribes_jax.load_world(folder)
    assert len(ticks) == world.ticks  # too few for all units to die
    assert [line.split()[:2] for line in lines[-4:]] == [[f"{team}:", "lifetime"] for team in world.teams]
    # Those who decide in a tick are those who outlived the one before.
    survivors = sum(int(line.split()[2]) for line in ticks[1:])
    lifetimes = sum(float(line.split()[2]) for line in lines[-4:]) * world.team_size * world.ticks
    assert survivors - 1 <= lifetimes <= survivors + int(ticks[-1].split()[2]) + 1
