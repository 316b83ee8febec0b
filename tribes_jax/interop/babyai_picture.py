"""A BabyAI map in the shapes and colours of `tribes replay`."""

import jax
import numpy as np
from PIL import Image, ImageDraw

from tribes_jax.envs.babyai.state import State
from tribes_jax.envs.babyai.viewer import drawing
from tribes_jax.envs.babyai.viewer.frame import describe_map

CELL = 32  # pixels, as in MiniGrid
FINE = 2  # drawn this many times too large and then shrunk, since Pillow does not smooth edges


def picture(state: State, image: jax.Array) -> np.ndarray:
    """[height, width, 3] uint8. It has room for the largest level, as a video's frames must be one size."""
    world, scale = describe_map(*jax.device_get((state, image[..., 0]))), FINE * CELL
    width, height = state.grid.shape
    sheet = Image.new("RGB", (scale * width, scale * height), drawing.COLOURS["page"])
    pen = ImageDraw.Draw(sheet)
    for colour, points in (*drawing.ground(world), *drawing.figures(world)):
        pen.polygon([(scale * x, scale * y) for x, y in points], drawing.COLOURS[colour])
    return np.array(sheet.reduce(FINE))
