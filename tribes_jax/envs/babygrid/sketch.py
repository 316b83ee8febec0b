"""An observation as a few lines of text."""

import numpy as np

ACTIONS = ("up", "right", "down", "left")
LEGEND = "A agent  G goal  * both  # obstacle  t toy"
_LETTERS = ".#AGt*"  # by the value of a cell


def sketch(observation: np.ndarray) -> str:
    return "\n".join(" ".join(_LETTERS[cell] for cell in row) for row in np.asarray(observation).tolist())
