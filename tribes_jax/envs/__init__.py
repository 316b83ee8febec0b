"""The worlds, by name. JAX is imported only when one is built."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

from tribes_jax.envs.babyai.settings import BabyAISettings
from tribes_jax.envs.babygrid.settings import BabyGridSettings
from tribes_jax.envs.dataset.settings import DatasetSettings
from tribes_jax.envs.diplomacy.settings import DiplomacySettings
from tribes_jax.envs.external.settings import ReasoningGymSettings, TextArenaSettings
from tribes_jax.envs.own.settings import own_settings
from tribes_jax.envs.settings import WorldSettings
from tribes_jax.envs.tribes.settings import TribesSettings
from tribes_jax.errors import InputError, suggest
from tribes_jax.imports import is_import_path

__all__ = ["SETTINGS", "make", "settings_class"]

SETTINGS: dict[str, type[WorldSettings]] = {
    "tribes": TribesSettings,
    "babyai": BabyAISettings,
    "diplomacy": DiplomacySettings,
    "babygrid": BabyGridSettings,
    "dataset": DatasetSettings,
    "reasoning-gym": ReasoningGymSettings,
    "textarena": TextArenaSettings,
}


def settings_class(name: str) -> type[WorldSettings]:
    """The settings of a built-in world, or of a user's `package.module:factory`."""
    if is_import_path(name):
        return own_settings(name)
    kind = SETTINGS.get(str(name).strip().lower())
    if kind is None:
        raise InputError(f"There is no world {name!r}. {suggest(str(name), SETTINGS)}")
    return kind


def shared_settings(first: str, second: str) -> list[str]:
    """The settings that two worlds have in common, because both derive from the same built-in world."""
    both = settings_class(first), settings_class(second)
    common = (kind for kind in SETTINGS.values() if all(issubclass(own, kind) for own in both))
    return [field.name for kind in common for field in dataclasses.fields(kind) if field.name != "name"]


def make(name: str, **settings: Any) -> Any:
    """A world by name, with any of its settings changed: `make("tribes", size=9)`."""
    kind = settings_class(name)
    defaults = {field.name: field.default for field in dataclasses.fields(kind) if field.name != "name"}
    for key in settings:
        if key not in defaults:
            raise InputError(f"The world {name!r} has no setting {key!r}. {suggest(key, defaults)}")
    return kind(**{key: _like(defaults[key], value, key) for key, value in settings.items()}).engine()


def _like(default: Any, value: Any, key: str) -> Any:
    """`value` in the plain Python type of `default`, so that NumPy numbers and lists serve too."""
    if default is None:
        return value
    if isinstance(default, tuple):
        if isinstance(value, str) and all(isinstance(item, str) for item in default):
            return (value,)
        if isinstance(value, numbers.Real) and default:  # as in a flag, one number is a list of one
            return (_like(default[0], value, key),)
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise InputError(f"The setting {key!r} is {value!r}; give a sequence such as {default}.")
        return tuple(_like(default[0] if default else None, item, key) for item in value)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(type(default), type(default))
    if not isinstance(value, accepted) or isinstance(value, bool) != isinstance(default, bool):
        wanted = {int: "a whole number", float: "a number"}.get(type(default), "a value")
        raise InputError(f"The setting {key!r} has {value!r}; give {wanted} such as {default!r}.")
    return type(default)(value)
