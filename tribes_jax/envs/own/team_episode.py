"""An episode of a `WriteWorld` with several teams."""

import numbers
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tribes_jax.envs.own.rules import stand_in
from tribes_jax.envs.own.turns import refusal, turn_request
from tribes_jax.envs.text_protocol import LEARNER, Outcome, Reply, Task, TurnRequest, without_thought
from tribes_jax.errors import InputError, nearest


class TeamEpisode:
    """A truncated reply, and each turn of a team whose context is full, earns no positive reward."""

    def __init__(
        self, rules: Any, players: Mapping[str, Callable[..., str]], task: Task, start: Callable
    ) -> None:
        self.task, self._rules, self._players, self._teams = task, rules, players, tuple(rules.teams)
        self._rng = random.Random(task.name)
        self._scripted_rngs = [random.Random(f"{task.name} scripted {team}") for team in self._teams]
        self.state = start(self._rng)
        self._turns, self._stop, self._full = 0, "", set[int]()
        self._rewards, self._earned = [0.0] * len(self._teams), [list[float]() for _ in self._teams]
        self.requests: Sequence[TurnRequest] = ()
        self._request()

    def play(self, replies: Sequence[Reply]) -> None:
        self._advance(replies)
        self._request()

    def scripted_reply(self, player: str, speaker: int = LEARNER) -> str:
        return self._players[player](self._scripted_rngs[speaker], self.state, self._teams[speaker])

    def overflow(self, speaker: int) -> None:
        self._full.add(speaker)
        self.requests = tuple(request for request in self.requests if request.speaker != speaker)
        if not self.requests:
            self.play([])

    def outcome(self, speaker: int = LEARNER) -> Outcome:
        named = {**self._rules.measures(self.state), **self._rules.scores(self.state)}
        metrics = {name: self._by_team(own, f"score {name!r}")[speaker] for name, own in named.items()}
        stop = "max_total_tokens" if speaker in self._full else self._stop
        return Outcome({"game": self._rewards[speaker]}, metrics, stop, earned=tuple(self._earned[speaker]))

    def _request(self) -> None:
        """Turns in which only full chats are due are played at once."""
        self.requests = ()
        while not (self._stop or self.requests):
            active = self._rules.active_teams(self.state)
            names = [active] if isinstance(active, str) or not isinstance(active, Iterable) else list(active)
            self._due = sorted({self._speaker(name, "active_teams()") for name in names})
            if not self._due:
                raise refusal(self._rules, "active_teams() must name a team until advance() ends the episode")
            self.requests = tuple(
                turn_request(self._rules, n, self.state, self._teams[n])
                for n in self._due
                if n not in self._full
            )
            if not self.requests:
                self._advance([])

    def _advance(self, replies: Sequence[Reply]) -> None:
        texts = {own.speaker: without_thought(own.text) for own in replies}
        unfinished = self._full | {own.speaker for own in replies if own.cut}
        for speaker in texts:
            self._earned[speaker].append(self._rewards[speaker])
        for speaker in sorted(unfinished.intersection(self._due)):
            menu = self._rules.menu(self.state, self._teams[speaker])
            texts[speaker] = stand_in(self._rng, menu, texts.get(speaker))
        result = self._rules.advance(self._rng, self.state, {self._teams[n]: texts[n] for n in self._due})
        if type(result) is not tuple or len(result) != 3:
            raise refusal(self._rules, "advance() must return three things: state, rewards, over")
        self.state, rewards, over = result
        for speaker, reward in enumerate(self._by_team(rewards, "reward")):
            self._rewards[speaker] += min(reward, 0.0) if speaker in unfinished else reward
        self._turns += 1
        self._stop = "game_done" if over else "max_turns" if self._turns >= self._rules.turns else ""

    def _by_team(self, given: Any, what: str) -> list[float]:
        """A team that a dict leaves out gets 0."""
        values = given if isinstance(given, Mapping) else dict.fromkeys(self._teams, given)
        found = {self._speaker(team, what): value for team, value in values.items()}
        if not all(isinstance(value, numbers.Real | np.bool_) for value in found.values()):
            raise InputError(
                f"{type(self._rules).__name__} gave the {what} {repr(given)[:100]}. Give a number for all "
                "teams, or a dict of numbers by team."
            )
        return [float(found.get(speaker, 0)) for speaker in range(len(self._teams))]

    def _speaker(self, team: Any, where: str) -> int:
        if team not in self._teams:
            raise InputError(
                f"{type(self._rules).__name__} names the team {repr(team)[:100]} in its {where}. The nearest "
                f"is {nearest(str(team), self._teams)}; all are: {', '.join(self._teams)}."
            )
        return self._teams.index(team)
