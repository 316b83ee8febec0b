"""Renders messages through a chat template, and keeps track of which text is the template's own.

The template sees a stand-in for each message's text, between the text's real whitespace. What becomes of the
stand-in shows where the text goes, and whether the template trims it or writes it as JSON.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tribes_jax.agents.write.encoding import Rendering, encodable
from tribes_jax.agents.write.template import Template
from tribes_jax.envs.text_protocol import tagged_length
from tribes_models.tokenizer import Span

Entry = Mapping[str, Any]  # a message as transformers takes it, with a string as its content

_OPEN, _CLOSE = "\ue000", "\ue001"
_MARGIN = "\u2007"  # a space that trimming removes, and that no template writes
_STAND_IN = re.compile(rf'({_MARGIN}?){_OPEN}([-0-9.]+)(\\?)"{_CLOSE}({_MARGIN}?)')
_THOUGHT = re.compile(r"(\s*+<think>|)(.*?)</think>", re.DOTALL)
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)


class _Hidden(NamedTuple):
    lead: str  # whitespace, which the template gets
    core: str
    trail: str
    tagged: int  # characters at the start of `core` that may hold control tokens


_Outline = tuple[tuple[str, str, str], ...]  # each message's role, content and other fields as JSON


class Renderer:
    def __init__(self, template: Template, control: re.Pattern[str], tools: Sequence[Entry] = ()) -> None:
        self.template, self._control = template, control
        self._in_tools: dict[str, _Hidden] = {}
        self._tools = self._shield(list(tools), self._in_tools)
        self._parts = lru_cache(maxsize=1024)(self._split)

    def render(self, messages: Sequence[Entry], prompt: bool = True) -> Rendering:
        """`prompt`: end in the generation prompt. A message with no text to show gets an empty span."""
        hidden = dict(self._in_tools)
        outline = tuple(self._outline(str(n), message, hidden) for n, message in enumerate(messages))
        text, *parts = self._parts(outline, prompt)
        shown: dict[str, Span] = {}
        plain = []
        for left, name, quoted, right, frame in zip(*[iter(parts)] * 5, strict=True):
            lead, core, trail, tagged = hidden[name]
            if quoted:
                tagged = len(_escaped(core[:tagged]))
                lead, core, trail = map(_escaped, (lead, core, trail))
            start, stop = len(text), len(text) + len(core)
            plain.append((start + tagged, stop))
            shown[name] = (
                start - (len(lead) if left and text.endswith(lead) else 0),
                stop + (len(trail) if right and frame.startswith(trail) else 0),
            )
            text += core + frame
        bodies = [(0, 0)]
        for n in range(len(messages)):
            bodies.append(shown.get(str(n), (bodies[-1][1],) * 2))
        return Rendering(text, tuple(bodies[1:]), tuple(plain))

    def reply_start(self, messages: Sequence[Entry], whole: Rendering, number: int) -> int:
        """Where the model's part of a message starts in `whole`: after what the generation prompt writes."""
        asked = self.render(messages[:number])
        start = whole.bodies[number - 1][1]
        prompt = _TAG_OR_CHARACTER.findall(asked.text, asked.bodies[-1][1])
        for ours, theirs in zip(prompt, _TAG_OR_CHARACTER.finditer(whole.text, start), strict=False):
            if ours != theirs.group():
                break
            start = theirs.end()
        first, stop = whole.bodies[number]
        return min(start, first) if stop > first else start

    def _outline(self, name: str, message: Entry, hidden: dict[str, _Hidden]) -> tuple[str, str, str]:
        role, content = message["role"], message["content"]
        others = {key: value for key, value in message.items() if key not in ("role", "content")}
        start, tagged = "", tagged_length(content)
        # Templates look for an assistant's thought, and leave it out of earlier turns.
        if role == "assistant" and (thought := _THOUGHT.match(content)):
            inside = thought[2].strip() and _hide(thought[2], f"{name}.0", hidden, tagged - thought.start(2))
            start = f"{thought[1]}{inside or thought[2]}</think>"
            content, tagged = content[thought.end() :], tagged - thought.end()
        # They also ask whether there is a system prompt, and whether there is text beside calls.
        if content.strip() or not (role == "system" or "tool_calls" in others):
            content = _hide(content, name, hidden, tagged)
        return role, start + content, json.dumps(self._shield(others, hidden)) if others else ""

    def _shield(self, value: Any, hidden: dict[str, _Hidden]) -> Any:
        """JSON with stand-ins for the strings that spell a control token, even with a template's `>`."""
        if isinstance(value, Mapping):
            return {self._shield(key, hidden): self._shield(item, hidden) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._shield(item, hidden) for item in value]
        if not isinstance(value, str):
            return value
        if _OPEN in value or self._control.search(value + ">"):
            return _hide(value, f"-{len(hidden)}", hidden)
        return encodable(value)

    def _split(self, outline: _Outline, prompt: bool) -> list[str]:
        messages = [
            {"role": role, "content": content, **json.loads(others or "{}")}
            for role, content, others in outline
        ]
        roles = [message["role"] for message in messages]
        # Some templates have no place for text beside calls.
        due = [
            n for n, own in enumerate(messages) if _stand_in(n) in own["content"] and "tool_calls" not in own
        ]
        text = self.template.render(messages, self._tools, prompt)
        if "user" in roles[1:] and 0 in due and _stand_in(0) not in text:
            # Mistral 7B v0.3's puts the system prompt in the last message, and loses it if that is no user's.
            last = len(roles) - 1 - roles[::-1].index("user")
            asked = self.template.render(messages[: last + 1], self._tools, prompt)
            text = asked.partition(_stand_in(last))[0] + "".join(text.partition(_stand_in(last))[1:])
        parts = _STAND_IN.split(text)
        shown = [int(name) for name in parts[2::5] if name.isdigit() and int(name) in due]
        turns = [n for n in shown if roles[n] != "system"]
        if sorted(shown) != due or sorted(turns) != turns:
            self.template.refuse(f"does not show each of the messages {', '.join(roles)} once and in order")
        return parts


def _stand_in(name: int | str) -> str:
    return f'{_OPEN}{name}"{_CLOSE}'


def _hide(text: str, name: str, hidden: dict[str, _Hidden], tagged: int = 0) -> str:
    core = text.strip()
    start = len(text) - len(text.lstrip())
    lead, trail = text[:start], text[start + len(core) :]
    hidden[name] = _Hidden(lead, encodable(core), trail, min(max(tagged - start, 0), len(core)))
    return f"{lead}{_MARGIN}{_stand_in(name)}{_MARGIN}{trail}"


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
