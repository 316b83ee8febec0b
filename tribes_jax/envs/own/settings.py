"""The `env` section for `--env.name package.module:factory`: the factory's arguments are its settings."""

import dataclasses
import functools
import inspect
import keyword
import math
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, cast

from tribes_jax.envs.own import limits
from tribes_jax.envs.settings import WorldSettings
from tribes_jax.envs.spec import EnvSpec
from tribes_jax.envs.text.endpoint_settings import ENDPOINT_LIMITS, EndpointSettings
from tribes_jax.envs.text.task_settings import TASK_DEFAULTS, TakesSteps
from tribes_jax.envs.text_protocol import POLICY, TextWorld
from tribes_jax.errors import InputError
from tribes_jax.imports import import_callable, import_path, untrusted_code
from tribes_jax.settings import setting
from tribes_jax.trust import Untrusted

_LABEL = "--env.name"


@dataclasses.dataclass(frozen=True)
class OwnSettings(WorldSettings):
    """A world of your own."""

    world_spec = EnvSpec("")
    factory: ClassVar[Any]
    _arguments: ClassVar[tuple[str, ...]]  # the settings that the factory takes by name

    def engine(self) -> Any:
        return wrap_rules(self.rules(), self.name)

    def world(self) -> Any:
        return self._played_as(generates=False)

    def text_world(self) -> TextWorld:
        return self._played_as(generates=True)

    def __reduce__(self) -> Any:
        """Its class is created at run time, so pickle cannot find it by name."""
        return own_instance, (dataclasses.asdict(self),)

    def rules(self) -> Any:
        if isinstance(self.name, Untrusted):
            raise untrusted_code(self.name, _LABEL)
        if isinstance(self, TakesSteps):
            return self._step_world()
        inherited = [self] if hasattr(self.factory, "settings_class") else []
        try:
            return self.factory(*inherited, **{name: getattr(self, name) for name in self._arguments})
        except ValueError as refusal:
            raise InputError(f"{self.name} refuses its settings: {refusal}") from None

    def _step_world(self: Any) -> TextWorld:
        from tribes_jax.envs.external.steps import StepWorld

        make = functools.partial(self.factory, **{name: getattr(self, name) for name in self._arguments})
        classes = [part for kind in _step_classes(self.factory) for part in kind.__mro__]
        return StepWorld(self, make, self.name, [own.__module__ for own in (self.factory, *classes)])

    def _played_as(self, generates: bool) -> Any:
        world = self.engine()
        if isinstance(world, TextWorld) != generates:
            kind = "choose" if generates else "write"
            raise InputError(f"{self.name} is a {kind.capitalize()}World. Give --agent.kind {kind}.")
        return world


def wrap_rules(rules: Any, name: str) -> Any:
    """The `World` or `TextWorld` of these rules."""
    from tribes_jax.envs.external.steps import StepWorld
    from tribes_jax.envs.own.choose import OwnWorld
    from tribes_jax.envs.own.rules import ChooseWorld, WriteWorld
    from tribes_jax.envs.own.write import OwnTextWorld
    from tribes_jax.envs.protocol import World

    if isinstance(rules, StepWorld):
        return rules
    _check_signatures(rules, isinstance(rules, WriteWorld) and len(limits.write_teams(rules)) > 1)
    if isinstance(rules, World):  # a subclass of a built-in world
        return rules
    if isinstance(rules, ChooseWorld):
        return OwnWorld(rules, name)
    if isinstance(rules, WriteWorld):
        return OwnTextWorld(rules, name)
    if isinstance(rules, type):
        raise InputError(f"{name} is the class {rules.__name__}. Give an instance of it.")
    raise InputError(f"{name} gives a {type(rules).__name__}, which is no ChooseWorld and no WriteWorld.")


def _check_signatures(rules: Any, takes_team: bool) -> None:
    base = next((kind for kind in type(rules).__mro__ if kind.__module__.startswith("tribes_jax.")), object)
    for name, method in inspect.getmembers(base, inspect.isfunction):
        if not name.startswith("_") and callable(own := getattr(rules, name)):
            wanted = [key for key in inspect.signature(method).parameters if key not in ("self", "team")]
            wanted += ["team"] * (takes_team and name in ("observe", "menu"))
            if takes_team and name == "advance_cut" and getattr(type(rules), name) is not method:
                raise InputError(f"{type(rules).__name__} has several teams, so it cannot override {name}().")
            limits.takes(own, f"{type(rules).__name__}.{name}()", wanted, ["self"])


def own_instance(values: Mapping[str, Any]) -> OwnSettings:
    """An untrusted world's code is not imported: its stored settings can be read, but it cannot be built."""
    name = values["name"]
    kind = _stored_class(tuple(values)) if isinstance(name, Untrusted) else own_settings(name)
    return kind(**values)


@functools.cache
def _stored_class(keys: tuple[str, ...]) -> Any:
    for key in keys:
        if not key.isidentifier() or keyword.iskeyword(key) or key.startswith("_") or _is_taken(key):
            raise InputError(f"A stored config has the setting env.{key[:100]}, which no world can have.")
    fields: list[Any] = [(key, Any, None) for key in keys]
    return dataclasses.make_dataclass("Settings", fields, bases=(OwnSettings,), frozen=True)


def _is_taken(key: str) -> bool:
    return (key not in ("name", "players") and hasattr(OwnSettings, key)) or key == "factory"


def own_settings(name: str) -> type[OwnSettings]:
    if isinstance(name, Untrusted):
        return OwnSettings
    return _settings_class(import_path(name, _LABEL), import_callable(name, _LABEL))


@functools.cache
def _settings_class(name: str, factory: Any) -> Any:
    _check_factory(name, factory)
    takes_steps = bool(_step_classes(factory))
    fields: list[Any] = [("name", str, setting(name, "The world."))]
    inherited = getattr(factory, "settings_class", None)  # a subclass of a world takes that world's first
    parent = TakesSteps if takes_steps else EndpointSettings if _has_speakers(factory) else inherited
    for key, parameter in list(inspect.signature(factory).parameters.items())[bool(inherited) :]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.default is parameter.empty:
            raise InputError(f"The argument {key!r} of {name} has no default. Give it one.")
        whole_for_real = type(parameter.default) is int and parameter.annotation in (float, "float")
        default = float(parameter.default) if whole_for_real else parameter.default
        if kind := _setting_type(default):
            if key != key.lower() or key == "name" or _is_taken(key) or hasattr(parent, key):
                raise InputError(
                    f"The argument {key!r} of {name} cannot be a flag: its name has capitals or is "
                    "taken. Give it another."
                )
            fields.append((key, kind, setting(default, f"An argument of {name}.")))
    spec = dataclasses.replace(factory.spec, title=name) if inherited else limits.spec(factory, name)
    if takes_steps:
        spec = dataclasses.replace(spec, agent="write", defaults=TASK_DEFAULTS, not_rules=("call_timeout",))
    if parent is EndpointSettings:
        spec = dataclasses.replace(spec, not_rules=ENDPOINT_LIMITS)
    arguments = tuple(field[0] for field in fields[1:])
    namespace = {"factory": staticmethod(factory), "world_spec": spec, "_arguments": arguments}
    bases = (OwnSettings, parent) if parent else (OwnSettings,)
    return dataclasses.make_dataclass("Settings", fields, bases=bases, namespace=namespace, frozen=True)


def has_steps(value: Any) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("reset", "step"))


def _neighbours(factory: Any) -> list[Any]:
    home = sys.modules.get(getattr(factory, "__module__", None) or "")
    return [factory] if isinstance(factory, type) or home is None else list(vars(home).values())


def _has_speakers(factory: Any) -> bool:
    """Whether it may make a `WriteWorld` with several teams, one of which could be an endpoint."""
    classes = (own for own in _neighbours(factory) if isinstance(own, type) and hasattr(own, "active_teams"))
    return any(own.teams != (POLICY,) for own in cast(Iterable[Any], classes))


def _is_ours(value: Any) -> bool:
    modules = [part.__module__ for part in value.__mro__] if isinstance(value, type) else []
    modules += [value.__name__] if inspect.ismodule(value) else []
    return any(module.partition(".")[0] == "tribes_jax" for module in modules)


def _step_classes(factory: Any) -> list[type]:
    """The classes with `reset` and `step` that `factory` may make: none if one of our worlds is beside it."""
    classes = [own for own in _neighbours(factory) if isinstance(own, type)]
    if any(_is_ours(own) and (hasattr(own, "advance") or has_steps(own)) for own in classes):
        return []
    return list(filter(has_steps, classes))


def _check_factory(name: str, factory: Any) -> None:
    """A stored config names the factory and its arguments, so it must not be just any function."""
    home = sys.modules.get(getattr(factory, "__module__", None) or "")
    if _is_ours(home) or not (any(map(_is_ours, _neighbours(factory))) or _step_classes(factory)):
        raise InputError(
            f"{name} makes no world. Name a subclass of ChooseWorld, WriteWorld or Tribes, from "
            "tribes_jax.extend, a class with reset and step, or a function in a module that has one of those."
        )
    if missing := sorted(getattr(factory, "__abstractmethods__", ())):
        raise InputError(f"{name} lacks {', '.join(missing)}. See docs/extending.md.")


def _setting_type(default: Any) -> Any:
    """None for a default that would not come back unchanged from a flag or from config.json."""
    if type(default) is tuple:
        kinds = set(map(_setting_type, default))
        words = not any(re.search(r"""[\s,;\[\]'"]""", item) for item in default if isinstance(item, str))
        return tuple[*kinds, ...] if words and kinds in ({int}, {float}, {str}) else None  # type: ignore[misc,valid-type]
    if type(default) is str:
        return str if 0 < len(default) <= 4096 and default == default.strip() else None
    return type(default) if type(default) in (bool, int, float) and math.isfinite(default) else None
