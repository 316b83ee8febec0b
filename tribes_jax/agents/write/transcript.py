"""One speaker's messages, token ids and masks in an episode. Nothing here needs JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tribes_jax.envs.text_protocol import LEARNER, Message, Outcome, Task


class Turn(NamedTuple):
    """One reply of the policy."""

    message: int  # its index in `Transcript.messages`
    start: int  # it is `ids[start:stop]`, with its stop token if it wrote one
    stop: int
    cut: bool  # truncated: it reached a token limit before a stop token
    played: bool = False  # the world received it; the episode's token limit may come first


@dataclass(frozen=True, eq=False)
class Transcript:
    """A reply's ids are the ones that were sampled. They are never retokenised."""

    task: Task
    messages: tuple[Message, ...]  # the shared prefix included
    spans: tuple[tuple[int, int], ...]  # where each message is in `ids`; between them is the template's text
    prefix_length: int  # tokens in the shared prefix
    ids: np.ndarray  # [tokens] int32
    sampled: np.ndarray  # [tokens] bool: the completion mask, stop tokens included
    body: np.ndarray  # [tokens] bool: the world's own text after the first reply, which ECHO predicts
    logprobs: np.ndarray  # [tokens] float32, as sampled; 0 elsewhere and if scripted
    allowed: Mapping[int, tuple[int, ...]]  # by position: the ids that constrained decoding allowed
    turns: tuple[Turn, ...]
    overflowed: bool  # it ended at the episode's token limit
    outcome: Outcome
    seconds: float  # from its start to its end. Episodes share the model, so their times overlap
    # [tokens] int32: how many ids top-k, top-p and min-p left to sample from; 0 where none of them applied.
    kept: np.ndarray | None = None  # None if they applied nowhere
    speaker: int = LEARNER

    @property
    def reward(self) -> float:
        return float(sum(self.outcome.rewards.values()))

    @property
    def cut_replies(self) -> int:
        return sum(turn.cut for turn in self.turns)

    @property
    def played_turns(self) -> tuple[Turn, ...]:
        """Those that the world received: all, or all but the last."""
        return tuple(turn for turn in self.turns if turn.played)
