"""A data set as a `TextWorld`: a task is a row, and reward functions score the finished batch.

The data and the reward functions are read on first use, so an export or a loaded policy needs neither.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tribes_jax.envs.dataset.rewards import RewardFunctions, TrainerState, function_names
from tribes_jax.envs.dataset.rows import Rows, read_prompts
from tribes_jax.envs.dataset.settings import DatasetSettings
from tribes_jax.envs.dataset.split import Split, epoch_index, split_rows
from tribes_jax.envs.dataset.tools import Tools
from tribes_jax.envs.spec import REWARD_FUNCTION
from tribes_jax.envs.text.user_code import Caller
from tribes_jax.envs.text_protocol import (
    LEARNER,
    RAW,
    UNSCORED,
    Message,
    Outcome,
    Reply,
    Task,
    TextWorld,
    TurnRequest,
)
from tribes_jax.errors import InputError

_OF_THE_SPLIT = ("train", "train_sha256", "test", "test_sha256", "test_share")
_CHECKED_AT_START = 2000  # prompts of each file, the longest in bytes; the others are checked when drawn


class RowEpisode:
    state = None

    def __init__(self, task: Task, where: str, prompt: tuple[Message, ...]) -> None:
        self.task, self._where = task, where
        self.requests: Sequence[TurnRequest] = (TurnRequest(LEARNER, prompt),)
        self._completion: list[dict[str, Any]] = []  # the messages after the prompt, as TRL gives them
        self._rounds = self._calls = self._failures = 0
        self._stop = "game_done"
        self._caller: Caller | None = None

    def play(self, reply: Reply, tools: Tools, settings: DatasetSettings) -> None:
        self.requests = ()
        if reply.cut or not reply.calls:
            self._completion.append({"role": "assistant", "content": reply.text})
            return
        calls = [{"name": call.name, "arguments": dict(call.arguments)} for call in reply.calls]
        listed = [{"type": "function", "function": call} for call in calls]
        self._completion.append({"role": "assistant", "content": reply.beside_calls, "tool_calls": listed})
        if self._rounds == settings.max_tool_rounds:
            self._stop = "max_turns"
            return
        caller = self._caller = self._caller or Caller(settings.call_timeout)
        results, failed = zip(*(tools.answer(call, caller) for call in reply.calls), strict=True)
        self._rounds, self._calls = self._rounds + 1, self._calls + len(results)
        self._failures += sum(failed)
        self._completion += [{"role": "tool", "name": own.name, "content": str(own)} for own in results]
        self.requests = (TurnRequest(LEARNER, tuple(Message("tool", own) for own in results)),)

    def scripted_reply(self, player: str, speaker: int = LEARNER) -> str:
        raise ValueError("A data set has no scripted player.")

    def overflow(self, speaker: int) -> None:
        if not self._completion:
            raise InputError(
                f"The prompt of {self._where} leaves no room for a whole reply. Raise "
                "--agent.max-episode-tokens, or remove the row."
            )
        # Or else the last message would be a tool's result, and be taken for the answer.
        self._completion.append({"role": "assistant", "content": ""})
        self.requests, self._stop = (), "max_total_tokens"

    def outcome(self, speaker: int = LEARNER) -> Outcome:
        counts = {"tool_calls": self._calls, "tool_failures": self._failures}
        return Outcome({}, counts, self._stop, completion=self._completion)


class DatasetWorld(TextWorld):
    version, players, shared_prefix = 1, (), ()

    def __init__(self, settings: DatasetSettings) -> None:
        self.settings, self.name, self.spec = settings, settings.name, settings.world_spec
        self.scores = ("reward", *(REWARD_FUNCTION + name for name in function_names(settings.rewards)))
        self.prompt_role = RAW if settings.raw_prompts else "user"
        self._tools = Tools(settings.tools)
        self.tools, self.concurrent = self._tools.schemas, bool(settings.tools)
        self.measures = ("tool_calls", "tool_failures") if self.tools else ()

    @property
    def benchmark_tasks(self) -> int:  # type: ignore[override]
        return len(self._split.test)

    def check(self) -> list[str]:
        self._rewards  # noqa: B018 (it imports them, and checks their arguments)
        return self._split.notes + _unlike_columns(self._train, self._split.test_rows)

    def describe(self) -> str:
        return f"{len(self._split.train):,} training rows and {len(self._split.test):,} held out"

    def longest_prompts(self) -> Iterator[tuple[str, Sequence[Message]]]:
        for rows, used in ((self._split.test_rows, self._split.test), (self._train, self._split.train)):
            for index in used[
                np.argsort(-rows.sizes[used].astype(np.int64), kind="stable")[:_CHECKED_AT_START]
            ]:
                yield rows.where(int(index)), self._messages(rows[int(index)]["prompt"])

    def held_out_prompt_keys(self) -> Sequence[int]:
        return self._split.test_rows.keys[self._split.test].tolist()

    def leave_out_trained(self, earlier: Mapping[str, Any]) -> str | None:
        if earlier.get("name") != self.name:
            return None
        settings = replace(self.settings, **{key: earlier[key] for key in _OF_THE_SPLIT})
        if settings == self.settings:
            return None
        before, split = DatasetWorld(settings), self._split
        try:
            trained = before._train.keys[before._split.train]
        except InputError:  # the file was edited in place, and was too large to keep a copy of
            note = f"{settings.train} has changed, so it is unknown whether the test rows were trained on."
            self._split = replace(split, notes=[*split.notes, note])
            return None
        seen = np.isin(split.test_rows.keys[split.test], trained)
        if not seen.any():
            return None
        first = split.test_rows.where(int(split.test[seen.argmax()]))
        found = f"{seen.sum():,} of the {len(seen):,} test rows were training rows. The first is {first}."
        if seen.all():
            raise InputError(f"{found} Give other rows as {self.settings.flag('test')}.")
        self._split = replace(split, test=split.test[~seen], notes=split.test_rows.notes)
        return found

    def training_task(self, seed: int, position: int) -> Task:
        used = self._split.train
        index = int(used[epoch_index(seed, position, len(used))])
        return Task(f"train-{index}", {"split": "train", "row": index})

    def held_out_task(self, seed: int, number: int) -> Task:
        index = int(self._split.test[number])
        return Task(f"test-{index}", {"split": "test", "row": index})

    def kind_of(self, task: Task) -> str:
        return self.name

    def prompts(self, tasks: Sequence[Task]) -> list[Any]:
        return [self._row(task)["prompt"] for task in tasks]

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        return [
            RowEpisode(task, self._where(task), self._messages(self._row(task)["prompt"])) for task in tasks
        ]

    def advance(self, episodes: Sequence[Any], replies: Sequence[Sequence[Reply]]) -> None:
        for episode, (reply,) in zip(episodes, replies, strict=True):
            episode.play(reply, self._tools, self.settings)

    def score(
        self, tasks: Sequence[Task], outcomes: Sequence[Outcome], completion_ids: Sequence[Sequence[int]]
    ) -> list[Outcome]:
        rows, progress = list(map(self._row, tasks)), self.progress
        completions = [
            own.completion[-1]["content"]
            if isinstance(row["prompt"], str) and not self.tools
            else own.completion
            for row, own in zip(rows, outcomes, strict=True)
        ]
        state = TrainerState(progress.update, progress.updates, progress.tasks / len(self._split.train))
        found = []
        for task, outcome, scored in zip(
            tasks, outcomes, self._rewards.score(rows, completions, completion_ids, state), strict=True
        ):
            if not scored.rewards:  # as in TRL, it is left out of its group's baseline
                error = f"No reward function applies to a reply to {self._where(task)}"
                found.append(Outcome({}, {}, UNSCORED, error, extra=scored.extra))
                continue
            metrics = {REWARD_FUNCTION + name: value for name, value in scored.rewards.items()}
            metrics |= {name: outcome.metrics[name] for name in self.measures}
            found.append(Outcome({"functions": scored.total}, metrics, outcome.stop, extra=scored.extra))
        return found

    def usage(self) -> Mapping[str, float]:
        return self._rewards.logged_metrics()

    @cached_property
    def _train(self) -> Rows:
        if self.settings.train is None:
            raise InputError("Say what to train on: --env.train FILE, whose rows each have a `prompt`.")
        return self._read("train")

    @cached_property
    def _split(self) -> Split:
        test = self._read("test") if self.settings.test else None
        return split_rows(self._train, test, self.settings.test_share)

    @cached_property
    def _rewards(self) -> RewardFunctions:
        settings, train, test = self.settings, self._train.columns, self._split.test_rows.columns
        columns = [name for name in train if name in test]
        return RewardFunctions(settings.rewards, settings.reward_weights, columns, settings.call_timeout)

    def _read(self, key: str) -> Rows:
        settings = self.settings
        rows = read_prompts(settings.data_of(key), settings.flag(key), getattr(settings, key))
        if settings.raw_prompts and rows.message_counts.any():
            raise InputError(
                f"The prompt of {rows.where(int(np.flatnonzero(rows.message_counts)[0]))} is a chat, which "
                f"needs the chat template. Leave {settings.flag('raw_prompts')} out."
            )
        return rows

    def _rows(self, task: Task) -> Rows:
        return self._train if task.data["split"] == "train" else self._split.test_rows

    def _row(self, task: Task) -> dict[str, Any]:
        return self._rows(task)[task.data["row"]]

    def _where(self, task: Task) -> str:
        return self._rows(task).where(task.data["row"])

    def _messages(self, prompt: Any) -> tuple[Message, ...]:
        if isinstance(prompt, str):
            return (Message(self.prompt_role, prompt),)
        return tuple(Message(own["role"], own["content"]) for own in prompt)


def _unlike_columns(train: Rows, test: Rows) -> list[str]:
    """A reward function that compares with "42" in training would never match 42 in evaluation."""
    one, other = train[0], test[0]
    return [
        f"The column {name!r} has {one[name]!r:.40} in {train.name}, but {other[name]!r:.40} in {test.name}. "
        "Reward functions get text from one and numbers from the other."
        for name in one
        if {type(one[name]), type(other.get(name))} in ({str, int}, {str, float})
    ]
