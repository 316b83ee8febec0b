"""Which rows are trained on, which are held out, and the order of training."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np

from tribes_jax.envs.dataset.rows import Rows
from tribes_jax.errors import InputError

MOST_HELD_OUT = 1000  # rows


@dataclass(frozen=True, eq=False)
class Split:
    train: np.ndarray  # indices into the training file's rows, ascending
    test_rows: Rows  # the test file's, or else the training file's
    test: np.ndarray  # indices into `test_rows`, ascending
    notes: list[str]  # sentences for the user


def split_rows(train: Rows, test: Rows | None, test_share: float) -> Split:
    """No prompt is on both sides. `test_share` counts only without `test`."""
    if test is None:
        return _hold_out(train, test_share)
    is_test = np.isin(train.keys, test.keys)
    if is_test.all():
        raise InputError(
            f"Every prompt of {train.name} is also in {test.name}, so nothing is left to train on. "
            "Give other test rows, or none to have some held out."
        )
    notes = train.notes + test.notes
    if count := int(is_test.sum()):
        first = int(is_test.argmax())
        twin = int((test.keys == train.keys[first]).argmax())
        rows = "1 training row has a test prompt and is" if count == 1 else None
        rows = rows or f"{count:,} training rows have a test prompt and are"
        notes.append(f"{rows} not trained on. The first is {train.where(first)} ({test.where(twin)}).")
    return Split(np.flatnonzero(~is_test), test, np.arange(len(test)), notes)


def epoch_index(seed: int, position: int, count: int) -> int:
    """Which of `count` rows comes at `position` of an endless run of shuffled epochs."""
    epoch, place = divmod(int(position), int(count))
    return int(_order(int(seed), epoch, int(count))[place])


@functools.lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    # NumPy does not promise that its generators shuffle alike in every version, and a resume needs that.
    draws = hashlib.shake_128(f"{seed} {epoch}".encode()).digest(8 * count)
    return np.frombuffer(draws, "<u8").argsort(kind="stable")


def _hold_out(rows: Rows, share: float) -> Split:
    if not 0 < share < 1:
        raise InputError(
            f"The share of rows to hold out is {share}. Give one between 0 and 1, or a test file."
        )
    keys, counts = np.unique(rows.keys, return_counts=True)  # ascending, so in no order that the file has
    if len(keys) == 1:
        raise InputError(
            f"{rows.name} has only one distinct prompt, so holding it out leaves nothing to train on. "
            "Add other prompts, or give a test file."
        )
    room = max(1, min(round(share * len(rows)), MOST_HELD_OUT, len(rows) - 1))
    chosen = []
    for prompt, count in enumerate(counts.tolist()):
        if count <= room:
            chosen.append(prompt)
            room -= count
            if not room:
                break
    is_held = np.isin(
        rows.keys, keys[chosen or [int(counts.argmin())]]
    )  # each may be repeated too often to fit
    held = np.flatnonzero(is_held)
    notes = list(rows.notes)
    if len(held) > MOST_HELD_OUT:
        notes.append(
            f"The {len(held):,} held-out rows of {rows.name} share one prompt, and the first "
            f"{MOST_HELD_OUT:,} are scored."
        )
    return Split(np.flatnonzero(~is_held), rows, held[:MOST_HELD_OUT], notes)
