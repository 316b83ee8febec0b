"""From a rendered chat to token ids. A control token is one only where the text is not marked as plain."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tribes_jax.errors import InputError
from tribes_models.tokenizer import Span, Tokenizer

# Added tokens that steer a chat though they are not marked special, such as <think> and [TOOL_CALLS].
TAG = re.compile(r"<\S+>|\[/?[A-Z_]{2,}\]")
# Gemma's vocabulary has these as added tokens, and they are ordinary text.
_HTML = re.compile(
    "</?(?:a|b|i|s|u|em|strong|su[bp]|code|h[1-6]|blockquote|t[dhr]|table|caption|thead|tbody|tfoot"
    "|html|body|div|span|img|iframe|footer|[ou]l|li)>"
)
_WHITESPACE = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and c not in "\x1c\x1d\x1e\x1f")


class Rendering(NamedTuple):
    text: str
    bodies: tuple[Span, ...] = ()  # where each message's own text is in `text`
    plain: tuple[Span, ...] = ()  # in order: what must not become a control token


class Piece(NamedTuple):
    ids: tuple[int, ...]
    spans: tuple[Span, ...]  # where each message's own text is in `ids`


class Encoder:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, origin: str) -> None:
        self._tokenizer, self._control_tokens = _plain_tokenizer(tokenizer)
        self._after_token, self._after_text = (
            self._tokenizer.for_continuation(after_token=own) for own in (True, False)
        )
        self._vocabulary, self._origin = vocabulary, origin
        self.controls = {token["content"]: n for n, token in self._control_tokens.items()}
        by_length = sorted(self.controls, key=len, reverse=True)
        self.control = re.compile("|".join(map(re.escape, by_length)) or "(?!)")
        self.decode = self._tokenizer.decode

    def find_controls(
        self, rendering: Rendering, start: int = 0, stop: int | None = None
    ) -> Iterator[re.Match[str]]:
        stop = len(rendering.text) if stop is None else stop
        for first, after in (*rendering.plain, (stop, stop)):
            yield from self.control.finditer(rendering.text, start, min(first, stop))
            start = max(start, after)

    def encode(
        self, rendering: Rendering, last: int | None = None, start: int = 0, stop: int | None = None
    ) -> Piece:
        """All the text between two control tokens is encoded in one go, as the model saw it in training.

        `last` is the id that comes before `start`, or None at the chat's start. Spans are clipped to the ids.
        """
        text, stop = rendering.text, len(rendering.text) if stop is None else stop
        bodies = [[min(max(place, start), stop) for place in body] for body in rendering.bodies]
        ids: list[int] = []
        spans: dict[int, Span] = {}
        done = start
        for found in (*self.find_controls(rendering, start, stop), None):
            until = found.start() if found else stop
            control = self.controls[found.group()] if found else None
            before, after = (self._control_tokens.get(n, {}) for n in (last, control))
            run = text[done:until]
            run = run.lstrip(_WHITESPACE) if before.get("rstrip") else run
            offset = until - len(run)
            run = run.rstrip(_WHITESPACE) if after.get("lstrip") else run
            touched = [n for n, (first, end) in enumerate(bodies) if first <= until and end >= done]
            parts = [[min(max(place - offset, 0), len(run)) for place in bodies[n]] for n in touched]
            tokenizer = self._tokenizer if last is None else self._after_token if before else self._after_text
            own, places = tokenizer.locate(run, [(first, end) for first, end in parts])
            for n, (first, end) in zip(touched, places, strict=True):
                spans[n] = spans.get(n, (len(ids) + first,))[0], len(ids) + end
            ids += own
            if found and control is not None:
                ids.append(self.known(control))
                last, done = control, found.end()
        return Piece(tuple(ids), tuple(spans[n] for n in range(len(bodies))))

    def known(self, control: int) -> int:
        if control >= self._vocabulary:
            raise InputError(
                f"A chat of {self._origin} needs {self._control_tokens[control]['content']}, which "
                f"has the id {control}, but the model has only {self._vocabulary} tokens. Its tokenizer or "
                "its chat template belongs to another model."
            )
        return control


def _plain_tokenizer(tokenizer: Tokenizer) -> tuple[Tokenizer, dict[Any, dict[str, Any]]]:
    """A copy of the tokenizer that never produces a control token, and the control tokens by id."""

    def steers(text: str) -> bool:
        return bool(TAG.fullmatch(text)) and (text in tokenizer.named.values() or not _HTML.fullmatch(text))

    added = [
        token | {"special": token["special"] or steers(token["content"])}
        for token in tokenizer.description["added_tokens"]
    ]
    controls = {token["id"]: token for token in added if token["special"]}
    # A tag that is also a piece of the vocabulary could still be put together from its letters.
    model = tokenizer.description["model"]
    tags = {
        own["content"]
        for n, own in controls.items()
        if n < len(model["vocab"]) and TAG.fullmatch(own["content"])
    }
    if tags and "merges" in model:
        joined = (own.replace(" ", "") if isinstance(own, str) else "".join(own) for own in model["merges"])
        merges = [pair for pair, own in zip(model["merges"], joined, strict=True) if own not in tags]
        model = model | {"merges": merges}
    elif tags and isinstance(model["vocab"], list):
        vocab = [[piece, -1e9 if piece in tags else score] for piece, score in model["vocab"]]
        model = model | {"vocab": vocab}
    # A post-processor may trim the offsets.
    changes = {"added_tokens": added, "model": model, "post_processor": None}
    return Tokenizer(tokenizer.description | changes), controls


def encodable(text: str) -> str:
    """Replace lone surrogates, which JSON can hold and a tokenizer cannot."""
    return text.encode(errors="replace").decode()
