"""Training on a data set, from the command line and from Python."""

import json
import shutil
import sys

import pytest

import tribes_jax
from tests.jobs.running import REAL, finish, metrics, read, refusal, state, train
from tests.models import reference
from tribes_jax import trust
from tribes_jax.cli.main import main
from tribes_jax.runs.folder import LOG, evaluation_path, open_run
from tribes_models.base import find_base

ROWS = [{"prompt": f"Say secret{n}.", "answer": n} for n in range(12)]
REWARDS = """
def letters(completions, **kwargs):
    return [sum(map(str.isalpha, text)) / 20 for text in completions]

async def even(answer, **kwargs):
    return [None if own % 2 else 1 for own in answer]

def few(completions, answer, **kwargs):
    assert len(completions) <= 4
    return [len(text) if own % 3 == 0 else None for text, own in zip(completions, answer)]

def breaks(completions, trainer_state, **kwargs):
    return [1 / (2 - trainer_state.global_step) for _ in completions]
"""
# The embedded base is all but certain of itself, and needs a high temperature.
AGENT = {"temperature": 8, "max_reply_tokens": 4, "max_episode_tokens": 64}
ROLLOUT = {"worlds": 8, "group_size": 4, "max_in_flight": 8}
SECTIONS = {"agent": AGENT, "rollout": ROLLOUT}
SMALL = [part for name, own in SECTIONS.items() for key in own for part in (f"--{name}.{key}", own[key])]
FLAGS = ["--env.name", "dataset", "--env.train", "train.jsonl", "--env.test-share", 0.34, *SMALL]
FLAGS += ["--env.rewards", "own_rewards:letters,own_rewards:even", "--checkpoint.every", 1, "--devices", 4]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    write_rows(folder / "train.jsonl", ROWS)
    (folder / "own_rewards.py").write_text(REWARDS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder
    sys.modules.pop("own_rewards", None)


@pytest.fixture(scope="module")
def run(home):
    assert train(*FLAGS, "--updates", 4, "--out", "run") == 0
    return home / "run"


def trained_rows(folder):
    paths = sorted(folder.glob("rollouts/*/traces.jsonl"))
    return [
        json.loads(line)["task"]["data"]["row"] for path in paths for line in path.read_text().splitlines()
    ]


def test_each_function_has_its_column(run):
    assert all("rewards/letters" in own for own in metrics(run))
    assert {own.get("rewards/even", 1) for own in metrics(run)} == {1}  # a None is not counted as 0
    log = (run / LOG).read_text()
    assert "rewards/letters changed by" in log and "8 training rows and 4 held out" in log
    assert main(["report", str(run), "--out", "report"]) == 0
    assert any(run.parent.glob("report/*rewards*.png"))


def test_test_rows_are_scored_once_kept_for_reading_and_never_trained_on(run):
    result = read(evaluation_path(run, 4))
    test = [int(own["task"].removeprefix("test-")) for own in result["replies"]]
    assert sorted(test + trained_rows(run)[::4]) == list(range(12))
    for row, reply in zip(test, result["replies"], strict=True):
        asked, said = reply["messages"]
        assert asked["content"] == ROWS[row]["prompt"]
        assert reply["reward"] == sum(map(str.isalpha, said["content"])) / 20 + (row % 2 == 0)


def test_a_resume_goes_on_at_the_same_row_of_the_same_data(run, home):
    shutil.copy("train.jsonl", "moving.jsonl")
    assert train(*FLAGS, "--env.train", "moving.jsonl", "--updates", 2, "--out", "halves") == 0
    write_rows(home / "moving.jsonl", ROWS[:5])
    assert train("--resume", "halves", "--updates", 4) == 0
    assert state("halves") == state(run) and trained_rows(home / "halves") == trained_rows(run)


def test_python_trains_the_same_on_rows_in_memory(run, home):
    import datasets
    import own_rewards

    rewards = [lambda completions: own_rewards.letters(completions), own_rewards.even]
    env = {
        "name": "dataset",
        "train": datasets.Dataset.from_list(ROWS),
        "test_share": 0.34,
        "rewards": rewards,
    }
    folder = tribes_jax.train(out="python", updates=4, devices=4, env=env, **SECTIONS)
    assert state(folder) == state(run) and len(list(folder.glob("inputs/*"))) == 1
    assert tribes_jax.evaluate(folder)["metrics"] == read(evaluation_path(folder, 4))["metrics"]


def test_an_export_holds_none_of_the_data_and_plays_without_it(run, home, tmp_path, monkeypatch):
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == 0
    files = [path for path in (tmp_path / "export").rglob("*") if path.is_file()]
    assert "evaluation.json" in [path.name for path in files]
    assert not any(b"secret" in path.read_bytes() for path in files)
    monkeypatch.chdir(tmp_path)
    assert isinstance(tribes_jax.load_policy("export").reply("Hello."), str)


def test_a_stored_config_alone_runs_no_reward_function(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(trust, "_named_here", set())
    assert main(["eval", "--checkpoint", str(run)]) == 2
    assert "names the Python code own_rewards:letters" in capsys.readouterr().err
    assert main(["trust", str(run)]) == main(["eval", "--checkpoint", str(run)]) == 0


def test_a_function_that_raises_is_named_and_the_run_is_saved(capsys):
    flags = ("--env.rewards", "own_rewards:letters", "own_rewards:breaks", "--checkpoint.every", 0)
    line = refusal(capsys, *FLAGS, *flags, "--out", "broken", status=1)
    assert "breaks raised ZeroDivisionError" in line and open_run("broken").update == 2


def test_rows_that_were_trained_on_are_never_scored_as_held_out(run, home, capsys):
    fresh = [{"prompt": f"New {n}.", "answer": n} for n in range(2)]
    write_rows(home / "other.jsonl", [ROWS[trained_rows(run)[0]], *fresh])
    result = tribes_jax.evaluate(run, env={"test": "other.jsonl"})
    assert [own["messages"][0]["content"] for own in result["replies"]] == ["New 0.", "New 1."]
    assert "1 of the 3 test rows were training rows" in capsys.readouterr().out
    for start in ("--resume", "--warm-start"):
        line = refusal(capsys, start, run, "--env.test-share", 0.5, "--out", "leaky")
        assert "2 of the 6 test rows were training rows" in line


def test_a_batch_that_no_function_applies_to_is_passed_over(home):
    flags = ("--env.rewards", "own_rewards:few", "--rollout.worlds", 4, "--env.test-share", 0.5)
    assert train(*FLAGS, *flags, "--updates", 4, "--out", "few") == 0
    records = metrics(home / "few")
    assert sum(own["dropped/unscored"] for own in records) >= 4 and not any(
        own["dropped/error"] for own in records
    )
    assert "episodes left out, since no reward applies" in (home / "few" / LOG).read_text()


def test_an_overlong_prompt_is_named_before_a_run_is_made(home, capsys):
    write_rows(home / "long.jsonl", [*ROWS, {"prompt": "far too long " * 40, "answer": 0}])
    line = refusal(capsys, *FLAGS, "--env.train", "long.jsonl", "--out", "long")
    assert "long.jsonl, line 13" in line and not (home / "long" / "config.json").exists()


def chats(rows):
    turns = (
        ({"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "red"}) for row in rows
    )
    return [{"messages": list(own)} for own in turns]


def test_supervised_warm_up_teaches_the_replies_and_leaves_out_test_prompts(home):
    write_rows(home / "chats.jsonl", chats(ROWS))
    warm_up = ("--schedule.sft-data", "chats.jsonl", "--schedule.imitate-updates", 30, "--optim.lr", 0.02)
    assert train(*FLAGS, *warm_up, "--updates", 30, "--eval.every", 0, "--out", "taught") == 0
    records = metrics(home / "taught")
    assert records[-1]["loss"] < records[0]["loss"] / 2 and "reward" not in records[0]
    assert "not trained on: 4" in (home / "taught" / LOG).read_text()
    assert tribes_jax.load_policy("taught", agent={"temperature": 0}).reply("Say secret3.") == "red"


def test_the_warm_up_is_one_epoch_by_default(home, capsys):
    write_rows(home / "more.jsonl", chats({"prompt": f"Say {n}."} for n in range(9)))
    flags = (*FLAGS, "--schedule.sft-data", "more.jsonl")
    assert "takes 2 updates" in refusal(capsys, *flags, "--updates", 2, "--out", "none")
    assert train(*flags, "--updates", 3, "--out", "epoch") == 0
    assert ["reward" in own for own in metrics(home / "epoch")] == [False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", "llama3", "mistral", "gemma3_text", "qwen3_5_moe"])
def test_each_family_trains_on_a_mesh_and_its_export_verifies(home, name):
    model = reference.torch_base(name, vocab_size=find_base("tiny").shape.vocabulary)
    flags = ("--model.base", reference.save_base(model, home / f"{name}-base"), "--mesh.model", 2)
    assert train(*FLAGS, *flags, "--updates", 1, "--eval.episodes", 0, "--out", name) == 0
    (record,) = metrics(home / name)
    assert record["grad_norm"] > 0 and record["sampler_drift"] < 1e-4
    assert main(["export", name, "--out", f"{name}-export", "--format", "peft"]) == 0
    assert main(["verify", f"{name}-export"]) == 0


@pytest.mark.slow
def test_a_sharded_base_learns_without_deadlock(home, monkeypatch):
    """With XLA's default pool of threads, one of these microbatches waits for ever in a collective."""
    impatient = (
        f"--xla_cpu_collective_call_{kind}_timeout_seconds=20" for kind in ("warn_stuck", "terminate")
    )
    monkeypatch.setenv("XLA_FLAGS", " ".join(impatient))
    monkeypatch.setenv("PYTHONPATH", str(home))
    model = reference.torch_base("llama3", vocab_size=find_base("tiny").shape.vocabulary)
    flags = ("--model.base", reference.save_base(model, home / "sharded-base"), "--mesh.model", 2)
    flags += ("--env.train", home / "train.jsonl", "--optim.epochs", 64, "--updates", 5, "--eval.episodes", 0)
    finish(REAL, *FLAGS, *flags, "--out", home / "sharded", output=home / "sharded.txt")
    assert metrics(home / "sharded")[0]["grad_norm"] > 0
