"""A chat that someone wrote, as a transcript for supervised training on the assistant's tokens."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tribes_jax.agents.write.chat import Chat
from tribes_jax.agents.write.encoding import Piece, Rendering
from tribes_jax.agents.write.rendering import Entry
from tribes_jax.agents.write.tool_use import call_entry, call_id
from tribes_jax.agents.write.transcript import Transcript, Turn
from tribes_jax.envs.text_protocol import RAW, Message, Outcome, Task, ToolResult
from tribes_jax.errors import InputError

_ROLES = ("system", "user", "assistant", "tool")
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")


def demonstration(
    chat: Chat, task: Task, messages: Sequence[Mapping[str, Any]], first_trained: int = 0, raw: bool = False
) -> Transcript:
    """`messages` are as transformers takes them. The assistant's are trained from number `first_trained` on.

    With `raw` they are two, whose contents are a prompt and its completion, and no template is used.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise InputError("A chat must be a list of messages.")
    said, (ids, spans), trained = _raw(chat, messages) if raw else _chat(chat, messages, first_trained)
    sampled = np.zeros(len(ids), bool)
    turns = tuple(Turn(n, spans[n][0], spans[n][1] + 1, cut=False, played=True) for n in trained)
    for turn in turns:
        sampled[turn.start : turn.stop] = True
    return Transcript(
        task=task,
        messages=tuple(said),
        spans=spans,
        prefix_length=len(chat.shared_prefix.ids),
        ids=np.array(ids, np.int32),
        sampled=sampled,
        body=np.zeros(len(ids), bool),
        logprobs=np.zeros(len(ids), np.float32),
        allowed={},
        turns=turns,
        overflowed=False,
        outcome=Outcome({}, {}, "game_done"),
        seconds=0.0,
    )


def _raw(chat: Chat, messages: Sequence[Any]) -> tuple[list[Message], Piece, list[int]]:
    texts = [own.get("content") if isinstance(own, Mapping) else None for own in messages]
    if len(texts) != 2 or not all(isinstance(text, str) for text in texts):
        raise InputError("A demonstration without a chat is a prompt and a completion, both strings.")
    prompt, completion = map(str, texts)
    completion = completion.removesuffix(chat.encoder.decode([chat.raw_end]))
    text = prompt + completion
    ids, (asked, answer) = chat.encode_raw(
        Rendering(text, ((0, len(prompt)), (len(prompt), len(text)))), False
    )
    if not answer[0]:
        raise InputError("The prompt has no token of its own, so the model has nothing to continue.")
    spans = (asked[0], answer[0]), (answer[0], len(ids))
    return [Message(RAW, prompt), Message("assistant", completion)], Piece((*ids, chat.raw_end), spans), [1]


def _chat(chat: Chat, messages: Sequence[Any], first_trained: int) -> tuple[list[Message], Piece, list[int]]:
    """The messages, the ids with their spans, and the trained ones, whose spans end before a stop token."""
    given = _entries(messages)
    repeated, shared = _repeated(chat, given), len(chat.messages)
    entries = [*chat.shared_entries, *given[repeated:]]
    first = shared + max(first_trained - repeated, 0)
    trained = [n for n in range(first, len(entries)) if entries[n]["role"] == "assistant"]
    if not trained:
        raise InputError("The chat has no message of the assistant to train on.")
    if not any(entry["role"] == "user" for entry in entries[: trained[0]]):
        raise InputError("The assistant speaks before the user does, so its message answers no prompt.")

    whole = chat.renderer.render(entries, prompt=False)
    bodies = list(whole.bodies)
    for n in trained:
        start = chat.renderer.reply_start(entries, whole, n)
        limit = min((body[0] for body in whole.bodies[n + 1 :] if body[0] > start), default=None)
        marks = chat.encoder.find_controls(whole, max(start, whole.bodies[n][1]), limit)
        end = next((mark.start() for mark in marks if chat.controls[mark.group()] in chat.stop), None)
        if end is None and n < len(entries) - 1:
            chat.template.refuse("puts no stop token after the assistant's message")
        if end is None:  # the next message's header would be the stop token
            end = len(whole.text)
            whole = whole._replace(text=whole.text + chat.encoder.decode([chat.end]))
        names = (call["function"]["name"] for call in entries[n].get("tool_calls", ()))
        if not all(name in whole.text[start:end] for name in names):
            chat.template.refuse(f"does not show the calls of message {n - shared + repeated + 1}")
        bodies[n] = start, end

    rest = chat.after_prefix(whole._replace(bodies=tuple(bodies[shared:])))
    ids, offset = chat.shared_prefix.ids + rest.ids, len(chat.shared_prefix.ids)
    spans = (*chat.shared_prefix.spans, *((offset + start, offset + stop) for start, stop in rest.spans))
    said = [*chat.messages, *map(_message, entries[shared:])]
    for n in trained:
        said[n] = Message("assistant", whole.text[slice(*bodies[n])])
    return said, Piece(ids, spans), trained


def _repeated(chat: Chat, given: Sequence[Entry]) -> int:
    """How many of the chat's first messages the shared prefix already has."""
    own = [Message(entry["role"], entry["content"]) for entry in given]
    if tuple(own[: len(chat.messages)]) == chat.messages:
        return len(chat.messages)
    if not own or own[0].role != "system":
        return 0
    if own[0] != chat.messages[0]:
        raise InputError(
            "The chat has a system message of its own, but every chat of this run starts with another. "
            "Remove one of them, or make them the same."
        )
    return 1


def _message(entry: Entry) -> Message:
    role, content = entry["role"], entry["content"]
    return Message(role, ToolResult(content, entry.get("name", "")) if role == "tool" else content)


def _entries(messages: Sequence[Any]) -> list[Entry]:
    """Checked, and in the one form that templates agree on. Parquet gives None for a field that is absent."""
    entries: list[Entry] = []
    open_calls: list[Entry] = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise InputError(f'Message {number} must have a "role", which is one of {", ".join(_ROLES)}.')
        entry = {"role": message["role"], "content": _text(message, number)}
        if entry["role"] == "assistant":
            calls = message.get("tool_calls") or []
            if not isinstance(calls, list | tuple):
                raise InputError(f'The "tool_calls" of message {number} must be a list.')
            open_calls = [_call(call, n, number) for n, call in enumerate(calls)]
            entry |= {"tool_calls": list(open_calls)} if calls else {}
            if thought := next(filter(None, map(message.get, _THOUGHT_FIELDS)), None):
                if not isinstance(thought, str):
                    raise InputError(f"The thought of message {number} must be text.")
                entry |= {"reasoning_content": thought, "thinking": thought}
        elif entry["role"] == "tool":
            call = open_calls.pop(0) if open_calls else call_entry("", {}, call_id(0))
            entry["name"] = message.get("name") or call["function"]["name"]
            entry["tool_call_id"] = message.get("tool_call_id") or call["id"]
        entries.append(entry)
    return entries


def _text(message: Mapping[str, Any], number: int) -> Any:
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return ""
    parts = content if isinstance(content, list | tuple) else [{"text": content}]
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'The "content" of message {number} must be text.')
    return content if isinstance(content, str) else "".join(map(str, texts))


def _call(call: Any, place: int, number: int) -> Entry:
    """OpenAI's format has the arguments as a string of JSON, which most templates would quote."""
    try:
        function = call.get("function") or call
        name, arguments = function["name"], function.get("arguments") or {}
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (AttributeError, KeyError, TypeError, ValueError):
        name = arguments = None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise InputError(f'Each call of message {number} needs a "name", and a JSON object as "arguments".')
    return call_entry(name, arguments, call.get("id") or call_id(place))
