"""BabyGrid and its tabular learner in plain Python, written from the definitions in docs/baby-model.md."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass

MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))
EMPTY, OBSTACLE, AGENT, GOAL, TOY, AGENT_ON_GOAL = range(6)


@dataclass
class World:
    size: int
    max_steps: int
    agent: tuple
    goal: tuple
    obstacles: list
    toys: list
    steps: int = 0


def reset(settings, rng):
    size, used = settings.size, set()

    def unused_cell():
        while (cell := (rng.randrange(size), rng.randrange(size))) in used:
            pass
        return cell

    def take():
        used.add(cell := unused_cell())
        return cell

    agent, goal, obstacles = take(), take(), []
    tries = iter(range(max(100, 50 * settings.obstacles)))
    while len(obstacles) < settings.obstacles:
        assert next(tries, None) is not None, "only the path is left"
        cell = unused_cell()
        if joined(size, agent, goal, {cell, *obstacles}):
            obstacles.append(cell)
            used.add(cell)
    return World(size, settings.max_steps, agent, goal, obstacles, [take() for _ in range(settings.toys)])


def neighbour(size, cell, action):
    x, y = cell[0] + MOVES[action][0], cell[1] + MOVES[action][1]
    return (x, y) if 0 <= x < size and 0 <= y < size else cell


def joined(size, start, end, blocked):
    reached, frontier = {start}, [start]
    for cell in frontier:
        for action in range(4):
            if (other := neighbour(size, cell, action)) not in reached and other not in blocked:
                reached.add(other)
                frontier.append(other)
    return end in reached


def step(world, action):
    """The reward, and whether the episode is over."""
    target = neighbour(world.size, world.agent, action)
    blocked = target in world.obstacles
    world.agent = world.agent if blocked else target
    world.steps += 1
    if world.agent == world.goal:
        return 1.0, True
    return -0.05 if blocked else -0.01, world.steps >= world.max_steps


def observe(world):
    cells = [EMPTY] * world.size**2
    agent = AGENT_ON_GOAL if world.agent == world.goal else AGENT
    things = (OBSTACLE, world.obstacles), (TOY, world.toys), (GOAL, [world.goal]), (agent, [world.agent])
    for kind, places in things:
        for x, y in places:
            cells[y * world.size + x] = kind
    return tuple(cells)


def coarse(cells, size):
    places = defaultdict(list)
    for index, kind in enumerate(cells):
        if kind != EMPTY:
            places[kind].append((index % size, index // size))
    (x, y), (goal_x, goal_y) = places[AGENT] + places[GOAL] or places[AGENT_ON_GOAL] * 2
    dx, dy, toys, quadrant = goal_x - x, goal_y - y, places[TOY], 0
    if toys:
        mean_x, mean_y = (sum(axis) / len(toys) for axis in zip(*toys, strict=True))
        quadrant = (mean_x >= x) + 2 * (mean_y >= y)
    blocked = sum(1 << action for action in range(4) if neighbour(size, (x, y), action) in places[OBSTACLE])
    return (dx > 0) - (dx < 0), (dy > 0) - (dy < 0), min(abs(dx) + abs(dy), 4), quadrant, blocked


ENCODERS = {"raw": lambda cells, size: cells, "coarse": coarse}


class Table:
    def __init__(self, actions=4, lr=0.4):
        self.rows, self.lr = defaultdict(lambda: [0.0] * actions), lr

    def values(self, state):
        return self.rows[state]

    def learn(self, state, action, reward, following, discount):
        values = self.rows[state]
        values[action] += self.lr * (reward + discount * max(self.rows[following]) - values[action])


class Pupil:
    """One seed of one condition. `make_learner` gives something like a Table."""

    def __init__(self, condition, episodes, make_learner=Table):
        self.condition, self.episodes = condition, episodes
        self.heads = [make_learner() for _ in range(1 + condition.auxiliary)]
        self.tries, self.outcomes = Counter(), Counter()

    def values(self, state):
        if not self.condition.auxiliary:
            return self.heads[0].values(state)
        return [sum(pair) for pair in zip(*(head.values(state) for head in self.heads), strict=True)]

    def beta(self, episode):
        condition = self.condition
        if condition.beta_end is None:
            return condition.beta
        horizon = condition.anneal or max(1, self.episodes - condition.delay)
        share = min(1, max(0, episode - condition.delay) / horizon)
        return condition.beta + (condition.beta_end - condition.beta) * share

    def learn(self, episode, state, action, reward, following, ended):
        """Returns the intrinsic reward."""
        condition, intrinsic = self.condition, 0.0
        if condition.signal != "none":
            tries, outcomes = self.tries[state, action], self.outcomes[state, action, following]
            chance = outcomes / tries if tries else 0.0
            signal = 1 - chance if condition.signal == "surprise" else (outcomes + 1) / (tries + 1) - chance
            intrinsic = 0.0 if condition.gate and reward > 0 else self.beta(episode) * max(0.0, signal)
            self.tries[state, action] += 1
            self.outcomes[state, action, following] += 1
        if episode >= condition.delay:
            rewards = (reward, intrinsic) if condition.auxiliary else (reward + intrinsic,)
            for head, own in zip(self.heads, rewards, strict=True):
                head.learn(state, action, own, following, 0.0 if ended else 0.92)
        return intrinsic


def play(pupil, episode, world, choose, encode=None):
    """One episode's steps, success, external and intrinsic returns, and distinct states."""
    encode = encode or ENCODERS[pupil.condition.encoder]
    epsilon = 1.0 if episode < pupil.condition.delay else 0.2
    state = encode(observe(world), world.size)
    met, external, intrinsic, ended = {state}, 0.0, 0.0, False
    while not ended:
        action = choose(pupil.values(state), epsilon)
        reward, ended = step(world, action)
        following = encode(observe(world), world.size)
        intrinsic += pupil.learn(episode, state, action, reward, following, ended)
        external += reward
        met.add(state := following)
    return world.steps, reward > 0, external, intrinsic, len(met)


def train(settings, condition, episodes, seed):
    """A whole run, with the random streams of baby-model."""
    rng, pupil = random.Random(seed), Pupil(condition, episodes)

    def choose(values, epsilon):
        if epsilon == 1 or rng.random() < epsilon:
            return rng.randrange(len(values))
        best = max(values)
        return rng.choice([action for action, value in enumerate(values) if value == best])

    worlds = (reset(settings, random.Random(seed * 1000 + episode)) for episode in range(episodes))
    return [play(pupil, episode, world, choose) for episode, world in enumerate(worlds)]
