"""A base's chat template, rendered in jinja2's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from tribes_jax.errors import InputError
from tribes_models.chat_files import DEFAULT, TOOL_USE, chat_templates
from tribes_models.tokenizer import Tokenizer, read_tokenizer

# For a base that has no template.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content | trim + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
# The same with tools, whose calls are in Hermes' format.
PLAIN_TOOL_TEMPLATE = r"""
{%- set own = messages[0].role == 'system' %}
{{- 'system:\n' + (messages[0].content | trim + '\n\n' if own else '') + 'Tools:\n' }}
{%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
{{- 'To call one, write:\n<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>' + eos_token + '\n' }}
{%- for message in (messages[1:] if own else messages) %}
    {%- set content = (message.content or '') | trim %}
    {{- message.role + ':\n' + content }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": ' + call.function.name | tojson }}
        {{- ', "arguments": ' + call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- eos_token + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}""".lstrip()
TODAY = datetime(2025, 1, 1)  # for templates that ask: a run must not depend on the day
_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any], origin: str) -> None:
        self.origin, self.variables = origin, variables
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        environment.globals |= {"raise_exception": _raise, "strftime_now": TODAY.strftime}
        # transformers' {% generation %} tag marks the replies, and changes no text.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        try:
            self._template = environment.from_string(source)
        except Exception as error:  # a syntax error, or one of Python's limits
            self.refuse(f"cannot be read ({error})")

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any], prompt: bool) -> str:
        """`prompt`: end in the generation prompt."""
        try:
            return self._template.render(
                messages=list(messages),
                tools=list(tools) or None,
                documents=None,
                add_generation_prompt=prompt,
                **self.variables,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            self.refuse(f"fails on the messages {', '.join(own['role'] for own in messages)} ({error})")

    def refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"The chat template of {self.origin} {reason}. "
            "Use another base, or a folder of it with a chat_template.jinja of your own."
        )


def template_source(folder: Path, tools: bool = False) -> str:
    """The base's own chat template, or else the plain one after any BOS token.

    Where it asks for today's date, `TODAY` is written in, so that an export gives the same ids on any day.
    """
    templates = chat_templates(folder)
    name = TOOL_USE if tools and TOOL_USE in templates else DEFAULT
    if templates and name not in templates:
        raise InputError(
            f"{folder} has the chat templates {', '.join(sorted(templates))}, and none is the default. "
            "Save the one that you mean there as chat_template.jinja."
        )
    if own := templates.get(name):
        return _DATE.sub(lambda asked: asked[1] + TODAY.strftime(asked[2]) + asked[1], own)
    return _text_start(read_tokenizer(folder)) + (PLAIN_TOOL_TEMPLATE if tools else PLAIN_TEMPLATE)


def _text_start(tokenizer: Tokenizer) -> str:
    texts = {token["id"]: token["content"] for token in tokenizer.description["added_tokens"]}
    first = tokenizer.encode("a", add_special_tokens=True)[0]
    if first not in texts or first in tokenizer.encode("a"):
        return ""
    # After an explicit BOS token, SentencePiece no longer adds its leading space.
    space = " " * (tokenizer.for_continuation(after_token=True) is not tokenizer)
    return f"{{{{ {json.dumps(texts[first] + space, ensure_ascii=False)} }}}}"


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
