"""One function for each side of each comparison. `compare` runs every one in a process of its own."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tribes_jax import envs
from tribes_jax.jobs.config import Config

ROW_LENGTH = 64


def rate(work: Callable[[], float], warm_up: bool = True, seconds: float = 15) -> float:
    """The median of `work()` for each second. It is repeated for about `seconds`, and at least once."""
    if warm_up:
        work()
    rates, started = [], time.perf_counter()
    while not rates or (time.perf_counter() - started < seconds and len(rates) < 100):
        before = time.perf_counter()
        rates.append(work() / (time.perf_counter() - before))
    return statistics.median(rates)


def _one_device() -> str:
    """As many as the peer has."""
    from tribes_jax.jobs.devices import start_devices

    return {"gpu": "cuda"}.get(platform := start_devices(1).platform, platform)


def _tokens(rows: int, vocabulary: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, vocabulary, (rows, ROW_LENGTH))


def jax_tokens(config: Config, batches: list[int]) -> dict[str, Any]:
    """Forward and backward through every token of every layer, to the LoRA factors."""
    import jax

    from tribes_jax.analysis.timing import layer_parameters, matmul_peak
    from tribes_jax.jobs.build import resolve_base
    from tribes_models.lora import Lora
    from tribes_models.targets import init_factors

    device = _one_device()
    config, base = resolve_base(config)
    model, lora = base.load(config.model.dtype), config.lora
    factors = jax.jit(lambda key: init_factors(key, base.shape, lora.targets, lora.rank))(jax.random.key(0))

    @jax.jit
    @jax.grad
    def gradient(factors, model, tokens):
        return model.hidden(tokens, lora=Lora(factors, lora.alpha / lora.rank))[0].astype("float32").sum()

    def speed(rows: int) -> float:
        tokens = _tokens(rows, base.shape.vocabulary)
        return rate(lambda: (jax.block_until_ready(gradient(factors, model, tokens)), tokens.size)[1])

    tried = {f"{config.model.dtype}, {rows} rows": speed(rows) for rows in batches}
    flops = max(tried.values()) * 4 * layer_parameters(base.shape)
    peak = matmul_peak(config.model.dtype)
    return {
        "rate": max(tried.values()),
        "tried": tried,
        "matmul_peak": peak,
        "share_of_peak": flops / peak,
        "device": device,
    }


def torch_tokens(config: Config, batches: list[int]) -> dict[str, Any]:
    """The best of the batch sizes run eagerly, and then that one under `torch.compile`."""
    import torch

    from benchmarks.torch_policy import DEVICE

    eager, dtype = _torch_policies(config)[0], _torch_dtype()

    def speed(policy: Any, rows: int) -> float:
        tokens = torch.as_tensor(_tokens(rows, policy.model.config.vocab_size), device=DEVICE)

        def work() -> int:
            policy.zero_grad()
            policy.hidden(tokens).float().sum().backward()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            return tokens.numel()

        return rate(work)

    speeds = {rows: speed(eager, rows) for rows in batches}
    best = max(speeds, key=speeds.__getitem__)
    tried = {f"{dtype}, {rows} rows": value for rows, value in speeds.items()}
    eager.compile_layers(dynamic=False)
    tried[f"{dtype}, {best} rows, compiled"] = speed(eager, best)
    return {"rate": max(tried.values()), "tried": tried, "device": DEVICE}


def jax_job(config: Config) -> dict[str, Any]:
    from tribes_jax.analysis.timing import matmul_peak, time_updates
    from tribes_jax.jobs.build import build_trainer, resolve

    device = _one_device()
    config, base = resolve(config)
    repeats = 1 if base.random_weights else 3
    figures = time_updates(build_trainer(config, base), config.seed, repeats, matmul_peak(config.model.dtype))
    return {"rate": figures["decisions_per_s"]["median"], "device": device, **figures}


def torch_job(config: Config, microbatches: list[int], try_compiling: bool) -> dict[str, Any]:
    """Short trials choose the microbatch and whether to compile. The whole job is then timed that way."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._dynamo.utils import counters

    from benchmarks.torch_policy import DEVICE
    from benchmarks.torch_trainer import TorchTrainer

    config = replace(config, optim=replace(config.optim, lr=0.0))  # every repeat is a run's first update
    trial = replace(config, env=replace(config.env, ticks=3))

    def speed(config: Config, policies: list[Any], microbatch: int) -> float:
        while True:  # compilation is timed on neither side, so a timing that met any is taken again
            graphs = counters["stats"]["unique_graphs"]
            found = rate(lambda: TorchTrainer(config, policies, microbatch).update(), DEVICE != "cpu", 1)
            if counters["stats"]["unique_graphs"] == graphs:
                return found

    policies, microbatch, tried = _torch_policies(config), microbatches[0], {}
    if len(microbatches) > 1:
        eager = {size: speed(trial, policies, size) for size in microbatches}
        microbatch = max(eager, key=eager.__getitem__)
        tried = {f"microbatch {size}": value for size, value in eager.items()}
        if try_compiling:
            compiled = _torch_policies(config)
            for policy in compiled:
                policy.compile_layers(dynamic=True)
            try:
                tried["compiled"] = speed(trial, compiled, microbatch)
                policies = compiled if tried["compiled"] > eager[microbatch] else policies
            except BackendCompilerFailed as error:
                tried["compiled"] = f"failed: {str(error).splitlines()[0][:100]}"
    return {"rate": speed(config, policies, microbatch), "trials": tried, "device": DEVICE}


def jax_world(config: Config) -> dict[str, Any]:
    from tribes_jax.analysis.timing import time_world
    from tribes_jax.rl.mesh import make_mesh

    device = _one_device()
    figures = time_world(envs.build(config.env), config.rollout.worlds, make_mesh(config.mesh), repeats=3)
    return {"rate": figures["world_steps_per_s"]["median"], "device": device, **figures}


def python_world(config: Config) -> dict[str, Any]:
    """Its worlds are played one after another, so their number does not change its speed."""
    from benchmarks.python_world import steps_per_second

    return {"rate": statistics.median(steps_per_second(config.env, 32) for _ in range(3))}


def start_up() -> dict[str, Any]:
    """Seconds from starting `python train.py` to its first update's line, with an empty cache and again."""
    with tempfile.TemporaryDirectory() as folder:

        def seconds(run: str) -> float:
            command = [
                sys.executable,
                str(Path(__file__).parents[1] / "train.py"),
                "--out",
                f"{folder}/{run}",
            ]
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
            started = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
                next(line for line in process.stdout if line.startswith("update 1/"))
                taken = time.perf_counter() - started
                process.kill()
            return taken

        return {"cold_seconds": seconds("cold"), "warm_seconds": seconds("warm")}


def _torch_dtype() -> Any:
    """Whichever of float32 and bfloat16 multiplies matrices quicker here."""
    import torch

    from benchmarks.torch_policy import DEVICE

    def speed(dtype: Any) -> float:
        x = torch.randn((512 if DEVICE == "cpu" else 8192,) * 2, dtype=dtype, device=DEVICE)
        return rate(lambda: ((x @ x)[0, 0].item(), 1)[1], seconds=0.5)

    return max((torch.float32, torch.bfloat16), key=speed)


def _torch_policies(config: Config) -> list[Any]:
    from benchmarks.torch_policy import TorchPolicy, load_base, tune_torch
    from tribes_jax.agents.prompts import build_prompt
    from tribes_models.base import find_base

    base = find_base(config.model.base, config.model.revision, random_weights=config.model.random_weights)
    prompt = build_prompt(config.agent.layout, envs.build(config.env).wording(), base.tokenizer())
    tune_torch()
    model = load_base(base, _torch_dtype())
    return [TorchPolicy(model, config.lora, prompt) for _ in config.env.individual_weights]
