"""A state as a few lines of text."""

import numpy as np

from tribes_jax.envs.babyai.mission import mission_text
from tribes_jax.envs.babyai.names import COLOURS, Action, Door, Kind
from tribes_jax.envs.babyai.state import State, unpack

ACTIONS = tuple(action.name.lower() for action in Action)
LEGEND = (
    "> agent  ## wall  G goal  K key  O ball  B box  D door  L locked  _ open, each with its colour (e: grey)"
)
_THINGS = {Kind.KEY: "K", Kind.BALL: "O", Kind.BOX: "B", Kind.GOAL: "G"}
_DOORS = {Door.OPEN: "_", Door.CLOSED: "D", Door.LOCKED: "L"}


def sketch(state: State) -> str:
    """Of a state of NumPy arrays. A cell takes two letters."""
    width, height = state.size.tolist()
    rows = [[_cell(cell) for cell in row] for row in np.asarray(state.grid)[:width, :height].T.tolist()]
    rows[int(state.y)][int(state.x)] = ">v<^"[int(state.direction)] + " "
    return "\n".join([mission_text(state.mission), *map("".join, rows)])


def _cell(packed: int) -> str:
    kind, colour, door = unpack(packed)
    letter = _DOORS[door] if kind == Kind.DOOR else _THINGS.get(kind)
    if letter is None:
        return "##" if kind == Kind.WALL else ". "
    return letter + ("e" if COLOURS[colour] == "grey" else COLOURS[colour][0])
