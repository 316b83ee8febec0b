"""A `WriteWorld`'s next message and menu, as a checked request."""

from typing import Any

from tribes_jax.envs.text_protocol import Message, TurnRequest
from tribes_jax.errors import InputError


def turn_request(rules: Any, speaker: int, state: Any, *team: str) -> TurnRequest:
    text, menu = rules.observe(state, *team), rules.menu(state, *team)
    if isinstance(menu, str) or not all(isinstance(item, str) for item in (text, *menu)):
        raise refusal(rules, "observe() must return a string, and menu() a sequence of strings")
    return TurnRequest(speaker, (Message("user", text),), tuple(menu))


def refusal(rules: Any, rule: str) -> InputError:
    return InputError(f"{type(rules).__name__}.{rule}.")
