"""From messages to ids that only ever grow, and from a reply's ids to text.

Only the template's own text can become a control token. A message is always encoded as plain text.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from tribes_jax.agents.write.template import (
    PLAIN_TEMPLATE,
    Template,
    named_tokens,
    read_optional,
    template_source,
)
from tribes_jax.envs.text_protocol import Message
from tribes_jax.errors import InputError
from tribes_models.base import Base
from tribes_models.hub import EMBEDDED_FOLDER
from tribes_models.tokenizer import Tokenizer

END_OF_TEXT = "<|endoftext|>"
# Added tokens that steer a chat though they are not marked special, such as <think> and [TOOL_CALLS].
TAG = re.compile(r"<\S+>|\[/?[A-Z_]{2,}\]")
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
THOUGHT_END = "\n</think>\n\n"


class Piece(NamedTuple):
    ids: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]  # where each message's own text is in `ids`


class Chat:
    def __init__(
        self, tokenizer: Tokenizer, template: Template, opening: Sequence[Message], stop: Iterable[int]
    ) -> None:
        self._tokenizer, self.controls = _plain_tokenizer(tokenizer)
        by_length = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, by_length)) or "(?!)")
        self._template, self.messages = template, tuple(opening)
        self._roles = tuple(message.role for message in opening)
        self._frames = cache(template.frames)
        self._trims = template.trims((*self._roles, "user"))
        self.reply_ids = lru_cache(maxsize=2**14)(self._reply_ids)

        # The opening runs to the first control token after its last message, where no token can straddle.
        *before, after = self._frames((*self._roles, "user"))[: len(opening) + 1]
        marker = self._control.search(after) if opening else None
        self._opening_frames = [*before, after[: marker.end() if marker else 0]]
        self.opening = self._encode(self._opening_frames, opening)

        *_, after_reply, prompt = self._frames((*self._roles, "user", "assistant", "user"))
        marker = self._control.match(after_reply.lstrip())
        ends = [*([self.controls[marker.group()]] if marker else []), *stop]
        if not ends:
            raise InputError(
                f"{template.origin} has no token that ends a reply. Give its tokenizer_config.json an "
                "eos_token, or use another base."
            )
        self.end, self.stop = ends[0], frozenset(ends)
        thought = OPEN_THOUGHT.search(prompt)
        self._reply_start = thought.group() if thought else ""
        self._thought_end = self._encode([THOUGHT_END], ()).ids if thought else ()

    def first_turn(self, messages: Sequence[Message]) -> Piece:
        """What follows the opening, up to where the first reply starts."""
        count, shared = len(self._roles), self._opening_frames
        frames = self._frames(self._roles + tuple(message.role for message in messages))
        if frames[:count] != shared[:count] or not frames[count].startswith(shared[count]):
            raise InputError(
                f"The chat template of {self._template.origin} words the opening by what follows it, so it "
                "cannot be shared. Use another base, or a chat_template.jinja of your own."
            )
        return self._encode([frames[count][len(shared[count]) :], *frames[count + 1 :]], messages)

    def next_turn(self, messages: Sequence[Message], last: int) -> Piece:
        """What follows a reply whose `last` token this is. One that lacks the end marker gets it here."""
        roles = (*self._roles, "user", "assistant", *(message.role for message in messages))
        first, *rest = self._frames(roles)[len(self._roles) + 2 :]
        marker = self._control.match(first.lstrip())
        if marker and self.controls[marker.group()] == last:
            first = first.lstrip()[marker.end() :]
        return self._encode([first, *rest], messages)

    def text(self, ids: Sequence[int]) -> str:
        """A reply as its reader gets it: tags and all, without its stop token."""
        ids = ids[:-1] if ids and ids[-1] in self.stop else ids
        return self._reply_start + self._tokenizer.decode(ids)

    def _reply_ids(self, text: str) -> tuple[int, ...]:
        """A given reply, with its end marker. It first closes a thought that the template has opened."""
        own = self._tokenizer.encode(_encodable(text))
        return (*self._thought_end, *own, self.end)

    def _encode(self, frames: Sequence[str], messages: Sequence[Message]) -> Piece:
        """All the text between two control tokens is encoded in one go, as the model saw it in training."""
        ids: list[int] = []
        spans: list[tuple[int, int]] = []
        bodies: list[tuple[int, int]] = []
        run = ""

        def end_run() -> None:
            own, places = self._tokenizer.locate(run, bodies)
            spans.extend((len(ids) + first, len(ids) + stop) for first, stop in places)
            ids.extend(own)

        for frame, message in zip(frames, (*messages, None), strict=True):
            done = 0
            for control in self._control.finditer(frame):
                run += frame[done : control.start()]
                end_run()
                ids.append(self.controls[control.group()])
                run, bodies, done = "", [], control.end()
            run += frame[done:]
            if message is not None:
                text = _encodable(message.content.strip() if self._trims else message.content)
                bodies.append((len(run), len(run) + len(text)))
                run += text
        end_run()
        return Piece(tuple(ids), tuple(spans))


def read_chat(base: Base, opening: Sequence[Message], thinking: bool) -> Chat:
    folder, tokenizer = base.folder or EMBEDDED_FOLDER, base.tokenizer()
    if (highest := tokenizer.highest_id) >= base.shape.vocabulary:
        raise InputError(
            f"The tokenizer of {base.name} gives the id {highest}, but the model has only "
            f"{base.shape.vocabulary} tokens. Its tokenizer.json belongs to another model."
        )
    named = {"eos_token": END_OF_TEXT} | named_tokens(folder)
    stop = [tokenizer.token_to_id(text) for text in (named["eos_token"], END_OF_TEXT)]
    config = read_optional(folder, "config.json")
    for source in (read_optional(folder, "generation_config.json"), config, config.get("text_config") or {}):
        stated = source.get("eos_token_id")
        stop += stated if isinstance(stated, list) else [stated]
    # A made-up model's config may name any id, so only those of added tokens count.
    added = {tokenizer.token_to_id(token["content"]) for token in tokenizer.description["added_tokens"]}
    variables = {"enable_thinking": thinking, **named}
    template = Template(template_source(folder) or PLAIN_TEMPLATE, variables, base.name)
    return Chat(tokenizer, template, opening, [n for n in stop if type(n) is int and n in added])


def _plain_tokenizer(tokenizer: Tokenizer) -> tuple[Tokenizer, dict[str, int]]:
    """A copy that never gives a control token, and the ids of those."""
    added = [
        token | {"special": token["special"] or bool(TAG.fullmatch(token["content"]))}
        for token in tokenizer.description["added_tokens"]
    ]
    # A post-processor may trim the offsets.
    plain = Tokenizer(tokenizer.description | {"added_tokens": added, "post_processor": None})
    return plain, {
        token["content"]: plain.token_to_id(token["content"]) or 0 for token in added if token["special"]
    }


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which is no character."""
    return text.encode(errors="replace").decode()
