"""What the studies of Tribes share: checking the request, and loading the players."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tribes_jax.errors import InputError
from tribes_jax.jobs.devices import start_devices
from tribes_jax.jobs.study import StudyOutput
from tribes_jax.methods.choose.seats import PlayerLoader
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.methods.seats import evaluation_mesh, seat_name


class Study(StudyOutput):
    """A study in progress. The constructor checks all input, and then loads the players.

    `request.seats` lists the players, and `request.episodes` is for each seating, variant or intervention.
    """

    def __init__(
        self, kind: str, tables: Sequence[str], request: EvalRequest, out: Path | None, devices: int | None
    ) -> None:
        if not request.config.agent.traits.has_head:
            raise InputError("`tribes study` is for agents that choose. Leave --agent.kind out.")
        self.world: Any = request.config.env.world()
        names = [seat_name(player, self.world.players) for player in request.seats]
        super().__init__(kind, tables, request, out, names)
        print(start_devices(devices, mesh=request.config.mesh), flush=True)
        self.mesh = evaluation_mesh(request.config, request.overrides)
        self.loader = PlayerLoader(request.config, request.overrides, self.world, self.mesh)
        self.players, self.records = self.loader.enter(self.names)

    def alone(self, name: str) -> list[str]:
        """The seating with one player in all seats."""
        return [name] * len(self.world.teams)
