"""TRL's `GRPOTrainer` with PEFT on the one-turn task: python -m benchmarks.writing.trl_peer JSON FILE"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from benchmarks.writing.task import Job, Variety, figures, rows


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_train_begin = on_step_end


def arguments(folder: str, job: Job, options: dict[str, Any]) -> trl.GRPOConfig:
    """Our loss, with no work that we skip: no gradient checkpointing, reference model or checkpoint."""
    settings = {
        "seed": job.seed,
        "max_steps": job.updates,
        "gradient_accumulation_steps": job.episodes // options["per_device_train_batch_size"],
        "num_generations": job.group_size,
        "max_completion_length": job.reply_tokens,
        "temperature": job.temperature,
        "learning_rate": job.learning_rate,
        "lr_scheduler_type": "constant",
        "loss_type": "dapo",
        "scale_rewards": "none",
        "beta": 0.0,
        "bf16": job.dtype == "bfloat16",
        "gradient_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return trl.GRPOConfig(output_dir=folder, **settings | options)


def train(job: Job, options: dict[str, Any]) -> dict[str, Any]:
    began, clock, reward = time.perf_counter(), Clock(), Variety()
    with tempfile.TemporaryDirectory() as folder:
        trl.GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(job.base, dtype=getattr(torch, job.dtype)),
            reward_funcs=[reward],
            args=arguments(folder, job, options),
            train_dataset=Dataset.from_list(rows(job)),
            callbacks=[clock],
            peft_config=LoraConfig(r=job.rank, lora_alpha=2 * job.rank, target_modules="all-linear"),
        ).train()
    seconds = [end - start for start, end in pairwise(clock.times)]
    sampling = [end - start for start, end in zip(clock.times, reward.times, strict=False)]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    found = figures(job, seconds, time.perf_counter() - began, reward)
    return found | {
        "sampling_seconds": sampling,
        "options": options,
        "version": trl.__version__,
        "device": device,
    }


if __name__ == "__main__":
    job, options = json.loads(sys.argv[1])
    Path(sys.argv[2]).write_text(json.dumps(train(Job(*job), options)), encoding="utf-8")
