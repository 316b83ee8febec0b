"""Tribes for `tribes replay`: what a frame records, and how it is drawn. See docs/replay.md."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL.Image import Image

from tribes_jax.envs.tribes.observe import Observation
from tribes_jax.envs.tribes.state import BLUE, NO_MEAL, RED, State
from tribes_jax.envs.tribes.viewer import scene
from tribes_jax.envs.tribes.viewer.pictures import Painter
from tribes_jax.envs.tribes.world import Tribes
from tribes_jax.envs.viewer import Viewer, render
from tribes_jax.errors import InputError

LIMITS = {"size": 64, "units": 1000, "ticks": 1000}
MOST_NUMBERS = 10_000_000  # in a record, were no unit to die
_OTHER_NUMBERS = 11  # for each unit: 7 of its state, 3 answers and a reward
_COLOURS = {NO_MEAL: None, RED: "red", BLUE: "blue"}


class TribesViewer(Viewer):
    frame_ms = 250

    def check_size(self, world: Tribes) -> None:
        settings, wording = world.settings, world.wording()
        for name, most in LIMITS.items():
            if (value := getattr(settings, name)) > most:
                raise InputError(
                    f"{settings.flag(name)} is {value:,}, and a replay shows at most {most:,}. Lower it."
                )
        options = sum(len(question.options) for question in wording.questions)
        each = len(wording.phrases) + options + 2 * settings.symbols + _OTHER_NUMBERS
        numbers = (settings.ticks + 1) * (2 * settings.cells + settings.stags + settings.all_units * each)
        if numbers > MOST_NUMBERS:
            raise InputError(
                f"This replay could hold {numbers:,} numbers, and the limit is {MOST_NUMBERS:,}. "
                "Lower --env.ticks, --env.units or --env.size."
            )

    def snapshot(self, state: State, obs: Observation) -> dict[str, Any]:
        kept = ("cell", "energy", "said", "note", "meal_fed", "meal_age")
        return {
            "toxic": _COLOURS[int(state.toxic)],
            "red": state.berries[RED].tolist(),
            "blue": state.berries[BLUE].tolist(),
            "stags": state.stag_cell[state.stag_alive].tolist(),
            **{name: getattr(state, name).tolist() for name in kept},
            "meal_colour": [_COLOURS[colour] for colour in state.meal_colour.tolist()],
            "heard_kin": obs.heard_kin.tolist(),
            "heard_strangers": obs.heard_strangers.tolist(),
        }

    def page(self, record: dict[str, Any]) -> str:
        objective: dict[str, list[int]] = {}  # each sentence, and the factions that it holds for
        for number, team in enumerate(record["teams"]):
            for sentence in team.get("objective", ()):
                objective.setdefault(sentence, []).append(number)
        look = {
            "objective": objective,
            "colours": scene.COLOURS,
            "factionColours": scene.FACTION_COLOURS[: len(record["teams"])],
            "shapes": scene.FACTION_SHAPES[: len(record["teams"])],
            "letters": scene.LETTERS,
            "spread": scene.SPREAD,
            "growth": scene.GROWTH,
            "fullTint": scene.FULL_TINT,
            "burst": scene.BURST,
            "stag": scene.STAG,
            "mostPips": scene.MOST_PIPS,
            "roomyCell": scene.ROOMY_CELL,
            "symbols": scene.symbol_names(record),
            "seats": [scene.seat_name(team) for team in record["teams"]],
            "scenes": [each._asdict() for each in scene.scenes(record)],
        }
        return render(Path(__file__).parent, record=record, look=look)

    def pictures(self, record: dict[str, Any]) -> Iterator[Image]:
        return map(Painter(record).picture, range(len(record["frames"])))
