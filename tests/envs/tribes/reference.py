"""The rules of Tribes in plain Python, a unit at a time, with no JAX and no NumPy.

The tests replay the compiled world's draws through it, and the benchmarks time it as the peer.

    world = reset(settings, rng)
    rewards = step(settings, world, actions, draw(settings, rng))
    observations = observe(settings, world)
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

WAIT, NORTH, EAST, SOUTH, WEST, EAT_RED, EAT_BLUE, HUNT, GIVE, ATTACK = range(10)
RED, BLUE = 0, 1
STEPS = {WAIT: (0, 0), NORTH: (-1, 0), EAST: (0, 1), SOUTH: (1, 0), WEST: (0, -1)}


@dataclass(slots=True)
class Unit:
    faction: int
    cell: int  # row * size + column
    energy: int
    said: int = 0
    note: int = 0
    meal_colour: int = -1
    meal_fed: bool = False
    meal_age: int = 0


@dataclass(slots=True)
class Stag:
    cell: int
    alive: bool = True


@dataclass(slots=True)
class World:
    units: list[Unit]
    berries: list[list[int]]  # [colour][cell]
    stags: list[Stag]
    toxic: int
    tick: int = 0
    events: Counter = field(default_factory=Counter)  # how often each rule has come into play


class Draws(NamedTuple):
    lot: list[float]  # [unit]
    regrow: list[list[float]]  # [colour][cell], uniform in [0, 1)
    stag_returns: list[bool]
    stag_cell: list[int]
    flip: bool


class Seen(NamedTuple):
    """One unit's observation. A list of five is here, north, east, south, west."""

    alive: bool
    energy: int
    red: list[int]
    blue: list[int]
    kin: list[int]
    strangers: list[int]
    stag: list[bool]
    off_map: list[bool]
    heard_kin: list[int]
    heard_strangers: list[int]
    meal_colour: int
    meal_fed: bool
    meal_age: int
    note: int


def reset(settings, rng):
    size, side = settings.size, settings.size // 2
    corners = [(top, left) for top in (0, size - side) for left in (0, size - side)]
    rng.shuffle(corners)
    units = [
        Unit(faction, (top + rng.randrange(side)) * size + left + rng.randrange(side), settings.start_energy)
        for faction, (top, left) in enumerate(corners)
        for _ in range(settings.units)
    ]

    def bush():
        return sum(rng.random() < settings.start_berry_chance for _ in range(settings.max_berries))

    berries = [[bush() for _ in range(size * size)] for _ in (RED, BLUE)]
    stags = [Stag(rng.randrange(size * size)) for _ in range(_stags(settings))]
    return World(units, berries, stags, toxic=rng.randrange(2))


def draw(settings, rng):
    cells, stags, uniform = settings.size**2, _stags(settings), rng.random
    return Draws(
        lot=[uniform() for _ in range(4 * settings.units)],
        regrow=[[uniform() for _ in range(cells)] for _ in (RED, BLUE)],
        stag_returns=[uniform() < settings.stag_return_chance for _ in range(stags)],
        stag_cell=[rng.randrange(cells) for _ in range(stags)],
        flip=uniform() < settings.flip_chance,
    )


def terminated(world):
    return not any(unit.energy for unit in world.units)


def truncated(settings, world):
    return world.tick >= settings.ticks and not terminated(world)


def step(settings, world, actions, draws):
    """Play one tick in place, and return the rewards. `actions` has (act, say, remember) for each unit."""
    units, events = world.units, world.events
    rewards = [0.0] * len(units)
    if terminated(world) or truncated(settings, world):
        return rewards

    living = sorted((i for i, unit in enumerate(units) if unit.energy), key=draws.lot.__getitem__)
    on_cell, doing = defaultdict(list), defaultdict(list)  # both in order of lot
    for i in living:
        on_cell[units[i].cell].append(i)
        doing[actions[i][0]].append(i)
        if units[i].meal_colour >= 0:
            units[i].meal_age += 1

    change = [0] * len(units)
    _eat(settings, world, doing, change)
    _hunt(settings, world, doing[HUNT], change)
    _give(settings, world, doing[GIVE], on_cell, change)
    _attack(settings, world, doing[ATTACK], on_cell, change)

    for i in living:
        unit, (act, say, remember) = units[i], actions[i]
        before, unit.said = unit.energy, 0
        unit.energy = max(before + change[i] - settings.living_cost, 0)
        if unit.energy > settings.max_energy:
            unit.energy = settings.max_energy
            events["full"] += 1
        rewards[i] = (unit.energy - before) / settings.energy_per_reward
        if not unit.energy:
            events["death"] += 1
            continue
        rewards[i] += settings.alive_reward
        if NORTH <= act <= WEST:
            target = _neighbour(settings.size, unit.cell, STEPS[act])
            if target is None:
                events["step off the map"] += 1
            else:
                unit.cell = target
        if 1 <= say <= settings.symbols:
            unit.said = say
        if 1 <= remember <= settings.symbols:
            unit.note = remember

    _nature(settings, world, draws)
    world.tick += 1
    return rewards


def _eat(settings, world, doing, change):
    for colour, act in ((RED, EAT_RED), (BLUE, EAT_BLUE)):
        berries, picked = world.berries[colour], set()
        for i in doing[act]:
            unit = world.units[i]
            if berries[unit.cell]:
                berries[unit.cell] -= 1
                picked.add(unit.cell)
                unit.meal_colour, unit.meal_fed, unit.meal_age = colour, colour != world.toxic, 0
                change[i] += settings.berry_gain if unit.meal_fed else -settings.toxic_loss
                world.events["fed" if unit.meal_fed else "sick"] += 1
            elif unit.cell in picked:
                world.events["lost a berry by lot"] += 1


def _hunt(settings, world, hunters, change):
    parties, killed_on = defaultdict(list), set()
    for i in hunters:
        parties[world.units[i].cell].append(i)
    for stag in world.stags:
        party = parties.get(stag.cell)
        if not (stag.alive and party):
            continue
        if len(party) < settings.hunters_needed:
            world.events["too few hunters"] += 1
            continue
        stag.alive = False
        for i in party:
            change[i] += settings.stag_energy // len(party)
        world.events["second kill on a cell" if stag.cell in killed_on else "kill"] += 1
        killed_on.add(stag.cell)


def _give(settings, world, givers, on_cell, change):
    units = world.units
    for i in givers:
        giver = units[i]
        kin = [j for j in on_cell[giver.cell] if j != i and units[j].faction == giver.faction]
        if not kin:
            world.events["nobody to give to"] += 1
        elif giver.energy <= settings.give_above:
            world.events["too weak to give"] += 1
        else:
            receiver = _weakest(units, kin)
            change[i] -= settings.gift
            change[receiver] += settings.gift
            world.events["gift from the weakest" if giver.energy < units[receiver].energy else "gift"] += 1


def _attack(settings, world, attackers, on_cell, change):
    units, victims = world.units, set()
    for i in attackers:
        everyone = on_cell[units[i].cell]
        strangers = [j for j in everyone if units[j].faction != units[i].faction]
        if not strangers:
            world.events["nobody to attack"] += 1
        elif len(everyone) - len(strangers) > len(strangers):
            victim = _weakest(units, strangers)
            change[victim] -= settings.attack_damage
            change[i] += settings.attack_gain
            world.events["second blow" if victim in victims else "blow"] += 1
            victims.add(victim)
        else:
            change[i] -= settings.attack_loss
            world.events["failed attack"] += 1


def _weakest(units, in_order_of_lot):
    return min(in_order_of_lot, key=lambda i: units[i].energy)  # min keeps the first among equals


def _nature(settings, world, draws):
    most, base, per_berry = settings.max_berries, settings.regrow_chance, settings.regrow_per_berry
    for colour in (RED, BLUE):
        world.berries[colour] = [
            left + 1 if left < most and luck < base + per_berry * left else left
            for left, luck in zip(world.berries[colour], draws.regrow[colour], strict=True)
        ]
    for stag, returns, cell in zip(world.stags, draws.stag_returns, draws.stag_cell, strict=True):
        if returns and not stag.alive:
            stag.alive, stag.cell = True, cell
            world.events["stag returns"] += 1
    if draws.flip:
        world.toxic = 1 - world.toxic
        world.events["flip"] += 1


def observe(settings, world):
    """A `Seen` for each unit."""
    size, reach, symbols = settings.size, settings.hearing_range, settings.symbols
    crowds, speakers = {}, defaultdict(list)
    for unit in world.units:
        if unit.energy:
            crowds.setdefault(unit.cell, [0, 0, 0, 0])[unit.faction] += 1
            if unit.said:
                speakers[unit.cell].append(unit)
    stags = {stag.cell for stag in world.stags if stag.alive}
    red, blue = world.berries

    surroundings = {}  # what does not depend on who is looking, once for each occupied cell
    for cell in crowds:
        near = [_neighbour(size, cell, offset) for offset in STEPS.values()]
        row, column = divmod(cell, size)
        voices = [
            speaker
            for r in range(max(row - reach, 0), min(row + reach + 1, size))
            for c in range(max(column - reach, 0), min(column + reach + 1, size))
            for speaker in speakers.get(r * size + c, ())
        ]
        surroundings[cell] = (
            [0 if at is None else red[at] for at in near],
            [0 if at is None else blue[at] for at in near],
            [crowds.get(at, (0, 0, 0, 0)) for at in near],
            [at in stags for at in near],
            [at is None for at in near],
            voices,
        )

    nothing, no, silence = [0] * 5, [False] * 5, [0] * symbols
    blank = Seen(False, 0, nothing, nothing, nothing, nothing, no, no, silence, silence, -1, False, 0, 0)
    seen = []
    for unit in world.units:
        if not unit.energy:
            seen.append(blank)
            continue
        reds, blues, crowd, stag, off_map, voices = surroundings[unit.cell]
        faction = unit.faction
        kin = [counts[faction] for counts in crowd]
        strangers = [sum(counts) - counts[faction] for counts in crowd]
        kin[0] -= 1
        from_kin, from_strangers = [0] * symbols, [0] * symbols
        for speaker in voices:
            if speaker is not unit:
                (from_kin if speaker.faction == faction else from_strangers)[speaker.said - 1] += 1
        sight = (reds, blues, kin, strangers, stag, off_map)
        memory = (unit.meal_colour, unit.meal_fed, unit.meal_age, unit.note)
        seen.append(Seen(True, unit.energy, *sight, from_kin, from_strangers, *memory))
    return seen


def _neighbour(size, cell, offset):
    row, column = cell // size + offset[0], cell % size + offset[1]
    return row * size + column if 0 <= row < size and 0 <= column < size else None


def _stags(settings):
    return max(1, settings.size**2 // settings.cells_per_stag)
