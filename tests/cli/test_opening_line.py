"""Training says what it trains before it fetches or loads anything."""

from pathlib import Path

import pytest

from tribes_jax.cli.main import main
from tribes_jax.errors import RunError
from tribes_jax.jobs.train.start import Setup

SMALL_RUN = Path(__file__).parents[1] / "fixtures/v1/small"


@pytest.fixture(autouse=True)
def stop_before_the_run_is_made(tmp_path, monkeypatch):
    def stop(*_):
        raise RunError("far enough")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Setup, "claim", stop)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "preset tribes-tiny; base tiny; algorithm ppo; learning rate 0.003"),
        (
            "--model.base some/base --loss.objective gspo",
            "base some/base; algorithm gspo; learning rate 0.0001",
        ),
        (
            "--loss.objective dapo --loss.clip-high 0.2 --loss.advantage batch_std",
            "algorithm dapo (advantage batch_std, clip-high 0.2); learning rate 0.003",
        ),
        ("--config mine.toml", "file mine.toml; base tiny; algorithm ppo with a critic; learning rate 0.002"),
        (
            "--config BabyAI_Smol --schedule.imitate-updates 2",
            "preset babyai-smol; base HuggingFaceTB/SmolLM2-135M-Instruct; "
            "algorithm dppo, after 2 updates of imitation; learning rate 0.0007",
        ),
        (
            "--config tribes-tiny-social --optim.lr 0.01",
            "a critic, shared noise and a signalling reward; learning rate 0.01 with Muon",
        ),
        ("--config babygrid-v0", "preset babygrid-v0; Q-learning (tabular), learning rate 0.4"),
        ("--config babygrid-v0 --learner.kind dqn --learner.lr 0.02", "Q-learning (dqn), learning rate 0.02"),
        ("--resume earlier", "resumed from earlier; Q-learning (tabular), learning rate 0.4"),
    ],
)
def test_the_line_after_the_devices(flags, said, capsys):
    Path("mine.toml").write_text("critic.enabled = true\noptim.lr = 2e-3")
    Path("earlier").symlink_to(SMALL_RUN)
    assert main(["train", "--out", "run", "--devices", "4", *flags.split()]) == 1
    line = capsys.readouterr().out.splitlines()[1]
    assert line.startswith("Config: ") and line.endswith(said)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", []),
        ("--config tribes-tiny-social", ["Shared", "Speaking"]),
        ("--config tribes-tiny-social --rollout.shared-noise 0", ["Speaking"]),
        ("--config tribes-tiny-social --critic.enabled false --rollout.group-size 2", ["Shared"]),
    ],
)
def test_a_run_says_where_its_objective_departs_from_the_worlds(flags, said, capsys):
    assert main(["train", "--out", "run", "--devices", "4", *flags.split()]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("Objective: ")] == said
