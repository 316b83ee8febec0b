"""One function for each side of each comparison. `compare` runs every one in a process of its own."""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tribes_jax.config.schema import Config
from tribes_jax.hardware import usable_cores

ON_GPU = shutil.which("nvidia-smi") is not None and os.environ.get("JAX_PLATFORMS") != "cpu"
ROW_LENGTH = 64
TIMINGS = 3


def rate(work: Callable[[], float], warm_up: bool = True, seconds: float = 15) -> float:
    """The median of `work()` per second, over about `seconds` and at least three repeats."""
    if warm_up:
        work()
    rates, started = [], time.perf_counter()
    while len(rates) < TIMINGS or (time.perf_counter() - started < seconds and len(rates) < 100):
        before = time.perf_counter()
        rates.append(work() / (time.perf_counter() - before))
    return statistics.median(rates)


def _one_device(simulated: int = 1) -> str:
    """As many as the peer has: one GPU, or all the cores, as so many simulated devices."""
    from tribes_jax.jobs.devices import start_devices

    return {"gpu": "cuda"}.get(platform := start_devices(1 if ON_GPU else simulated).platform, platform)


def _tokens(rows: int, vocabulary: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, vocabulary, (rows, ROW_LENGTH))


def jax_tokens(config: Config, batches: list[int]) -> dict[str, Any]:
    """Forward and backward through every token of every layer, to the LoRA factors."""
    import jax

    from tribes_jax.analysis.timing import layer_parameters, matmul_peak
    from tribes_jax.methods.base_model import unrolls
    from tribes_jax.methods.choose.build import resolve_base
    from tribes_models.kernels.choice import compiler_options
    from tribes_models.lora import Lora
    from tribes_models.targets import init_factors

    device = _one_device()
    config, base = resolve_base(config)
    model, lora = base.load(config.model.dtype, unroll=unrolls(config, base.shape)), config.lora
    factors = jax.jit(lambda key: init_factors(key, base.shape, lora.targets, lora.rank))(jax.random.key(0))

    @partial(jax.jit, compiler_options=compiler_options(None, model))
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
        "dtype": config.model.dtype,
        "device": device,
    }


def torch_tokens(config: Config, batches: list[int]) -> dict[str, Any]:
    """The best of the batch sizes run eagerly, and then that one under `torch.compile`."""
    import torch

    from benchmarks.torch_policy import DEVICE

    dtype = _torch_dtype()
    eager = _torch_policies(config, dtype)[0]

    def speed(policy: Any, rows: int) -> float:
        tokens = torch.as_tensor(_tokens(rows, policy.model.config.vocab_size), device=DEVICE)

        def work() -> int:
            policy.zero_grad()
            policy.hidden(tokens)[0].float().sum().backward()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            return tokens.numel()

        return rate(work)

    speeds = {rows: speed(eager, rows) for rows in batches}
    best = max(speeds, key=speeds.__getitem__)
    tried = {f"{dtype}, {rows} rows": value for rows, value in speeds.items()}
    eager.compile_layers(dynamic=False)
    tried[f"{dtype}, {best} rows, compiled"] = speed(eager, best)
    found = {"rate": max(tried.values()), "tried": tried}
    return found | {"dtype": dtype, "device": DEVICE, "lacks": _lacks(config)}


def jax_job(config: Config) -> dict[str, Any]:
    from tribes_jax.analysis.timing import matmul_peak, time_updates
    from tribes_jax.jobs.devices import quickest_cpu_devices
    from tribes_jax.methods import method_of
    from tribes_jax.methods.choose.build import build_trainer, resolve

    device = _one_device(quickest_cpu_devices(config))
    config, base = resolve(method_of(config).trial(config))
    figures = time_updates(build_trainer(config, base), config.seed, TIMINGS, matmul_peak(config.model.dtype))
    return {
        "rate": figures["decisions_per_s"]["median"],
        "dtype": config.model.dtype,
        "device": device,
        **figures,
    }


def torch_job(config: Config, microbatches: list[int], compiled: bool) -> dict[str, Any]:
    """Trials on short episodes choose the microbatch. The whole job is then timed with it."""
    from torch._dynamo.utils import counters

    from benchmarks.torch_policy import DEVICE
    from benchmarks.torch_trainer import TorchTrainer

    config = replace(config, optim=replace(config.optim, lr=0.0))  # every repeat is a run's first update
    dtype = _torch_dtype()
    policies = _torch_policies(config, dtype)
    for policy in policies if compiled else ():
        policy.compile_layers(dynamic=True)

    def speed(config: Config, microbatch: int) -> float:
        rates: list[float] = []
        while len(rates) < TIMINGS:
            graphs, started = counters["stats"]["unique_graphs"], time.perf_counter()
            decisions = TorchTrainer(config, policies, microbatch).update()
            if counters["stats"]["unique_graphs"] == graphs:  # compiling is timed on neither side
                rates.append(decisions / (time.perf_counter() - started))
        return statistics.median(rates)

    trial = replace(config, env=replace(config.env, ticks=2), optim=replace(config.optim, minibatches=1))
    tried = {size: speed(trial, size) for size in microbatches} if len(microbatches) > 1 else {}
    microbatch = max(microbatches, key=lambda size: tried.get(size, 0))
    found = {"rate": speed(config, microbatch), "microbatch": microbatch, "trials": tried}
    return found | {"compiled": compiled, "dtype": dtype, "device": DEVICE, "lacks": _lacks(config)}


def jax_world(config: Config) -> dict[str, Any]:
    from tribes_jax.analysis.timing import time_world
    from tribes_jax.jobs.devices import quickest_cpu_devices
    from tribes_jax.rl.mesh import make_mesh

    device = _one_device(quickest_cpu_devices(config))
    figures = time_world(config.env.world(), config.rollout.worlds, make_mesh(config.mesh), repeats=3)
    return {"rate": figures["world_steps_per_s"]["median"], "device": device, **figures}


def python_world(config: Config) -> dict[str, Any]:
    """A process on each core. Each plays its worlds in turn, so their number does not change its speed."""
    from benchmarks.python_world import steps_per_second

    cores = usable_cores()
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        play = partial(pool.map, steps_per_second, [config.env] * cores, [32] * cores)
        return {"rate": statistics.median(sum(play()) for _ in range(TIMINGS)), "processes": cores}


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


def _torch_dtype() -> str:
    """Whichever of float32 and bfloat16 multiplies matrices quicker here."""
    import torch

    from benchmarks.torch_policy import DEVICE

    def speed(dtype: str) -> float:
        x = torch.randn((512 if DEVICE == "cpu" else 8192,) * 2, dtype=getattr(torch, dtype), device=DEVICE)
        return rate(lambda: ((x @ x)[0, 0].item(), 1)[1], seconds=0.5)

    return max(("float32", "bfloat16"), key=speed)


def _torch_policies(config: Config, dtype: str) -> list[Any]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX would take most of the peer's GPU
    import torch

    from benchmarks.torch_policy import TorchPolicy, load_base
    from tribes_jax.methods.choose.build import build_agent, resolve_base

    config, base = resolve_base(config)
    model, prompt = load_base(base, getattr(torch, dtype)), build_agent(config, base).prompt
    return [TorchPolicy(model, config.lora, prompt) for _ in config.env.individual_weights]


def _lacks(config: Config) -> list[str]:
    """The missing GPU kernel packages that would make the PyTorch baseline faster."""
    from benchmarks.torch_layers import MISSING_KERNELS
    from benchmarks.torch_policy import DEVICE
    from tribes_jax.methods.choose.build import resolve_base

    return MISSING_KERNELS if DEVICE == "cuda" and resolve_base(config)[1].shape.delta_key_dim else []
