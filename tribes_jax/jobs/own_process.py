"""A call in a fresh Python process, for work that must start JAX anew or leave it unstarted here."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any
from unittest import mock

from tribes_jax.errors import RunError


def in_own_process(function: Callable[..., Any], *arguments: Any, if_killed: str) -> Any:
    # Or the child would import a pickle.py from the working folder, which may be a download.
    with (
        mock.patch.dict(os.environ, PYTHONSAFEPATH="1"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise RunError(if_killed) from None
