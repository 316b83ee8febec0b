"""All that an update of an agent that writes leaves in its run, besides its metrics and weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tribes_jax.runs.traces import Trace


def write_records(
    folder: Path, update: int, traces: Sequence[Trace], metrics: Mapping[str, Any], *, episodes: bool = True
) -> None:
    """`traces` are all the candidates. Without `episodes`, only the tables get their rows."""
