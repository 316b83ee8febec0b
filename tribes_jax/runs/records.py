"""What each update of a text policy adds to its run: traces.jsonl, Markdown sample episodes and CSV rows."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import UNSCORED, Outcome
from tribes_jax.files import to_json, write_bytes, writing
from tribes_jax.runs.folder import BEHAVIOUR, TRACES, TRAINING_METRICS, rollouts_path
from tribes_jax.runs.markdown import block, code, table
from tribes_jax.runs.tables import add_rows

TRACE_VERSION = 1

ALL, RETAINED = "all_candidates", "retained_trainable"
# A world's counts that are also reported per turn, pooled over the episodes.
_PER_TURN = {"invalid_actions": "invalid_action_rate", "unrecognized_actions": "unrecognized_feedback_rate"}


class Trace(NamedTuple):
    transcript: Transcript
    group: int  # within the update
    observed: np.ndarray  # [tokens] bool: the world wrote it, and ECHO predicts it
    advantage: float | None = None  # None outside training, and after an error
    dropped: str | None = None  # why it was not trained on: a filter's name, "error" or "surplus"
    more: Mapping[str, Any] = {}  # further fields of its record, such as its "seat"


def write_traces(path: Path, update: int, traces: Iterable[Trace]) -> None:
    """The episodes were sampled for `update`, with the weights of the update before."""
    lines = (to_json(_record(update, number, trace)) + "\n" for number, trace in enumerate(traces))
    write_bytes(path, "".join(lines).encode())


def _record(update: int, number: int, trace: Trace) -> dict[str, Any]:
    episode, outcome = trace.transcript, trace.transcript.outcome
    # The shortest decimals that give the same float32 back.
    log_probabilities = map(str, episode.logprobs[episode.sampled])
    return {
        "format_version": TRACE_VERSION,
        "update": update,
        "episode": number,
        "group": int(trace.group),
        **trace.more,
        "task": {"name": episode.task.name, "data": dict(episode.task.data)},
        "reward": episode.reward,
        "rewards": _floats(outcome.rewards),
        "metrics": _floats(outcome.metrics),
        "advantage": None if trace.advantage is None else float(trace.advantage),
        "dropped": trace.dropped,
        "stop_condition": outcome.stop,
        "error": outcome.error,
        "cut_replies": episode.cut_replies,
        "timing": {"seconds": episode.seconds},
        "messages": [message._asdict() for message in episode.messages],
        "token_ids": episode.ids.tolist(),
        "sampled_mask": episode.sampled.astype(int).tolist(),
        "observed_mask": trace.observed.astype(int).tolist(),
        "logprobs": list(map(float, log_probabilities)),
    } | extra_of(outcome)


def extra_of(outcome: Outcome) -> dict[str, Any]:
    return {"extra": dict(outcome.extra)} if outcome.extra else {}


def _floats(values: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


def write_records(
    folder: Path, update: int, traces: Sequence[Trace], metrics: Mapping[str, Any], *, episodes: bool = True
) -> None:
    """`traces` include the dropped episodes. Without `episodes`, only the tables get their rows."""
    if episodes:
        own = rollouts_path(folder, update)
        with writing(own):
            own.mkdir(parents=True, exist_ok=True)
        write_traces(own / TRACES, update, traces)
        for name, page in sample_pages(update, traces).items():
            write_bytes(own / name, page.encode(errors="backslashreplace"))
    add_rows(folder / BEHAVIOUR, update, behaviour_rows(update, traces))
    add_rows(folder / TRAINING_METRICS, update, [metrics])


def sample_pages(update: int, traces: Sequence[Trace]) -> dict[str, str]:
    """The best, the median and a failed episode, each by its file's name."""
    return {f"{kind}.md": _page(kind, update, n, traces[n]) for kind, n in choose_samples(traces).items()}


def choose_samples(traces: Sequence[Trace]) -> dict[str, int]:
    """Indices into `traces`. Among equal rewards, the episode with fewer turns ranks higher."""
    episodes = [trace.transcript for trace in traces]
    played = [n for n, episode in enumerate(episodes) if episode.outcome.error is None]
    ranked = sorted(played, key=lambda n: (-episodes[n].reward, len(episodes[n].played_turns)))
    if not ranked:
        return {}
    chosen = {"best": ranked[0], "median": ranked[len(ranked) // 2]}
    # In a world that does not define success, any episode may be the worst.
    if failed := [n for n in ranked if not episodes[n].outcome.metrics.get("success")]:
        chosen["failed"] = failed[-1]
    return chosen


def _page(kind: str, update: int, number: int, trace: Trace) -> str:
    episode, outcome = trace.transcript, trace.transcript.outcome
    seat = {"Seat": code(trace.more["seat"])} if "seat" in trace.more else {}
    facts = {"Task": code(episode.task.name), **seat, "Reward": f"{episode.reward:g}"}
    facts |= {f"Reward part {code(name)}": f"{value:g}" for name, value in outcome.rewards.items()}
    facts |= {code(name): f"{value:g}" for name, value in outcome.metrics.items()}
    facts |= {
        "Ended by": code(outcome.stop),
        "Turns": str(len(episode.played_turns)),
        "Tokens": f"{len(episode.ids):,}, of which {int(episode.sampled.sum()):,} sampled",
        "Advantage": "none" if trace.advantage is None else f"{trace.advantage:+g}",
        "Trained on": "yes" if trace.dropped is None else f"no: {code(trace.dropped)}",
    }
    parts = [
        f"<!-- format_version: {TRACE_VERSION} -->",
        f"# The {kind} episode of update {update}",
        f"Line {number + 1} of `traces.jsonl`. It was picked by its reward, so it is no random sample.",
        table(("Item", "Value"), facts),
    ]
    for message in episode.messages:
        parts += [f"## {code(message.role)}", block(message.content)]
    return "\n\n".join(parts) + "\n"


def behaviour_rows(update: int, traces: Sequence[Trace]) -> list[dict[str, Any]]:
    populations = {
        ALL: [trace.transcript for trace in traces],
        RETAINED: [trace.transcript for trace in traces if trace.dropped is None],
    }
    return [{"population": name} | _row(update, own) for name, own in populations.items()]


def _row(update: int, episodes: Sequence[Transcript]) -> dict[str, Any]:
    """An episode in which the world failed counts in `rollouts`, `unique_tasks` and `error_rate` alone."""
    played = [episode for episode in episodes if episode.outcome.error is None]
    row: dict[str, Any] = {"rollouts": len(episodes)}
    row["unique_tasks"] = len({repr(episode.task) for episode in episodes})
    if played:
        row |= _rewards(played) | _turns(played) | _costs(played)
        # Sampling is on-policy: it uses the weights that the update begins with.
        row |= {"policy_version_mean": update - 1, "policy_version_max": update - 1}
    working = len(played) + sum(episode.outcome.stop == UNSCORED for episode in episodes)
    return row | {"error_rate": 1 - working / len(episodes) if episodes else None}


def _rewards(episodes: Sequence[Transcript]) -> dict[str, float]:
    rewards = np.array([episode.reward for episode in episodes])
    deciles = dict(zip(("p10", "median", "p90"), np.quantile(rewards, (0.1, 0.5, 0.9)), strict=True))
    figures = {"mean": rewards.mean(), "std": rewards.std()} | deciles
    return {f"reward_{name}": value for name, value in figures.items()}


def _turns(episodes: Sequence[Transcript]) -> dict[str, Any]:
    commands = list(map(_commands, episodes))
    turns = np.array([len(own) for own in commands])
    repeats = [one == other for own in commands for one, other in itertools.pairwise(own)]
    stops = np.array([episode.outcome.stop for episode in episodes])
    row = {
        "turns_mean": turns.mean(),
        "turns_std": turns.std(),
        "ran_out_of_turns_rate": np.mean(stops == "max_turns"),
        "ran_out_of_tokens_rate": np.mean(stops == "max_total_tokens"),
        "adjacent_action_repeat_rate": np.mean(repeats) if repeats else None,
    }
    metrics = [episode.outcome.metrics for episode in episodes]
    for name in dict.fromkeys(name for own in metrics for name in own):
        values = np.array([own[name] for own in metrics if name in own], np.float64)
        row.setdefault("success_rate" if name == "success" else f"{name}_mean", values.mean())
        if name in _PER_TURN:
            row[_PER_TURN[name]] = values.sum() / turns.sum() if turns.any() else None
    return row


def _commands(episode: Transcript) -> list[str]:
    replies = (episode.messages[turn.message].content for turn in episode.played_turns)
    return [reply.rpartition("</think>")[2].strip().lower() for reply in replies]


def _costs(episodes: Sequence[Transcript]) -> dict[str, Any]:
    sampled = np.mean([np.count_nonzero(episode.sampled) for episode in episodes])
    return {
        "completion_tokens_mean": sampled,
        "prompt_tokens_processed_mean": np.mean([len(episode.ids) for episode in episodes]) - sampled,
        "generation_seconds_mean": np.mean([episode.seconds for episode in episodes]),
    }
