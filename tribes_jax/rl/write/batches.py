"""From episodes of any length to microbatches of a few shapes. All of it is NumPy, on the host."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tribes_jax.agents.write.agent import Rows, WriteAgent
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.rl.write.loss import Targets
from tribes_jax.rl.write.packing import SEQUENCES_PER_ROW, Placed, pack, tree_of

SHORTEST_ROW = 128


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


class MicrobatchSize(NamedTuple):
    rows: int  # over all devices
    length: int
    chunk: int  # as in `Tree`
    longest: int  # the most tokens of one sequence
    choices: int  # of the menu


class Microbatch(NamedTuple):
    rows: Rows
    targets: Targets
    members: dict[int, list[int]]  # for each sequence of `targets` in use, the identical examples in it
    tokens: int  # real ones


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
        exact = int(longest / 2 ** (step / per_doubling))
        unit = 64 if exact <= 1024 else 128 if exact <= 2048 else 256  # whole chunks
        lengths.add(-(-exact // unit) * unit)
        step += 1
    return sorted(lengths)


def equal_examples(examples: Sequence[Example]) -> list[list[int]]:
    """The indices of identical examples, which count as one sequence."""
    equal: dict[tuple, list[int]] = {}
    for number, example in enumerate(examples):
        if example.length:
            episode = example.transcript
            arrays = (episode.ids, example.written, example.observed, episode.kept)
            contents = (array.tobytes() for array in arrays if array is not None)
            key = (*contents, tuple(episode.allowed.items()), np.asarray(example.advantage).tobytes())
            equal.setdefault(key, []).append(number)
    return list(equal.values())


def microbatches(
    agent: WriteAgent, examples: Sequence[Example], size_for: Callable[[int], MicrobatchSize]
) -> Iterator[Microbatch]:
    """`size_for` takes the longest example's length. Many far shorter ones get a size of their own."""
    waiting = [(examples[numbers[0]].length, numbers) for numbers in equal_examples(examples)]
    while waiting:
        size = size_for(max(length for length, _ in waiting))
        shortest = size.length // SEQUENCES_PER_ROW  # shorter ones cannot fill a row
        short = [length for length, _ in waiting if length < shortest]
        if len(short) <= size.rows * SEQUENCES_PER_ROW or size_for(max(short)) == size:
            shortest = 0
        equal = [numbers for length, numbers in waiting if length >= shortest]
        waiting = [(length, numbers) for length, numbers in waiting if length < shortest]
        rows = pack([_token_keys(examples[numbers[0]]) for numbers in equal], size.length, size.chunk)
        while taken := list(islice(rows, size.rows)):
            yield packed(agent, examples, equal, taken, size)


def packed(
    agent: WriteAgent,
    examples: Sequence[Example],
    equal: Sequence[list[int]],
    taken: Sequence[list[Placed]],
    size: MicrobatchSize,
) -> Microbatch:
    """`taken` has a list for each row in use, whose sequences index `equal`."""
    trees = [tree_of(row, size.length, size.chunk) for row in [*taken, *[[]] * (size.rows - len(taken))]]
    rows = agent.rows([], size.rows, size.length, size.choices)._replace(tree=np.stack(trees))
    shape = size.rows * SEQUENCES_PER_ROW, size.longest
    written, observed = np.zeros((2, *shape), bool)
    sampler, reference, advantage = np.zeros((3, *shape), np.float32)
    copies, places = np.zeros((shape[0], 1), np.float32), np.zeros(shape, np.int32)
    members, real = {}, np.zeros(rows.tokens.shape, bool)
    for row, sequences in enumerate(taken):
        for n, (number, path) in enumerate(sequences, row * SEQUENCES_PER_ROW):
            members[n], copies[n] = equal[number], len(equal[number])
            example = examples[equal[number][0]]
            episode, length = example.transcript, example.length
            alone = agent.rows([episode], 1, len(episode.ids) - episode.prefix_length, size.choices)
            for into, source in zip(rows, alone, strict=True):
                if into is not None and source is not None:
                    into[row, path[:length]] = source[0, :length]
            places[n, :length], real[row, path[:length]] = path[:length], True
            own = slice(episode.prefix_length, episode.prefix_length + length)
            parts: Any = (
                example.written,
                example.observed,
                episode.logprobs,
                example.reference,
                example.advantage,
            )
            for whole, part in zip((written, observed, sampler, reference, advantage), parts, strict=True):
                if part is not None:
                    whole[n, :length] = part[own] if np.ndim(part) else part
    targets = Targets(written, observed, sampler, reference, advantage, copies, places)
    return Microbatch(rows, targets, members, int(real.sum()))


def _token_keys(example: Example) -> np.ndarray:
    """[length] Equal for two tokens if their ids, their menus and their truncation are."""
    episode = example.transcript
    keys = episode.ids.astype(np.int64)
    if episode.kept is not None:
        keys += episode.kept.astype(np.int64) << 32
    for place, allowed in episode.allowed.items():
        keys[place] = hash((int(keys[place]), allowed))
    return keys[episode.prefix_length : episode.prefix_length + example.length]
