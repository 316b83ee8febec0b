"""The parts of the GPU check. Each yields its figures as it finds them, and raises if one is wrong."""

import json
import os
import re
import statistics
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import measures
from benchmarks.gpu_check.profile import profile_window
from benchmarks.writing.decoding import time_decoding
from tribes_jax.analysis.timing import layer_parameters, matmul_peak, timed
from tribes_jax.config.presets import load_config
from tribes_jax.config.schema import Config
from tribes_jax.errors import InputError
from tribes_jax.jobs.devices import start_devices
from tribes_jax.jobs.doctor import DRIFT_LIMIT
from tribes_jax.methods.checks import Failed, Skipped
from tribes_jax.methods.choose.build import build_trainer, resolve, resolve_base
from tribes_jax.methods.plan import compiled_bytes
from tribes_jax.methods.write.training import WriteTraining
from tribes_jax.runs.provenance import software
from tribes_models.base import PUBLISHED_SHAPES
from tribes_models.kernels.choice import TOLERANCE, capability_of, suitable_kernels
from tribes_models.kernels.comparison import error_against_xla
from tribes_models.kernels.fused import fused_kernels

PRESET, PRESET_DEVICES = "tribes-0.8b", 4
UPDATES = 3
PACKAGES = r"tribes-jax|jax.*|flax|optax|orbax-checkpoint|numpy|torch|triton|transformers|peft|nvidia-cu.*"
_REHEARSAL = {"model.base": "tiny", "model.revision": None, "model.dtype": "bfloat16", "model.unroll": True}
_REHEARSAL |= {"agent.packed": True, "env.ticks": 8, "rollout.worlds": 16}

Figures = Iterator[dict[str, Any]]


class Check(NamedTuple):
    out: Path
    rehearsal: bool

    def config(self, devices: int = 1) -> Config:
        """Each device gets the worlds and optimizer steps that it has in the preset's run on four."""
        config = load_config(PRESET, {"model.random_weights": True} | (_REHEARSAL if self.rehearsal else {}))
        worlds = config.rollout.worlds
        steps = config.optim.minibatch_count(worlds * config.env.units * config.env.ticks)
        rollout = replace(config.rollout, worlds=worlds // PRESET_DEVICES * devices)
        return replace(config, rollout=rollout, optim=replace(config.optim, minibatches=steps))


def machine(check: Check) -> Figures:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    devices, found = start_devices(), software()
    if devices.platform == "cpu" and not check.rehearsal:
        raise Failed("JAX has no GPU here. To try the check itself on the CPU, give --rehearse.")
    packages = {name: version for name, version in found["packages"].items() if re.fullmatch(PACKAGES, name)}
    yield {"rehearsal": check.rehearsal, "device": devices.kind, "devices": devices.count}
    yield found | {"packages": packages}


def kernels(check: Check) -> Figures:
    """On the 0.8B's head sizes. A rehearsal interprets the kernels, and so runs XLA in place of cuDNN."""
    start_devices(1)
    shape, device = PUBLISHED_SHAPES[load_config(PRESET).model.base], jax.devices()[0]
    if check.rehearsal:
        shape = replace(shape, delta_key_heads=2, delta_value_heads=2, heads=2, kv_heads=1)
    suitable = suitable_kernels(shape, "bfloat16", 9.0 if check.rehearsal else capability_of(device), False)
    wrong = []
    for kernel in fused_kernels():
        name = kernel.name
        if kernel not in suitable.fused:
            yield {name: "not for this device"}
            continue
        tried = replace(kernel, function=partial(kernel.function, interpret=check.rehearsal))
        try:
            found: dict[str, Any] = {"error": error_against_xla(tried, shape, device)}
        except Exception as error:  # the other kernels are still worth trying
            traceback.print_exc()
            found = {"raised": _describe(error)}
        yield {name: found}
        wrong += [] if found.get("error", np.inf) <= TOLERANCE else [name]
    if wrong:
        raise Failed(f"Training will use plain XLA in place of {', '.join(wrong)}.")


def train(check: Check) -> Figures:
    devices = start_devices().count
    config, base = resolve(check.config(devices))
    trainer, loading = timed(build_trainer, config, base)
    state = trainer.init(config.seed)
    _, compiling = timed(trainer.compile, state)
    yield {
        "base": base.name,
        "worlds": config.rollout.worlds,
        "kernels": trainer.model.kernels.names(),
        "load_seconds": loading,
        "compile_seconds": compiling,
        "compiled_bytes": max(map(compiled_bytes, (trainer.collect, trainer.learn))),
    }
    updates, first = [], jax.device_get(state.banks)
    for _ in range(UPDATES):
        played, acting = timed(trainer.collect, trainer.model, state)
        (state, metrics), learning = timed(trainer.learn, trainer.model, state, *played)
        names = "decisions", "tokens", "loss", "grad_norm", "sampler_drift", "skipped_steps"
        own = {name: float(metrics[name]) for name in names}
        updates.append(own | {"acting_seconds": acting, "learning_seconds": learning})
        yield {"updates": updates}
        if own["skipped_steps"] or not own["sampler_drift"] <= DRIFT_LIMIT:
            raise Failed(
                f"A gradient was not finite, or acting and learning differ by more than {DRIFT_LIMIT}."
            )
    if all(jax.tree.leaves(jax.tree.map(np.array_equal, first["lora"], state.banks["lora"]))):
        raise Failed("The adapters did not change.")

    def per_second(name: str) -> float:
        """On each device. The first update starts the libraries, so it is left out."""
        rates = (own[name] / (own["acting_seconds"] + own["learning_seconds"]) for own in updates[1:])
        return statistics.median(rates) / devices

    yield {
        "decisions_per_s_per_device": per_second("decisions"),
        # Each token counts once in acting, for 2 FLOPs a parameter, and once in learning, for 4.
        "flops_per_device": 3 * layer_parameters(base.shape) * per_second("tokens"),
        "peak_bytes": (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        "matmul_peak_flops": matmul_peak(config.model.dtype),
    }
    for name, seconds, program in (
        ("acting", acting, partial(trainer.collect, trainer.model, state)),
        ("learning", learning, partial(trainer.learn, trainer.model, state, *played)),
    ):
        yield {f"{name}_profile": profile_window(program, seconds, check.out / f"{name}.trace.json.gz")}


def writing(check: Check) -> Figures:
    """On one device: what `make h100` estimates, and an update of short episodes."""
    start_devices(1)
    changes: dict[str, Any] = {"model.random_weights": True, "rollout.worlds": 16, "env.max_turns": 3}
    changes |= {"agent.max_reply_tokens": 64, "loss.echo": 0.5}
    changes |= {f"filter.{name}": False for name in ("zero_advantage", "repetition", "gibberish")}
    if check.rehearsal:
        changes |= {
            "model.base": "tiny",
            "model.revision": None,
            "model.dtype": "bfloat16",
            "rollout.worlds": 8,
        }
        changes |= {"agent.max_reply_tokens": 4, "agent.max_episode_tokens": 2048}
    config = load_config("babyai-9b", changes)
    trainer = WriteTraining(config, config.env.text_world(), print).load()
    learner, state = trainer.learner, trainer.init(config.seed)
    half = (config.agent.max_episode_tokens - len(learner.agent.chat.shared_prefix.ids)) // 2
    yield {"base": config.model.base, "kernels": trainer.model.kernels.names()}
    yield {
        "decoding": time_decoding(
            learner.agent, trainer.model, trainer.mesh, trainer.bank(state), trainer.max_in_flight, half
        )
    }
    for _ in range(2):  # the first compiles
        (_, metrics), seconds = timed(trainer.update, state)
        learning = seconds - metrics["acting/model_seconds"] - metrics["acting/world_seconds"]
        flops = 4 * layer_parameters(trainer.model.shape) * learner.tokens / learning
        yield {"update": metrics | {"seconds": seconds, "learning_flops": flops}}
        if metrics["skipped_steps"] or not metrics["sampler_drift"] <= DRIFT_LIMIT:
            raise Failed(
                f"A gradient was not finite, or sampling and learning differ by more than {DRIFT_LIMIT}."
            )


def logits(check: Check) -> Figures:
    _need("torch", "transformers", "peft")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU
    from benchmarks.gpu_check.logits import compare_logits

    start_devices(1)
    yield from compare_logits(resolve_base(check.config())[1])


def pytorch(check: Check, compiled: bool) -> Figures:
    _need("torch", "transformers", "peft")
    from benchmarks.torch_policy import DEVICE

    if DEVICE == "cpu" and not check.rehearsal:
        raise Skipped("This PyTorch cannot use the GPU.")
    yield measures.torch_job(check.config(), [64] if check.rehearsal else [128, 256], compiled)


def tests(check: Check) -> Figures:
    _need("pytest")
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "--tb=short", "-rfE"]
    platforms = "cpu" if check.rehearsal else "cuda,cpu"
    done = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": platforms}, stdout=subprocess.PIPE, text=True
    )
    print(done.stdout)
    summary = done.stdout.strip().rpartition("\n")[2]
    yield {"summary": summary, "failed": re.findall(r"^(?:FAILED|ERROR) (\S+)", done.stdout, re.MULTILINE)}
    if done.returncode:
        raise Failed(summary)
    if "passed" not in summary:
        raise Skipped("These tests need a GPU.")


PARTS: dict[str, Callable[[Check], Figures]] = {
    "machine": machine,
    "kernels": kernels,
    "train": train,
    "writing": writing,
    "logits": logits,
    "pytorch": partial(pytorch, compiled=False),
    "pytorch-compiled": partial(pytorch, compiled=True),
    "tests": tests,
}


def _need(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise Skipped(f"It needs {', '.join(missing)}.")


def _describe(error: Exception) -> str:
    """Without the folders of any path, which can name the user."""
    return re.sub(r"(?<![\w.])/(?:[^\s/]+/)+", "", f"{type(error).__name__}: {error}")[:2000]


def run(name: str, file: Path, check: Check) -> None:
    result: dict[str, Any] = {"figures": {}}

    def save() -> None:
        file.with_suffix(".new").write_text(json.dumps(result))
        file.with_suffix(".new").replace(file)  # the process may be killed at any time

    try:
        for figures in PARTS[name](check):
            result["figures"] |= figures
            save()
        result["outcome"] = "pass"
    except (Skipped, Failed, InputError) as error:
        result |= {"outcome": "skip" if isinstance(error, Skipped) else "fail", "error": str(error)}
    except Exception as error:
        traceback.print_exc()
        result |= {"outcome": "fail", "error": _describe(error)}
    save()


if __name__ == "__main__":
    run(sys.argv[1], Path(sys.argv[2]), Check(Path(sys.argv[3]), "rehearse" in sys.argv[4:]))
