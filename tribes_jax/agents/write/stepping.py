"""A world's steps and an endpoint's calls: at once, or in threads that the sampler need not wait for."""

import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import Any

from tribes_jax.envs.text.user_code import fulfil

# Waiting for every step keeps the batches, and so the rounding, the same in each run. So the sampler waits
# while steps take little time on average, and through a stall of the machine.
_SECONDS_PER_STEP, _MOST_SECONDS = 0.01, 1.0


class Stepper:
    """With `lockstep` it waits for every step, as processes that sample together must."""

    def __init__(self, *, lockstep: bool) -> None:
        self._lockstep = lockstep
        self._allowance = _MOST_SECONDS
        self._steps: dict[Any, Future] = {}

    @property
    def running(self) -> Collection[Any]:
        return self._steps.keys()

    def begin(
        self, keys: Sequence[Hashable], concurrent: bool, function: Callable, *columns: Sequence[Any]
    ) -> None:
        """`function` takes a list from each column. It returns a list with a result for each key, or None."""
        futures = [Future[Any]() for _ in keys]
        self._steps |= zip(keys, futures, strict=True)
        if not concurrent:
            for future, result in zip(futures, function(*columns) or [None] * len(keys), strict=True):
                future.set_result(result)
            return
        for future, *items in zip(futures, *columns, strict=True):
            step = partial(_for_one, function, items)
            threading.Thread(target=fulfil, args=(future, step), name="world", daemon=True).start()
        began, allowed = time.perf_counter(), self._allowance + _SECONDS_PER_STEP * len(keys)
        wait(futures, None if self._lockstep else allowed, FIRST_EXCEPTION)
        self._allowance = min(_MOST_SECONDS, max(0.0, allowed - (time.perf_counter() - began)))

    def finished(self) -> dict[Any, Any]:
        """The results of the steps that have ended since the last call. Raises a step's error."""
        return {key: self._steps.pop(key).result() for key, own in list(self._steps.items()) if own.done()}

    def wait_for_one(self) -> None:
        wait(self._steps.values(), return_when=FIRST_COMPLETED)


def _for_one(function: Callable, items: Sequence[Any]) -> Any:
    (result,) = function(*([item] for item in items)) or [None]
    return result
