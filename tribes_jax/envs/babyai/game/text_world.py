"""The text game as a `TextWorld`, for the `write` agent: each episode is a chat, parsed and scored."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tribes_jax.envs.babyai import tasks as benchmark
from tribes_jax.envs.babyai.game.batches import BatchedGame, TurnResult
from tribes_jax.envs.babyai.game.numbering import INVALID, LIST_MENU, Ending
from tribes_jax.envs.babyai.game.rules import GAME_VERSION, GameState, TextGame, task_name
from tribes_jax.envs.babyai.game.scene import Scene
from tribes_jax.envs.babyai.game.template import Template, load_template
from tribes_jax.envs.babyai.mission import mission_text
from tribes_jax.envs.babyai.settings import BabyAISettings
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
from tribes_jax.errors import InputError

_REPEATED_SPACE = re.compile(r"([ \n])\1+")

MOST_WORDS = 24

# A word after the opening fence names a language only if it has the line to itself.
_OPENING_FENCE = re.compile(r"\A```(?:[\w+-]*[ \t]*\r?\n)?")
_LABELLED = re.compile(r"^[ \t]*action[ \t]*:(.*)", re.IGNORECASE | re.MULTILINE)


class BabyAIEpisode:
    """`observation` is the latest one, including the final one, which is never sent to the model."""

    def __init__(
        self,
        task: Task,
        report: TurnResult,
        batches: BatchedGame,
        words: Template,
        menu: str,
        seed: Sequence[int],
    ) -> None:
        self.task, self.report, self._batches, self._words, self._menu = task, report, batches, words, menu
        self._seed = seed
        self.mission = mission_text(self.state.world.mission)
        self.commands: list[str] = []  # as parsed, one for each turn
        self._invalid = self._unrecognized = 0
        self._overflowed = False
        self._scene = Scene(report.view, report.offered)
        self.observation = self._description()
        self.requests: Sequence[TurnRequest] = self._request("turn.first")

    @property
    def state(self) -> GameState:
        """As NumPy arrays."""
        return self._batches.unpack(self.report.row)

    def scripted_reply(self, player: str, speaker: int = LEARNER) -> str:
        if player == "expert":
            return self._scene.text_of(self._batches.expert(self.report.row))
        if player == "random":
            draw = np.random.default_rng([*self._seed, len(self.commands)]).integers(len(self._scene.menu))
            return list(self._scene.menu)[draw]
        raise InputError(f"BabyAI has no player {player!r}. Choose from {', '.join(BabyAISettings.players)}.")

    def overflow(self, speaker: int) -> None:
        self._overflowed, self.requests = True, ()

    def outcome(self, speaker: int = LEARNER) -> Outcome:
        report, turns = self.report, len(self.commands)
        progress = report.earned / report.subgoals
        metrics = {
            "progress": progress,
            "success": report.ending == Ending.SUCCESS,
            "grounding": (turns - self._invalid) / max(turns, 1),
            "turns": turns,
            "invalid_actions": self._invalid,
            "unrecognized_actions": self._unrecognized,
            "repeated_actions": sum(a == b for a, b in zip(self.commands, self.commands[1:], strict=False)),
        }
        stop = "max_turns" if report.ending == Ending.OUT_OF_TURNS else "game_done"
        return Outcome(
            {"progress": progress},
            {name: float(value) for name, value in metrics.items()},
            "max_total_tokens" if self._overflowed else stop,
        )

    def interpret(self, reply: str) -> tuple[str, int]:
        """The command in a reply, and its number."""
        command = parse_reply(reply)
        if self._menu != "hidden" and asks_for_menu(command):
            return command, LIST_MENU
        return command, self._scene.menu.get(command, INVALID)

    def played(self, command: str, number: int, report: TurnResult) -> None:
        """Record the result of a turn that was played on the device."""
        self.commands.append(command)
        self.report = report
        self._invalid += not report.valid
        if report.moved:
            self._scene = Scene(report.view, report.offered)
        text = self._description() if report.moved else self._feedback(command, number)
        if report.ending != Ending.RUNNING or report.stopped:
            text += self._words.say(f"ending.{Ending(report.ending or Ending.SUCCESS).name.lower()}")
        self.observation = _REPEATED_SPACE.sub(r"\1", text).strip()
        self.requests = self._request("turn.later") if report.ending == Ending.RUNNING else ()

    def _description(self) -> str:
        listed = self._menu == "listed"
        menu = self._words.say("turn.menu", commands=", ".join(self._scene.menu)) if listed else ""
        return self._scene.describe(self._words) + menu

    def _feedback(self, command: str, number: int) -> str:
        if number == LIST_MENU:
            return self._words.say("feedback.menu", commands=", ".join(self._scene.menu))
        if number != INVALID:
            return self._words.say("feedback.already_there")
        if not command or asks_for_menu(command):
            return self._words.say("feedback.no_menu" if command else "feedback.empty")
        self._unrecognized += not self._scene.recognizes(command)
        return self._scene.refusal(command, self._words)

    def _request(self, key: str) -> tuple[TurnRequest]:
        text = self._words.say(key, mission=self.mission, observation=self.observation)
        return (TurnRequest(LEARNER, (Message("user", text),), tuple(self._scene.menu)),)


def parse_reply(reply: str) -> str:
    """The command in lower case, or "" if there is none. Its validity is not checked."""
    text = without_thought(reply)
    if text.startswith("```"):
        text = _OPENING_FENCE.sub("", text).removesuffix("```").strip()
    text = _json_action(text).strip()
    if labelled := _LABELLED.search(text):
        text = labelled[1]
    sentence = text.partition("\n")[0].partition(".")[0]
    return " ".join(sentence.split()[:MOST_WORDS]).lower().replace("pick up ", "pickup ")


def asks_for_menu(command: str) -> bool:
    return re.search(r"\bcheck\b", command) is not None


def _json_action(text: str) -> str:
    if not text.startswith("{"):
        return text
    try:
        action = json.loads(text).get("action")
    except (ValueError, RecursionError):
        return text
    return action if isinstance(action, str) else text


class BabyAITextWorld(TextWorld):
    name, spec = "babyai", BabyAISettings.world_spec
    version = GAME_VERSION
    scores: tuple[str, ...] = ("progress", "success", "grounding", "turns")
    players: tuple[str, ...] = BabyAISettings.players

    def __init__(self, settings: BabyAISettings) -> None:
        self.settings, self._words = settings, load_template(settings.file_of("wording"))
        self.shared_prefix = self._words.opening
        self._batches, self._levels = BatchedGame(TextGame(settings)), settings.levels
        self._training, self._held_out = settings.task_ids(held_out=False), settings.task_ids(held_out=True)
        self.benchmark_tasks = None if settings.tasks == "generated" else len(self._held_out)

    def training_task(self, seed: int, position: int) -> Task:
        """Each epoch visits every level, or every benchmark task, once in a newly shuffled order."""
        count = len(self._levels if self.benchmark_tasks is None else self._training)
        pick = np.random.default_rng([seed, position // count]).permutation(count)[position % count]
        if self.benchmark_tasks is None:
            return _generated_task(self._levels[pick], seed, position, held_out=False)
        return _benchmark_task(self._training[pick])._replace(seeds=(seed, position))

    def held_out_task(self, seed: int, number: int) -> Task:
        """Generated tasks cycle through the levels."""
        if self.benchmark_tasks is None:
            return _generated_task(self._levels[number % len(self._levels)], seed, number, held_out=True)
        return _benchmark_task(self._held_out[number])

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        keys = [task.data.get("key", (0, 0)) for task in tasks]
        seeds = [task.data.get("key", task.seeds) for task in tasks]
        numbers = [self._number(task) for task in tasks]
        return [
            BabyAIEpisode(task, report, self._batches, self._words, self.settings.menu, (*seed, number))
            for task, seed, number, report in zip(
                tasks, seeds, numbers, self._batches.start(keys, numbers), strict=True
            )
        ]

    def advance(self, episodes: Sequence[Any], replies: Sequence[Sequence[Reply]]) -> None:
        """A truncated reply counts as no command, even if its beginning parses as one."""
        turns = [
            (episode, *episode.interpret("" if own[0].cut else own[0].text))
            for episode, own in zip(episodes, replies, strict=True)
            if episode.requests
        ]
        reports = self._batches.turn([turn[0].report.row for turn in turns], [turn[2] for turn in turns])
        for (episode, command, number), report in zip(turns, reports, strict=True):
            episode.played(command, number, report)

    def _number(self, task: Task) -> int:
        if self.benchmark_tasks is None and "key" in task.data and task.data.get("level") in self._levels:
            return self._levels.index(task.data["level"])
        if self.benchmark_tasks is not None and task.data.get("id") in self._training + self._held_out:
            return task.data["id"]
        raise InputError(f"The task {task.name} is not among these. Check --env.level and --env.tasks.")


def _generated_task(level: str, seed: int, number: int, held_out: bool) -> Task:
    first, second = np.random.SeedSequence([seed, number, held_out]).generate_state(2).tolist()
    # One bit of the key marks held-out tasks, so training never samples one, whatever the seeds.
    first = first >> 1 << 1 | held_out
    return Task(f"{level}-{first:08x}{second:08x}", {"level": level, "key": [first, second]})


def _benchmark_task(number: int) -> Task:
    task = benchmark.tasks()[number]
    return Task(
        task_name(number), {"id": number, "level": task.level, "seed": task.seed, "goal": task.mission}
    )
