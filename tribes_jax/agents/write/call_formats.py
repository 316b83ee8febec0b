"""Reads tool calls in the formats that chat templates write. A broken call is not repaired."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from tribes_jax.envs.text.calls import MAX_CALLS
from tribes_jax.envs.text.loose_json import fix_surrogates
from tribes_jax.envs.text_protocol import ToolCall

Parameters = Mapping[str, Mapping[str, Any]]  # by tool and argument: its JSON schema


class Written(NamedTuple):
    call: ToolCall
    id: str = ""  # Mistral's models give each call one, which its result repeats


class CallFormat(NamedTuple):
    name: str
    opening: str  # a pattern
    closing: str  # where a call that cannot be read ends; if empty, at the end of the reply
    read: Callable[["_Cursor", Parameters], list[Written]]


class _Malformed(ValueError):
    """The message is shown to the model."""


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


_JSON = json.JSONDecoder(strict=False, parse_constant=_no_constant)
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_VALUE_END = re.compile(r"</parameter>(?=\s*+(?:<parameter=|</function>))")
_SURPLUS = ToolCall("", {}, f"A reply holds at most {MAX_CALLS} calls; the rest were not run.")


class _Cursor:
    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def take(self, pattern: str) -> re.Match[str] | None:
        """Step over whitespace and the pattern, if that follows."""
        found = re.compile(rf"\s*+(?:{pattern})").match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def need(self, pattern: str, words: str = "") -> re.Match[str]:
        if found := self.take(pattern):
            return found
        raise _Malformed(f"{words or pattern} is missing")

    def json(self) -> Any:
        self.take("")
        try:
            value, self.at = _JSON.raw_decode(self.text, self.at)
            return json.loads(fix_surrogates(json.dumps(value, ensure_ascii=False, allow_nan=False)))
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "a value is out of range"
            raise _Malformed(f"it is not valid JSON ({reason})") from None


def _whole_json(text: str) -> Any:
    cursor = _Cursor(text)
    value = cursor.json()
    cursor.need(r"\Z", "the end of the JSON value")
    return value


def _from_object(value: Any) -> Written:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise _Malformed('it must be a JSON object with a "name"')
    if other := sorted(set(value) - {"name", "arguments", "parameters", "id", "type"}):
        raise _Malformed(f"it has the unknown key {json.dumps(other[0][:40])}")
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = _whole_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise _Malformed("its arguments must be a JSON object")
    return Written(ToolCall(value["name"], arguments), str(value.get("id", "")))


def _hermes(cursor: _Cursor, parameters: Parameters) -> list[Written]:
    written = _from_object(cursor.json())
    cursor.need("</tool_call>")
    return [written]


def _xml(cursor: _Cursor, parameters: Parameters) -> list[Written]:
    name, arguments = cursor.need(r"<function=([^<>\n]++)>", "<function=...>")[1], {}
    while key := cursor.take(r"<parameter=([^<>\n]++)>"):
        end = _VALUE_END.search(cursor.text, cursor.at)
        text = cursor.text[cursor.at : end.start()] if end else ""
        if not end or "\n<parameter=" in text:  # left open, it would swallow the next
            raise _Malformed("</parameter> or </function> is missing")
        schema = parameters.get(name, {}).get(key[1], {})
        arguments[key[1]] = _converted(key[1], text.removeprefix("\n").removesuffix("\n"), schema)
        cursor.at = end.end()
    cursor.need("</function>")
    cursor.need("</tool_call>")
    return [Written(ToolCall(name, arguments))]


def _converted(name: str, text: str, schema: Mapping[str, Any]) -> Any:
    """XML has no quotes, so only the schema tells 12 from "12"."""
    kinds = _types(schema)
    try:
        value = _whole_json(_PYTHON_WORDS.get(text.strip(), text))
    except _Malformed:
        if kinds and "string" not in kinds:
            raise _Malformed(f"{name} must be of the type {' or '.join(sorted(kinds))}") from None
        return text
    kind = "null" if value is None else _JSON_TYPES.get(type(value))
    fits = kind in kinds or (kind == "integer" and "number" in kinds)
    return value if fits or "string" not in kinds else text


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    stated = schema.get("type", [])
    kinds = {stated} if isinstance(stated, str) else set(stated)
    kinds = kinds.union(*map(_types, (*schema.get("anyOf", ()), *schema.get("oneOf", ()))))
    return kinds | {"null"} if kinds and schema.get("nullable") else kinds


def _mistral_list(cursor: _Cursor, parameters: Parameters) -> list[Written]:
    if not isinstance(listed := cursor.json(), list) or not listed:
        raise _Malformed("it must be a JSON list of calls")
    return list(map(_from_object, listed))


def _mistral_named(cursor: _Cursor, parameters: Parameters) -> list[Written]:
    head = cursor.need(r"([^\s\[]++)(?:\[CALL_ID\](\w*+))?\[ARGS\]", "a name with [ARGS]")
    return [_from_object({"name": head[1], "arguments": cursor.json(), "id": head[2] or ""})]


def _bare(cursor: _Cursor, parameters: Parameters) -> list[Written]:
    written = _from_object(cursor.json())
    cursor.take(";")
    return [written]


# Without a tag, only its keys tell a call from an answer in JSON.
_BARE_OPENING = (
    r'<\|python_tag\|>|(?=\{\s*+(?:"type"\s*+:\s*+"function"\s*+,\s*+)?'
    r'"name"\s*+:\s*+"[^"]*+"\s*+,\s*+"(?:parameters|arguments)")'
)
HERMES = CallFormat("Hermes' JSON", "<tool_call>", "</tool_call>", _hermes)
FORMATS = (
    HERMES,
    CallFormat("Qwen3.5's XML", "<tool_call>", "</tool_call>", _xml),
    CallFormat("Mistral's list", r"\[TOOL_CALLS\]", "", _mistral_list),
    CallFormat("Mistral's [ARGS]", r"\[TOOL_CALLS\]", "", _mistral_named),
    CallFormat("Llama 3's JSON", _BARE_OPENING, "", _bare),
)


def parameters_of(tools: Sequence[Mapping[str, Any]]) -> Parameters:
    functions = (tool.get("function", tool) for tool in tools)
    return {own["name"]: (own.get("parameters") or {}).get("properties") or {} for own in functions}


def read_calls(text: str, form: CallFormat, parameters: Parameters) -> tuple[str, list[Written]]:
    """The text beside the calls, and the calls. Those in a thought are text.

    A call that cannot be read may cost a pass over the whole text, so the cap on calls keeps the time linear.
    """
    marks = re.compile(f"(?P<opens><think>)|(?P<closes></think>)|{form.opening}")
    cursor, blocks = _Cursor(text), 0
    calls: list[Written] = []
    beside: list[str] = []
    kept = 0  # where the text starts that is not yet in `beside`
    while mark := marks.search(text, cursor.at):
        cursor.at = mark.end()
        if mark["opens"]:
            cursor.at = _after(text, "</think>", mark.end())
        elif mark["closes"]:  # the prompt opened this thought
            calls, beside, kept = [], [], 0
        else:
            beside.append(text[kept : mark.start()])
            if (blocks := blocks + 1) > MAX_CALLS:
                calls.append(Written(_SURPLUS))
                cursor.at = len(text)
            else:
                calls += _read_block(cursor, form, parameters)
            kept = cursor.at
    if len(calls) > MAX_CALLS:
        calls[MAX_CALLS:] = [Written(_SURPLUS)]
    return ("".join(beside) + text[kept:]).strip() if calls else text, calls


def _read_block(cursor: _Cursor, form: CallFormat, parameters: Parameters) -> list[Written]:
    start = cursor.at
    try:
        return form.read(cursor, parameters)
    except _Malformed as error:
        cursor.at = _after(cursor.text, form.closing, start)
        return [Written(ToolCall("", {}, f"The call cannot be read: {error}."))]


def _after(text: str, closing: str, start: int) -> int:
    found = text.find(closing, start) if closing else -1
    return len(text) if found < 0 else found + len(closing)
