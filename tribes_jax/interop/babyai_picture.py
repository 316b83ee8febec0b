"""A BabyAI map in the shapes and colours of `tribes replay`."""

from typing import Any

import jax
import numpy as np
from PIL import Image, ImageDraw

from tribes_jax.envs.babyai.names import COLOURS, Door, Kind
from tribes_jax.envs.babyai.state import NOWHERE, State, heading, unpack
from tribes_jax.envs.babyai.view import VIEW
from tribes_jax.envs.babyai.viewer import drawing

CELL = 32  # pixels, as in MiniGrid
FINE = 2  # drawn this many times too large and then shrunk, since Pillow does not smooth edges


def picture(state: State, image: jax.Array) -> np.ndarray:
    """[height, width, 3] uint8. It has room for the largest level, as a video's frames must be one size."""
    world, scale = _described(*jax.device_get((state, image))), FINE * CELL
    width, height = state.grid.shape
    sheet = Image.new("RGB", (scale * width, scale * height), drawing.COLOURS["page"])
    pen = ImageDraw.Draw(sheet)
    for colour, points in (*drawing.ground(world), *drawing.figures(world)):
        pen.polygon([(scale * x, scale * y) for x, y in points], drawing.COLOURS[colour])
    return np.array(sheet.reduce(FINE))


def _described(state: State, image: np.ndarray) -> dict[str, Any]:
    """The part of a replay's frame that `drawing` reads."""
    objects, (width, height) = state.objects, state.size.tolist()
    x, y, (dx, dy) = int(state.x), int(state.y), map(int, heading(state.direction))
    offsets = ((VIEW - 1 - j, i - VIEW // 2) for i, j in np.argwhere(image[..., 0]).tolist())
    seen = ((x + ahead * dx - right * dy, y + ahead * dy + right * dx) for ahead, right in offsets)
    walls = unpack(state.grid[:width, :height].T)[0] == Kind.WALL
    return {
        "walls": np.where(walls, "#", ".").tolist(),
        "things": [
            _thing(int(state.grid[objects.x[row], objects.y[row]]))
            | {"x": int(objects.x[row]), "y": int(objects.y[row]), "named": bool(objects.sets[row])}
            for row in np.flatnonzero((objects.kind != Kind.NONE) & (objects.x != NOWHERE))
        ],
        "agent": {"x": x, "y": y, "direction": int(state.direction)},
        "carrying": _thing(int(state.hand)) if state.carrying != NOWHERE else None,
        "seen": [cell for cell in seen if 0 <= cell[0] < width and 0 <= cell[1] < height],
    }


def _thing(cell: int) -> dict[str, Any]:
    kind, colour, door = unpack(cell)
    state = Door(door).name.lower() if kind == Kind.DOOR else None
    return {"kind": Kind(kind).name.lower(), "colour": COLOURS[colour], "state": state}
