"""The checks that `tribes doctor` makes of a base's tokenizer."""

import json
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from tribes_jax.agents.choose.prompts import MARKERS, has_markers
from tribes_jax.agents.write.agent import WriteAgent
from tribes_jax.envs.protocol import Wording
from tribes_jax.envs.text_protocol import Message, TextWorld, tagged_length
from tribes_jax.methods.checks import Failed, Skipped, need_torch
from tribes_jax.runs.probes import describe_chat
from tribes_models.base import Base
from tribes_models.chat_files import DEFAULT, chat_templates


def _need_files(base: Base) -> Path:
    if base.folder is None:
        raise Skipped("With random weights, this base has only a stand-in for its tokenizer.")
    return base.folder


def _transformers_tokenizer(base: Base) -> Any:
    need_torch()
    import transformers

    return transformers.AutoTokenizer.from_pretrained(_need_files(base), trust_remote_code=False)


def check_phrases(base: Base, wording: Wording, states: Sequence[np.ndarray]) -> str:
    """Prompts are concatenated from separately tokenised phrases, so those must have distinct tokens."""
    _need_files(base)
    tokenizer = base.tokenizer()

    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text))

    for texts in (*wording.phrases, *(question.options for question in wording.questions)):
        seen: dict[tuple[int, ...], str] = {}
        for text in texts:
            if (other := seen.setdefault(encode(text), text)) != text:
                raise Failed(
                    f"The tokenizer gives {other!r} and {text!r} the same tokens, so no agent could tell "
                    "them apart. Use the tokenizer.json that came with the base."
                )
    rows = [[texts[value] for texts, value in zip(wording.phrases, facts, strict=True)] for facts in states]
    same = sum(sum(map(encode, row), ()) == encode("".join(row)) for row in rows)
    return (
        f"Every fact's phrases have distinct tokens. {same} of {len(rows)} states have the same tokens "
        "phrase by phrase as in one piece."
    )


def check_markers(base: Base) -> str:
    _need_files(base)
    tokenizer = base.tokenizer()
    ids = {marker: tokenizer.token_to_id(marker) for marker in MARKERS}
    if not has_markers(tokenizer):
        missing = ", ".join(marker for marker, found in ids.items() if found is None)
        raise Skipped(f"The tokenizer has no {missing}, so the kev layout uses plain text for its markers.")
    if beyond := [marker for marker, found in ids.items() if (found or 0) >= base.shape.vocabulary]:
        raise Failed(f"The model has no embedding for {beyond[0]}. Use the base's own tokenizer.json.")
    return f"The kev layout's {len(ids)} markers are single tokens: {', '.join(map(str, ids.values()))}."


def check_chat_template(base: Base) -> str:
    """The `choose` agent uses no template, but one that does not suit the tokenizer shows mixed-up files."""
    if not (source := chat_templates(_need_files(base)).get(DEFAULT)):
        raise Skipped("The base's files have none, so `write` uses a plain one, and `choose` needs none.")
    theirs = _transformers_tokenizer(base)
    turns = [("user", "Where is the stag?"), ("assistant", "To the north."), ("user", "Hunt it.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    text = theirs.apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    if not re.search(".*".join(re.escape(content) for _, content in turns), text, re.DOTALL):
        raise Failed("The chat template loses or reorders messages. Use the one that came with the base.")
    tokenizer, marks = base.tokenizer(), sorted(set(re.findall(r"<\|\w+\|>", text)))
    if unknown := [mark for mark in marks if tokenizer.token_to_id(mark) is None]:
        raise Failed(
            f"The chat template writes {unknown[0]}, which is no token. It belongs to another model."
        )
    return "It keeps every turn." + (f" Its marks are single tokens: {' '.join(marks)}" if marks else "")


def check_chat_tokens(base: Base, world: TextWorld, agent: WriteAgent) -> str:
    """A served model gets its prompt from transformers, which must give the tokens of training."""
    _need_files(base)
    chat = agent.chat
    forged = chat.first_turn([Message("user", " ".join(chat.controls))])
    if set(forged.ids[slice(*forged.spans[0])]) & set(chat.controls.values()):
        raise Failed(
            "Text in a message became a control token. Use the tokenizer.json that came with the base."
        )
    tokenizer = _transformers_tokenizer(base)
    prompt, question = describe_chat(world, agent, base), Message("user", "What do you do first?")
    options = {"chat_template": prompt["chat_template"], **prompt["template_variables"]}
    messages = [*prompt["messages"], question._asdict()]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    ours = [*chat.shared_prefix.ids, *chat.first_turn([question]).ids]
    theirs = tokenizer.encode(text, add_special_tokens=False)
    if ours != theirs:
        plain = [message.content[tagged_length(message.content) :] for message in chat.messages]
        if spelled := [tag for tag in chat.controls if any(tag in text for text in plain)]:
            raise Failed(
                f"The world's shared prefix spells {spelled[0]}. That is plain text in training, but one "
                "token where an export is served. Word the prefix without it."
            )
        if spelled := [tag for tag in chat.controls if tag in json.dumps(chat.tools, ensure_ascii=False)]:
            raise Failed(
                f"A tool's description spells {spelled[0]}. That is plain text in training, but one token "
                "where an export is served. Word the description without it."
            )
        place = next(n for n, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)
        raise Failed(
            f"The first prompt differs from transformers' at token {place}, so an export would be served "
            "another prompt than it learned on. Check the base's chat template and tokenizer."
        )
    return f"The first prompt has transformers' {len(ours):,} tokens, and no text becomes a control token."
