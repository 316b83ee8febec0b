"""The numbers that stand for commands and endings, on the device and on the host alike."""

from enum import IntEnum

import numpy as np

# The cells of the view but the agent's own, in the order in which things are listed: the nearest first, then
# the one farther ahead, then the one to the left.
PLACES = tuple(
    sorted(
        ((ahead, right) for ahead in range(7) for right in range(-3, 4) if ahead or right),
        key=lambda place: (place[0] + abs(place[1]), -place[0], place[1]),
    )
)
AHEAD, RIGHT = np.array(PLACES, np.int32).T
IN_VIEW = (RIGHT + 3, 6 - AHEAD)  # indexes a [7, 7] view by place
FRONT = 0  # the place just ahead

# After the simple commands come two for each place: go to what is there, and use it. To use a thing is to
# pick it up, or to go through it.
TURN_LEFT, TURN_RIGHT, MOVE_FORWARD, DROP, TOGGLE = range(5)
SIMPLE_COMMANDS = ("turn left", "turn right", "move forward", "drop", "toggle")
SIMPLE = len(SIMPLE_COMMANDS)
GO_TO, USE = SIMPLE, SIMPLE + 1  # add twice the place
COMMANDS = SIMPLE + 2 * len(PLACES)
# Two more turns, on which the agent does not move.
LIST_MENU, INVALID = COMMANDS, COMMANDS + 1


class Ending(IntEnum):
    RUNNING = 0
    SUCCESS = 1
    FAILURE = 2  # a mistake under a strict mission
    STEP_LIMIT = 3  # MiniGrid's limit on primitive actions
    OUT_OF_TURNS = 4
