"""config.json states what the run used, and what older versions stored keeps its meaning."""

import json
import re

import pytest

from tests.jobs.running import ROOT, SMALL, read, refusal, train
from tests.jobs.written import write_run
from tribes_jax.cli.main import main
from tribes_jax.config.presets import load_config, override, stored_config
from tribes_jax.config.reads import READERS
from tribes_jax.config.resume import changes
from tribes_jax.config.schema import Config
from tribes_jax.jobs.sweep.file import read_sweep
from tribes_jax.jobs.sweep.grid import plan_members
from tribes_jax.jobs.train.start import starting_config
from tribes_jax.rl.objectives import OBJECTIVES
from tribes_jax.runs.checkpoints import digest
from tribes_jax.runs.folder import open_run

WRITE = {"agent.kind": "write", "env.name": "babyai"}


def stored(settings):
    return json.loads(json.dumps(load_config(None, settings).to_json()))


def test_the_table_of_readers_names_real_settings():
    names = Config().flat()
    assert set(READERS) <= {*names, *(name.partition(".")[0] for name in names)}


def test_each_kind_stores_only_its_own_settings():
    choose, write, small = stored({}), stored(WRITE), load_config("babygrid-v0").to_json()
    assert choose["loss"] == {
        "final_entropy": None,
        **{"objective": "ppo", "advantage": "batch_std", "normalisation": "token", "clip": 0.2},
        **{"clip_high": 0.2, "discount": 0.6, "entropy": 0.005, "base_kl": 0, "advantage_scale": 1},
        "custom": None,
    }
    assert (write["loss"]["objective"], write["loss"]["entropy"]) == ("dppo", 0)
    assert not {"clip", "discount"} & write["loss"].keys() and "mask_high" in write["loss"]
    assert not {"filter", "intrinsic", "learner"} & choose.keys() and not {"critic", "learner"} & write.keys()
    assert small["agent"] == {"kind": "small"} and not {"loss", "optim", "lora", "model"} & small.keys()


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"loss.echo": 1}, "--loss.echo has no effect with --agent.kind choose."),
        (WRITE | {"loss.discount": 0.1}, "--loss.discount has no effect with --agent.kind write."),
        ({"loss.mask_low": 0.1}, "--loss.mask-low has no effect with --loss.objective ppo."),
        (
            {"loss.objective": "cispo", "loss.clip": 0.1},
            "--loss.clip has no effect with --loss.objective cispo.",
        ),
        ({"loss.teacher": "talker"}, "--loss.teacher has no effect in a run that does not imitate."),
        (
            {"critic.enabled": 1, "loss.advantage": "group_std"},
            "--loss.advantage has no effect with --critic.enabled.",
        ),
        (
            WRITE | {"optim.algorithm": "muon", "optim.eps": 0.1},
            "--optim.eps has no effect with --optim.algorithm muon.",
        ),
        ({"loss.signalling": 0.3}, "--loss.signalling has no effect without --critic.enabled."),
        ({"loss.final_entropy": 0}, "--loss.final-entropy has no effect with --optim.decay-updates 0."),
        ({"agent.kind": "small", "optim.lr": 0.5}, "--optim.lr has no effect with --agent.kind small."),
    ],
)
def test_an_unread_setting_is_warned_of_and_is_no_change(settings, warning):
    config = override(Config(), settings)
    assert config.without_effect() == [warning]
    assert not changes(stored_config(config.to_json()), config)


@pytest.mark.parametrize("kind", ["choose", "write"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_stored_default_follows_another_objective_and_a_chosen_value_stays(kind, objective):
    def after(settings):
        first = stored_config(stored({"agent.kind": kind, "loss.objective": "dapo", **settings}))
        return override(first, {"loss.objective": objective, "loss.echo": 1}).loss.resolved(kind, objective)

    fresh = load_config(None, {"agent.kind": kind, "loss.objective": objective, "loss.echo": 1}).loss
    fresh = fresh.resolved(kind, objective)
    names = ("advantage", "normalisation", "clip", "clip_high", "entropy")
    assert [getattr(after({}), name) for name in names] == [getattr(fresh, name) for name in names]
    assert objective in ("imitation", "echo") or after({"loss.clip_high": 0.5}).clip_high == 0.5


def test_a_value_that_is_only_the_first_objectives_default_survives_a_switch():
    switch = WRITE | {"schedule.switch_after": 2, "schedule.then_objective": "grpo"}
    for given, expected in ((None, "group_std"), ("group_mean", "group_mean")):
        loss = stored_config(stored(switch | {"loss.advantage": given})).loss
        assert loss.resolved("write", "grpo").advantage == expected


def test_a_stored_run_of_one_kind_gives_the_other_its_own_defaults():
    loss = override(stored_config(stored({})), WRITE).to_json()["loss"]
    assert (loss["objective"], loss["advantage"], loss["entropy"]) == ("dppo", "group_mean", 0)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["dppo", "importance", "clipped", "imitation", "echo"])
def test_an_old_choose_run_means_ppo_whatever_it_says(version, name):
    old = read(ROOT / "tests/fixtures/v1/run/config.json") | {"format_version": version}
    old["loss"] |= {"objective": name, "clip": 0.3, "base_kl": 1.0, "advantage_scale": 2.0}
    loss = stored_config(old).to_json()["loss"]
    assert (loss["objective"], loss["advantage"], loss["clip"], loss["clip_high"]) == (
        "ppo",
        "batch_std",
        0.3,
        0.3,
    )
    assert (loss["base_kl"], loss["advantage_scale"], loss["entropy"]) == (0, 1, 0.005)


@pytest.mark.parametrize(("version", "entropy"), [(1, 0), (2, 0), (3, 0.005)])
def test_an_old_write_run_had_no_entropy_bonus(version, entropy):
    old = read(ROOT / "tests/fixtures/v1/writer/config.json") | {"format_version": version}
    assert old["loss"]["entropy"] == 0.005 and stored_config(old).to_json()["loss"]["entropy"] == entropy


@pytest.mark.parametrize("objective", ["gspo", "dapo", "dr_grpo"])
def test_editing_a_printed_presets_objective_is_the_same_as_the_flag(objective, tmp_path, capsys):
    assert main(["presets", "tribes-tiny"]) == 0
    (path := tmp_path / "mine.json").write_text(capsys.readouterr().out.replace('"ppo"', f'"{objective}"'))
    assert load_config(str(path)).to_json() == load_config(None, {"loss.objective": objective}).to_json()


def test_an_old_run_of_small_learners_is_not_warned_of_defaults_that_it_stored():
    old = read(ROOT / "tests/fixtures/v1/run/config.json")
    old["agent"]["kind"] = "small"
    assert not [
        text for text in stored_config(old).without_effect() if re.search("objective|clip|entropy", text)
    ]


def written(tmp_path, text):
    (path := tmp_path / "mine.toml").write_text(text.replace("; ", "\n"))
    return path


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(
    ("preset", "kind", "stated"),
    [
        ("tribes-tiny", "choose", {"loss.objective": "grpo", "loss.base_kl": 0.1}),
        ("tribes-tiny", "choose", {"loss.objective": "clipped", "schedule.imitate_updates": 2}),
        ("babyai-smol", "write", {"loss.entropy": 0.01}),
        ("diplomacy-smol", "write", {"loss.normalisation": "token"}),
        ("tribes-tiny", "choose", {"optim.lr": 0.02}),
    ],
)
def test_a_hand_written_file_means_what_it_states(version, preset, kind, stated, tmp_path):
    lines = {"format_version": version, "extends": preset, "agent.kind": kind} | stated
    path = written(tmp_path, "; ".join(f"{name} = {json.dumps(value)}" for name, value in lines.items()))
    assert load_config(path, {"model.base": "some/base"}).flat().items() >= stated.items()


def swept(tmp_path, text, flags=None):
    members = plan_members(read_sweep(written(tmp_path, text)), None, flags or {}, {})
    return [member.config.to_json()["loss"] for member in members]


def test_a_sweep_keeps_values_that_are_another_objectives_defaults(tmp_path):
    text = (
        'format_version = 3; extends = "babyai-smol"; agent.kind = "write"; loss.advantage = "group_mean"; '
        'loss.normalisation = "token"; loss.clip = 0.2; grid.loss.objective = ["grpo", "gspo"]'
    )
    found = [(loss["advantage"], loss["normalisation"], loss["clip"]) for loss in swept(tmp_path, text)]
    assert found == [("group_mean", "token", 0.2)] * 2


@pytest.mark.parametrize(("says", "means"), [("dppo", ("ppo", 0)), ("grpo", ("grpo", 0.1))])
def test_a_preset_printed_by_version_1_keeps_its_meaning_until_it_names_a_new_objective(
    says, means, tmp_path
):
    old = read(ROOT / "tests/fixtures/v1/run/config.json")
    old["loss"] |= {"objective": says, "base_kl": 0.1}
    (tmp_path / "mine.json").write_text(json.dumps(old))
    config = load_config(tmp_path / "mine.json")
    assert (config.loss.objective_for("choose"), config.loss.base_kl) == means
    assert not config.agent.punctuation


def test_a_warm_start_leaves_the_defaults_of_its_sources_second_objective(tmp_path):
    switch = {"schedule.switch_after": 10, "schedule.then_objective": "gspo", "loss.entropy": 0.01}
    source = write_run(tmp_path / "source")
    (source / "config.json").write_text(json.dumps(load_config("babyai-smol", switch).to_json()))
    loss = override(starting_config(None, str(source), None), {"loss.objective": "grpo"}).to_json()["loss"]
    assert (loss["clip"], loss["clip_high"], loss["entropy"]) == (0.2, 0.2, 0.01)


def test_another_agent_kind_drops_the_inherited_tuning_but_not_what_comes_with_it():
    tuned = {"loss.base_kl": 0.1, "loss.advantage_scale": 2, "loss.normalisation": "constant"}
    writer = load_config("diplomacy-smol", tuned | {"schedule.imitate_updates": 2})
    chooser = override(writer, {"agent.kind": "choose"})
    assert chooser.to_json()["loss"] == Config().to_json()["loss"] and not chooser.schedule.imitate_updates
    assert override(writer, {"agent.kind": "write"}) == writer
    assert override(writer, {"agent.kind": "choose", "loss.base_kl": 0.1}).loss.base_kl == 0.1

    resumable = stored_config(load_config("babyai-tiny").to_json())
    for config in (load_config("babyai-tiny", WRITE), override(resumable, WRITE)):
        assert config.to_json()["loss"]["entropy"] == 0


def test_an_objective_stated_for_no_kind_holds_for_both(tmp_path):
    assert load_config(written(tmp_path, 'loss.objective = "grpo"'), WRITE).loss.objective == "grpo"
    text = 'extends = "babyai-tiny"; loss.objective = "grpo"; grid.agent.kind = ["choose", "write"]'
    found = [(loss["objective"], loss["entropy"]) for loss in swept(tmp_path, text)]
    assert found == [("grpo", 0.02), ("grpo", 0)]
    assert [loss["entropy"] for loss in swept(tmp_path, text, {"loss.entropy": 0.1})] == [0.1, 0.1]


def test_a_sweep_knows_its_members_though_they_store_less(stand_in, tmp_path, capsys):
    given = ("--updates", 1, "--loss.clip-high", 0.2, "--loss.mask-low", 0.1)
    member = tmp_path / "loss.objective=grpo_seed=0"
    assert train(*SMALL, *given, "--loss.objective", "grpo", "--out", member) == 0
    assert "--loss.mask-low has no effect" in "".join(capsys.readouterr())
    assert train("--resume", member, *given) == 0
    assert read(member / "provenance.json")["resumes"][0]["changed"] == {}
    before = (member / "provenance.json").read_bytes()
    sweep = ("sweep", *SMALL, *given, "--grid", "loss.objective", "grpo", "--out", tmp_path)
    assert main(list(map(str, sweep))) == 0
    assert (member / "provenance.json").read_bytes() == before and len(list(tmp_path.glob("*seed=0"))) == 1


def test_a_warm_start_is_the_reference_policy_and_survives_a_resume(stand_in, tmp_path):
    assert train(*SMALL, "--updates", 1, "--out", tmp_path / "a") == 0
    assert train("--warm-start", tmp_path / "a", "--updates", 1, "--out", tmp_path / "b") == 0
    assert train("--resume", tmp_path / "b", "--updates", 2, "--loss.base-kl", 0.1) == 0
    first, last = (open_run(tmp_path / name).arrays() for name in "ab")
    assert "reference" not in first
    assert digest(last["reference"]) == digest(first["banks"]) != digest(last["banks"])


def test_echo_is_refused_for_choose(capsys, tmp_path):
    flags = ("--loss.objective", "echo", "--loss.echo", 1, "--out", tmp_path / "run")
    assert "--agent.kind write" in refusal(capsys, *SMALL, *flags)
