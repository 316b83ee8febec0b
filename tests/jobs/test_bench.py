import json

import pytest

from tests.runs.made_up import WRITER
from tests.small import small_trainer
from tribes_jax.analysis.timing import layer_parameters, time_updates
from tribes_jax.cli.main import main
from tribes_jax.config.presets import load_config
from tribes_jax.errors import InputError
from tribes_jax.jobs.bench import measure
from tribes_models.base import PUBLISHED_SHAPES


def test_a_token_meets_the_published_parameters_less_the_embedding_and_the_last_norm():
    assert layer_parameters(PUBLISHED_SHAPES["Qwen/Qwen3.5-0.8B-Base"]) == 752_393_024 - 248_321 * 1024


def test_the_rates_count_living_decisions_and_their_real_tokens():
    trainer = small_trainer()
    figures = time_updates(trainer, seed=0, repeats=1, peak_flops=1e11)
    rollout, _ = trainer.collect(trainer.model, trainer.init(0))
    facts = rollout.decisions.facts[rollout.alive]
    tokens = int(trainer.agent.token_counts(facts).sum())
    acting, learning, decisions, seconds, share = (
        figures[name]["median"]
        for name in (
            *("acting_tokens_per_s", "learning_tokens_per_s"),
            *("decisions_per_s", "update_seconds", "learning_share_of_peak"),
        )
    )
    assert decisions * seconds == pytest.approx(len(facts))
    assert tokens / acting + tokens / learning == pytest.approx(seconds)
    assert share == pytest.approx(learning * 4 * layer_parameters(trainer.model.shape) / 1e11)


@pytest.mark.slow
def test_a_sweep_writes_its_points_and_a_plot(tmp_path, capfd):
    sweep = ["--sweep-worlds", "1,4", "--sweep-devices", "1", "2", "--world-only", "--env.ticks", "4"]
    assert main(["bench", *sweep, "--json", f"{tmp_path}/b.json", "--plot", f"{tmp_path}/b.png"]) == 0
    _, one, two = points = json.loads((tmp_path / "b.json").read_text())["points"]
    assert [(point["worlds"], point["devices"]) for point in points] == [(1, 1), (4, 1), (4, 2)]
    speed_up = two["world_steps_per_s"]["median"] / one["world_steps_per_s"]["median"]
    assert two["scaling_efficiency"] == pytest.approx(speed_up / 2)
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    assert "Left out: 1 worlds" in capfd.readouterr().out


@pytest.mark.parametrize("form", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_an_earlier_plot(form, tmp_path, capsys, monkeypatch):
    point = {"worlds": 1, "devices": 1, "world_steps_per_s": {"median": 2, "min": 1, "max": 3}}
    monkeypatch.setattr("tribes_jax.jobs.bench._in_own_process", lambda *_: point)
    plot = tmp_path / f"speed.{form}"
    assert main(["bench", "--plot", str(plot)]) == main(["bench", "--plot", str(plot)]) == 0
    plot.write_text("my thesis")
    assert main(["bench", "--plot", str(plot)]) == 2
    assert "would be lost" in capsys.readouterr().err and plot.read_text() == "my thesis"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--sweep-worlds", "0"], "--sweep-worlds"),
        (["--devices", "2", "--sweep-devices"], "not both"),
        (["--loss.objective", "imitation"], "--loss.teacher"),
        (["--loss.objective", "echo", "--loss.echo", "1"], "--agent.kind write"),
        (["--plot", "speed.gif"], ".png"),
        (["--sweep-worlds", "1", "3", "--devices", "2"], "multiple"),
    ],
)
def test_bad_input_gets_one_message(flags, cause, capsys):
    assert main(["bench", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_text_policy_is_timed_on_its_whole_batch():
    point = measure(
        load_config(None, WRITER | {"lora.rank": 2, "lora.alpha": 3}), world_only=False, repeats=1
    )
    assert point["episodes_per_s"]["median"] * point["update_seconds"]["median"] == pytest.approx(4)
    assert all(
        point[f"{name}_per_s"]["median"] > 0
        for name in ("world_episodes", "acting_tokens", "learning_tokens")
    )


@pytest.mark.slow
def test_small_learners_are_timed_by_their_seeds():
    config = load_config("babygrid-v0", {"learner.seeds": 4, "learner.conditions": ["B_encoder_first"]})
    point = measure(config, world_only=False, repeats=1)
    assert point["worlds"] == 4 and point["decisions_per_s"]["median"] > 0
    with pytest.raises(InputError, match="--world-only"):
        measure(config, world_only=True, repeats=1)
