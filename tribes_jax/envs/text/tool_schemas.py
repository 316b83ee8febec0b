"""A Python function's JSON schema, from its type hints and its docstring in Google's style.

It is the one that transformers makes, key for key, since chat templates print it into the prompt.
"""

import inspect
import json
import re
from collections.abc import Callable
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tribes_jax.errors import InputError

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_TYPES = _SCALARS | {list: "array", tuple: "array", dict: "object"}
_HEADING = re.compile("(Args|Returns|Raises):")
_ARGUMENT = re.compile(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)")  # name (type): words
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


class _NoSchema(ValueError):
    """Why a function cannot be a tool."""


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """For a function or a method, sync or async. Each argument needs a type hint and a line under `Args:`."""
    name = getattr(function, "__name__", None)
    try:
        if name is None or not callable(function):
            raise _NoSchema("it is not a function with a name. Wrap it in one")
        return {"type": "function", "function": {"name": name, **_describe(function)}}
    except _NoSchema as error:
        raise InputError(f"{name or repr(function)} cannot be a tool: {error}.") from None


def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    if not (docstring := (inspect.getdoc(function) or "").strip()):
        raise _NoSchema("it has no docstring, which tells the model what it does")
    try:
        hints, arguments = get_type_hints(function), list(inspect.signature(function).parameters.values())
    except (NameError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise _NoSchema(f"its type hints cannot be read ({error})") from None
    if arguments and arguments[0].name in ("self", "cls") and arguments[0].name not in hints:
        del arguments[0]
    described = _argument_descriptions(_section(docstring, "Args"))
    parameters: dict[str, Any] = {
        "type": "object",
        "properties": {own.name: _property(own, hints, described) for own in arguments},
    }
    if required := [own.name for own in arguments if own.default is own.empty]:
        parameters["required"] = required
    schema = {"description": _HEADING.split(docstring)[0].strip(), "parameters": parameters}
    try:
        returned = _type_schema(hints["return"])
    except (KeyError, _NoSchema):  # the model never writes this value, so any type will do
        return schema
    words = _section(docstring, "Returns").strip()
    return schema | {"return": returned | ({"description": words} if words else {})}


def _property(argument: inspect.Parameter, hints: dict[str, Any], described: dict[str, str]) -> Any:
    name = argument.name
    if argument.kind not in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
        raise _NoSchema(f"a model passes each argument by its name, which {name} does not allow")
    if name not in hints:
        raise _NoSchema(f"its argument {name} has no type hint")
    if name not in described:
        raise _NoSchema(f'its docstring does not describe {name}. Add a line "{name}: ..." under "Args:"')
    schema, words = _type_schema(hints[name]), described[name]
    if choices := _CHOICES.search(words):
        try:
            listed = json.loads(choices[1])
        except ValueError:
            listed = None
        if not isinstance(listed, list):
            raise _NoSchema(f"the choices of {name} must be a JSON list")
        schema["enum"] = [own.strip() if isinstance(own, str) else own for own in listed]
        words = words[: choices.start()].strip()
    return schema | {"description": words}


def _section(docstring: str, heading: str) -> str:
    """From a heading on a line of its own to the next one."""
    found = re.search(rf"\n\s*{heading}:\n", docstring)
    return _HEADING.split(docstring[found.end() :])[0] if found else ""


def _argument_descriptions(section: str) -> dict[str, str]:
    lines: dict[str, list[str]] = {}
    current: list[str] = []
    indent = None
    for line in section.split("\n"):
        found = _ARGUMENT.match(line)
        if found and (indent is None or len(found[1]) <= indent):
            indent, current = len(found[1]), [found[3]]
            lines[found[2]] = current
        else:
            current.append(line)
    return {name: " ".join(filter(None, map(str.strip, own))) for name, own in lines.items()}


def _type_schema(hint: Any) -> dict[str, Any]:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return {}
    if origin is Literal or (isinstance(hint, type) and issubclass(hint, Enum)):
        values = list(parts) or [member.value for member in hint]
        if values and all(type(value) in _SCALARS for value in values):
            kinds = list(dict.fromkeys(_SCALARS[type(value)] for value in values))
            return {"type": _one_or_all(kinds), "enum": values}
    elif origin in (Union, UnionType):
        options = [_type_schema(part) for part in parts if part is not NoneType]
        if len(options) > 1 and all(list(own) == ["type"] for own in options):
            options = [{"type": _one_or_all(sorted({own["type"] for own in options}))}]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        return schema | ({"nullable": True} if NoneType in parts else {})
    elif isinstance(origin, type) and origin in _TYPES and not parts:
        return {"type": _TYPES[origin]}
    elif origin is list:
        return {"type": "array", "items": _type_schema(parts[0])}
    elif origin is dict:
        return {"type": "object", "additionalProperties": _type_schema(parts[-1])}
    elif origin is tuple and len(parts) > 1 and ... not in parts:
        return {"type": "array", "prefixItems": list(map(_type_schema, parts))}
    raise _NoSchema(
        f"the type {inspect.formatannotation(hint)} has no JSON schema. Use str, int, float, bool, Literal, "
        "an Enum, or lists, dicts, fixed tuples and unions of those"
    )


def _one_or_all(kinds: list[str]) -> str | list[str]:
    return kinds[0] if len(kinds) == 1 else kinds
