"""Time the `write` agent beside TRL, PyTorch and llama.cpp, on the same cores and in the same dtype."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

from benchmarks.compare import alone
from benchmarks.writing import babyai, decoding, one_turn
from benchmarks.writing.task import Job
from tribes_jax.errors import InputError
from tribes_jax.outputs import check_writable

BENCHMARKS = ("trl", *babyai.WORKLOADS, "decoding", "growth")


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    job = Job(dtype=options.dtype, updates=options.updates, seed=options.seed)
    if name == "trl":
        return one_turn.compare(job, options.trl_python or one_turn.trl_python(), options.trl_options)
    if name == "growth":
        return one_turn.growth(job)
    if name != "decoding":
        return babyai.compare(babyai.config_of(name, job))
    ours = alone(decoding.tribes_decoding, job)
    if not (program := shutil.which("llama-batched-bench")):
        print("  To compare with llama.cpp, put its llama-batched-bench on PATH.")
        return {"ours": ours}
    theirs = alone(decoding.llama_cpp_decoding, job, program)
    return {"ratio": ours["rate"] / theirs["rate"], "ours": ours, "llama_cpp": theirs}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.writing", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write every figure to this file.")
    parser.add_argument("--updates", type=int, default=Job().updates, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float32"), default=Job().dtype, help="Of both sides."
    )
    parser.add_argument("--trl-python", type=Path, metavar="FILE", help="In place of a new .venv-trl's.")
    parser.add_argument("--trl-options", type=json.loads, default={}, metavar="JSON", help="For GRPOConfig.")
    options = parser.parse_args()
    if options.updates < 2:
        parser.error("--updates must be 2 or more.")
    results: dict[str, Any] = {"format_version": 2}
    try:
        if options.json:
            check_writable(options.json, "--json")
    except InputError as error:
        parser.error(str(error))
    for name in options.only:
        print(name, flush=True)
        results[name] = found = measure(name, options)
        if "ratio" in found:
            print(f"  => {found['ratio']:.2f}× the fastest peer", flush=True)
        if name == "trl":
            results["ratio"] = found["ratio"]  # the headline
        if options.json:
            options.json.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
