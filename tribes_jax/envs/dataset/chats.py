"""What a prompt and a chat must be, and the hash by which equal prompts are found."""

import hashlib
import json
import unicodedata
from typing import Any

from tribes_jax.envs.dataset.formats.source import BadRow, Row, listed
from tribes_jax.errors import suggest

Prompt = str | list[Row]

_PROMPT_ROLES = ("system", "user", "assistant")
_ROLES = (*_PROMPT_ROLES, "tool")
_KINDS = {type(None): "missing", bool: "true or false", int: "a number", float: "a number", str: "text"}
_KINDS |= {list: "a list", dict: "an object"}
_MESSAGE = '{"role": ..., "content": ...}'


def checked_prompt(prompt: Any) -> Prompt:
    """A prompt to sample a reply to."""
    if isinstance(prompt, str):
        return _text(prompt, "prompt")
    chat = _chat(prompt, "prompt", _PROMPT_ROLES)
    for number, message in enumerate(chat, 1):
        if "tool_calls" in message:
            raise BadRow(f"message {number} of 'prompt' has tool_calls, which a prompt cannot. Remove them.")
    if chat[-1]["role"] != "user":
        raise BadRow(f"'prompt' ends with the role {chat[-1]['role']!r}. End it with a user's message.")
    if not chat[-1]["content"].strip():
        raise BadRow("the last message of 'prompt' is empty. Fill it in, or remove the row.")
    return chat


def checked_example(row: Row) -> tuple[Row, Prompt]:
    """A row for supervised training in one form, and what precedes its first trained message."""
    prompt, completion = row.get("prompt"), row.get("completion")
    raw = isinstance(prompt, str) and isinstance(completion, str)
    if row.get("messages") is not None and (prompt is None or completion is None):
        messages, first_trained = _chat(row["messages"], "messages", _ROLES), 0
    elif "prompt" not in row or "completion" not in row:
        if "messages" in row:
            raise BadRow("'messages' is empty. Fill it in, or remove the row.")
        raise BadRow(f"a row needs 'messages', or 'prompt' and 'completion'. The columns are {listed(row)}.")
    elif raw:
        messages, first_trained = [{"role": "user", "content": _text(row["prompt"], "prompt")}], 1
        messages.append({"role": "assistant", "content": _text(row["completion"], "completion")})
    elif isinstance(prompt, str) or isinstance(completion, str):
        raise BadRow(
            f"'prompt' is {_kind(prompt)} and 'completion' is {_kind(completion)}. "
            "Give both as text, or both as chats."
        )
    else:
        messages = _chat(prompt, "prompt", _ROLES)
        first_trained = len(messages)
        messages += _chat(completion, "completion", _ROLES)

    trained = [at for at in range(first_trained, len(messages)) if messages[at]["role"] == "assistant"]
    if not any(messages[at]["content"].strip() or "tool_calls" in messages[at] for at in trained):
        column = "completion" if first_trained else "messages"
        raise BadRow(f"{column!r} has no assistant's message to train on. Add one, or remove the row.")
    for at in trained:
        if (weight := messages[at].get("weight", 1)) != 1:  # OpenAI's mark of a reply not to learn from
            raise BadRow(
                f"an assistant's message has the weight {weight!r}, and weights are not supported. Put the "
                "messages not to train on in 'prompt', and the rest in 'completion'."
            )
    for message in messages[trained[0] :]:
        _utf8(message["content"])  # `fingerprint` checks those before
    tools = _tools(row.get("tools"))
    example = {"messages": messages, "first_trained": first_trained, "raw": raw, "tools": tools}
    return example, row["prompt"] if raw else messages[: trained[0]]


def fingerprint(prompt: Prompt) -> tuple[bytes, int]:
    """The prompt's hash, of 8 bytes, and the UTF-8 bytes of its text.

    The hash decides which rows are held out, so a change to it would move rows in stored runs.
    """
    if isinstance(prompt, str):
        size, hashed = len(_utf8(prompt)), b"user\xff" + _normal(prompt)
    else:
        size = 0
        parts: list[bytes] = []
        for message in prompt:
            size += len(_utf8(message["content"]))
            parts += (message["role"].encode(), _normal(message["content"]))
        hashed = b"\xff".join(parts)  # a byte that UTF-8 never has
    return hashlib.blake2b(hashed, digest_size=8).digest(), size


def _normal(text: str) -> bytes:
    return unicodedata.normalize("NFC", text.strip()).encode()


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise BadRow(f"the text has {half}, half of a character, as where it was cut. Remove it.") from None


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), f"of the type {type(value).__name__}")


def _text(text: str, column: str) -> str:
    if not text or text.isspace():
        raise BadRow(f"{column!r} is empty. Fill it in, or remove the row.")
    return text


def _chat(chat: Any, column: str, roles: tuple[str, ...]) -> list[Row]:
    if not isinstance(chat, list | tuple):
        if chat is None:
            raise BadRow(f"{column!r} is empty. Fill it in, or remove the row.")
        either = "" if column == "messages" else "text, or "
        raise BadRow(f"{column!r} is {_kind(chat)}. Give {either}a list of {_MESSAGE}.")
    if not chat:
        raise BadRow(f"{column!r} has no messages. Fill it in, or remove the row.")
    messages: list[Row] = []
    try:
        for message in chat:
            messages.append(_message(message, roles))
    except BadRow as error:
        raise BadRow(f"message {len(messages) + 1} of {column!r} {error}") from None
    return messages


def _message(message: Any, roles: tuple[str, ...]) -> Row:
    if not isinstance(message, dict):
        raise BadRow(f"is {_kind(message)}. Write it as {_MESSAGE}.")
    if None in message.values():
        message = {key: value for key, value in message.items() if value is not None}
    role = message.get("role")
    if role not in roles:
        if role is None:
            raise BadRow(f"has no role, only {listed(list(map(str, message)))}. Write it as {_MESSAGE}.")
        raise BadRow(f"has the role {role!r}. {suggest(str(role), roles)}")
    if "tool_calls" in message:
        calls = message["tool_calls"]
        if not calls:  # some templates test only whether the key is there
            del message["tool_calls"]
        elif role != "assistant" or not isinstance(calls, list | tuple):
            raise BadRow("has wrong tool_calls. They must be a list, in an assistant's message.")
        else:
            message["tool_calls"] = [_tool_call(call) for call in calls]
            message.setdefault("content", "")
    content = message.get("content")
    if not isinstance(content, str):
        found = "no content" if content is None else f"content that is {_kind(content)}"
        raise BadRow(f"has {found}. Give its content as one string.")
    return message


def _tool_call(call: Any) -> Row:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow('has a tool call with no name. Write {"function": {"name": ..., "arguments": {...}}}.')
    # OpenAI's format has them as JSON text, which a chat template would quote a second time.
    function["arguments"] = _parsed(function.get("arguments") or {})
    if not isinstance(function["arguments"], dict):
        raise BadRow(f"calls {function['name']!r} with arguments that are not a JSON object. Correct them.")
    return call


def _tools(tools: Any) -> list[Row] | None:
    tools = _parsed(tools or [])
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("'tools' is not a list of JSON schemas. Give one object for each tool.")
    return list(tools) or None


def _parsed(value: Any) -> Any:
    """JSON text as its value, and anything else as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
