"""Players that choose in any lineup, for cross-play."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tribes_jax.analysis.evaluate import Evaluator
from tribes_jax.methods.choose.seats import PlayerLoader
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.methods.seats import evaluation_mesh, seat_name


class ChooseArena:
    def __init__(self, request: EvalRequest, players: Sequence[str]) -> None:
        self._request, self._world = request, request.config.env.world()
        self.seats: Sequence[str] = self._world.teams
        self.names: Sequence[str] = [seat_name(name, self._world.players) for name in players]

    def load(self) -> dict[str, dict[str, Any]]:
        request, world = self._request, self._world
        mesh = evaluation_mesh(request.config, request.overrides)
        players, records = PlayerLoader(request.config, request.overrides, world, mesh).enter(self.names)
        self._evaluator = Evaluator(world, players, mesh, request.episodes or 1)
        return records

    def play(self, lineup: Sequence[str]) -> np.ndarray:
        return self._evaluator.play(lineup, self._request.seed).scores["reward"].astype(np.float64)
