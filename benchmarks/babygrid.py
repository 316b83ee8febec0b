"""Training `babygrid-v0` beside the plain Python version in the tests, in one run on the same cores.

python -m benchmarks.babygrid [--cores N] [--json FILE]

Both sides train every condition of the preset from start to end. Starting up and compiling are not timed.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tests.envs.babygrid import reference
from tribes_jax.jobs.presets import load_config

PRESET, PYTHON_SEEDS, TRIALS = "babygrid-v0", 5, 3
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def python_rate(worker: int, clock: str) -> float:
    config, steps, started = load_config(PRESET), 0, CLOCKS[clock]()
    for seed in range(worker * PYTHON_SEEDS, (worker + 1) * PYTHON_SEEDS):
        for condition in config.learner.read_conditions():
            steps += sum(
                row[0] for row in reference.train(config.env, condition, config.learner.episodes, seed)
            )
    return steps / (CLOCKS[clock]() - started)


def measure(cores: int, clock: str = "wall") -> dict[str, Any]:
    """The two sides take turns, and each rate is the median of its trials."""
    from tribes_jax.jobs.devices import start_devices
    from tribes_jax.jobs.kinds import small
    from tribes_jax.runs.checkpoints import state_to_arrays

    devices, config = start_devices(cores), load_config(PRESET)
    started = CLOCKS[clock]()
    trainer = small.prepare(config, print).load()
    trainer.compile(trainer.init(0))
    setup, ours, theirs = CLOCKS[clock]() - started, [], []
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        for trial in range(TRIALS):
            steps, started = 0, CLOCKS[clock]()
            state = trainer.init(trial)
            for _ in range(config.updates):
                state, metrics = trainer.update(state)
                state_to_arrays(state)  # as the training job does
                steps += metrics["env_steps"]
            ours.append(steps / (CLOCKS[clock]() - started))
            theirs.append(sum(pool.map(python_rate, range(cores), [clock] * cores)))
    rate, python = statistics.median(ours), statistics.median(theirs)
    return {
        "times_python": rate / python,
        "ours": {"rate": rate, "trials": ours, "setup_seconds": setup, "device": str(devices)},
        "python": {"rate": python, "trials": theirs},
        "cores": cores,
        "clock": clock,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cores", type=int, default=1, help="Each is one device, or one Python process.")
    parser.add_argument("--cpu-time", action="store_true", help="For one core of a machine that is busy.")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    available = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if not 1 <= options.cores <= (most := 1 if options.cpu_time else len(available) or os.cpu_count() or 1):
        parser.error(f"--cores must be from 1 to {most}.")
    if available:
        os.sched_setaffinity(0, available[: options.cores])
    else:
        print("This system cannot pin a process, so JAX may use more cores than Python.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    result = measure(options.cores, "cpu" if options.cpu_time else "wall")
    for side in ("ours", "python"):
        print(f"{side:<7}{result[side]['rate']:>12,.0f} steps/s")
    print(
        f"{result['times_python']:.1f} times as fast, after {result['ours']['setup_seconds']:.0f} s of setup"
    )
    if options.json:
        options.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
