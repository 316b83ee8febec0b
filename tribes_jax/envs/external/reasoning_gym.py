"""reasoning-gym's generated questions, with a fixed test set that is never trained on."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from tribes_jax.envs.dataset.chats import fingerprint
from tribes_jax.envs.external.inert_answers import is_inert
from tribes_jax.envs.external.settings import ReasoningGymSettings
from tribes_jax.envs.text.global_random import GlobalRandom
from tribes_jax.envs.text.task_settings import read_options
from tribes_jax.envs.text.user_code import call_here, describe
from tribes_jax.envs.text_protocol import (
    LEARNER,
    Message,
    Outcome,
    Reply,
    Task,
    TextWorld,
    TurnRequest,
    without_thought,
)
from tribes_jax.errors import InputError, nearest, suggest
from tribes_jax.extras import require

INSTRUCTIONS = "Solve the problem. End with the final answer alone, between <answer> and </answer>."
_BLOCK = 1000  # questions from one generator, which may be slow to build
_MOST_DRAWS = 200  # for a training question that is no test question
_SCORING_SECONDS = 30
_NUMBER = re.compile(r"(?:(?<![\w.])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def final_answer(reply: str, expected: Any) -> str:
    """The last tagged answer; else the last number, if the answer is one; else the whole reply.

    Only one candidate is ever scored, so listing several gains nothing.
    """
    reply = without_thought(reply)
    before, closed, _ = reply.rpartition("</answer>")
    if closed and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    if _NUMBER.fullmatch(str(expected)) and (numbers := _NUMBER.findall(reply)):
        return numbers[-1].replace(",", "")
    return reply


class QuestionEpisode:
    state = None

    def __init__(self, task: Task, question: str) -> None:
        self.task = task
        self.requests: Sequence[TurnRequest] = (TurnRequest(LEARNER, (Message("user", question),)),)
        self.result = Outcome({"answer": 0.0}, {"correct": 0.0, "score": 0.0}, "max_total_tokens")

    def scripted_reply(self, player: str, speaker: int = LEARNER) -> str:
        raise ValueError("reasoning-gym has no scripted player.")

    def overflow(self, speaker: int) -> None:
        self.requests = ()

    def outcome(self, speaker: int = LEARNER) -> Outcome:
        return self.result


class ReasoningGymWorld(TextWorld):
    version, players = 1, ()
    scores, measures = ("correct", "reward"), ("score",)
    shared_prefix = (Message("system", INSTRUCTIONS),)

    def __init__(self, settings: ReasoningGymSettings) -> None:
        self.settings, self.name, self.spec = settings, settings.name, settings.world_spec
        self._generator = lru_cache(maxsize=_MOST_DRAWS)(self._new_generator)
        self._entry = lru_cache(maxsize=4096)(self._generate)

    @property
    def benchmark_tasks(self) -> int:  # type: ignore[override]
        return len(self._test)

    def check(self) -> list[str]:
        self.training_task(0, 0)
        return []

    def describe(self) -> str:
        return f"{self.settings.task} with {len(self._test):,} distinct test questions"

    def longest_prompts(self) -> Iterator[tuple[str, Sequence[Message]]]:
        for question, task in self._test.items():
            yield f"{self.settings.task}'s question {task.name}", (Message("user", question),)

    def held_out_prompt_keys(self) -> Sequence[int]:
        prompts = [
            [message._asdict() for message in (*prefix, Message("user", question))]
            for question in self._test
            for prefix in ((), self.shared_prefix)  # a warm-up chat may repeat the instructions
        ]
        return [int.from_bytes(fingerprint(prompt)[0], "little") for prompt in prompts]

    def training_task(self, seed: int, position: int) -> Task:
        for draw in range(_MOST_DRAWS):
            task = _task(f"training-{seed}-{draw}", position)
            if self._entry_of(task)["question"] not in self._test:
                return task
        raise InputError(
            f"Nearly every question of {self.settings.task} is in the test set. Lower --env.test-size, or "
            "widen the task with --env.options."
        )

    def held_out_task(self, seed: int, number: int) -> Task:
        return self._test_tasks[number]

    def kind_of(self, task: Task) -> str:
        return self.settings.task

    def prompts(self, tasks: Sequence[Task]) -> list[str]:
        return [self._entry_of(task)["question"] for task in tasks]

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        return list(map(QuestionEpisode, tasks, self.prompts(tasks)))

    def advance(self, episodes: Sequence[Any], replies: Sequence[Sequence[Reply]]) -> None:
        for episode, (reply,) in zip(episodes, replies, strict=True):
            score = 0.0 if reply.cut else self._score(episode.task, reply.text)
            correct = float(score >= 1)
            reward = score if self.settings.partial_credit else correct
            episode.result = Outcome({"answer": reward}, {"correct": correct, "score": score}, "game_done")
            episode.requests = ()

    @cached_property
    def _test(self) -> dict[str, Task]:
        found: dict[str, Task] = {}
        for number in range(self.settings.test_size):
            task = _task("test", number)
            found.setdefault(self._entry_of(task)["question"], task)
        return found

    @cached_property
    def _test_tasks(self) -> list[Task]:
        return list(self._test.values())

    def _score(self, task: Task, reply: str) -> float:
        entry, generator = self._entry_of(task), self._generator(task.data["seed"])
        answer = final_answer(reply, entry["answer"])
        if answer != entry["answer"] and not is_inert(answer, type(generator)):
            return 0.0
        seconds = min(self.settings.call_timeout, _SCORING_SECONDS)
        try:
            with GlobalRandom(task.data["seed"]).active():
                return float(call_here("The scorer", partial(generator.score_answer, answer, entry), seconds))
        except Exception:  # some scorers parse the answer with no guard, or work out 9**9**9
            return 0.0

    def _entry_of(self, task: Task) -> dict[str, Any]:
        return self._entry(task.data["seed"], task.data["index"])

    def _generate(self, seed: int, index: int) -> dict[str, Any]:
        generator = self._generator(seed)
        return self._call(seed + index, lambda: generator[index])

    def _new_generator(self, seed: int) -> Any:
        require("reasoning-gym", "reasoning_gym", purpose="--env.name reasoning-gym")
        from reasoning_gym.factory import DATASETS, create_dataset

        name, options = self.settings.task.lower().replace("-", "_"), read_options(self.settings.options)
        if name not in DATASETS:
            raise InputError(f"reasoning-gym has no task {name!r}. The nearest is {nearest(name, DATASETS)}.")
        known = [
            own.name for own in dataclasses.fields(DATASETS[name][1]) if own.name not in ("seed", "size")
        ]
        if wrong := next((key for key in options if key not in known), None):
            raise InputError(f"{name} has no option {wrong!r}. {suggest(wrong, known)}")
        try:
            return self._call(seed, partial(create_dataset, name, seed=seed, size=_BLOCK, **options))
        except (AssertionError, AttributeError, TypeError, ValueError) as refusal:
            raise InputError(f"{name} refuses its options: {describe(refusal)}") from None

    def _call(self, seed: int, function: Any) -> Any:
        with GlobalRandom(seed).active():
            return call_here(f"The generator of {self.settings.task}", function, self.settings.call_timeout)


def _task(stream: str, number: int) -> Task:
    """A generator seeds its question n with its own seed plus n, so the seeds lie far apart."""
    block, index = divmod(number, _BLOCK)
    seed = int.from_bytes(hashlib.sha256(f"{stream} {block}".encode()).digest()[:4]) >> 1
    return Task(f"{stream}-{number}", {"seed": seed, "index": index})
