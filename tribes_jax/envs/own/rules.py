"""The base classes of a user's environment. docs/extending.md is the manual."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tribes_jax.envs.protocol import Channel, Wording


class Observation(NamedTuple):
    alive: Array  # [units] bool: who acts in this tick
    facts: Array  # [units, facts] integers: discrete features, each an index into its phrases


class _Rules:
    version: int = 1  # increment it when the rules change, so that older runs refuse to resume
    # (low, high) of any of the scores or the episode's reward. The first is the headline.
    score_ranges: Mapping[str, tuple[float, float]] = MappingProxyType({})

    def render(self, state: Any) -> Any:
        """For replays, in plain Python: text, a Pillow image, or uint8 [height, width, 3]."""
        return None


class ChooseWorld(_Rules, ABC):
    """Rules for `--agent.kind choose`, as pure JAX functions of one world. Units are in team order."""

    ticks: int  # an episode is truncated after this many steps
    teams: tuple[str, ...] = ("policy",)  # each trains an adapter and a head of its own
    team_size: int = 1
    # The weight of a unit's own return against its team's mean: one number, or one for each team.
    individual_weight: float | tuple[float, ...] = 1.0
    privileged_sizes: tuple[int, ...] = ()  # how many values each column of `privileged_state` takes
    message_channels: tuple[Channel, ...] = ()  # the questions whose answers are speech or notes
    secret_names: tuple[str, ...] = ()  # the values of a hidden variable, in words

    @abstractmethod
    def wording(self) -> Wording:
        """The rules in sentences, the phrases of each fact, and the questions."""

    @abstractmethod
    def start(self, key: Array) -> Any:
        """The initial state: any pytree of arrays."""

    @abstractmethod
    def observe(self, state: Any) -> Observation: ...

    @abstractmethod
    def advance(self, key: Array, state: Any, action: Array) -> tuple[Any, ArrayLike, ArrayLike]:
        """Play `action` [units, questions]. Returns the state, [units] rewards, and whether it is over."""

    def scores(self, state: Any) -> Mapping[str, ArrayLike]:
        """Numbers to report beside the reward, from an episode's last state."""
        return {}

    def measures(self, state: Any, action: Array, next_state: Any) -> Mapping[str, ArrayLike]:
        """What a step adds to each measure, [units] or one number. Evaluations sum them over an episode."""
        return {}

    def privileged_state(self, state: Any) -> ArrayLike:
        """[units, columns] integers that the critic reads beside a unit's facts. The policy never does."""
        return np.zeros(0, int)

    def secret_index(self, state: Any) -> ArrayLike | None:
        """Which of `secret_names` holds. `--loss.signalling` rewards the messages that tell it."""
        return None

    def scripted(self) -> Mapping[str, Callable[[Array, Observation], ArrayLike]]:
        """Players to compare with, as `(key, observation) -> action`. `random` is added."""
        return {}


def stand_in(rng: random.Random, menu: Sequence[str], reply: str | None) -> str:
    """What is played for a truncated `reply`, or for None once the context is full."""
    # Only what the model could have replied in full. Under a menu, that excludes an empty reply.
    held = menu and (reply is None or (reply and any(entry.startswith(reply) for entry in menu)))
    return rng.choice(menu) if held else ""


class WriteWorld(_Rules, ABC):
    """Rules for `--agent.kind write`, in plain Python. Take all randomness from `rng`, seeded by group.

    With several `teams`, `observe`, `menu` and the scripted players take the team as one more argument, and
    `advance` takes a dict of replies by team. A reward or a score is a dict by team, or one number for all.
    """

    turns: int  # an episode is truncated after this many calls of `advance`
    instructions: str = ""  # the system message, which every team reads
    teams: tuple[str, ...] = ("policy",)  # each has a chat of its own
    cooperative: bool = False  # evaluate the teams together, and not each alone against a fixed opponent
    _agent_kind = "write"

    @abstractmethod
    def start(self, rng: random.Random) -> Any:
        """The initial state: any object."""

    def start_held_out(self, rng: random.Random) -> Any:
        """The same for evaluation. A world with a fixed list of tasks draws from its test split here."""
        return self.start(rng)

    def active_teams(self, state: Any) -> str | Sequence[str]:
        """Who writes next: one team, or several at once. By default all."""
        return self.teams

    @abstractmethod
    def observe(self, state: Any) -> str:
        """The message that the model answers next."""

    @abstractmethod
    def advance(self, rng: random.Random, state: Any, reply: str) -> tuple[Any, float, bool]:
        """Play `reply`, which may be any text. Returns the state, the reward, and whether it is over."""

    def advance_cut(self, rng: random.Random, state: Any, reply: str | None) -> tuple[Any, float, bool]:
        """Called in place of `advance` for a truncated `reply`, and with None for each remaining turn once
        the context is full. By default such a turn keeps its penalties, and earns no positive reward."""
        state, reward, over = self.advance(rng, state, stand_in(rng, self.menu(state), reply))
        return state, min(reward, 0.0), over

    def menu(self, state: Any, *team: str) -> Sequence[str]:
        """The legal replies, if they can be listed. `--agent.menu` constrains decoding to them."""
        return ()

    def scores(self, state: Any) -> Mapping[str, float]:
        """Numbers to report beside the reward, from an episode's last state."""
        return {}

    def measures(self, state: Any) -> Mapping[str, float]:
        """More such numbers, which `tribes eval` prints below the scores."""
        return {}

    def scripted(self) -> Mapping[str, Callable[[random.Random, Any], str]]:
        """Players to compare with or imitate, as `(rng, state) -> reply`, the best first.

        A world with a menu also gets `random`.
        """
        return {}
