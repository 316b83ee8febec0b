"""Training, evaluation and trained policies, for a script or a notebook. docs/python.md is the manual.

Each function takes sections of settings as keywords: `env={"size": 7}` is `--env.size 7`.
"""

import copy
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tribes_jax.config.files import flatten
from tribes_jax.config.presets import configure
from tribes_jax.config.schema import Config, data_settings
from tribes_jax.config.values import whole_number
from tribes_jax.envs.own.settings import has_steps
from tribes_jax.errors import InputError
from tribes_jax.imports import name_of
from tribes_jax.kept_files import add_temporary
from tribes_jax.methods import method_of
from tribes_jax.methods.interface import EvalRequest, Policy

Source = str | os.PathLike[str]
Section = Mapping[str, Any]
_FUNCTIONS = ("env.rewards", "env.tools")
_DATA = data_settings("dataset")


def train(
    config: Source | None = None,
    *,
    out: Source | None = None,
    updates: int | None = None,
    seed: int | None = None,
    resume: Source | None = None,
    warm_start: Source | None = None,
    devices: int | None = None,
    **sections: Section,
) -> Path:
    """`tribes train`. Returns the run folder. An interrupt saves the last finished update and is raised."""
    from tribes_jax.jobs.train.job import train
    from tribes_jax.jobs.train.start import TrainOptions, starting_config

    sources = _text(resume), _text(warm_start)
    options = TrainOptions(_path(out), *sources, devices, own_process=False, config=_text(config))
    plain = {name: value for name, value in (("updates", updates), ("seed", seed)) if value is not None}
    start = starting_config(*sources, options.config)
    return train(configure(start, options.config, _overrides(sections) | plain), options)


def evaluate(
    seats: Source | Sequence[Source],
    *,
    config: Source | None = None,
    episodes: int | None = None,
    rollouts_per_task: int | None = None,
    seed: int = 0,
    out: Source | None = None,
    devices: int | None = None,
    **sections: Section,
) -> dict[str, Any]:
    """`tribes eval`, of a run, an export or a scripted player, or of one for each team.

    Returns what an evaluation file holds: `result["metrics"][name]` has a "mean", a "low" and a "high".
    """
    from tribes_jax.jobs.evaluate import evaluate

    for name, count in (("episodes", episodes), ("rollouts_per_task", rollouts_per_task)):
        whole_number(str(1 if count is None else count), name, 1, 1_000_000)
    names = list(map(_seat, [seats] if isinstance(seats, str | os.PathLike) else seats))
    settings, overrides = _trained_config(names, config, sections)
    seed = whole_number(str(seed), "seed", 0, 2**32 - 1)
    seated = names[0] if len(names) == 1 else names
    request = EvalRequest(settings, seated, seed, overrides, episodes, rollouts_per_task)
    return evaluate(request, _path(out), devices)


def load_policy(source: Source, *, config: Source | None = None, **sections: Section) -> Policy:
    """The weights of a run, `FOLDER@N`, an export or a PEFT folder, on their base."""
    from tribes_jax.jobs.devices import start_devices

    name = _seat(Path(source))
    settings, overrides = _trained_config([name], config, sections, offline=True)
    start_devices(mesh=settings.mesh)
    return method_of(settings).load_policy(name, settings, overrides)


def load_world(source: Source, **sections: Section) -> Any:
    """The world that a run or an export learned in, as its agent plays it. No endpoint is called."""
    settings = _trained_config([_seat(Path(source))], None, sections, offline=True)[0]
    if not settings.agent.traits.generates:
        return settings.env.world()
    from tribes_jax.methods.write.seating import seated

    return seated(settings)


def _trained_config(
    seats: Sequence[str], config: Source | None, sections: Mapping[str, Section], offline: bool = False
) -> tuple[Config, dict[str, Any]]:
    from tribes_jax.methods.seats import first_trained_config

    overrides, start = _overrides(sections), first_trained_config(None, seats)
    if start and offline:
        start = replace(start, env=start.env.offline())
    return configure(start, _text(config), overrides), overrides


def _overrides(sections: Mapping[str, Section]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in flatten(sections, "The call").items():
        items = value if isinstance(value, list | tuple) else [value]
        if name in _FUNCTIONS and any(map(callable, items)):
            found[name] = [name_of(own) if callable(own) else own for own in items]
        elif name in _DATA and not isinstance(value, str | os.PathLike | numbers.Number | None):
            found |= _saved(name, value)
        elif name == "env.name" and has_steps(value) and not isinstance(value, type):
            found[name] = name_of(_copies_of(value))
        else:
            found[name] = _plain(value)
    return found


def _plain(value: Any) -> Any:
    if callable(value):  # a world or a loss, which a run stores by its name
        if not (name := getattr(value, "__qualname__", "")).isidentifier():
            raise InputError(f"A run cannot name {value!r}. Define it at the top of a module.")
        return f"{value.__module__}:{name}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _saved(name: str, rows: Any) -> dict[str, str]:
    """Rows in memory become a file, of which the run keeps a copy."""
    from tribes_jax.envs.dataset.saving import save_rows

    path = save_rows(rows, name)
    return {name: name.rpartition(".")[2] + Path(path).suffix, f"{name}_sha256": add_temporary(path)}


def _copies_of(environment: Any) -> type:
    """A class whose instances are copies of `environment`, since each episode needs its own."""
    members = {"__new__": lambda _: copy.deepcopy(environment), "__module__": type(environment).__module__}
    members |= {"reset": environment.reset, "step": environment.step}
    return type(type(environment).__name__, (), members)


def _seat(source: Source) -> str:
    """A Path is never a scripted player's name."""
    text = os.fspath(source)
    return f"./{text}" if isinstance(source, os.PathLike) and text.isidentifier() else text


def _text(source: Source | None) -> str | None:
    return None if source is None else os.fspath(source)


def _path(source: Source | None) -> Path | None:
    return None if source is None else Path(source).expanduser()
