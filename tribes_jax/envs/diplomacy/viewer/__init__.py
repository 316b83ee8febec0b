"""A game of Diplomacy as one self-contained page. This package does not import JAX."""

from pathlib import Path
from typing import Any

from tribes_jax.envs.diplomacy.board import POWERS
from tribes_jax.envs.diplomacy.viewer.schematic import schematic
from tribes_jax.envs.viewer import Viewer, render

_COLOURS = ("#d0413b", "#6a4fc0", "#1d86d1", "#4a4a4a", "#2f9448", "#c2549f", "#c98a00")


class DiplomacyViewer(Viewer):
    """Its record is a `saved_game.game_record`, whose phases may have `messages`, `diary`, `turns` and
    `refused`."""

    suffixes = (".html", ".json")

    def check_size(self, world: Any) -> None:
        """Every game that the settings allow can be shown."""

    def snapshot(self, state: Any, obs: Any) -> Any:
        return state

    def complete(self, record: dict[str, Any], world: Any, episode: Any) -> dict[str, Any]:
        game = episode.record() if episode else world.saved_game([own["world"] for own in record["frames"]])
        return {"generator": record["generator"], **game}

    def page(self, record: dict[str, Any]) -> str:
        look = {"map": schematic(), "colours": dict(zip(POWERS, _COLOURS, strict=True))}
        return render(Path(__file__).parent, record=record, look=look)
