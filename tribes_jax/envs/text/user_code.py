"""Calling users' functions, sync or async, so that one which hangs stops the run with its name."""

import asyncio
import contextvars
import functools
import inspect
import queue
import signal
import threading
import traceback
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from tribes_jax.errors import RunError

_ALARM = signal.SIGVTALRM  # SIGALRM is left to users' own time limits, such as math-verify's
_PACKAGE = Path(__file__).parents[2]


class Hung(RunError):
    def __init__(self, what: str, seconds: float) -> None:
        super().__init__(f"{what} did not return in {seconds:g} s. Fix it, or raise --env.call-timeout.")


class _Interrupt(BaseException):
    """Not an Exception, which the user's code might catch."""


def describe(error: BaseException) -> str:
    """With the innermost line that is not ours."""
    frames = [own for own in traceback.extract_tb(error.__traceback__) if not _is_ours(own.filename)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:500]}{place}"


def _is_ours(file: str) -> bool:
    return Path(file).is_relative_to(_PACKAGE)


def result_of(future: Future, what: str, seconds: float) -> Any:
    if not wait([future], seconds).done:
        future.cancel()
        raise Hung(what, seconds)
    return future.result()


_loop_lock = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="users' coroutines", daemon=True).start()
    return loop


def schedule(awaitable: Awaitable) -> Future:
    """On one event loop for the whole process, since a client such as aiohttp's is bound to its first."""

    async def finish() -> Any:
        return await awaitable

    with _loop_lock:
        return asyncio.run_coroutine_threadsafe(finish(), _loop())


class Caller:
    """One thread for all calls, as some objects need (sqlite3's, a browser's). It ends with this object."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: queue.SimpleQueue = queue.SimpleQueue()
        # Not an executor, whose threads Python waits for at exit even if they hang.
        threading.Thread(target=_serve, args=(self._calls,), name="users' code", daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def call(self, what: str, function: Callable[[], Any]) -> Any:
        """`function` runs in the caller's context, and an awaitable that it returns is awaited."""
        future: Future = Future()
        self._calls.put((future, functools.partial(contextvars.copy_context().run, function)))
        result = result_of(future, what, self._seconds)
        return result_of(schedule(result), what, self._seconds) if inspect.isawaitable(result) else result


def _serve(calls: queue.SimpleQueue) -> None:
    while call := calls.get():
        fulfil(*call)
        del call  # it may refer to the Caller, which must be free to go


def fulfil(future: Future, function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def call_here(what: str, function: Callable[[], Any], seconds: float) -> Any:
    """In the main thread if this is it, since only there can `function` use signals, or a debugger."""
    if threading.current_thread() is not threading.main_thread():
        return Caller(seconds).call(what, function)
    returned, main = threading.Event(), threading.get_ident()

    def interrupt(*_: Any) -> None:
        if not returned.is_set():
            raise _Interrupt

    def watch() -> None:
        while not returned.wait(seconds):  # again, if a bare `except` has swallowed it
            signal.pthread_kill(main, _ALARM)

    before, watchdog = signal.signal(_ALARM, interrupt), threading.Thread(target=watch, daemon=True)
    watchdog.start()
    try:
        try:
            return function()
        finally:
            returned.set()
    except _Interrupt:
        returned.set()
        raise Hung(what, seconds) from None
    finally:
        watchdog.join()
        signal.signal(_ALARM, before)
