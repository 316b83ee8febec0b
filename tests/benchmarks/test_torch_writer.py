"""The peer of `benchmarks.writing` does the same job, so it is also an outside check of whole updates."""

import pytest

from benchmarks.writing import babyai as writing
from tests.agents.write.bases import chat_base
from tests.models.reference import torch_base
from tests.text_world import Guessing
from tribes_jax.config.presets import load_config
from tribes_jax.envs.babyai.settings import BabyAISettings


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["menu", "free"])
def test_the_peer_plays_the_same_episodes_and_finds_the_same_gradients(tmp_path, monkeypatch, workload):
    chat_base(tmp_path)
    torch_base("llama", vocab_size=520, tie_word_embeddings=False).save_pretrained(tmp_path)
    monkeypatch.setattr(BabyAISettings, "text_world", lambda _: Guessing())
    monkeypatch.setattr(writing, "_one_device", lambda: "cpu")
    small = {"model.base": str(tmp_path), "model.revision": None, "model.dtype": "float32", "updates": 2}
    small |= {"rollout.worlds": 8, "rollout.group_size": 4, "agent.row_lengths": 1, "loss.echo": 0.5}
    config = load_config("babyai-smol", writing.PLAIN | writing.WORKLOADS[workload] | small)
    ours = writing.jax_run(config, tmp_path / "start.npz")
    assert min(ours["grad_norm"]) > 0
    assert workload != "menu" or ours["distinct_trained"] < ours["trained"]  # so some rows are merged
    peer = writing.torch_run(config, tmp_path / "start.npz", [2, 4], compiled=False)
    assert peer["episodes_digest"] == ours["episodes_digest"]
    assert peer["loss"] + peer["grad_norm"] == pytest.approx(ours["loss"] + ours["grad_norm"], rel=1e-3)
    if workload == "free":
        assert len(writing.trl_run(config, tmp_path / "start.npz", 4)["seconds"]) == 2
