import itertools
import json
import subprocess
import sys
from collections import Counter

import jax
import numpy as np
import pytest
from PIL import Image, ImageColor, ImageSequence

import tribes_jax
from tests.runs.made_up import make_run, quick_export
from tribes_jax.agents.choose.agent import ChooseAgent
from tribes_jax.agents.choose.prompts import build_prompt
from tribes_jax.agents.settings import LoraSettings
from tribes_jax.cli.main import main
from tribes_jax.envs.tribes.viewer import TribesViewer, pictures, scene
from tribes_jax.jobs.replay import encode
from tribes_jax.methods.choose.method import prompt_text
from tribes_models.base import find_base

# Units die within the episode, and a faction does not fit one microbatch.
WORLD = {"env.size": 4, "env.units": 3, "env.ticks": 8, "env.start_energy": 5, "rollout.max_in_flight": 2}
SMALL = [f"--{name}={value}" for name, value in WORLD.items()]


def run_command(name, out, *flags):
    assert main([name, *map(str, flags), "--out", str(out)]) == 0
    return json.loads(out.read_text()) if out.suffix == ".json" else out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replayed") / "run"
    return folder, make_run(folder, WORLD)


@pytest.fixture(scope="module")
def mixed(run, tmp_path_factory):
    flags = ("--seats", "talker", run[0], "talker", run[0], "--seed", 7)
    return flags, run_command("replay", tmp_path_factory.mktemp("mixed") / "a.json", *flags)


@pytest.fixture(scope="module")
def default_world(tmp_path_factory):
    seats = ("--seats", "hunter", "hunter", "raider", "raider")
    return run_command("replay", tmp_path_factory.mktemp("default") / "a.json", *seats)


def decisions_of(record, team):
    size = record["env"]["units"]
    return [each for frame in record["frames"] for each in frame["decisions"][team * size :][:size] if each]


def assert_adds_up(records, evaluation):
    for n, team in enumerate(evaluation["teams"].values()):
        for name in ("lifetime", "reward"):
            mean = np.mean([record["scores"][name][n] for record in records])
            assert mean == pytest.approx(team[name]["mean"], abs=1e-5)
        answers = [each["answers"] for record in records for each in decisions_of(record, n)]
        for question, column in zip(records[0]["questions"], np.transpose(answers), strict=True):
            chosen = Counter(question["options"][option] for option in column)
            assert chosen == Counter(team["answers"][question["name"]])


def test_each_seat_shows_the_objective_of_its_own_run(run, tmp_path):
    social = {"env.individual_weights": (0.5,), "rollout.shared_noise": 1}
    make_run(tmp_path / "social", WORLD | social)
    seats = ("--seats", run[0], tmp_path / "social", run[0], "talker")
    record = run_command("replay", tmp_path / "a.json", *seats)
    assert [team["individual_weight"] for team in record["teams"][:3]] == [0.1, 0.5, 0.7]
    page = TribesViewer().page(record).partition("<script")[0]
    assert "Faction 1: Shared noise credits" in page and "Speaking is rewarded" not in page


def test_models_and_scripted_players_do_just_what_they_do_in_eval(mixed, tmp_path):
    flags, record = mixed
    assert 0 < min(record["scores"]["lifetime"]) < 1
    assert_adds_up([record], run_command("eval", tmp_path / "e.json", *flags, "--episodes", 1))


def test_episodes_are_numbered_as_in_eval(mixed, tmp_path):
    flags = ("--seats", *["random"] * 4, "--seed", 7, *SMALL)
    records = [run_command("replay", tmp_path / "a.json", *flags, "--episode", n) for n in range(2)]
    assert records[0]["frames"][0]["world"] == mixed[1]["frames"][0]["world"]
    assert_adds_up(records, run_command("eval", tmp_path / "e.json", *flags, "--episodes", 2))


def test_probabilities_are_those_of_the_seats_own_bank(mixed, run):
    record, base = mixed[1], find_base("tiny")
    prompt = build_prompt("shared", tribes_jax.make("tribes").wording(), base.tokenizer())
    agent = ChooseAgent(prompt, LoraSettings(rank=2, alpha=3), 1.0)
    decisions = decisions_of(record, 3)
    expected = jax.jit(lambda m, bank, facts: agent.log_probabilities(m, bank, agent.prefix(m, bank), facts))(
        base.load("float32"),
        jax.tree.map(lambda leaf: leaf[3], run[1]),
        np.array([each["facts"] for each in decisions]),
    )
    for column, options in enumerate(prompt.option_counts):
        found = np.array([each["probabilities"][column] for each in decisions])
        np.testing.assert_allclose(found, np.exp(expected)[:, column, :options], atol=1e-4)
    assert not any("probabilities" in each for each in decisions_of(record, 0))
    assert record["teams"][3]["prompt"] == prompt_text(prompt, base.tokenizer())


@pytest.mark.parametrize("layout", ["shared", "kev"])
def test_the_prompt_shown_is_the_models_tokens_as_text(layout, default_world):
    tokenizer = find_base("tiny").tokenizer()
    prompt = build_prompt(layout, tribes_jax.make("tribes").wording(), tokenizer)
    around = prompt_text(prompt, tokenizer)
    facts = np.array([each["facts"] for each in decisions_of(default_world, 2)[::20]])
    choices = ChooseAgent(prompt, LoraSettings(), 1.0)._row_choices(facts).tolist()
    rows = [itertools.chain(prompt.prefix, *map(list.__getitem__, prompt.rows.slots, row)) for row in choices]
    read = [tokenizer.decode(list(row)) for row in rows]
    states = ["".join(map(list.__getitem__, default_world["phrases"], each)) for each in facts]
    assert read == [around["before"] + state + after for state in states for after in around["after"]]


def test_frames_tell_one_story(default_world):
    frames, seen = default_world["frames"], Counter()
    assert len(frames) == 65 and not any(frames[-1]["decisions"])
    for frame, following in itertools.pairwise(frames):
        now, then = frame["world"], following["world"]
        assert [bool(each) for each in frame["decisions"]] == [energy > 0 for energy in now["energy"]]
        for unit, decision in enumerate(frame["decisions"]):
            if not then["energy"][unit]:
                continue
            act, say, _ = decision["answers"]
            assert then["said"][unit] == say
            assert then["cell"][unit] - now["cell"][unit] == {1: -9, 2: 1, 3: 9, 4: -1}.get(act, 0)
            gained = then["energy"][unit] - now["energy"][unit]
            assert decision["reward"] == pytest.approx(0.1 + gained / 6, abs=1e-4)
            if (colour := then["meal_colour"][unit]) and then["meal_age"][unit] == 0:
                assert colour == {5: "red", 6: "blue"}[act] and now[colour][now["cell"][unit]] > 0
                assert then["meal_fed"][unit] == (colour != now["toxic"])
                seen[colour, then["meal_fed"][unit]] += 1
    assert len(seen) == 4
    living = np.array([each.living for each in scene.scenes(default_world)])
    assert default_world["scores"]["lifetime"] == pytest.approx(living[1:].mean(axis=0) / 20, abs=1e-5)


def test_marks_stay_in_their_cells_and_apart(default_world):
    for each in scene.scenes(default_world):
        marks = [mark for mark in each.units if mark]
        assert all(max(abs(mark.x), abs(mark.y)) + mark.radius <= 0.5 for mark in marks + each.stags)
        for a, b in itertools.combinations(marks, 2):
            assert a.cell != b.cell or np.hypot(a.x - b.x, a.y - b.y) >= a.radius + b.radius


def test_attacks_are_marked_in_the_frame_that_follows(default_world):
    # A raider attacks only where strangers are, so each of its attacks counts.
    attacks = [
        [unit for unit, each in enumerate(frame["decisions"]) if each and each["answers"][0] == 9]
        for frame in default_world["frames"][:-1]
    ]
    assert any(attacks) and [each.attackers for each in scene.scenes(default_world)] == [[], *attacks]


@pytest.mark.slow
def test_the_gif_is_small_and_shows_each_unit_where_it_stands(default_world, tmp_path):
    (tmp_path / "a.gif").write_bytes(encode(default_world, TribesViewer(), ".gif"))
    assert (tmp_path / "a.gif").stat().st_size < 750_000
    with Image.open(tmp_path / "a.gif") as gif:
        frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    assert len(frames) == 65
    inks = [ImageColor.getrgb(colour) for colour in scene.FACTION_COLOURS[:4]]
    side = pictures.MAP_PIXELS // 9
    for tick in (0, 30, 64):
        world, marks = default_world["frames"][tick]["world"], scene.scenes(default_world)[tick].units
        cells = frames[tick][pictures.MARGIN :, pictures.MARGIN :][: 9 * side, : 9 * side]
        cells = cells.reshape(9, side, 9, side, 3).swapaxes(1, 2).reshape(81, -1, 3)
        for team, ink in enumerate(inks):
            standing = {world["cell"][unit] for unit in range(20 * team, 20 * team + 20) if marks[unit]}
            assert set(np.flatnonzero((cells == ink).all(axis=-1).any(axis=-1))) == standing


@pytest.mark.parametrize("suffix", [".json", ".html", ".GIF"])
def test_only_an_earlier_replay_is_replaced(suffix, tmp_path, capsys):
    out = tmp_path / "new folder" / f"a{suffix}"
    first = run_command("replay", out, "idle", *SMALL) and out.read_bytes()
    assert capsys.readouterr().out.startswith("Devices:")
    assert run_command("replay", out, "idle", *SMALL, "--episode", 1) and out.read_bytes() != first
    out.write_text('{"frames": "my notes on tribes replay", "format_version": 1}')
    assert main(["replay", "idle", "--out", str(out)]) == 2
    assert "would be lost" in capsys.readouterr().err and "my notes" in out.read_text()


def test_a_record_ends_with_the_last_death_and_eval_does_not_take_it_for_its_own(tmp_path):
    record = run_command("replay", tmp_path / "a.json", "idle", *SMALL)
    assert [frame["world"]["energy"] for frame in record["frames"]] == [[n] * 12 for n in range(5, -1, -1)]
    assert record["scores"]["lifetime"] == [4 / 8] * 4
    assert main(["eval", "--policy", "idle", "--out", str(tmp_path / "a.json")]) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "Say who plays"),
        (["talkr"], "nearest player is talker"),
        (["no/such/run"], "neither a run"),
        (["a.json"], "Cannot read the saved game"),
        (["--seats", "idle", "idle"], "give 4"),
        (["idle", "--episode", "-1"], "--episode"),
        (["idle", "--out", "a.mp4"], ".html, .gif or .json"),
        (["idle", "--env.size", "65"], "--env.size is 65"),
        (["idle", "--env.units", "1001"], "--env.units is 1,001"),
        (["idle", "--env.ticks", "1001"], "--env.ticks is 1,001"),
        (["idle", "--env.units", "500", "--env.ticks", "500"], "the limit is 10,000,000"),
    ],
)
def test_bad_input_gets_one_message_before_any_work(flags, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["replay", "--out", "a.html", *flags]) == 2
    printed = capsys.readouterr()
    (message,) = printed.err.splitlines()
    assert cause in message and not printed.out and not list(tmp_path.iterdir())


def test_help_imports_no_jax():
    code = "import sys; sys.modules['jax'] = None; from tribes_jax.cli.main import main; main(sys.argv[1:])"
    shown = subprocess.run([sys.executable, "-c", code, "replay", "--help"], capture_output=True, check=True)
    assert b"--episode" in shown.stdout


@pytest.mark.slow
def test_an_export_on_a_split_base_plays_as_its_run(mixed, run, tmp_path):
    export = quick_export(run[0], tmp_path / "export")
    flags = [export if flag == run[0] else flag for flag in mixed[0]]
    record = run_command("replay", tmp_path / "a.json", *flags, "--mesh.model", 2)
    assert [frame["world"] for frame in record["frames"]] == [frame["world"] for frame in mixed[1]["frames"]]


@pytest.mark.slow
def test_the_kev_layout_and_the_mark_of_random_weights(tmp_path, capsys):
    make_run(tmp_path / "run", {"agent.layout": "kev", "model.random_weights": True})
    record = run_command("replay", tmp_path / "a.json", f"{tmp_path / 'run'}@3")
    assert record["random_weights"] and "[random weights]" in capsys.readouterr().out
    assert "[random weights]" in TribesViewer().page(record)
    assert [tail.endswith("<|fim_suffix|>") for tail in record["teams"][0]["prompt"]["after"]] == [True] * 3
