"""The learning curve of examples/smallest_number.py, here and under TRL's GRPOTrainer with PEFT.

python -m benchmarks.learning_curves [--only tribes|trl] [--seeds N ...] [--updates N] [--json FILE]

Both sides get the same training rows, test rows, reward function and settings, and score the test rows at
the same updates. `listed` measures the format: the share of replies that give one of the four numbers.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tribes_jax
from examples import smallest_number as example
from tribes_jax.config.presets import load_config
from tribes_jax.config.schema import Config
from tribes_jax.envs.dataset.rows import read_prompts
from tribes_jax.envs.dataset.split import split_rows

Curve = dict[int, dict[str, float]]  # by update
_NUMBER = re.compile(r"\d+")


def scores(prompts: Sequence[str], replies: Sequence[str]) -> dict[str, float]:
    """Computed from the text alone, so that neither trainer scores itself."""
    given = [_NUMBER.findall(prompt) for prompt in prompts]
    said = [next(iter(_NUMBER.findall(reply)), "") for reply in replies]
    correct = [own == min(numbers, key=int) for own, numbers in zip(said, given, strict=True)]
    listed = [own in numbers for own, numbers in zip(said, given, strict=True)]
    return {
        "correct": float(np.mean(correct)),
        "half_interval": float(1.96 * np.std(correct, ddof=1) / len(correct) ** 0.5),
        "listed": float(np.mean(listed)),
        "correct_among_listed": sum(correct) / max(1, sum(listed)),
    }


def tribes_curve(settings: dict[str, Any], seed: int, folder: Path) -> Curve:
    run = tribes_jax.train(out=folder / "run", seed=seed, **settings)
    curve = {}
    for file in sorted(run.glob("evaluation-*.json")):
        evaluation = json.loads(file.read_text(encoding="utf-8"))
        chats = ([message["content"] for message in own["messages"]] for own in evaluation["replies"])
        curve[evaluation["update"]] = scores(*zip(*chats, strict=True))
    return curve


def trl_curve(settings: dict[str, Any], seed: int, folder: Path) -> Curve:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    config = _config(settings)
    train, test = _split(settings["env"]["train"], config, folder)
    tokenizer = AutoTokenizer.from_pretrained(config.model.base, padding_side="left")
    prompts, curve = [row["prompt"] for row in test], {}

    class Evaluate(TrainerCallback):
        def on_step_end(self, arguments: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            if state.global_step % config.eval.every == 0 or state.global_step == config.updates:
                batch = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
                sampling = {"do_sample": True, "top_k": 0, "temperature": config.agent.temperature}
                ids = model.generate(**batch, max_new_tokens=config.agent.max_reply_tokens, **sampling)
                replies = tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], True)
                curve[state.global_step] = scores(prompts, replies)
                print(f"held out at update {state.global_step}: {curve[state.global_step]}", flush=True)

        on_train_begin = on_step_end

    arguments = GRPOConfig(
        output_dir=str(folder),
        seed=seed,
        max_steps=config.updates,
        per_device_train_batch_size=config.rollout.worlds,
        num_generations=config.rollout.group_size,
        max_completion_length=config.agent.max_reply_tokens,
        temperature=config.agent.temperature,
        loss_type="dapo",  # with one step on each batch, the gradient of our default, `dppo`
        scale_rewards="none",
        learning_rate=config.optim.lr,
        lr_scheduler_type="constant",
        max_grad_norm=config.optim.max_grad_norm,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(config.model.base, dtype=torch.float32),
        reward_funcs=settings["env"]["rewards"],
        args=arguments,
        train_dataset=Dataset.from_list(train),
        processing_class=tokenizer,
        callbacks=[Evaluate()],
        peft_config=LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules="all-linear"),
    ).train()
    return curve


def _config(settings: dict[str, Any]) -> Config:
    flat = {f"{part}.{key}": own for part in ("model", "agent") for key, own in settings[part].items()}
    return load_config(None, flat | {"env.name": "dataset", "updates": settings["updates"]})


def _split(rows: list[dict[str, str]], config: Any, folder: Path) -> tuple[list, list]:
    """The training and test rows, as a run divides them."""
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    split = split_rows(read_prompts(str(file), "rows", file.name), None, config.env.test_share)
    return [rows[index] for index in split.train], [rows[index] for index in split.test]


SIDES = {"tribes": tribes_curve, "trl": trl_curve}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=SIDES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--updates", type=int, default=example.settings["updates"])
    parser.add_argument("--json", type=Path)
    options, results = parser.parse_args(arguments), []
    for side in [options.only] if options.only else SIDES:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                began = time.perf_counter()
                curve = SIDES[side](example.settings | {"updates": options.updates}, seed, Path(folder))
            minutes = (time.perf_counter() - began) / 60
            results.append({"side": side, "seed": seed, "minutes": minutes, "curve": curve})
            if options.json:
                options.json.write_text(json.dumps(results, indent=2), encoding="utf-8")
    for result in results:
        print(f"{result['side']}, seed {result['seed']}: {result['minutes']:.1f} min")
        for update, found in result["curve"].items():
            print(f"  update {update}: " + "  ".join(f"{name} {value:.3f}" for name, value in found.items()))


if __name__ == "__main__":
    main()
