"""A `WriteWorld` as a `TextWorld`: the wrapper numbers the tasks, counts turns and sums the rewards."""

import numbers
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tribes_jax.envs.own import limits
from tribes_jax.envs.own.rules import WriteWorld
from tribes_jax.envs.own.team_episode import TeamEpisode
from tribes_jax.envs.own.turns import refusal, turn_request
from tribes_jax.envs.spec import EnvSpec, load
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

ScriptedPlayer = Callable[..., str]
_HELD_OUT = "held-out"
_PLAYED_FOR_PROMPTS = 8  # episodes; the first message alone may be the same in every task


class OwnEpisode:
    def __init__(
        self, rules: WriteWorld, players: Mapping[str, ScriptedPlayer], task: Task, start: Callable
    ) -> None:
        self.task, self._rules, self._players = task, rules, players
        self._rng, self._scripted_rng = random.Random(task.name), random.Random(f"{task.name} scripted")
        self.state = start(self._rng)
        self._earned: list[float] = []
        self._turns, self._reward, self._stop = 0, 0.0, ""
        self.requests: Sequence[TurnRequest] = self._next_requests()

    def play(self, replies: Sequence[Reply]) -> None:
        (reply,) = replies
        advance = self._rules.advance_cut if reply.cut else self._rules.advance
        self._earned.append(self._reward)
        self._take(advance(self._rng, self.state, without_thought(reply.text)))
        self.requests = () if self._stop else self._next_requests()

    def scripted_reply(self, player: str, speaker: int = LEARNER) -> str:
        return self._players[player](self._scripted_rng, self.state)

    def overflow(self, speaker: int) -> None:
        """The remaining turns are played without the model, so that a full context avoids no penalty."""
        while not self._stop:
            self._take(self._rules.advance_cut(self._rng, self.state, None))
        self.requests, self._stop = (), "max_total_tokens"

    def outcome(self, speaker: int = LEARNER) -> Outcome:
        metrics = {**self._rules.measures(self.state), **self._rules.scores(self.state)}
        metrics = {name: float(value) for name, value in metrics.items()}
        return Outcome({"game": self._reward}, metrics, self._stop, earned=tuple(self._earned))

    def _take(self, result: Any) -> None:
        if type(result) is not tuple or len(result) != 3 or not isinstance(result[1], numbers.Real):
            raise refusal(self._rules, "advance() must return three things: state, reward (a number), over")
        self.state, reward, over = result
        self._turns, self._reward = self._turns + 1, self._reward + float(reward)
        self._stop = "game_done" if over else "max_turns" if self._turns >= self._rules.turns else ""

    def _next_requests(self) -> tuple[TurnRequest]:
        return (turn_request(self._rules, LEARNER, self.state),)


class OwnTextWorld(TextWorld):
    def __init__(self, rules: WriteWorld, name: str) -> None:
        self.rules, self.name, self.version = rules, name, limits.count(rules, "version", 2**31)
        self.spec = limits.spec(rules, name, lambda: load(EnvSpec.viewer)(rules.render))
        limits.count(rules, "turns", 100_000)
        self.speakers = limits.write_teams(rules)
        self.competitive = len(self.speakers) > 1 and not rules.cooperative
        self.ranks_cuts_last = type(rules).advance_cut is WriteWorld.advance_cut  # unless it overrides that
        self.shared_prefix = (Message("system", rules.instructions),) if rules.instructions else ()
        self._players = {**rules.scripted()}
        for player, script in self._players.items() if self.speakers[1:] else ():
            limits.takes(script, f"The scripted player {player}", ("rng", "state", "team"))
        (first,) = self.start([self.held_out_task(0, 0)])
        if first.requests[0].menu:
            self._players.setdefault("random", lambda rng, *view: rng.choice(rules.menu(*view) or ("",)))
        self.players = limits.names(rules, "scripted", self._players)
        self._play_out(first)  # scores are read from a last state only
        self.scores = ("reward", *limits.names(rules, "scores", rules.scores(first.state)))
        self.measures = limits.names(rules, "measures", rules.measures(first.state))
        if self.speakers[1:]:
            first.outcome()  # refuses a score that names no team
        limits.known_scores(self.spec, self.scores[1:])
        self._prompts: dict[tuple[str, ...], list[Any]] = {}

    def training_task(self, seed: int, position: int) -> Task:
        return Task(f"training-{seed}-{position}", {})

    def held_out_task(self, seed: int, number: int) -> Task:
        return Task(f"{_HELD_OUT}-{seed}-{number}", {})

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        kind, rules = TeamEpisode if self.speakers[1:] else OwnEpisode, self.rules
        return [
            kind(
                rules,
                self._players,
                task,
                rules.start_held_out if task.name.startswith(_HELD_OUT) else rules.start,
            )
            for task in tasks
        ]

    def advance(self, episodes: Sequence[Any], replies: Sequence[Sequence[Reply]]) -> None:
        for episode, own in zip(episodes, replies, strict=True):
            episode.play(own)

    def prompts(self, tasks: Sequence[Task]) -> list[Any]:
        """A task is only a seed, so this records the messages that the rules generate from it."""
        if (names := tuple(task.name for task in tasks)) not in self._prompts:
            episodes = self.start(tasks)
            firsts = [episode.requests[0] for episode in episodes]
            played = map(self._play_out, episodes[:_PLAYED_FOR_PROMPTS])
            self._prompts[names] = [self.shared_prefix, firsts, *played]
        return self._prompts[names]

    def _play_out(self, episode: OwnEpisode | TeamEpisode) -> list[TurnRequest]:
        requests: list[TurnRequest] = []
        while episode.requests:
            requests += episode.requests
            speakers, best = [request.speaker for request in episode.requests], self.players[:1]
            episode.play([Reply(n, episode.scripted_reply(best[0], n) if best else "") for n in speakers])
        return requests
