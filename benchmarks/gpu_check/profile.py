"""A short trace from the middle of a program. A whole update launches millions of kernels."""

import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

WINDOW = 0.5  # seconds
LISTED = 25


def profile_window(program: Callable[[], Any], seconds: float, trace: Path) -> dict[str, Any]:
    """`program` takes about `seconds`. The trace opens in Perfetto; the result has the costliest kernels."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False

    def run() -> None:
        jax.block_until_ready(program())

    with tempfile.TemporaryDirectory() as scratch:
        if seconds < 4 * WINDOW:
            with jax.profiler.trace(scratch, profiler_options=options):
                run()
        else:
            with ThreadPoolExecutor(1) as pool:
                running = pool.submit(run)
                time.sleep(seconds / 4)
                with jax.profiler.trace(scratch, profiler_options=options):
                    time.sleep(WINDOW)
                running.result()
        shutil.copyfile(next(Path(scratch).rglob("*.trace.json.gz")), trace)
        return _summary(jax.profiler.ProfileData.from_file(str(next(Path(scratch).rglob("*.xplane.pb")))))


def _summary(data: Any) -> dict[str, Any]:
    """Of the first GPU's streams; without a GPU, of the operations that XLA ran on the host."""
    gpus = [plane for plane in data.planes if plane.name.startswith("/device:GPU")]
    if gpus:
        events = [event for line in gpus[0].lines if line.name.startswith("Stream") for event in line.events]
    else:
        on_host = (event for plane in data.planes for line in plane.lines for event in line.events)
        events = [event for event in on_host if "hlo_op" in dict(event.stats)]
    if not events:
        return {"kernels": 0}
    by_kernel: Counter[str] = Counter()
    for event in events:
        by_kernel[re.sub(r"[._]\d+$", "", event.name)[:100]] += event.duration_ns / 1e9
    first, last = min(event.start_ns for event in events), max(event.end_ns for event in events)
    return {
        "kernels": len(events),
        "window_seconds": (last - first) / 1e9,
        "kernel_seconds": by_kernel.total(),
        "costliest": dict(by_kernel.most_common(LISTED)),
    }
