"""One episode of a text world, recorded for a replay: what each speaker read, and what it wrote."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import Lineup, Message, Reply, Task, TextWorld
from tribes_jax.envs.viewer import Viewer
from tribes_jax.errors import RunError
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.methods.write.build import Seated, label, seat_players
from tribes_jax.methods.write.evaluate import name_seats
from tribes_jax.methods.write.seating import Match, in_trained_seats, seated


def whole_match(world: TextWorld, players: Lineup) -> Match:
    """A single player takes all the trained seats."""
    lineup = players if players[1:] else in_trained_seats(world, players[0])
    return Match(lineup, tuple(range(len(lineup))))


def play_episode(table: Seated, number: int, seed: int) -> list[Transcript]:
    """Episode `number` of the evaluation with this seed, by speaker."""
    world, (match,) = table.worker.world, table.matches
    task = world.held_out_task(seed, number % world.benchmark_tasks if world.benchmark_tasks else number)
    tasks = [task._replace(seeds=(seed, number))]
    return table.worker.play_held_out(tasks, seed, table.adapters([match]), match.lineup, number)[0][-1]


def record_episode(request: EvalRequest, viewer: Viewer, number: int) -> tuple[dict[str, Any], Any]:
    config, world = request.config, seated(request.config)
    match = whole_match(world, name_seats(config, world, request.seats))
    table, recording = seat_players(config, world, [match], request.overrides), _Recording(world, viewer)
    table = table._replace(worker=replace(table.worker, world=cast(TextWorld, recording)))
    transcripts, episode = play_episode(table, number, request.seed), recording.started[-1]
    if error := transcripts[0].outcome.error:
        raise RunError(f"The episode ended in the world's error each time it was played: {error}")
    found = [{"reward": own.reward, **own.outcome.metrics} for own in transcripts]
    random_weights = config.model.random_weights
    players = [
        {"source": label(own), "random_weights": random_weights} if own.uses_base else {"player": label(own)}
        for own in match.lineup
    ]
    names = world.speakers if world.speakers[1:] else world.teams
    last = {"world": viewer.snapshot(episode.state, None), "decisions": [None] * len(names)}
    return {
        "teams": [{"name": name} | own for name, own in zip(names, players, strict=True)],
        "scores": {name: [own[name] for own in found] for name in world.scores if name in found[0]},
        "stops": dict(Counter(own.outcome.stop for own in transcripts)),
        "cut_replies": sum(own.cut_replies for own in transcripts),
        "legend": _joined(world.shared_prefix),
        "frames": [*recording.frames[id(episode)], last],
    }, episode


class _Recording:
    """Wraps a world, to keep the episodes that it starts and a frame for each round of replies."""

    def __init__(self, world: TextWorld, viewer: Viewer) -> None:
        self._world, self._viewer = world, viewer
        self.started: list[Any] = []
        self.frames: dict[int, list[dict[str, Any]]] = defaultdict(list)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._world, name)

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        episodes = self._world.start(tasks)
        self.started += episodes
        return episodes

    def advance(self, episodes: Sequence[Any], replies: Sequence[Sequence[Reply]]) -> None:
        for episode, answers in zip(episodes, replies, strict=True):
            read = {request.speaker: _joined(request.messages) for request in episode.requests}
            said = {own.speaker: {"prompt": read[own.speaker], "reply": own.text} for own in answers}
            decisions = [said.get(speaker) for speaker in range(len(self._world.speakers))]
            if any(decisions):
                drawing = self._viewer.snapshot(episode.state, None)
                self.frames[id(episode)].append({"world": drawing, "decisions": decisions})
        self._world.advance(episodes, replies)


def _joined(messages: Sequence[Message]) -> str:
    return "\n\n".join(message.content for message in messages)
