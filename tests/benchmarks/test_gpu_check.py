import json
import subprocess
import sys

import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from tests.jobs.running import ROOT


def check(*flags):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, flags)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_without_a_gpu_it_refuses_rather_than_passes(tmp_path):
    done = check("--out", tmp_path / "out")
    assert done.returncode == 2 and "--rehearse" in done.stderr and not (tmp_path / "out").exists()


def test_a_part_that_runs_out_of_time_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "TIME_LIMIT", 0.1)
    assert gpu_check.run_part("train", tmp_path, rehearse=True)["outcome"] == "stopped"


def test_another_machines_report_is_not_added_to(tmp_path):
    gpu_check.save(tmp_path / "report", {"device": "H100"}, {"kernels": {"outcome": "fail"}})
    assert list(gpu_check.earlier_parts(tmp_path / "report", {"device": "H100"})) == ["kernels"]
    with pytest.raises(ValueError, match="this machine"):
        gpu_check.earlier_parts(tmp_path / "report", {"device": "A100"})


def test_the_ratio_is_to_the_quicker_peer_and_says_what_that_lacks():
    peer = {"device": "cuda", "lacks": ["causal-conv1d"]}
    figures = {
        "train": {"decisions_per_s_per_device": 12},
        "pytorch": peer | {"rate": 2, "compiled": False},
        "pytorch-compiled": peer | {"rate": 4, "compiled": True},
    }
    found = gpu_check.beside_pytorch(
        {name: {"outcome": "pass", "figures": own} for name, own in figures.items()}
    )
    assert found["times"] == 3 and found["peer"].startswith("compiled") and "causal-conv1d" in found["peer"]


@pytest.mark.slow
def test_a_rehearsal_leaves_one_report_and_a_profile(tmp_path):
    for parts in (["kernels", "train"], ["writing", "logits", "pytorch"]):
        done = check("--rehearse", "--out", tmp_path, "--only", *parts)
        assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "gpu-check.json").read_text()
    report = json.loads(text)
    assert [part["outcome"] for part in report["parts"].values()] == ["pass"] * 5
    assert report["machine"]["rehearsal"] and report["beside_pytorch"]["times"] > 0
    assert report["parts"]["train"]["figures"]["learning_profile"]["costliest"]
    assert report["parts"]["writing"]["figures"]["decoding"]["step_seconds"] > 0
    assert (tmp_path / "learning.trace.json.gz").stat().st_size and str(ROOT) not in text
