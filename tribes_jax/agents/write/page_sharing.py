"""Which rows of a decoding batch start with the same pages of the KV cache. It runs on the host."""

from collections.abc import Sequence

import numpy as np

from tribes_models.kernels.paged import SharedPages

GROUP = 8  # the most rows that read a page together
ROWS_PER_GROUP = 4  # on average. With fewer, sharing is not worth its padding

Chat = tuple[int, np.ndarray]  # an adapter's id, and the tokens in a slot


def shared_pages(by_shard: Sequence[Sequence[Chat]], rows: int, page_size: int) -> SharedPages:
    """For a batch of `rows` on each data device. All share as many pages, to keep their loops in step."""
    most, count = rows // ROWS_PER_GROUP, 0
    labels, found = [[adapter for adapter, _ in chats] for chats in by_shard], []
    while count < min(len(ids) for chats in by_shard for _, ids in chats) // page_size:
        page = slice(count * page_size, (count + 1) * page_size)
        labels = [
            _numbered([(label, ids[page].tobytes()) for label, (_, ids) in zip(own, chats, strict=True)])
            for own, chats in zip(labels, by_shard, strict=True)
        ]
        finer = list(map(_groups, labels))
        if max(map(len, finer)) > most:
            break
        found, count = finer, count + 1
    # Spare groups cost as much as full ones, so a second size is worth compiling.
    size = rows // GROUP if all(len(own) <= rows // GROUP for own in found) else most
    groups = np.zeros((len(by_shard), size, GROUP), np.int32)
    places = np.zeros((len(by_shard), rows), np.int32)
    for shard, own_groups in enumerate(found):
        for number, members in enumerate(own_groups):
            groups[shard, number, : len(members)] = members
            places[shard, members] = number * GROUP + np.arange(len(members))
    return SharedPages(groups, places, np.full(len(by_shard), count, np.int32))


def _numbered(keys: Sequence[tuple]) -> list[int]:
    numbers: dict[tuple, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _groups(labels: Sequence[int]) -> list[np.ndarray]:
    equal = (np.flatnonzero(np.equal(labels, label)) for label in sorted(set(labels)))
    return [rows[first : first + GROUP] for rows in equal for first in range(0, len(rows), GROUP)]
