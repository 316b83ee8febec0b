"""Lewis's signalling game: a sender sees a colour and makes a sign, from which a receiver names the colour.

python train.py --config examples/signalling.toml       # both learn, by choosing
python train.py --config examples/listening.toml        # the receiver learns a given code, by writing
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tribes_jax.extend import ChooseWorld, Observation, Question, Wording, WriteWorld

COLOURS = ("red", "blue", "green", "yellow", "purple", "grey")
SIGNS = ("A", "B", "C", "D", "E", "F")
SENDER, RECEIVER = 0, 1


class Round(NamedTuple):
    turn: jax.Array  # SENDER, and then RECEIVER
    colour: jax.Array
    sign: jax.Array
    understood: jax.Array


@dataclass(frozen=True)
class Signalling(ChooseWorld):
    """The signs mean nothing at first. Each side has its own adapter, so the two must agree on a code."""

    colours: int = 2  # the flag --env.colours

    teams = ("sender", "receiver")
    ticks = 2

    def __post_init__(self) -> None:
        if not 2 <= self.colours <= len(COLOURS):
            raise ValueError(f"colours must be from 2 to {len(COLOURS)}.")

    def wording(self) -> Wording:
        colours, signs = COLOURS[: self.colours], SIGNS[: self.colours]
        return Wording(
            rules=("The sender makes a sign for a colour.", " The receiver names the colour."),
            # Two facts. Value 0 of each is left unsaid.
            phrases=(
                ("", *(f"You see {colour}" for colour in colours)),
                ("", *(f"You hear {sign}" for sign in signs)),
            ),
            questions=(Question("say", "Which sign?", signs), Question("name", "Which colour?", colours)),
        )

    def start(self, key: jax.Array) -> Round:
        colour = jax.random.randint(key, (), 0, self.colours)
        return Round(jnp.int32(SENDER), colour, jnp.int32(0), jnp.bool(False))

    def observe(self, state: Round) -> Observation:
        facts = jnp.array([[1 + state.colour, 0], [0, 1 + state.sign]])  # [units, facts]
        return Observation(alive=jnp.arange(2) == state.turn, facts=facts)

    def advance(self, key: jax.Array, state: Round, action: jax.Array) -> tuple[Round, jax.Array, jax.Array]:
        over = state.turn == RECEIVER
        sign = jnp.where(over, state.sign, action[SENDER, 0])
        understood = over & (action[RECEIVER, 1] == state.colour)
        return Round(state.turn + 1, state.colour, sign, understood), jnp.full(2, 1.0) * understood, over

    def scores(self, state: Round) -> dict[str, jax.Array]:
        return {"success": state.understood}


@dataclass(frozen=True)
class Listening(WriteWorld):
    """The sender has a code already, which the receiver is not told. The state is (colour, understood)."""

    colours: int = 2

    instructions = "Name the colour that the sign stands for."
    turns = 1

    def start(self, rng: random.Random) -> tuple[int, bool]:
        return rng.randrange(self.colours), False

    def observe(self, state: tuple[int, bool]) -> str:
        return f"You hear {SIGNS[state[0]]}"

    def menu(self, state: tuple[int, bool]) -> tuple[str, ...]:
        return COLOURS[: self.colours]

    def advance(self, rng: random.Random, state: tuple[int, bool], reply: str) -> tuple[tuple, float, bool]:
        understood = reply.lower() == COLOURS[state[0]]
        return (state[0], understood), float(understood), True

    def scores(self, state: tuple[int, bool]) -> dict[str, float]:
        return {"success": float(state[1])}

    def scripted(self) -> dict:
        return {"insider": lambda rng, state: COLOURS[state[0]]}
