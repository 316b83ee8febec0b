"""Text players in any lineup, for cross-play."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tribes_jax.analysis.write_evaluation import held_out_set
from tribes_jax.envs.text_protocol import Lineup
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.methods.write.build import label, seat_players
from tribes_jax.methods.write.seating import Match, read_player, seated


class WriteArena:
    def __init__(self, request: EvalRequest, players: Sequence[str]) -> None:
        self._request, self._world = request, seated(request.config)
        found = [read_player(request.config, self._world, name, "Cross-play") for name in players]
        trained = list(self._world.team_of_seat)
        self.seats: Sequence[str] = (
            trained if trained[1:] else self._world.speakers
        )  # the rest keep their players
        self.names: Sequence[str] = list(map(label, found))
        self._players = dict(zip(self.names, found, strict=True))

    def load(self) -> dict[str, dict[str, Any]]:
        request, alone = self._request, [self._lineup([name] * len(self.seats)) for name in self.names]
        self._table = seat_players(
            request.config, self._world, [Match(own, ()) for own in alone], request.overrides
        )
        self._tasks = held_out_set(self._world, request.episodes or 1, 1, request.seed).episode_tasks
        return {name: self._table.loader.record(own) for name, own in self._players.items()}

    def play(self, lineup: Sequence[str]) -> np.ndarray:
        worker, loader, _ = self._table
        players = loader.resolve(self._lineup(lineup))
        played = worker.play_held_out(self._tasks, self._request.seed, loader.frozen([players]), players)
        rewards = [[np.nan if own.outcome.error else own.reward for own in tries[-1]] for tries in played]
        return np.array(rewards)[:, list(map(self._world.speakers.index, self.seats))]

    def _lineup(self, names: Sequence[str]) -> Lineup:
        given = {seat: self._players[name] for seat, name in zip(self.seats, names, strict=True)}
        return tuple(
            given.get(seat, own) for seat, own in zip(self._world.speakers, self._world.lineup, strict=True)
        )
