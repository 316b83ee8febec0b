"""Names and values as people write them, turned into a checked Config.

Files and flags both come through here, so they accept the same spellings and give the same errors.
"""

import dataclasses
import json
import math
import re
import types
import typing
from collections.abc import Collection, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from tribes_jax import envs
from tribes_jax.agents.settings import KINDS
from tribes_jax.config.option_names import correction
from tribes_jax.config.reads import not_inherited
from tribes_jax.config.schema import DEFAULT_WORLD, Config, data_settings, flag, section_classes
from tribes_jax.envs.own.settings import own_instance
from tribes_jax.envs.text.task_settings import read_options
from tribes_jax.errors import InputError
from tribes_jax.imports import import_path, is_import_path
from tribes_jax.kept_files import file_digest
from tribes_jax.rl.settings import PRETRAINED_LR, EmbeddedBaseRate, OptimSettings
from tribes_jax.settings import TRUTH
from tribes_jax.settings_files import normal_name
from tribes_jax.trust import Untrusted, is_untrusted

MAX_TEXT = 4096
# A learner with no base trains for a number of episodes, and these settings turn that into `updates`.
_LEARNER_LENGTH = {"agent.kind", "learner.episodes", "learner.block", "learner.stages"}
_OPTIONS = "env.options"  # keyword arguments for another library, stored as a JSON object
_UNSET = ("", "none", "null", "auto")


class Option(NamedTuple):
    """One setting: its type, and the default, help and limits that `settings.setting` recorded."""

    kind: type  # bool, int, float or str
    many: bool  # a tuple of `kind`
    optional: bool
    default: Any
    help: str
    low: float | None
    high: float | None
    choices: tuple[str, ...] | None

    def limits(self) -> str:
        """The values allowed, in words."""
        if self.choices:
            return ("any of " if self.many else "") + ", ".join(self.choices)
        if self.low is not None:
            return f"{show(self.low)} to {show(self.high)}"
        words = {bool: "true, false", int: "a whole number", float: "a number"}
        return words.get(self.kind, f"up to {MAX_TEXT} characters")


def options(world: str) -> dict[str, Option]:
    """Every setting under its dotted name, when `env.name` is `world`."""
    found = {}
    classes: dict[str, Any] = {"": Config, **section_classes(world)}
    for section, cls in classes.items():
        hints = typing.get_type_hints(cls)
        for field in dataclasses.fields(cls):
            if field.metadata:
                limits = (field.metadata[key] for key in ("help", "low", "high", "choices"))
                name = f"{section}.{field.name}".lstrip(".")
                found[name] = Option(*_unpack(hints[field.name]), field.default, *limits)
    return found


def _unpack(hint: Any) -> tuple[type, bool, bool]:
    optional = typing.get_origin(hint) in (types.UnionType, typing.Union)
    if optional:
        hint = next(part for part in typing.get_args(hint) if part is not type(None))
    many = typing.get_origin(hint) is tuple
    return typing.get_args(hint)[0] if many else hint, many, optional


def show(value: Any) -> str:
    """A value as it would be typed after its flag."""
    if isinstance(value, tuple | list):
        return " ".join(map(show, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def layer(
    below: Mapping[str, Any], above: Mapping[str, Any], source: str | None = None, keep: Collection[str] = ()
) -> dict[str, Any]:
    """Validate `above`, from the file `source` or else from flags, and merge it over `below`.

    A change of agent kind resets the other kind's tuning, but for the names in `keep`.
    """
    values = dict(below)
    old_world = values.get("env.name", DEFAULT_WORLD)
    world = old_world
    if is_import_path(above.get("env.name")):
        world = import_path(above["env.name"], _label("env.name", source))
        above = {**above, "env.name": world}
    elif "env.name" in above:
        names = Option(str, False, False, DEFAULT_WORLD, "", None, None, tuple(envs.SETTINGS))
        try:
            world = _convert(above["env.name"], names, _label("env.name", source))
        except InputError as error:
            raise InputError(f"{error} A world of your own is package.module:Class.") from None
    if world != old_world:
        shared = [f"env.{key}" for key in envs.shared_settings(old_world, world)]
        values = {name: own for name, own in values.items() if not name.startswith("env.") or name in shared}
        spec = envs.settings_class(world).world_spec
        values = {**spec.defaults, **values}
        above = {"agent.kind": spec.agent, **above} if spec.agent else above
    elif isinstance(old_world, Untrusted) and not isinstance(world, Untrusted):
        above = {name: value for name, value in values.items() if name.startswith("env.")} | dict(above)
    known = options(world)
    above = _with_options_joined(above, values) if _OPTIONS in known else above
    for name, value in above.items():
        if isinstance(world, Untrusted) and name.startswith("env."):  # only its code could check them
            values[name] = _unchecked(value, _label(name, source))
            continue
        if name not in known:
            if source is None:
                raise InputError(f"There is no flag {flag(name)}. {correction(name, known, flag)}")
            raise InputError(f"{source}: there is no setting {name[:100]!r}. {correction(name, known, repr)}")
        if source is None and isinstance(value, list) and len(value) == 1 and not known[name].many:
            (value,) = value  # a custom world's flag may share its name with a list of ours
        values[name] = converted = _convert(value, known[name], _label(name, source))
        if known[name].many and converted and is_untrusted(value):
            values[name] = tuple(map(Untrusted, converted))
        elif isinstance(value, Untrusted | EmbeddedBaseRate) and converted is not None:
            values[name] = type(value)(converted)
    for key, built_in in envs.settings_class(world).file_settings.items():
        if (name := f"env.{key}") in above and f"{name}_sha256" not in above:
            is_file = values[name] and values[name].lower() not in built_in
            values[f"{name}_sha256"] = file_digest(values[name]) if is_file else None
    for name in data_settings(world):
        if name in above and f"{name}_sha256" not in above:
            values[f"{name}_sha256"] = values[name] and file_digest(values[name], any_size=True)
    if str(values.get("model.base")).lower() == "tiny":  # in a path or a hub id, case counts
        values["model.base"] = "tiny"
    pretrained = values.get("model.base", "tiny") != "tiny"
    if pretrained and "optim.lr" in below and isinstance(above.get("optim.lr"), EmbeddedBaseRate):
        values["optim.lr"] = below["optim.lr"]  # a preset's rate may suit only the embedded base
    if "model.revision" not in above and values.get("model.base") != below.get("model.base"):
        values.pop("model.revision", None)  # it was a commit of the other base
    for name in not_inherited(below.get("agent.kind"), values.get("agent.kind")) - {*above, *keep}:
        values.pop(name, None)
    counts_episodes = "agent.kind" in values and not KINDS[values["agent.kind"]].has_base
    if counts_episodes and "updates" not in above and above.keys() & _LEARNER_LENGTH:
        values["updates"] = build(values).learner.updates
    return values


def build(values: Mapping[str, Any]) -> Config:
    """The Config of the result of `layer`. What is missing takes its default."""
    sections = section_classes(values.get("env.name", DEFAULT_WORLD))
    grouped: dict[str, dict[str, Any]] = {section: {} for section in ("", *sections)}
    for name, value in values.items():
        section, _, key = name.partition(".") if "." in name else ("", "", name)
        grouped[section][key] = value
    pretrained = values.get("model.base", "tiny") != "tiny"
    if pretrained and isinstance(values.get("optim.lr", OptimSettings.lr), EmbeddedBaseRate):
        grouped["optim"]["lr"] = PRETRAINED_LR
    makers: dict[str, Any] = dict(sections)
    if is_import_path(values.get("env.name")):
        makers["env"] = lambda **own: own_instance(own)
    return Config(**grouped[""], **{name: make(**grouped[name]) for name, make in makers.items()})


def _with_options_joined(above: Mapping[str, Any], below: Mapping[str, Any]) -> dict[str, Any]:
    """Each `env.options.NAME` added to the JSON object in `env.options`."""
    rest = {name: value for name, value in above.items() if not name.startswith(f"{_OPTIONS}.")}
    if given := {name.partition(f"{_OPTIONS}.")[2]: above[name] for name in above.keys() - rest.keys()}:
        merged = read_options(rest.get(_OPTIONS, below.get(_OPTIONS))) | given
        try:
            rest[_OPTIONS] = json.dumps(merged, sort_keys=True)
        except TypeError:
            raise InputError(f"{flag(_OPTIONS)} takes numbers, text, and lists of those.") from None
    return rest


def _unchecked(value: Any, label: str) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise InputError(f"{label} is {repr(value)[:100]}; it must be a number, text, or a list of them.")
    return tuple(items) if items is value else value


def _label(name: str, source: str | None) -> str:
    return flag(name) if source is None else f"{source}: {name}"


def _convert(value: Any, option: Option, label: str) -> Any:
    if option.optional and (value is None or (isinstance(value, str) and value.strip().lower() in _UNSET)):
        return None
    if not option.many:
        return _convert_one(value, option, label)
    items: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        items += re.findall(r"""[^\s,;\[\]'"]+""", item) if isinstance(item, str) else [item]
    if not items and option.default:
        raise InputError(f"{label} is empty; give {option.limits()}.")
    return tuple(_convert_one(item, option, label) for item in items)


def _convert_one(value: Any, option: Option, label: str) -> Any:
    text = str(value).strip() if isinstance(value, str | int | float) else None

    def refuse(need: str) -> InputError:
        shown = "empty" if value is None or text == "" else repr(value)[:100]
        return InputError(f"{label} is {shown}; {need}.")

    if option.kind is bool:
        if text is None or text.lower() not in TRUTH:
            raise refuse("it must be true or false")
        return TRUTH[text.lower()]
    if option.kind is str:
        if option.choices:
            spelled = {normal_name(choice): choice for choice in option.choices}
            if text is None or normal_name(text) not in spelled:
                raise refuse(f"choose from {', '.join(option.choices)}")
            return spelled[normal_name(text)]
        if not text or isinstance(value, bool) or len(text) > MAX_TEXT or "\0" in text:
            raise refuse(f"it must be text of 1 to {MAX_TEXT} characters")
        return text
    noun = "a whole number" if option.kind is int else "a number"
    need = f"it must be {noun} from {option.limits()}" if option.low is not None else f"it must be {noun}"
    try:
        number = Decimal((text or "").replace("−", "-"))
    except InvalidOperation:
        comma = ", written without a comma" if text and "," in text else ""
        raise refuse(need + comma) from None
    low, high = (-(2.0**63), 2.0**63) if option.low is None else (option.low, option.high or 0)
    if not number.is_finite() or not math.isfinite(number) or not low <= float(number) <= high:
        raise refuse(need)
    if option.kind is int and number != number.to_integral_value():
        raise refuse(need)
    return option.kind(number)


def whole_number(text: str, label: str, low: int, high: int) -> int:
    """A count given to a command's own option, in any spelling that a setting accepts."""
    return _convert_one(text, Option(int, False, False, None, "", low, high, None), label)
