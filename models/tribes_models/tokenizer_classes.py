"""transformers' tokenizer classes. Each keeps a folder's vocabulary and merges, and sets all other steps."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tribes_models.errors import ModelError
from tribes_models.families import families
from tribes_models.json_files import Json

AS_STORED = "TokenizersBackend"  # the one class that takes tokenizer.json as it is
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's mark for a space

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_NFC = {"type": "NFC"}
_END = "<|endoftext|>"
# These use tokenizer.json as it is too. The last is in the first conversions of Llama, and is no class.
_OTHER_NAMES = ("PreTrainedTokenizer", "PythonBackend", "BloomTokenizer", "LLaMATokenizer")


class TokenizerClass(NamedTuple):
    defaults: Mapping[str, Any]  # for tokenizer_config.json
    # tokenizer_config.json -> the parts of a tokenizer.json. Its `model` has options only, no vocabulary.
    parts: Callable[[Json], Json] | None


def _byte_level(settings: Json, normalizer: Json | None = None) -> Json:
    split = _BYTES | {"add_prefix_space": bool(settings.get("add_prefix_space"))}
    return {"normalizer": normalizer, "pre_tokenizer": split, "decoder": _BYTES, "model": {}}


def _qwen(settings: Json, letters: str) -> Json:
    word = f"[{letters}]" if letters.count("{") > 1 else letters
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|\p{{N}}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    parts = _byte_level(settings, _NFC)
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        parts["pre_tokenizer"] | {"use_regex": False},
    ]
    return parts | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _llama(settings: Json) -> Json:
    prefixed = settings.get("add_prefix_space") is not False
    scheme = "never" if not prefixed else "always" if settings.get("legacy") else "first"
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed,
    ]
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    return {
        "normalizer": None,
        "pre_tokenizer": metaspace,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"fuse_unk": True, "byte_fallback": True},
    }


def _code_llama(settings: Json) -> Json:
    parts = _llama(settings | {"legacy": False}) | {"decoder": _llama({})["decoder"]}
    return parts | {"model": parts["model"] | {"unk_token": text_of(settings["unk_token"] or "<unk>")}}


def _gemma(settings: Json) -> Json:
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    parts = _llama({"add_prefix_space": False})
    return parts | {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
        "pre_tokenizer": split,
        "model": parts["model"] | {"unk_token": text_of(settings["unk_token"] or "<unk>")},
    }


_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END)
_GPT_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END)
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING = {
    f"{name}_token": f"{SPACE}<{name[:3].upper()}>" for name in ("prefix", "middle", "suffix", "eot")
}
CLASSES = {
    AS_STORED: TokenizerClass({}, None),
    "Qwen2Tokenizer": TokenizerClass(_QWEN_TOKENS, lambda settings: _qwen(settings, r"\p{L}")),
    "Qwen3_5Tokenizer": TokenizerClass(_QWEN_TOKENS, lambda settings: _qwen(settings, r"\p{L}\p{M}")),
    "GPT2Tokenizer": TokenizerClass(_GPT_TOKENS, _byte_level),
    "GPTNeoXTokenizer": TokenizerClass(
        _GPT_TOKENS | {"pad_token": "<|padding|>"}, lambda settings: _byte_level(settings, _NFC)
    ),
    "GemmaTokenizer": TokenizerClass(_GEMMA_TOKENS, _gemma),
    "LlamaTokenizer": TokenizerClass(_LLAMA_TOKENS, _llama),
    "CodeLlamaTokenizer": TokenizerClass(
        _LLAMA_TOKENS | _INFILLING | {"fill_token": "<FILL_ME>"}, _code_llama
    ),
}


def class_name(config: Json, settings: Json, byte_level: bool) -> str:
    """AutoTokenizer's choice. `settings` is tokenizer_config.json, and `byte_level` describes its steps."""
    family = families().get(config.get("model_type", ""))
    forced = family and config["model_type"] in family.tokenizer_forced_for
    stated = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if not stated or (forced and not settings.get("auto_map")):
        return (family and family.tokenizer_class) or AS_STORED
    name = stated.removesuffix("Fast")
    if name in _OTHER_NAMES or (name == "LlamaTokenizer" and byte_level):
        return AS_STORED
    if name not in CLASSES:
        raise ModelError(
            f"its tokenizer_class is {stated}, whose code may tokenize differently from tokenizer.json. "
            f"If that file is right, set tokenizer_class to {AS_STORED} in tokenizer_config.json: "
            "transformers then follows it too."
        )
    return name


def text_of(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]
