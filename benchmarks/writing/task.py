"""The one-turn task that both trainers get, and what is reported of a run. It needs no JAX and no torch."""

import random
import resource
import sys
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

_NAMES = ("Ana", "Ben", "Chloe", "Dev", "Elif", "Femi", "Greta", "Hugo")
_GOODS = ("pears", "lamps", "tickets", "candles", "maps", "kites", "spoons", "boots")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
_REQUESTS = (
    "Write a report on the week for the owner.",
    "Who earned the most? Think step by step.",
    "Explain how to work out the total income.",
    "Suggest how the shop could sell more.",
)


class Job(NamedTuple):
    base: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: str = "bfloat16"  # the faster for both sides, on a GPU or a CPU that has it
    updates: int = 4
    episodes: int = 32  # in an update. All decode at once
    group_size: int = 8
    reply_tokens: int = 256
    temperature: float = 1.0
    rank: int = 16
    learning_rate: float = 1e-6  # so low that the replies' lengths do not drift apart
    seed: int = 0


def rows(job: Job) -> list[dict[str, Any]]:
    """Prompts of about 200 tokens with the template: as many as the run uses, so that both see all."""
    generator = random.Random(job.seed)

    def sale() -> str:
        day, name, goods = map(generator.choice, (_DAYS, _NAMES, _GOODS))
        count, price = generator.randint(11, 99), generator.randint(2, 9)
        return f"On {day}, {name} sold {count} {goods} for {price} coins each."

    count = job.updates * job.episodes // job.group_size
    texts = [" ".join([*(sale() for _ in range(10)), _REQUESTS[n % len(_REQUESTS)]]) for n in range(count)]
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


class Variety:
    """The reward: a reply's share of distinct tokens. Groups do not tie, so every episode is trained on."""

    __name__ = "variety"

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.times: list[float] = []  # of its calls, when sampling has just ended

    def __call__(self, completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
        self.times.append(time.perf_counter())
        self.lengths += map(len, completion_ids)
        return [len(set(ids)) / max(len(ids), 1) for ids in completion_ids]


def figures(job: Job, seconds: Sequence[float], whole_run: float, reward: Variety) -> dict[str, Any]:
    """`seconds` has each update's. `rate` leaves out the first, and `whole_run_rate` nothing but imports."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "rate": job.episodes / fmean(seconds[1:]),
        "whole_run_rate": job.episodes * job.updates / whole_run,
        "seconds": list(seconds),
        "whole_run_seconds": whole_run,
        "reply_tokens": fmean(reward.lengths[job.episodes :]),
        "peak_host_mb": peak / 1e6,
    }
