"""Setting up and playing positions in words, the way `tribes replay` does."""

from functools import partial

import jax

from tribes_jax.envs.diplomacy.replay import replay
from tribes_jax.envs.diplomacy.saved_game import parse_game

quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def played(*phases):
    """The phases that our engine makes of these."""
    return replay(parse_game({"phases": list(phases)})).record["phases"]


def phase(name="S1901M", centers=None, units=None, **orders):
    """A first phase with a unit for each order. Orders come as `FRANCE="A PAR H; F BRE - MAO"`."""
    orders = {power: [order.strip() for order in text.split(";")] for power, text in orders.items()}
    if units is None:
        units = {power: [" ".join(order.split()[:2]) for order in texts] for power, texts in orders.items()}
    return {"name": name, "state": {"units": units, "centers": centers}, "orders": orders}


def pieces(state, key="units"):
    """What a state lists under `key`, as a set of (power, entry)."""
    return {(power, entry) for power, entries in state[key].items() for entry in entries}


def ways_out(state):
    return {unit: sorted(places) for listed in state["retreats"].values() for unit, places in listed.items()}
