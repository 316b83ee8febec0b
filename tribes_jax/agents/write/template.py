"""A base's chat template, rendered in jinja2's sandbox. It sees only roles, never a message's text."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from tribes_jax.errors import InputError
from tribes_models.shape import read_json

# For a base that has no template.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content | trim + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
TODAY = datetime(2025, 1, 1)  # for templates that ask: a run must not depend on the day
_STAND_IN = re.compile("\ue000([0-9]+)\ue001")


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any], origin: str) -> None:
        self.origin = origin
        self.variables = variables
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        environment.globals |= {"raise_exception": _raise, "strftime_now": TODAY.strftime}
        # transformers' own tag marks the replies, and changes no text.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        try:
            self._template = environment.from_string(source)
        except Exception as error:  # a syntax error, or one of Python's limits
            self._refuse(f"cannot be read ({error})")

    def frames(self, roles: Sequence[str]) -> list[str]:
        """The template's own text before, between and after such messages, with a reply to come."""
        parts = _STAND_IN.split(self._render(roles, ""))
        if parts[1::2] != [str(n) for n in range(len(roles))]:
            self._refuse(f"does not show each of the messages {', '.join(roles)} once and in order")
        return parts[::2]

    def trims(self, roles: Sequence[str]) -> bool:
        return self._render(roles, " ") == self._render(roles, "")

    def _render(self, roles: Sequence[str], margin: str) -> str:
        messages = [
            {"role": role, "content": f"{margin}\ue000{n}\ue001{margin}"} for n, role in enumerate(roles)
        ]
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **self.variables)
        except Exception as error:  # a template is a program, and may fail in any way
            self._refuse(f"fails on the messages {', '.join(roles)} ({error})")

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"The chat template of {self.origin} {reason}. "
            "Use another base, or a folder of it with a chat_template.jinja of your own."
        )


def read_optional(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).is_file() else {}


def named_tokens(folder: Path) -> dict[str, str]:
    """`eos_token` and its like, as text."""
    stated = read_optional(folder, "special_tokens_map.json") | read_optional(folder, "tokenizer_config.json")
    texts = {
        name: token.get("content") if isinstance(token, dict) else token for name, token in stated.items()
    }
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def template_source(folder: Path) -> str | None:
    """From where transformers looks for it."""
    if (path := folder / "chat_template.jinja").is_file():
        try:
            return path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}. It must be UTF-8 text.") from error
    source = read_optional(folder, "tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        named = {own.get("name"): own.get("template") for own in source if isinstance(own, dict)}
        source = named.get("default")
    return source if isinstance(source, str) and source else None


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
