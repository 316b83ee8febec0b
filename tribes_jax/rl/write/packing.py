"""Sequence packing: several episodes in one row, as a prefix tree, so that a group's prompt appears once."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

SEQUENCES_PER_ROW = 16
LOOKAHEAD = 64  # how many sequences are tried for the rest of a row


class Placed(NamedTuple):
    sequence: int
    path: np.ndarray  # the index in the row of each of its tokens, with any padding to a whole chunk


def pack(sequences: Sequence[np.ndarray], length: int, chunk: int = 0) -> Iterator[list[Placed]]:
    """Rows of at most `length` tokens, in depth-first order. See `Tree` for `chunk`."""
    order = sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes())
    shared = [_common_length(sequences[a], sequences[b]) for a, b in pairwise(order)]
    unit = chunk or 1
    if chunk:
        shared = _with_one_fork([own // unit * unit for own in shared])
    waiting = deque(zip(order, [0, *shared], strict=False))  # each with what it shares with the one before
    while waiting:
        row: list[Placed] = []
        skipped: list[tuple[int, int]] = []
        path, used = np.zeros(0, np.int32), 0
        # In sorted order, two sequences share the least of what the neighbours between them share.
        with_row, with_skipped = 0, length
        while waiting and len(row) < SEQUENCES_PER_ROW and len(skipped) < LOOKAHEAD:
            number, common = waiting.popleft()
            with_row, with_skipped = min(with_row, common), min(with_skipped, common)
            new = -(-len(sequences[number]) // unit) * unit - with_row
            if used + new > length and row:
                skipped.append((number, with_skipped))
                with_skipped = length
            else:
                path = np.concatenate([path[:with_row], np.arange(used, used + new, dtype=np.int32)])
                row.append(Placed(number, path))
                used, with_row = used + new, length
        if waiting:
            waiting[0] = waiting[0][0], min(with_skipped, waiting[0][1])
        waiting.extendleft(reversed(skipped))
        yield row


def tree_of(row: Sequence[Placed], length: int, chunk: int = 0) -> np.ndarray:
    """[3, length]: each token's depth, the end of its descendants, and its parent or -1."""
    unit, index = chunk or 1, np.arange(length, dtype=np.int32)
    depths = index % unit  # padding is cut into short sequences, in which attention has little to do
    ends, parents = index - depths + unit, np.where(depths > 0, index - 1, -1)
    used = 0
    for _, path in row:
        used = max(used, path[-1] + 1)
        depths[path], ends[path], parents[path] = index[: len(path)], used, [-1, *path[:-1]]
    return np.stack([depths, ends, parents])


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


def _with_one_fork(shared: Sequence[int]) -> list[int]:
    """Cut the sorted sequences into the runs that save the most, where all of a run share one prefix."""
    best = [(0, 0, 0)]  # for the first n sequences: the tokens saved, and their last run's start and prefix
    for end in range(1, len(shared) + 2):
        options, common = [(best[end - 1][0], end - 1, 0)], max(shared[end - 2 : end - 1], default=0)
        for start in reversed(range(max(0, end - SEQUENCES_PER_ROW), end - 1)):
            common = min(common, shared[start])
            options.append((best[start][0] + (end - start - 1) * common, start, common))
        best.append(max(options))
    kept, end = [0] * len(shared), len(shared) + 1
    while end:
        _, start, common = best[end]
        kept[start : end - 1], end = [common] * (end - 1 - start), start
    return kept
