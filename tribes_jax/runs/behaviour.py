"""How an update's episodes went: over all that were played, and over those that were trained on."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tribes_jax.runs.traces import Trace

ALL, RETAINED = "all_candidates", "retained_trainable"
# A world's counts that are also given for each turn, pooled over the episodes.
_PER_TURN = {"invalid_actions": "invalid_action_rate", "unrecognized_actions": "unrecognized_feedback_rate"}


def behaviour_rows(update: int, traces: Sequence[Trace]) -> list[dict[str, Any]]:
    populations = {ALL: traces, RETAINED: [trace for trace in traces if trace.dropped is None]}
    return [{"population": name} | _row(update, own) for name, own in populations.items()]


def _row(update: int, traces: Sequence[Trace]) -> dict[str, Any]:
    """An episode in which the world failed counts in `rollouts`, `unique_tasks` and `error_rate` alone."""
    played = [trace for trace in traces if trace.outcome.error is None]
    row: dict[str, Any] = {
        "rollouts": len(traces),
        "unique_tasks": len({repr(trace.task) for trace in traces}),
    }
    if played:
        row |= _rewards(played) | _turns(played) | _costs(played)
        # The weights that sample are those that the update begins with.
        row |= {"policy_version_mean": update - 1, "policy_version_max": update - 1}
    return row | {"error_rate": 1 - len(played) / len(traces) if traces else None}


def _rewards(traces: Sequence[Trace]) -> dict[str, float]:
    rewards = np.array([trace.reward for trace in traces])
    deciles = dict(zip(("p10", "median", "p90"), np.quantile(rewards, (0.1, 0.5, 0.9)), strict=True))
    figures = {"mean": rewards.mean(), "std": rewards.std()} | deciles
    return {f"reward_{name}": value for name, value in figures.items()}


def _turns(traces: Sequence[Trace]) -> dict[str, Any]:
    commands = [[reply.strip().lower() for reply in trace.replies] for trace in traces]
    turns = np.array([len(own) for own in commands])
    repeats = [one == other for own in commands for one, other in itertools.pairwise(own)]
    row = {
        "turns_mean": turns.mean(),
        "turns_std": turns.std(),
        "ran_out_of_turns_rate": np.mean([trace.outcome.stop == "max_turns" for trace in traces]),
        "ran_out_of_tokens_rate": np.mean([trace.outcome.stop == "max_total_tokens" for trace in traces]),
        "adjacent_action_repeat_rate": np.mean(repeats) if repeats else None,
    }
    for name in traces[0].outcome.metrics:
        values = np.array([trace.outcome.metrics[name] for trace in traces], np.float64)
        row.setdefault("success_rate" if name == "success" else f"{name}_mean", values.mean())
        if name in _PER_TURN:
            row[_PER_TURN[name]] = values.sum() / turns.sum() if turns.any() else None
    return row


def _costs(traces: Sequence[Trace]) -> dict[str, Any]:
    sampled = np.mean([np.count_nonzero(trace.sampled) for trace in traces])
    return {
        "completion_tokens_mean": sampled,
        "prompt_tokens_processed_mean": np.mean([len(trace.tokens) for trace in traces]) - sampled,
        "generation_seconds_mean": np.mean([trace.seconds for trace in traces]),
    }
