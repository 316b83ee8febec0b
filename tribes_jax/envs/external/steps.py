"""Environments with text `reset` and `step` as a `TextWorld`. Each episode has an instance of its own."""

import contextlib
import hashlib
import inspect
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tribes_jax.envs.text.global_random import GlobalRandom
from tribes_jax.envs.text.task_settings import TakesSteps
from tribes_jax.envs.text.user_code import Caller, Hung, describe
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


class Step(NamedTuple):
    observation: str
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class StepEpisode:
    """An exception of the environment ends the episode with an error, so that it is played again."""

    def __init__(self, world: "StepWorld", task: Task) -> None:
        self.task, self._world = task, world
        self.state: Any = None  # the environment
        self.requests: Sequence[TurnRequest] = ()
        self._reward, self._steps, self._stop = 0.0, 0, ""
        self._earned: list[float] = []
        self._error: str | None = None
        self.seeded = False  # its start may depend on the task
        self._random = GlobalRandom(task.data["seed"], world.modules)
        self._caller = Caller(world.settings.call_timeout)
        self._take(self._reset)

    def play(self, action: str) -> None:
        self._steps += 1
        self._earned.append(self._reward)
        self._take(lambda: read_step(self._call("step", lambda: self.state.step(action)), self._world.title))

    def scripted_reply(self, player: str, speaker: int = LEARNER) -> str:
        raise ValueError(f"{self._world.title} has no scripted player.")

    def overflow(self, speaker: int) -> None:
        if self.requests:
            self._close()
        self._stop = "error" if self._error else "max_total_tokens"

    def outcome(self, speaker: int = LEARNER) -> Outcome:
        if self._error:
            return Outcome({}, {}, "error", self._error)
        return Outcome({"game": self._reward}, {}, self._stop, earned=self._earned)

    def _reset(self) -> Step:
        self.state = self._call("its constructor", self._world.make)
        takes = inspect.signature(self.state.reset).parameters.values()
        takes_seed = any(own.name == "seed" or own.kind is own.VAR_KEYWORD for own in takes)
        reset = partial(self.state.reset, **({"seed": self.task.data["seed"]} if takes_seed else {}))
        first = read_reset(self._call("reset", reset), self._world.title)
        self.seeded = takes_seed or self._random.used
        return first

    def _take(self, step: Callable[[], Step]) -> None:
        try:
            observation, reward, terminated, truncated = step()
        except _Failed as failure:
            self._stop, self._error = "error", str(failure)
        else:
            self._reward += reward
            most = self._world.settings.max_episode_steps * len(self._world.speakers)
            truncated = truncated or self._steps >= most
            self._stop = "game_done" if terminated else "max_turns" if truncated else ""
            self.requests = (self._request((Message("user", observation),)),)
        if self._stop:
            self._close()

    def _request(self, messages: tuple[Message, ...]) -> TurnRequest:
        return TurnRequest(LEARNER, messages)

    def _close(self) -> None:
        self.requests = ()
        if callable(close := getattr(self.state, "close", None)):
            with contextlib.suppress(_Failed):  # the episode has its result
                self._call("close", close)

    def _call(self, name: str, function: Callable[[], Any]) -> Any:
        what = f"{self._world.title}: {name}"
        try:
            with self._random.active():
                return self._caller.call(what, function)
        except (Hung, InputError):
            raise
        except Exception as error:
            raise _Failed(f"{what} raised {describe(error)}") from error


class _Failed(Exception):
    pass


class StepWorld(TextWorld):
    version, shared_prefix = 1, ()
    players: tuple[str, ...] = ()
    scores: tuple[str, ...] = ("reward",)
    concurrent = ranks_cuts_last = True

    def __init__(
        self, settings: TakesSteps, make: Callable[[], Any], title: str, modules: Sequence[str] = ()
    ) -> None:
        self.settings, self.make, self.title = settings, make, title
        self.name, self.spec = settings.name, settings.world_spec
        self.modules = [sys.modules[name] for name in dict.fromkeys(modules) if name in sys.modules]

    def check(self) -> list[str]:
        starts = []
        for number in range(2):
            (episode,) = self.start([self.held_out_task(0, number)])
            if not episode.requests:
                raise InputError(episode.outcome().error or f"{self.title} ends before its first step.")
            starts.append(episode.requests)
            seeded = episode.seeded
            while episode.requests:
                episode.overflow(episode.requests[0].speaker)
            if seeded:
                return []
        return [
            f"Episodes of {self.title} all start alike, so the held-out ones may be those of training. Each "
            "has an instance of its own: to vary them, let `reset` take a `seed`."
        ] * (starts[0] == starts[1])

    def training_task(self, seed: int, position: int) -> Task:
        return Task(f"training-{seed}-{position}", {"seed": 2 * _hashed(seed, position)})

    def held_out_task(self, seed: int, number: int) -> Task:
        return Task(f"held-out-{seed}-{number}", {"seed": 2 * _hashed(seed, number) + 1})

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        return [StepEpisode(self, task) for task in tasks]

    def advance(self, episodes: Sequence[Any], replies: Sequence[Sequence[Reply]]) -> None:
        for episode, (reply,) in zip(episodes, replies, strict=True):
            episode.play("" if reply.cut else without_thought(reply.text))

    def prompts(self, tasks: Sequence[Task]) -> Any:
        """A task is only a seed, and the settings say what becomes of it."""
        return {name: own for name, own in vars(self.settings).items() if name not in self.spec.not_rules}


def _hashed(seed: int, number: int) -> int:
    """30 bits, so that twice as much is a seed that every library takes."""
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:4]) >> 2


def read_reset(result: Any, title: str) -> Step:
    """An observation, alone or with Gymnasium's `info`."""
    observation, info = result if type(result) is tuple and len(result) == 2 else (result, {})
    observation = getattr(observation, "observation", observation)
    if not isinstance(observation, str):
        raise InputError(
            f"{title}: reset returned {repr(result)[:100]}. It must return text, or (text, info)."
        )
    return Step(_with_suffix(observation, info))


def read_step(result: Any, title: str) -> Step:
    """Gymnasium's five values, Gym's four, the first three of those, or an object with them as fields."""
    parts = result if isinstance(result, tuple) else ()
    if not parts and all(hasattr(result, name) for name in ("observation", "reward", "done")):
        parts = result.observation, result.reward or 0.0, result.done
    if 3 <= len(parts) <= 5:
        observation, reward, terminated, *rest = parts
        info = rest.pop() if rest and (rest[1:] or not isinstance(rest[0], bool | np.bool_)) else {}
        ended = bool(terminated), bool(rest and rest[0])
        observation = "" if observation is None and any(ended) else observation
        if isinstance(observation, str) and isinstance(reward, numbers.Real | np.bool_):
            return Step(_with_suffix(observation, info), float(reward), *ended)
    raise InputError(
        f"{title}: step returned {repr(result)[:100]}. It must return (text, reward, done), or Gymnasium's "
        "(text, reward, terminated, truncated, info)."
    )


def _with_suffix(observation: str, info: Any) -> str:
    """GEM's environments give a part of the prompt in `info`."""
    suffix = info.get("suffix") if isinstance(info, Mapping) else None
    return f"{observation}\n{suffix}" if isinstance(suffix, str) and suffix else observation
