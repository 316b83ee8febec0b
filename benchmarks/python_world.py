"""The plain Python world of the tests, with what a trainer needs on top: prompt facts, and a timing."""

import random
import time

from tests.envs.tribes import reference
from tribes_jax.envs.tribes.settings import TribesSettings


def facts(settings: TribesSettings, seen: reference.Seen) -> list[int]:
    """Which phrase each fact takes, as `tribes_jax.envs.tribes.text.facts` has it."""
    chosen = [seen.energy]
    for place in range(1, 5):
        company = min(seen.kin[place], 2) * 6 + min(seen.strangers[place], 2) * 2 + seen.stag[place]
        chosen += [
            settings.max_berries + 1 if seen.off_map[place] else seen.red[place],
            seen.blue[place],
            company,
        ]
    chosen.append(seen.note)
    for heard in (seen.heard_strangers, seen.heard_kin):
        loudest = sorted(range(len(heard)), key=heard.__getitem__, reverse=True)[: settings.symbols_shown]
        chosen += [symbol * 3 + min(heard[symbol], 3) if heard[symbol] else 0 for symbol in loudest]
    age = (seen.meal_age >= 1) + (seen.meal_age >= 5)
    meal = 0 if seen.meal_colour < 0 else 1 + seen.meal_colour * 6 + seen.meal_fed * 3 + age
    here = [int(seen.stag[0]), min(seen.kin[0], 5), min(seen.strangers[0], 5), seen.red[0], seen.blue[0]]
    return [*chosen, *here, meal]


def steps_per_second(settings: TribesSettings, worlds: int) -> float:
    """Whole episodes of random play with observations. The actions are drawn beforehand, and not timed."""
    rng = random.Random(0)
    answers = (10, settings.symbols + 1, settings.symbols + 1)
    script = [
        [tuple(map(rng.randrange, answers)) for _ in range(settings.all_units)] for _ in range(settings.ticks)
    ]
    steps, started = 0, time.perf_counter()
    for _ in range(worlds):
        world = reference.reset(settings, rng)
        for actions in script:
            if reference.terminated(world):
                break
            reference.step(settings, world, actions, reference.draw(settings, rng))
            reference.observe(settings, world)
            steps += 1
    return steps / (time.perf_counter() - started)
