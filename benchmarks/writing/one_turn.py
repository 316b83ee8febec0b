"""Whole runs of the one-turn task, by `tribes_jax.train` and by TRL in a virtual environment of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.compare import ON_GPU, alone, beside
from benchmarks.measures import _one_device
from benchmarks.writing.task import Job, Variety, figures, rows

ROOT = Path(__file__).parents[2]
PROMPT_TOKENS = 256  # room for the longest
# The fastest that we found on a CPU: docs/writing-agent.md lists what was tried. A GPU's are not tuned.
TRL_OPTIONS: dict[str, Any] = {
    "per_device_train_batch_size": 8 if ON_GPU else 2,
    "cache_implementation": "static",
}
# glibc otherwise returns each large tensor's pages to the system, which nearly halves PyTorch's speed here.
KEEP_FREED_MEMORY = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**32))


def tribes_run(job: Job) -> dict[str, Any]:
    """With the default settings, but for the task's own, and with no program in the compilation cache."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder, "cache"))
        import jax

        import tribes_jax
        from tribes_jax.rl.write.trainer import WriteTrainer

        update, ends = WriteTrainer.update, []

        def clocked(*arguments: Any) -> Any:
            result = jax.block_until_ready(update(*arguments))
            ends.append(time.perf_counter())
            return result

        # As for TRL, an update lasts from the end of the one before, so that writing records counts.
        WriteTrainer.update = clocked  # type: ignore[method-assign, assignment]
        jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
        spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(
            lambda event, start, end, **_: spans.append((start, end)) if "/compile/" in event else None
        )
        device, reward, began = _one_device(), Variety(), time.perf_counter()
        train, test = rows(job), rows(job._replace(seed=job.seed + 1))
        run = tribes_jax.train(
            out=Path(folder, "run"),
            seed=job.seed,
            updates=job.updates,
            env={"name": "dataset", "train": train, "test": test, "rewards": [reward]},
            model={"base": job.base, "dtype": job.dtype},
            lora={"rank": job.rank, "alpha": 2 * job.rank},
            agent={
                "max_reply_tokens": job.reply_tokens,
                "max_episode_tokens": PROMPT_TOKENS + job.reply_tokens,
                "temperature": job.temperature,
            },
            rollout={"worlds": job.episodes, "group_size": job.group_size},
            filter={"zero_advantage": False},  # TRL learns from every episode
            optim={"lr": job.learning_rate},
            eval={"episodes": 0},
        )
        whole_run = time.perf_counter() - began
        metrics = list(map(json.loads, (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()))
    return figures(job, [metrics[0]["seconds"], *np.diff(ends).tolist()], whole_run, reward) | {
        "sampling_seconds": [own["acting/model_seconds"] for own in metrics],
        "trained_episodes": sum(own["trained_episodes"] for own in metrics),
        "compile_seconds": _covered(spans),
        "device": device,
    }


def trl_python() -> Path:
    """The interpreter of .venv-trl, which is made on first use."""
    subprocess.run(["make", "-s", ".venv-trl/.installed", f"PYTHON={sys.executable}"], cwd=ROOT, check=True)
    return ROOT / ".venv-trl/bin/python"


def trl_run(job: Job, python: Path, options: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result.json")
        command = [
            python,
            "-m",
            "benchmarks.writing.trl_peer",
            json.dumps([job, TRL_OPTIONS | options]),
            file,
        ]
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # as many as we use
        variables = KEEP_FREED_MEMORY | dict(os.environ) | {"CUDA_VISIBLE_DEVICES": first_gpu}
        subprocess.run(command, cwd=ROOT, env=variables, check=True, stdout=sys.stderr)
        result = json.loads(file.read_text(encoding="utf-8"))
    print(f"  trl: {json.dumps(result)}", flush=True)
    return result


def compare(job: Job, python: Path, options: dict[str, Any]) -> dict[str, Any]:
    ours, theirs = alone(tribes_run, job), trl_run(job, python, options)
    return {
        "ratio": beside(ours, trl=theirs)["times_trl"],
        "whole_run_ratio": ours["whole_run_rate"] / theirs["whole_run_rate"],
        "memory_ratio": ours["peak_host_mb"] / theirs["peak_host_mb"],
        "job": job._asdict(),
        "ours": ours,
        "trl": theirs,
    }


def growth(job: Job) -> dict[str, Any]:
    """At this temperature, replies run to the token limit."""
    start = job._replace(updates=2, episodes=8, reply_tokens=64, temperature=2.0)
    jobs = {
        "start": start,
        "ten_times_replies": start._replace(reply_tokens=640),
        "ten_times_episodes": start._replace(episodes=80),
    }
    return {name: alone(tribes_run, own) for name, own in jobs.items()}


def _covered(spans: list[tuple[float, float]]) -> float:
    """The time in any of them: tracing nests."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total
