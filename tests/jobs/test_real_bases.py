"""`python train.py` as a user runs it, on pretrained weights and at the real 0.8B shape."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tribes_jax.cli.main import main
from tribes_jax.runs.folder import open_run

TWO_SMALL_UPDATES = (
    "--updates 2 --rollout.worlds 2 --env.units 1 --env.ticks 2 --env.size 3 "
    "--checkpoint.every 1 --eval.episodes 0"
)


def train_two_updates(folder, flags):
    script = Path(__file__).parents[2] / "train.py"
    command = [sys.executable, script, *TWO_SMALL_UPDATES.split(), *flags.split(), "--out", folder]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert all(record["advantage_spread"] > 0 and record["sampler_drift"] < 1e-4 for record in records)
    first, second = (open_run(f"{folder}@{update}").banks()["lora"] for update in (1, 2))
    for before, after in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert np.isfinite(after).all()
        assert (before != after).reshape(4, -1).any(axis=1).all()
    return output


@pytest.mark.slow
def test_smollm2_trains(tmp_path):
    train_two_updates(tmp_path, "--model.base HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(open_run(tmp_path).config()["model"]["revision"]) == 40


@pytest.mark.slow
def test_the_real_shape_trains_and_exports_the_sources_count_of_parameters(tmp_path):
    flags = "--config tribes-0.8b --model.random-weights --agent.row-lengths 1"
    assert "[random weights]" in train_two_updates(tmp_path / "run", flags)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    tensors = load_file(tmp_path / "export" / "adapters.safetensors")
    assert (len(tensors), sum(tensor.size for tensor in tensors.values())) == (1504, 23_744_512)
