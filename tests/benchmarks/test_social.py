import json

import pytest

from benchmarks.social import __main__ as social
from benchmarks.social.experiments import EXPERIMENTS, PRESET
from tribes_jax.config.presets import load_config
from tribes_jax.config.resume import changes


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_variants_of_an_experiment_all_differ(experiment):
    configs = [load_config(PRESET, overrides) for overrides in EXPERIMENTS[experiment].values()]
    assert all(changes(one, other) for n, one in enumerate(configs) for other in configs[:n])


def test_factions_of_one_weight_are_averaged_before_the_seeds_are():
    rows = [
        {"variant": "mixed", "w": [0.1, 0.1, 0.9], "measures": {"hunting": values}}
        for values in ([0.1, 0.3, None], [0.4, None, 0.8])
    ]
    lines = [" ".join(line.split()) for line in social.table(rows)]
    assert lines[1:] == ["mixed 0.400 ±2.541", "mixed, w = 0.1 0.300 ±1.271", "mixed, w = 0.9 0.800"]


def test_several_stored_runs_get_a_mean_that_leaves_out_the_scripts():
    rows = [
        {"variant": name, "trained": name != "hunter", "w": [0.3], "measures": {"lifetime": [lifetime]}}
        for name, lifetime in [("a", 0.5), ("hunter", 0.9), ("b", 0.7)]
    ]
    assert social.table(social.mean_of_runs(rows))[1].split() == [
        "mean",
        "of",
        "2",
        "runs",
        "0.600",
        "±1.271",
    ]
    assert social.mean_of_runs(rows[:2]) == []


@pytest.mark.slow
def test_the_network_learns_under_the_real_trainer_and_a_script_is_measured_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(social, "UPDATES", 30)
    common = ["--episodes", "16", "--json", str(tmp_path / "rows.jsonl")]
    social.main(["ablation", "--only", "the preset", "--seeds", "0", *common])
    social.main(["--runs", "talker", *common])
    lines = (tmp_path / "rows.jsonl").read_text().splitlines()
    network, talker = (json.loads(line)["measures"] for line in lines)
    assert min(network["lifetime"]) > 0.45 and min(network["dictionary"]) > 0.6
    assert (
        talker["hunting"] == talker["stags"] == talker["strangers_muted"] == [0] * 4
        and sum(talker["muted"]) > 0.2
    )
    assert talker["dictionary"] == pytest.approx([0.9] * 4, abs=0.05)
