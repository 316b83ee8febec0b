"""Incremental tokenisation of a chat: each turn appends ids, and earlier ones are never retokenised.

Only the template's own text, a world's `TaggedText` and a raw prompt, which stands in the template's place,
can become a control token. Any other message is always encoded as plain text.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile

from tribes_jax.agents.write.encoding import Encoder, Piece, Rendering, encodable
from tribes_jax.agents.write.rendering import Entry, Renderer
from tribes_jax.agents.write.template import Template, template_source
from tribes_jax.agents.write.tool_use import ANSWERED, ASKED, ToolUse
from tribes_jax.envs.text_protocol import RAW, Message, ToolCall, tagged_length
from tribes_jax.errors import InputError
from tribes_models.base import Base
from tribes_models.chat_files import stop_ids
from tribes_models.hub import EMBEDDED_FOLDER
from tribes_models.json_files import read_optional
from tribes_models.tokenizer import Tokenizer

END_OF_TEXT = "<|endoftext|>"
OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
THOUGHT_END = "\n</think>\n\n"
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")


class Chat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: Template,
        shared_prefix: Sequence[Message],
        stop: Iterable[int],
        vocabulary: int,
        tools: Sequence[Entry] = (),
    ) -> None:
        self.encoder = Encoder(tokenizer, vocabulary, template.origin)
        self.controls = self.encoder.controls
        self.template, self.messages, self.tools = template, tuple(shared_prefix), tuple(tools)
        self.renderer = Renderer(template, self.encoder.control, tools)
        self._tool_use = ToolUse(tools, self.renderer, self.encoder) if tools else None
        self.reply_ids = lru_cache(maxsize=2**14, typed=True)(self._reply_ids)
        self.shared_entries = self._entries(shared_prefix)
        self._prefix_text, self.shared_prefix = self._share()

        # Mistral 7B v0.3's template moves the system prompt and the tools to the newest message of the user.
        # Ids cannot move, so later turns are rendered without them.
        probe = self.renderer.render([*self.shared_entries, ASKED, ANSWERED, ASKED])
        *shared, asked, answer, again = probe.bodies
        moves_system = any(start > answer[0] for start, _ in shared)
        self._history = [*([] if moves_system else self.shared_entries), ASKED]
        after_reply, prompt = probe.text[answer[1] : again[0]], probe.text[again[1] :]
        moves_tools = self._tool_use and self._tool_use.moves
        self._later = Renderer(template, self.encoder.control) if moves_tools else self.renderer

        marker = self.encoder.control.match(after_reply.lstrip())
        ends = [*([self.encoder.known(self.controls[marker.group()])] if marker else []), *stop]
        if not ends:
            raise InputError(
                f"{template.origin} has no token that ends a reply. Give its tokenizer_config.json an "
                "eos_token, or use another base."
            )
        self.end = ends[0]
        self.stop = frozenset([*ends, *([self._tool_use.end] if self._tool_use else [])])
        thought = OPEN_THOUGHT.search(prompt)
        self._reply_start = thought.group() if thought else ""
        # Llama 2's template, for one, has a space on either side of a reply, and the model writes those.
        lead = probe.text[asked[1] : answer[0]].removeprefix(prompt)
        trail = after_reply[: len(after_reply) - len(after_reply.lstrip())] if marker else ""
        self._margins = lead if lead.isspace() and not thought else "", trail
        self._before_reply = next(reversed(self.encoder.encode(Rendering(prompt), self.end).ids), self.end)
        self._thought_end = THOUGHT_END if thought else ""

        eos = self.controls.get(template.variables.get("eos_token", ""))
        self.raw_end = eos if eos is not None and eos in self.stop else self.end
        framed, bare = tokenizer.encode("a", add_special_tokens=True), tokenizer.encode("a")
        start = next((n for n in range(len(framed)) if framed[n : n + len(bare)] == bare), 0)
        self._around_raw = tuple(framed[:start]), tuple(framed[start + len(bare) :])

    def first_turn(self, messages: Sequence[Message]) -> Piece:
        """What follows the shared prefix, up to where the first reply starts."""
        if any(message.role == RAW for message in messages):
            if len(messages) > 1:
                raise InputError("A raw prompt is one string, and cannot be part of a chat.")
            text = messages[0].content
            return self.encode_raw(Rendering(text, ((0, len(text)),)), closed=True)
        rendering = self.renderer.render([*self.shared_entries, *self._entries(messages)])
        return self.after_prefix(rendering._replace(bodies=rendering.bodies[len(self.messages) :]))

    def next_turn(self, messages: Sequence[Message], last: int, reply: str = "") -> Piece:
        """What follows a reply whose `last` token this is. One that lacks the end marker gets it here.

        `reply` is its text. Some templates repeat the ids of its calls in their results.
        """
        if len(messages) == 1 and messages[0].role == RAW:
            return self.encoder.encode(_framed("", messages[0].content, ""), last)
        entries, count = self._entries(messages), len(self._history)
        if self._tool_use and messages and messages[0].role == "tool":
            rendering, start = self._tool_use.answered(self._history, reply, entries, self._later)
            # Llama 3.1 ends a call with <|eom_id|> where its template has <|eot_id|>.
            ended = last in self.stop and last != self.controls.get(END_OF_TEXT)
        else:
            rendering = self._later.render([*self._history, ANSWERED, *entries])
            start, ended = rendering.bodies[count][1], False
        marker = next(self.encoder.find_controls(rendering, start), None)
        closes = marker and not rendering.text[start : marker.start()].strip()
        if marker and closes and (ended or self.controls[marker.group()] == last):
            start = marker.end()
        return self.encoder.encode(rendering._replace(bodies=rendering.bodies[count + 1 :]), last, start)

    def text(self, ids: Sequence[int], raw: bool = False) -> str:
        """Decode a reply, with any tags but without its stop token. `raw`: it continues a raw prompt."""
        text = self.encoder.decode(ids[:-1] if ids and ids[-1] in self.stop else ids)
        lead, trail = self._margins
        return text if raw else self._reply_start + text.removeprefix(lead).removesuffix(trail)

    def read_calls(self, text: str) -> tuple[str, tuple[ToolCall, ...]]:
        """A reply's text beside its calls, thoughts included, and the calls."""
        if not self._tool_use:
            return text, ()
        beside, written = self._tool_use.read(text)
        return beside, tuple(own.call for own in written)

    def after_prefix(self, rendering: Rendering) -> Piece:
        """Encode a whole chat from where the shared prefix ends."""
        if not rendering.text.startswith(self._prefix_text):
            self.template.refuse("renders the first messages by what follows, so they cannot be shared")
        last = self.shared_prefix.ids[-1] if self.shared_prefix.ids else None
        return self.encoder.encode(rendering, last, len(self._prefix_text))

    def encode_raw(self, rendering: Rendering, closed: bool) -> Piece:
        """As TRL does: the tokenizer adds its own tokens, unless the text begins with the BOS token.

        `closed`: also those that it adds at the end.
        """
        if self.messages or self.tools:
            raise InputError(
                "A raw prompt has no chat template, so it cannot go with a system prompt or with tools. "
                "Give the prompt as a chat."
            )
        bos = self.template.variables.get("bos_token")
        before, after = ((), ()) if bos and rendering.text.startswith(bos) else self._around_raw
        ids, spans = self.encoder.encode(rendering._replace(text=encodable(rendering.text)))
        if not (before or spans[0][1]):
            raise InputError("A raw prompt is empty, so the model has nothing to continue.")
        moved = tuple((len(before) + start, len(before) + stop) for start, stop in spans)
        return Piece((*before, *ids, *(after if closed else ())), moved)

    def _reply_ids(self, text: str, raw: bool = False) -> tuple[int, ...]:
        """Encode a given reply, with its end marker. It first closes any <think> that the template opens."""
        if raw:  # -1 is no control token, so this continues text
            return (*self.encoder.encode(_framed("", text, ""), -1).ids, self.raw_end)
        lead, trail = self._margins
        start = self.encoder.encode(Rendering(self._thought_end), self._before_reply).ids
        last = (self._before_reply, *start)[-1]
        return (*start, *self.encoder.encode(_framed(lead, text, trail), last).ids, self.end)

    def _entries(self, messages: Sequence[Message]) -> list[Entry]:
        if self._tool_use:
            return self._tool_use.entries(messages)
        return [{"role": role, "content": content} for role, content in messages]

    def _share(self) -> tuple[str, Piece]:
        """The text and ids that every chat starts with. No token may straddle their end."""
        if not self.messages:
            return "", Piece((), ())
        count, encode = len(self.messages), self.encoder.encode
        probe = self.renderer.render([*self.shared_entries, ASKED])
        texts = [probe.text[: probe.bodies[count][0]]]
        for following in ([ASKED, ANSWERED, ASKED], [ANSWERED, ASKED]):
            with suppress(InputError):  # no chat will start so
                texts.append(self.renderer.render([*self.shared_entries, *following]).text)
        limit = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))))
        probe = probe._replace(bodies=probe.bodies[:count])
        marks = [found.end() for found in self.encoder.find_controls(probe, 0, limit)]
        closing = [mark for mark in marks if mark > probe.bodies[-1][1]]
        cut = closing[0] if closing and not self.tools else max(marks, default=0)
        if self.tools or not closing:
            # The user's message continues this text, as in Gemma's template. Tokens seldom span two words.
            gaps = [gap.start() for gap in _BETWEEN_WORDS.finditer(probe.text, cut, limit)]
            whole = encode(probe).ids
            for gap in reversed(gaps[-8:]):
                ids = encode(probe, None, 0, gap).ids
                if ids + encode(probe, ids[-1], gap).ids == whole:
                    cut = gap
                    break
        return probe.text[:cut], encode(probe, None, 0, cut)


def _framed(lead: str, text: str, trail: str) -> Rendering:
    start, stop = len(lead), len(lead) + len(text)
    return Rendering(lead + encodable(text) + trail, ((start, stop),), ((start + tagged_length(text), stop),))


def read_chat(
    base: Base, shared_prefix: Sequence[Message], thinking: bool, tools: Sequence[Entry] = ()
) -> Chat:
    """`tools` are JSON schemas, as transformers' chat templates take them."""
    folder, tokenizer, vocabulary = base.folder or EMBEDDED_FOLDER, base.tokenizer(), base.shape.vocabulary
    if (highest := tokenizer.highest_id) >= vocabulary:
        raise InputError(
            f"The tokenizer of {base.name} gives the id {highest}, but the model has only "
            f"{vocabulary} tokens. Its tokenizer.json belongs to another model."
        )
    if read_optional(folder, "tokenizer_config.json").get("split_special_tokens"):
        raise InputError(
            f"The tokenizer_config.json of {base.name} sets split_special_tokens, so transformers would "
            "spell out even the template's tokens, and serve other prompts than are trained. Delete it."
        )
    named = {"eos_token": END_OF_TEXT} | tokenizer.named
    stop = [*(tokenizer.token_to_id(text) for text in (named["eos_token"], END_OF_TEXT)), *stop_ids(folder)]
    # A toy model's config may name any id, so only those of added tokens count.
    added = {n for n in tokenizer.added_ids if n < vocabulary}
    template = Template(
        template_source(folder, bool(tools)), {"enable_thinking": thinking, **named}, base.name
    )
    stop_tokens = [n for n in stop if n is not None and n in added]
    return Chat(tokenizer, template, shared_prefix, stop_tokens, vocabulary, tools)
