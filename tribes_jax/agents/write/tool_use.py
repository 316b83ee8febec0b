"""How one chat template shows tools, calls and results. All of it is found by rendering a call."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NoReturn

from tribes_jax.agents.write.call_formats import (
    FORMATS,
    HERMES,
    CallFormat,
    Written,
    parameters_of,
    read_calls,
)
from tribes_jax.agents.write.encoding import Encoder, Rendering
from tribes_jax.agents.write.rendering import Entry, Renderer
from tribes_jax.envs.text_protocol import Message, ToolCall, without_thought
from tribes_jax.errors import InputError

ASKED = {"role": "user", "content": "Asked"}
ANSWERED = {"role": "assistant", "content": "Answered"}
_VALUE = "\ue002"  # an argument that is easy to find in the rendered call
_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates refuse any other


class ToolUse:
    def __init__(self, tools: Sequence[Entry], renderer: Renderer, encoder: Encoder) -> None:
        self._renderer, self._encoder = renderer, encoder
        for number, tool in enumerate(tools, 1):
            function = tool.get("function", tool) if isinstance(tool, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise InputError(f'Tool {number} must be a JSON schema whose "function" has a "name".')
        self._parameters = parameters_of(tools)
        self._name = next(iter(self._parameters))
        self._probe = ToolCall(self._name, {"text": _VALUE})

        longer = Renderer(renderer.template, encoder.control, [*tools, tools[0]])
        ours, other = (own.render([ASKED, ANSWERED, ASKED]) for own in (renderer, longer))
        if ours.text == other.text:
            self._refuse("ignores tools")
        self.moves = ours.bodies[0] == other.bodies[0]  # the tools come with the user's newest message
        self.format, self._marker = self._find_format()
        self.end = encoder.known(encoder.controls[self._marker])  # the token that ends a reply with calls
        try:
            renderer.render([ASKED, *self._exchange("", [Written(self._probe)] * 2, [self._result] * 2)])
            self._most_calls = None
        except InputError:  # as Llama 3's, which still shows any number of results
            self._most_calls = 1

    def read(self, text: str) -> tuple[str, list[Written]]:
        return read_calls(text, self.format, self._parameters)

    def entries(self, messages: Sequence[Message]) -> list[Entry]:
        """Messages as the template takes them. An assistant's that results follow has its calls as text.

        They may be in the base's format or in Hermes', so that a world can write them for any base.
        """
        entries: list[Entry] = [
            {"role": role, "content": text} | ({"name": getattr(text, "name", "")} if role == "tool" else {})
            for role, text in messages
        ]
        for n, (role, text) in enumerate(messages):
            if role == "assistant" and (results := _leading_results(entries[n + 1 :])):
                for form in (HERMES, self.format):
                    beside, calls = read_calls(text, form, self._parameters)
                    if calls and not any(own.call.error for own in calls):
                        entries[n : n + 1 + len(results)] = self._exchange(beside, calls, results)
                        break
        return entries

    def answered(
        self, history: Sequence[Entry], reply: str, entries: Sequence[Entry], renderer: Renderer
    ) -> tuple[Rendering, int]:
        """A chat in which `entries` follow a reply with calls, and where that reply's end marker starts."""
        results = _leading_results(entries)
        ids = [own.id for own in self.read(reply)[1]] + [""] * len(results)
        calls = [
            Written(self._probe._replace(name=result["name"] or self._name), own)
            for result, own in zip(results, ids, strict=False)
        ]
        said, *results = self._exchange("", calls, results)
        said = {**said, "tool_calls": said["tool_calls"][: self._most_calls]}
        rendering = renderer.render([*history, said, *results, *entries[len(results) :]])
        value = rendering.text.rindex(_VALUE, 0, rendering.bodies[len(history) + 1][0])
        return rendering, rendering.text.index(self._marker, value)

    @property
    def _result(self) -> Entry:
        return {"role": "tool", "content": "Returned", "name": self._name}

    def _exchange(self, text: str, calls: Sequence[Written], results: Sequence[Entry]) -> list[Entry]:
        given = [own.id for own in calls] + [""] * len(results)
        ids = [own if _ID.fullmatch(own) else call_id(n) for n, own in enumerate(given)]
        written = [call_entry(own.call.name, own.call.arguments, ids[n]) for n, own in enumerate(calls)]
        return [
            {"role": "assistant", "content": text, "tool_calls": written},
            *({**result, "tool_call_id": ids[n]} for n, result in enumerate(results)),
        ]

    def _find_format(self) -> tuple[CallFormat, str]:
        """The format that reads back what the template writes, and the control token after the call."""
        messages = [ASKED, *self._exchange("", [Written(self._probe)], [self._result])]
        whole = self._renderer.render(messages)
        start = self._renderer.reply_start(messages, whole, 1)
        for marker in self._encoder.find_controls(whole, start, whole.bodies[2][0]):
            for form in FORMATS:
                beside, calls = read_calls(whole.text[start : marker.start()], form, self._parameters)
                if [own.call for own in calls] == [self._probe] and not without_thought(beside):
                    return form, marker.group()
        known = ", ".join(form.name for form in FORMATS)
        self._refuse(f"writes tool calls in none of the formats that can be read ({known})")

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"The chat template of {self._renderer.template.origin} {reason}. Use a base that was trained "
            "with tools, or copy this one to a folder and add a template that takes them, as "
            "additional_chat_templates/tool_use.jinja."
        )


def call_id(number: int) -> str:
    """For a call that has none."""
    return f"call{number:05}"


def call_entry(name: str, arguments: Mapping[str, Any], identifier: str) -> Entry:
    return {"type": "function", "id": identifier, "function": {"name": name, "arguments": arguments}}


def _leading_results(entries: Sequence[Entry]) -> list[Entry]:
    return list(takewhile(lambda entry: entry["role"] == "tool", entries))
