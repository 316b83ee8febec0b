"""What a run gets when the user does not say."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.jobs.running import SMALL, read, train
from tests.runs.made_up import make_run
from tribes_jax import InputError
from tribes_jax.config.presets import load_config, override, preset_files, stored_config
from tribes_jax.config.warm_start import inherited_settings
from tribes_jax.jobs.sweep.file import SweepFile
from tribes_jax.jobs.sweep.grid import plan_members
from tribes_jax.rl.optimizer import Optimizer

REAL_BASE = {"model.base": "Qwen/Qwen3.5-0.8B-Base"}


def rates(config):
    return np.asarray(Optimizer(config.resolved_optim).learning_rate(np.arange(config.updates)))


def written(path, text):
    path.write_text(text)
    return str(path)


@pytest.mark.parametrize("preset", [None, "tribes-tiny", "tribes-tiny-social", "babyai-tiny"])
def test_a_pretrained_base_never_gets_the_embedded_ones_rate(preset):
    assert load_config(preset).optim.lr >= 3e-3
    assert load_config(preset, REAL_BASE).optim.lr == load_config("tribes-0.8b").optim.lr == 1e-4
    members = plan_members(SweepFile(), preset, {}, {"model.base": ["tiny", *REAL_BASE.values()]})
    assert [member.config.optim.lr for member in members] == [load_config(preset).optim.lr, 1e-4]


@pytest.mark.parametrize(
    ("preset", "own"),
    [
        ("tribes-0.8b", ()),
        ("tribes-0.8b-32x32", ()),
        ("tribes-smol", ("entropy", "final_entropy", "teacher")),
    ],
)
def test_the_presets_for_pretrained_bases_have_the_social_learner(preset, own):
    config, social = load_config(preset), load_config("tribes-tiny-social")
    assert config.loss == replace(social.loss, **{name: getattr(config.loss, name) for name in own})
    assert config.critic == social.critic and config.env.individual_weights == (0.1, 0.3, 0.7, 0.9)


@pytest.mark.parametrize("factions", [1, 4, 7])
def test_one_weight_serves_all_factions(factions):
    config = load_config(None, {"env.factions": factions, "env.individual_weights": "0.25"})
    assert config.env.world().individual_weights == (0.25,) * factions


def test_a_rate_that_the_user_gave_stays(tmp_path):
    assert load_config(None, REAL_BASE | {"optim.lr": 3e-3}).optim.lr == 3e-3
    assert load_config(written(tmp_path / "a.toml", "optim.lr = 3e-3"), REAL_BASE).optim.lr == 3e-3
    assert load_config(written(tmp_path / "b.toml", 'model.base = "a/b"')).optim.lr == 1e-4
    stored = json.loads(json.dumps(load_config().to_json()))
    assert override(stored_config(stored), REAL_BASE).optim.lr == 3e-3
    assert load_config("babyai-9b", REAL_BASE).optim.lr == 1e-5


def test_no_rate_passes_between_the_embedded_base_and_a_pretrained_one(tmp_path):
    stored = written(tmp_path / "config.json", json.dumps(load_config().to_json()))
    assert (load_config(stored).optim.lr, load_config(stored, REAL_BASE).optim.lr) == (3e-3, 1e-4)
    source = load_config(None, REAL_BASE | {"optim.lr": 2e-5})
    assert override(source, {}, "tribes-tiny-long").optim.lr == 2e-5


def test_a_stray_table_of_prime_rls_is_refused_beside_our_base(tmp_path):
    with pytest.raises(InputError, match="there is no setting"):
        load_config(written(tmp_path / "a.toml", '[model]\nbase = "tiny"\n[trainer]\nmax_steps = 9'))


@pytest.mark.parametrize("preset", preset_files())
def test_every_presets_decay_follows_updates(preset):
    assert load_config(preset).optim.decay_updates in (0, None)


@pytest.mark.parametrize("updates", [10, 400])
def test_the_rate_is_half_way_down_half_way_through(updates):
    assert rates(load_config(None, {"updates": updates}))[updates // 2] == pytest.approx(3e-3 * 0.55)


def test_warm_up_and_cosine_are_those_of_transformers():
    torch = pytest.importorskip("torch")
    from transformers import get_cosine_schedule_with_warmup

    theirs = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)], 1.0), 10, 30).lr_lambdas[0]
    settings = {"updates": 30, "optim.warmup_updates": 10, "optim.final_lr_share": 0, "optim.lr": 1}
    assert rates(load_config(None, settings))[10:] == pytest.approx(
        list(map(theirs, range(10, 30))), abs=1e-6
    )


def test_a_run_of_version_1_keeps_its_schedule():
    optim = {"lr": 1, "warmup_updates": 10, "decay_updates": 30, "final_lr_share": 0}
    assert rates(stored_config({"format_version": 1, "updates": 30, "optim": optim}))[15] == pytest.approx(
        0.5
    )


def test_a_warm_start_follows_its_source(stand_in, tmp_path):
    imitation = ("--schedule.imitate-updates", 1, "--loss.teacher", "forager", "--seed", 5)
    assert train(*SMALL, *imitation, "--optim.lr", 2e-5, "--loss.discount", 0.9, "--out", tmp_path / "a") == 0
    assert train("--warm-start", tmp_path / "a", "--updates", 2, "--out", tmp_path / "b") == 0
    config = load_config(tmp_path / "b")
    assert (config.optim.lr, config.loss.discount, config.env.size) == (2e-5, 0.9, 5)
    assert (config.optim.decay_updates, config.schedule.imitate_updates, config.seed) == (None, 0, 0)
    assert train("--warm-start", tmp_path / "a", *SMALL, "--updates", 1, "--out", tmp_path / "c") == 0
    stored = read(tmp_path / "c/config.json")
    assert (stored["optim"]["lr"], stored["loss"]["discount"]) == (2e-5, 0.7)


def test_muons_learning_rate_is_inherited_only_with_muon(tmp_path):
    make_run(tmp_path, {"optim.algorithm": "muon", "optim.lr": 0.008})
    whole = inherited_settings(str(tmp_path), whole=True)
    assert (whole["optim.algorithm"], whole["optim.lr"]) == ("muon", 0.008)
    assert "optim.lr" not in inherited_settings(str(tmp_path), whole=False)


@pytest.mark.parametrize(
    "ours", ["", "[env]\nsize = 9", '[model]\nbase = "tiny"', "[agent]\ntemperature = 2"]
)
@pytest.mark.parametrize(
    "stray", ["max_steps = 9", "seq_len = 9", "ckpt.interval = 9", "environment.size = 9"]
)
def test_a_stray_key_makes_no_other_programs_config(tmp_path, ours, stray):
    with pytest.raises(InputError, match="there is no setting"):
        load_config(written(tmp_path / "a.toml", f"{stray}\n{ours}"))


@pytest.mark.parametrize(
    "table",
    [
        "[[orchestrator.train.source]]\nenv.taskset.id",
        "[[orchestrator.train.env]]\nid",
        "[[orchestrator.env]]\nid",
        "[orchestrator.environment]\nid",
        "[[orchestrator.train.not_known_yet]]\ntask.id",
    ],
)
def test_prime_rls_other_environments_are_refused_in_every_layout(tmp_path, table):
    with pytest.raises(InputError, match="wordle"):
        load_config(written(tmp_path / "a.toml", f'{table} = "wordle"'))
    assert load_config(written(tmp_path / "a.toml", f'{table} = "agentboard-babyai"')).env.name == "babyai"


def test_a_prime_rl_source_keeps_its_own_settings_and_needs_an_id(tmp_path):
    source = "[[orchestrator.train.source]]\ngroup_size = 8\nenv.agent.max_turns = 7\n"
    config = load_config(written(tmp_path / "a.toml", source + 'env.taskset.id = "agentboard-babyai"'))
    assert (config.rollout.group_size, config.env.max_turns) == (8, 7)
    with pytest.raises(InputError, match="has no id"):
        load_config(written(tmp_path / "a.toml", source + 'name = "wordle"'))
