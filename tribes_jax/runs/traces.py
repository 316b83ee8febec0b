"""traces.jsonl: a line for each episode that an agent wrote, with all that training saw of it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tribes_jax.envs.text_protocol import Message, Outcome, Task
from tribes_jax.files import to_json, write_bytes

TRACE_VERSION = 1


class Trace(NamedTuple):
    task: Task
    group: int  # within the update
    messages: Sequence[Message]  # the learner's whole chat, the opening included
    tokens: np.ndarray  # [length] the same chat as ids, with no padding
    sampled: np.ndarray  # [length] bool: the learner wrote this token
    observed: np.ndarray  # [length] bool: the world wrote it, and ECHO predicts it
    log_probabilities: np.ndarray  # [length] the sampler's; read only where `sampled`
    outcome: Outcome
    advantage: float | None = None  # None outside training, and after an error
    dropped: str | None = None  # why it was not trained on: a filter's name, "error" or "surplus"
    seconds: float = 0.0  # from its start to its end
    cut_replies: int = 0  # replies that reached the cap on a reply's tokens

    @property
    def reward(self) -> float:
        return float(sum(self.outcome.rewards.values()))

    @property
    def replies(self) -> list[str]:
        """Those that the learner wrote. The opening may hold others, as examples."""
        turns = np.count_nonzero(np.diff(np.asarray(self.sampled, int), prepend=0) == 1)
        replies = [message.content for message in self.messages if message.role == "assistant"]
        return replies[max(0, len(replies) - turns) :]


def write_traces(path: Path, update: int, traces: Iterable[Trace]) -> None:
    """`update` is the one that these episodes were played for, with the weights of the one before."""
    lines = (to_json(_record(update, number, trace)) + "\n" for number, trace in enumerate(traces))
    write_bytes(path, "".join(lines).encode())


def _record(update: int, number: int, trace: Trace) -> dict[str, Any]:
    outcome, sampled = trace.outcome, np.asarray(trace.sampled, bool)
    # The shortest decimals that give the same float32 back.
    log_probabilities = map(str, np.asarray(trace.log_probabilities, np.float32)[sampled])
    return {
        "format_version": TRACE_VERSION,
        "update": update,
        "episode": number,
        "group": int(trace.group),
        "task": {"name": trace.task.name, "data": dict(trace.task.data)},
        "reward": trace.reward,
        "rewards": _floats(outcome.rewards),
        "metrics": _floats(outcome.metrics),
        "advantage": None if trace.advantage is None else float(trace.advantage),
        "dropped": trace.dropped,
        "stop_condition": outcome.stop,
        "error": outcome.error,
        "cut_replies": int(trace.cut_replies),
        "timing": {"seconds": float(trace.seconds)},
        "messages": [message._asdict() for message in trace.messages],
        "token_ids": np.asarray(trace.tokens).tolist(),
        "sampled_mask": sampled.astype(int).tolist(),
        "observed_mask": np.asarray(trace.observed).astype(int).tolist(),
        "logprobs": list(map(float, log_probabilities)),
    }


def _floats(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}
