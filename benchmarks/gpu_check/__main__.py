"""Check tribes-jax on this machine's GPUs, and write one report. It needs no installation and no network.

Each part runs in a process of its own, and is stopped before 9 minutes. A part that is run again replaces its
entry in the report, and leaves the others.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
TIME_LIMIT = 8.5 * 60
REPORT = "gpu-check.json"
# The most valuable first.
PARTS = {
    "kernels": "each fused kernel beside plain XLA, forward and backward",
    "train": "three timed updates of tribes-0.8b with random weights, and a profile",
    "writing": "babyai-9b with random weights: a decoding step, and the learner beside the sampler",
    "logits": "logits beside transformers', in float32 and bfloat16",
    "pytorch": "the same update in eager PyTorch",
    "pytorch-compiled": "the same update under torch.compile",
    "tests": "tests/gpu, which covers the write agent and long sequences",
}


def main() -> int:
    listed = "\n".join(f"  {name:<18}{what}" for name, what in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check",
        description=__doc__,
        epilog=f"parts:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="By default %(default)s.")
    parser.add_argument("--rehearse", action="store_true", help="On the CPU, with the embedded base.")
    options = parser.parse_args()
    out = options.out.resolve()
    machine = run_part("machine", out, options.rehearse)
    if machine["outcome"] != "pass":
        parser.exit(2, f"error: {machine['error']}\n")
    try:
        out.mkdir(parents=True, exist_ok=True)
        parts = earlier_parts(out / REPORT, machine["figures"])
        save(out / REPORT, machine["figures"], parts)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {out / REPORT} cannot be used: {error}. Give another --out.\n")
    for name in options.only:
        print(f"{name}: {PARTS[name]} ...", flush=True)
        result = parts[name] = run_part(name, out, options.rehearse)
        print(
            f"{name}: {result['outcome']} in {result['seconds']:.0f} s. {result.get('error', '')}", flush=True
        )
        save(out / REPORT, machine["figures"], parts)
    if found := beside_pytorch(parts):
        print(f"On each device: {found['times']:.2f}× PyTorch ({found['peer']}).")
    print(f"The report is {options.out / REPORT}. It names versions and devices, but no host or user.")
    return int(any(parts[name]["outcome"] not in ("pass", "skip") for name in options.only))


def run_part(name: str, out: Path, rehearse: bool) -> dict[str, Any]:
    """The result keeps the part's figures so far, even if it crashes or times out."""
    paths = [str(ROOT), str(ROOT / "models"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    environment |= {"JAX_PLATFORMS": "cpu"} if rehearse else {}
    with tempfile.TemporaryDirectory() as scratch:
        file, started = Path(scratch, "result.json"), time.monotonic()
        command = [sys.executable, "-m", "benchmarks.gpu_check.parts", name, file, out]
        child = subprocess.Popen(
            command + ["rehearse"] * rehearse, cwd=ROOT, env=environment, start_new_session=True
        )
        try:
            ending = {"outcome": "fail", "error": f"It ended with the status {child.wait(TIME_LIMIT)}."}
        except subprocess.TimeoutExpired:
            ending = {
                "outcome": "stopped",
                "error": "Its time ran out. What it compiled is kept: run it again.",
            }
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        result = json.loads(file.read_text()) if file.exists() else {}
    return (result if "outcome" in result else ending | result) | {"seconds": time.monotonic() - started}


def earlier_parts(path: Path, machine: dict[str, Any]) -> dict[str, Any]:
    if not path.exists():
        return {}
    report = json.loads(path.read_bytes())
    if not isinstance(report, dict) or report.get("machine") != machine:
        raise ValueError("it holds no report of this machine and these versions")
    return report["parts"]


def beside_pytorch(parts: dict[str, Any]) -> dict[str, Any] | None:
    """Our decisions per second on one device, divided by those of the faster baseline."""
    passed = {name: own["figures"] for name, own in parts.items() if own["outcome"] == "pass"}
    peers = [own for name, own in passed.items() if name.startswith("pytorch")]
    if "train" not in passed or not peers:
        return None
    best = max(peers, key=lambda own: own["rate"])
    label = "compiled" if best["compiled"] else "eager"
    label += ", with no CUDA graphs" * (best["device"] == "cuda")
    if best["lacks"]:
        label += f", and without {' and '.join(best['lacks'])}, which flatters us"
    return {"times": passed["train"]["decisions_per_s_per_device"] / best["rate"], "peer": label}


def save(path: Path, machine: dict[str, Any], parts: dict[str, Any]) -> None:
    report = {
        "format_version": 1,
        "machine": machine,
        "beside_pytorch": beside_pytorch(parts),
        "parts": parts,
    }
    path.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
