"""From episodes of any length to microbatches of a few shapes. All of it is NumPy, on the host."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tribes_jax.agents.write.agent import Rows, WriteAgent
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.rl.write.loss import Targets

SHORTEST_ROW = 32


class Example(NamedTuple):
    """An episode as the loss sees it. The arrays are as long as the transcript's ids."""

    transcript: Transcript
    written: np.ndarray  # bool
    observed: np.ndarray  # bool
    advantage: float | np.ndarray = 0.0  # one number, or one for each token
    reference: np.ndarray | None = None  # log-probabilities under the reference policy

    @property
    def length(self) -> int:
        """Of its row, which leaves out the shared prefix and all that follows the last scored token."""
        scored = np.flatnonzero(self.written | self.observed)
        return int(scored[-1]) + 1 - self.transcript.prefix_length if len(scored) else 0


class Microbatch(NamedTuple):
    rows: Rows
    targets: Targets
    members: list[list[int]]  # for each row in use, the indices of the identical examples that it represents


def observed_tokens(transcript: Transcript, roles: Collection[str]) -> np.ndarray:
    """What ECHO predicts: the world's tokens in these roles, after the first reply."""
    in_role = np.zeros(len(transcript.ids), bool)
    for message, (start, stop) in zip(transcript.messages, transcript.spans, strict=True):
        in_role[start:stop] = message.role in roles
    return transcript.body & in_role


def padded_lengths(longest: int, per_doubling: int) -> list[int]:
    """The lengths that may be compiled, shortest first. They follow from the settings alone, so that a
    resumed run pads as the original would have."""
    lengths, step = set(), 0
    while step == 0 or longest / 2 ** (step / per_doubling) >= SHORTEST_ROW:
        exact = longest / 2 ** (step / per_doubling)
        unit = 8 if exact <= 512 else 64
        lengths.add(int(-(-exact // unit)) * unit)
        step += 1
    return sorted(lengths)


def equal_examples(examples: Sequence[Example]) -> list[list[int]]:
    """The indices of identical examples, which share a row. The longest rows come first."""
    equal: dict[tuple, list[int]] = {}
    for number, example in enumerate(examples):
        if example.length:
            episode = example.transcript
            arrays = (episode.ids, example.written, example.observed, episode.kept)
            contents = (array.tobytes() for array in arrays if array is not None)
            key = (*contents, tuple(episode.allowed.items()), np.asarray(example.advantage).tobytes())
            equal.setdefault(key, []).append(number)
    return sorted(equal.values(), key=lambda numbers: -examples[numbers[0]].length)


def microbatches(
    agent: WriteAgent, examples: Sequence[Example], lengths: Sequence[int], rows_at: Callable[[int], int]
) -> Iterator[Microbatch]:
    """Longest first, so that neighbours need little padding and the padding rows are the cheapest ones."""
    waiting = equal_examples(examples)
    choices = agent.menu_width([example.transcript for example in examples])
    while waiting:
        length = next(length for length in lengths if length >= examples[waiting[0][0]].length)
        count = rows_at(length)
        members, waiting = waiting[:count], waiting[count:]
        taken = [examples[numbers[0]] for numbers in members]
        yield Microbatch(*padded(agent, taken, list(map(len, members)), (count, length, choices)), members)


def padded(
    agent: WriteAgent, examples: Sequence[Example], copies: Sequence[int], shape: tuple[int, int, int]
) -> tuple[Rows, Targets]:
    """`shape` is (rows, length, menu choices)."""
    count, length, choices = shape
    episodes = [example.transcript for example in examples]
    whole = max([length, *(len(episode.ids) - episode.prefix_length for episode in episodes)])
    rows = jax.tree.map(lambda part: part[:, :length], agent.rows(episodes, count, whole, choices))
    written, observed = np.zeros((2, count, length), bool)
    (reference, advantage), weight = (
        np.zeros((2, count, length), np.float32),
        np.zeros((count, 1), np.float32),
    )
    for row, example in enumerate(examples):
        own = slice(example.transcript.prefix_length, example.transcript.prefix_length + example.length)
        written[row, : example.length] = example.written[own]
        observed[row, : example.length] = example.observed[own]
        if example.reference is not None:
            reference[row, : example.length] = example.reference[own]
        if isinstance(example.advantage, np.ndarray):
            advantage[row, : example.length] = example.advantage[own]
        else:
            advantage[row] = example.advantage
        weight[row] = copies[row]
    return rows, Targets(written, observed, rows.logprobs, reference, advantage, weight)
