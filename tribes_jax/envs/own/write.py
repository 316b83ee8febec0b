"""A `WriteWorld` as a `TextWorld`: the shell numbers the tasks, counts turns and keeps the score."""

import numbers
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tribes_jax.envs.own import limits
from tribes_jax.envs.own.rules import WriteWorld
from tribes_jax.envs.text_protocol import LEARNER, Cue, Message, Outcome, Reply, Task, without_thought
from tribes_jax.errors import InputError

Writer = Callable[[random.Random, Any], str]
_HELD_OUT = "held-out"
_PLAYED_FOR_PROMPTS = 8  # a game may open with the same words whatever its task


class OwnEpisode:
    def __init__(self, rules: WriteWorld, writers: Mapping[str, Writer], task: Task) -> None:
        self.task, self._rules, self._writers = task, rules, writers
        self._luck, self._scripted_luck = random.Random(task.name), random.Random(f"{task.name} scripted")
        self._state = (rules.start_held_out if task.name.startswith(_HELD_OUT) else rules.start)(self._luck)
        self._turns, self._reward, self._stop = 0, 0.0, ""
        self.cues: Sequence[Cue] = self._next_cues()

    def play(self, reply: str, cut: bool = False) -> None:
        self._take((self._rules.advance_cut if cut else self._rules.advance)(self._luck, self._state, reply))
        self.cues = () if self._stop else self._next_cues()

    def scripted_reply(self, player: str) -> str:
        return self._writers[player](self._scripted_luck, self._state)

    def overflow(self, speaker: int) -> None:
        """The turns that are left are played without the model, so that their costs cannot be escaped."""
        while not self._stop:
            self._take(self._rules.advance_cut(self._luck, self._state, None))
        self.cues, self._stop = (), "max_total_tokens"

    def outcome(self) -> Outcome:
        scores = {name: float(score) for name, score in self._rules.scores(self._state).items()}
        return Outcome({"game": self._reward}, scores, self._stop)

    def _take(self, result: Any) -> None:
        if type(result) is not tuple or len(result) != 3 or not isinstance(result[1], numbers.Real):
            raise self._refusal("advance() must return three things: state, reward (a number), over")
        self._state, reward, over = result
        self._turns, self._reward = self._turns + 1, self._reward + float(reward)
        self._stop = "game_done" if over else "max_turns" if self._turns >= self._rules.turns else ""

    def _next_cues(self) -> tuple[Cue]:
        text, menu = self._rules.observe(self._state), self._rules.menu(self._state)
        if isinstance(menu, str) or not all(isinstance(item, str) for item in (text, *menu)):
            raise self._refusal("observe() must return a string, and menu() a sequence of strings")
        return (Cue(LEARNER, (Message("user", text),), tuple(menu)),)

    def _refusal(self, rule: str) -> InputError:
        return InputError(f"{type(self._rules).__name__}.{rule}.")


class OwnTextWorld:
    teams: tuple[str, ...] = ("policy",)
    voices: tuple[str, ...] = ()
    benchmark_tasks: int | None = None
    scores: tuple[str, ...] = ("reward",)

    def __init__(self, rules: WriteWorld, name: str) -> None:
        self.rules, self.name, self.version = rules, name, limits.count(rules, "version", 2**31)
        limits.count(rules, "turns", 100_000)
        limits.one_team(rules)
        self.ranks_cuts_last = type(rules).advance_cut is WriteWorld.advance_cut  # or it prices them itself
        self.opening: tuple[Message, ...] = (
            (Message("system", rules.instructions),) if rules.instructions else ()
        )
        self._writers = {**rules.scripted()}
        (first,) = self.start([self.held_out_task(0, 0)])
        if first.cues[0].menu:
            self._writers.setdefault("random", lambda rng, state: rng.choice(rules.menu(state) or ("",)))
        self.players = limits.names(rules, "scripted", self._writers)
        self._play_out(first)  # scores are read from a last state only
        self.scores = ("reward", *limits.names(rules, "scores", first.outcome().metrics))

    def training_task(self, seed: int, position: int) -> Task:
        return Task(f"training-{seed}-{position}", {})

    def held_out_task(self, seed: int, number: int) -> Task:
        return Task(f"{_HELD_OUT}-{seed}-{number}", {})

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        return [OwnEpisode(self.rules, self._writers, task) for task in tasks]

    def advance(self, episodes: Sequence[Any], replies: Sequence[Sequence[Reply]]) -> None:
        for episode, (reply,) in zip(episodes, replies, strict=True):
            episode.play(without_thought(reply.text), reply.cut)

    def prompts(self, tasks: Sequence[Task]) -> list[Any]:
        """A task's name says nothing of what the rules make of it."""
        episodes = self.start(tasks)
        firsts = [episode.cues[0] for episode in episodes]
        return [self.opening, firsts, *map(self._play_out, episodes[:_PLAYED_FOR_PROMPTS])]

    def _play_out(self, episode: OwnEpisode) -> list[Cue]:
        cues: list[Cue] = []
        while episode.cues:
            cues += episode.cues
            episode.play(episode.scripted_reply(self.players[0]) if self.players else "")
        return cues

    def usage(self) -> Mapping[str, float]:
        return {}
