"""Validating what a `ChooseWorld` declares about its messages, and the secret that they may tell."""

from typing import Any

from tribes_jax.envs.protocol import Channel, Wording
from tribes_jax.errors import InputError


def secrets(rules: Any) -> tuple[str, ...]:
    given = rules.secret_names
    words = isinstance(given, tuple | list) and all(isinstance(name, str) for name in given)
    if not words or len(set(given)) < len(given) or len(given) == 1 or len(given) > 256:
        raise InputError(f"{type(rules).__name__}.secret_names is {given!r}; give 2 to 256 distinct strings.")
    return tuple(given)


def channels(rules: Any, wording: Wording) -> tuple[Channel, ...]:
    def numbers(given: Any, count: int) -> bool:
        whole = isinstance(given, tuple | list) and all(type(n) is int and 0 <= n < count for n in given)
        return whole and len(set(given)) == len(given) > 0

    given, questions, facts = rules.message_channels, len(wording.questions), len(wording.phrases)
    if not isinstance(given, tuple | list) or not all(isinstance(own, Channel) for own in given):
        raise InputError(f"{type(rules).__name__}.message_channels is {given!r}; give a tuple of Channel.")
    asked = [own.question for own in given]
    if given and not (numbers(asked, questions) and all(numbers(own.facts, facts) for own in given)):
        raise InputError(
            f"{type(rules).__name__}.message_channels is {given!r}. Each needs its own question, from 0 to "
            f"{questions - 1}, and a tuple of distinct facts, from 0 to {facts - 1}."
        )
    if given and wording.questions[0].menu:
        raise InputError(
            f"{type(rules).__name__} has message_channels, which need fixed options and not a menu."
        )
    return tuple(own._replace(facts=tuple(own.facts)) for own in given)
