"""Small tokenizers with the real chat templates that TRL ships, and transformers as the oracle."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.models.tokenizer_folders import description, token
from tribes_jax.agents.write.template import TODAY
from tribes_jax.envs.text.tool_schemas import tool_schema
from tribes_jax.envs.text_protocol import Message, ToolResult
from tribes_models.base import find_base

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# By the start of a template's name: the BOS token, the EOS token and further special tokens.
TOKENS = {
    "llama": ("<|begin_of_text|>", "<|eot_id|>", ["<|eom_id|>", "<|python_tag|>"]),
    "gemma": ("<bos>", "<eos>", ["<start_of_turn>", "<end_of_turn>"]),
    "mistral": ("<s>", "</s>", []),
    "": (None, "<|im_end|>", ["<|endoftext|>"]),
}
# Qwen's and Llama 3's split joins punctuation with the line breaks after it.
SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEXT = 'Be brief.\n\nWhat is 2 + 3? It is "five".\n\n\nsystem user assistant model {"name": "add"}\n} '


def add(a: int, b: float = 1.0) -> float:
    """Add two numbers.

    Args:
        a: The first.
        b: The "second".
    """


def note(text: str, tags: list[str] | None = None, loud: bool = False, extra: dict | None = None):
    """Write a note.

    Args:
        text: What it says.
        tags: Its tags.
        loud: In capitals.
        extra: Anything else.
    """


TOOLS = (tool_schema(add), tool_schema(note))


@cache
def _bytes():
    own = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(SPLIT), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    own.pre_tokenizer, own.decoder = pre_tokenizers.Sequence([split, as_bytes]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    own.train_from_iterator([TEXT], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return own.to_str()


def source_of(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def family(folder, name, source=None):
    """A base with this template, and transformers' tokenizer for it. Mistral's is a SentencePiece one."""
    source = source or source_of(name)
    bos, eos, more = next(own for start, own in TOKENS.items() if name.startswith(start))
    marks = [] if name == "mistral" else re.findall(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]", source)
    pieces = name.startswith("mistral")
    own = Tokenizer.from_str(json.dumps(description("pieces")) if pieces else _bytes())
    own.add_special_tokens(list(dict.fromkeys(filter(None, [bos, eos, *more, *marks]))))
    stored = json.loads(own.to_str())
    if bos is None:
        first = own.get_vocab_size()
        stored["added_tokens"] += [token(tag, False) | {"id": first + n} for n, tag in enumerate(QWEN_TAGS)]
    kind = "LlamaTokenizer" if pieces else "PreTrainedTokenizerFast"
    files = {
        "tokenizer.json": stored,
        "config.json": {"model_type": "llama", "vocab_size": 512},
        "tokenizer_config.json": {"tokenizer_class": kind, "bos_token": bos, "eos_token": eos},
        "generation_config.json": {
            "eos_token_id": [own.token_to_id(text) for text in more[:1] if bos is None]
        },
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(source)
    return find_base(str(folder), random_weights=True), transformers.AutoTokenizer.from_pretrained(folder)


def oracle(theirs, messages, tools=(), thinking=False, prompt=True, **options):
    """transformers' ids, on the day that training tells a template it is."""
    with patch("transformers.utils.chat_template_utils.datetime", now=lambda: TODAY):
        return theirs.apply_chat_template(
            list(messages),
            tools=list(tools) or None,
            add_generation_prompt=prompt,
            enable_thinking=thinking,
            **{"return_dict": False} | options,
        )


def said(role, content):
    return {"role": role, "content": content}


def calling(*calls, content=""):
    """An assistant's message with these (name, arguments)."""
    made = [
        {"type": "function", "id": f"abcdef{n:03}", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return said("assistant", content) | {"tool_calls": made}


def result(content, name="add", number=0):
    return said("tool", content) | {"name": name, "tool_call_id": f"abcdef{number:03}"}


def as_messages(entries):
    return [
        Message(own["role"], ToolResult(own["content"], own["name"]) if "name" in own else own["content"])
        for own in entries
    ]


def written(chat, theirs, messages, thinking=False):
    """The ids that a model would sample to write the last of these messages as its template does."""
    before = oracle(theirs, messages[:-1], chat.tools, thinking)
    whole = oracle(theirs, messages, chat.tools, thinking, prompt=False)
    if whole[: len(before)] != before:
        return None
    reply = whole[len(before) :]
    return reply[: next(n for n, own in enumerate(reply) if own in chat.stop) + 1]
