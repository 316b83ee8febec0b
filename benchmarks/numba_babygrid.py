"""BabyGrid without obstacles and its tabular learner, a seed at a time, compiled by Numba."""

import numba
import numpy as np

from tribes_jax.agents.small.conditions import Condition
from tribes_jax.envs.babygrid.settings import BabyGridSettings

SIGNALS = ("none", "surprise", "progress")
LEARNING_RATE, DISCOUNT, EPSILON = 0.4, 0.92, 0.2
COARSE_STATES = 3 * 3 * 5 * 4


def train(settings: BabyGridSettings, condition: Condition, episodes: int, seeds: range) -> np.ndarray:
    """[seeds, episodes, 2]: each episode's steps, and whether it reached the goal."""
    if settings.obstacles or condition.gate or condition.auxiliary or condition.beta_end is not None:
        raise ValueError("This peer has no obstacles, gate, auxiliary table or annealing.")
    if condition.signal != "none" and condition.encoder != "coarse":
        raise ValueError("This peer counts outcomes only for the coarse encoder.")
    world = settings.size, settings.max_steps, settings.toys
    learner = condition.encoder == "coarse", condition.delay, SIGNALS.index(condition.signal), condition.beta
    return np.stack([_train(*world, *learner, episodes, seed) for seed in seeds])


@numba.njit
def _train(
    size: int,
    max_steps: int,
    toys: int,
    coarse: bool,
    delay: int,
    signal: int,
    beta: float,
    episodes: int,
    seed: int,
) -> np.ndarray:
    np.random.seed(seed)
    # A raw state is a layout and a cell. Layouts are numbered as they are met.
    layouts, cells = {(0, 0): 0}, size * size
    values = np.zeros((COARSE_STATES if coarse else (episodes + 1) * cells, 4))
    tries = np.zeros((COARSE_STATES, 4), np.int32)
    outcomes = np.zeros((COARSE_STATES if signal else 0, 4, COARSE_STATES), np.int32)
    history, order = np.zeros((episodes, 2), np.int32), np.arange(cells)
    for episode in range(episodes):
        for n in range(2 + toys):  # the agent, the goal and the toys
            other = np.random.randint(n, cells)
            order[n], order[other] = order[other], order[n]
        layout = order[1], np.sum(1 << order[2 : 2 + toys])
        first = layouts.setdefault(layout, len(layouts)) * cells
        x, y = order[0] % size, order[0] // size
        state = _coarse(x, y, order, toys, size) if coarse else first + order[0]
        for step in range(1, max_steps + 1):
            explores = episode < delay or np.random.random() < EPSILON
            action = np.random.randint(4) if explores else _greedy(values, state)
            x = min(max(x + (action == 1) - (action == 3), 0), size - 1)
            y = min(max(y + (action == 2) - (action == 0), 0), size - 1)
            won = y * size + x == order[1]
            following = _coarse(x, y, order, toys, size) if coarse else first + y * size + x
            target = 1.0 if won else -0.01
            if signal:
                tried, seen = tries[state, action], outcomes[state, action, following]
                chance = seen / tried if tried else 0.0
                target += beta * max(0.0, 1 - chance if signal == 1 else (seen + 1) / (tried + 1) - chance)
                tries[state, action] += 1
                outcomes[state, action, following] += 1
            if episode >= delay:
                if not won and step < max_steps:
                    target += DISCOUNT * _best(values, following)
                values[state, action] += LEARNING_RATE * (target - values[state, action])
            state, history[episode, 0], history[episode, 1] = following, step, won
            if won:
                break
    return history


@numba.njit(inline="always")
def _coarse(x: int, y: int, order: np.ndarray, toys: int, size: int) -> int:
    dx, dy = order[1] % size - x, order[1] // size - y
    right = down = visible = 0
    for n in range(2, 2 + toys):
        if order[n] != y * size + x:  # the agent hides the toy under it
            right, down, visible = right + order[n] % size - x, down + order[n] // size - y, visible + 1
    quadrant = (right >= 0) + 2 * (down >= 0) if visible else 0
    return (((np.sign(dx) + 1) * 3 + np.sign(dy) + 1) * 5 + min(abs(dx) + abs(dy), 4)) * 4 + quadrant


@numba.njit(inline="always")
def _best(values: np.ndarray, state: int) -> float:
    return max(values[state, 0], values[state, 1], values[state, 2], values[state, 3])


@numba.njit(inline="always")
def _greedy(values: np.ndarray, state: int) -> int:
    best = _best(values, state)
    while True:  # ties are broken at random
        action = np.random.randint(4)
        if values[state, action] == best:
            return action
