"""A private copy of Python's and NumPy's global random state for each episode.

Many environments seed and draw from the global generators. Episodes run interleaved and in threads, so saving
and restoring the state would not do: while any is running, the modules' functions dispatch by context.
"""

import contextlib
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

_current: ContextVar["GlobalRandom | None"] = ContextVar("global_random", default=None)


def _dispatcher(original: Callable, name: str, generator: str) -> Callable:
    def dispatch(*arguments: Any, **keywords: Any) -> Any:
        if (own := _current.get()) is None:
            return original(*arguments, **keywords)
        own.used = True
        return getattr(getattr(own, generator), name)(*arguments, **keywords)

    return dispatch


_DISPATCHERS = {
    id(original): _dispatcher(original, name, generator)
    for module, kind, generator in (
        (random, random.Random, "python"),
        (np.random, np.random.RandomState, "numpy"),
    )
    for name, original in vars(module).items()
    if not name.startswith("_") and callable(original) and hasattr(kind, name)
}


class _Rebinding:
    """Replaces the global generators' functions in modules, for as long as any thread needs that."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._replaced: dict[Any, dict[str, Any]] = {}

    @contextlib.contextmanager
    def of(self, modules: Iterable[Any]) -> Iterator[None]:
        with self._lock:
            self._users += 1
            for module in (own for own in modules if own not in self._replaced):
                found = {name: own for name, own in list(vars(module).items()) if id(own) in _DISPATCHERS}
                vars(module).update({name: _DISPATCHERS[id(own)] for name, own in found.items()})
                self._replaced[module] = found
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._replaced and not self._users:
                    module, originals = self._replaced.popitem()
                    vars(module).update(originals)


_rebinding = _Rebinding()


class GlobalRandom:
    """`modules` are those that may hold a name from `from random import ...`."""

    def __init__(self, seed: int, modules: Iterable[Any] = ()) -> None:
        self.python, self.numpy = random.Random(seed), np.random.RandomState(seed % 2**32)
        self._modules = (random, np.random, *modules)
        self.used = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with _rebinding.of(self._modules):
                yield
        finally:
            _current.reset(token)
