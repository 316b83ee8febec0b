"""The ways in which a tokenizer gets saved, each as a small folder."""

import copy
import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tribes_models.tokenizer_classes import SPACE

TEXTS = [
    "Go to the red ball, then go left.",
    " It's 1234 steps   5\n\n6 more!! YOU'LL see",
    "cafe\u0301 caf\u00e9 \u0928\u092e\u0938\u094d\u0924\u0947 \U0001f642\r\n",
    "system user assistant </s> <s>",
]
END, START, STOP = "<|endoftext|>", "<|im_start|>", "<|im_end|>"


@cache
def _trained(kind):
    """Each splits text in a way that none of transformers' classes does, so that the choice shows."""
    if kind == "bytes":
        own = Tokenizer(models.BPE())
        own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        own.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=350, initial_alphabet=alphabet, show_progress=False)
        own.train_from_iterator(TEXTS[:3], trainer)
        own.add_special_tokens([END, START, STOP])
        return own.to_str()
    merges = [
        (SPACE, "g"),
        (SPACE + "g", "o"),
        ("g", "o"),
        (SPACE, SPACE),
        ("s", ">"),
        ("<", "/"),
        ("</", "s>"),
    ]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), SPACE, *map(chr, range(33, 127))]
    pieces = list(dict.fromkeys([*pieces, *map("".join, merges)]))
    if kind == "unigram":
        own = Tokenizer(models.Unigram([(piece, -1.0 * (n > 2)) for n, piece in enumerate(pieces)], 0, True))
    else:
        vocabulary = {piece: n for n, piece in enumerate(pieces)}
        own = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    own.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    own.decoder = decoders.Sequence(steps)
    own.add_special_tokens(pieces[:3])
    own.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return own.to_str()


def description(kind):
    return json.loads(_trained(kind))


SIZE = len(description("bytes")["model"]["vocab"])


def token(text, special=True, **flags):
    unset = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": text, "special": special, **unset, **flags}


def listed(*tokens, first=SIZE):
    return {"added_tokens_decoder": {str(first + n): own for n, own in enumerate(tokens)}}


def write(folder, model_type, kind, name, settings=None, *, stored=None, files=None, config=None):
    """`stored` changes tokenizer.json, and False replaces it with vocab.json and merges.txt."""
    own = description(kind)
    contents = {
        "config.json": {"model_type": model_type, "vocab_size": 512} | (config or {}),
        "tokenizer_config.json": ({"tokenizer_class": name} if name else {}) | (settings or {}),
    }
    if model_type in ("qwen3_5", "qwen3_5_moe", "gemma3"):
        contents["config.json"] = {"model_type": model_type, "text_config": {"vocab_size": 512}}
    if stored is False:
        merges = "".join(f"{left} {right}\n" for left, right in own["model"]["merges"])
        contents |= {"vocab.json": own["model"]["vocab"], "merges.txt": "#version: 0.2\n" + merges}
    else:
        contents["tokenizer.json"] = own | (stored or {})
    for file, content in copy.deepcopy(contents | (files or {})).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def way(*arguments, **options):
    return lambda folder: write(folder, *arguments, **options)


CHAT = [token(text) for text in (END, START, STOP)]
TAGS = [token(text, special=False) for text in ("<think>", "</think>")]
CUT = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
PADDED = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_to_multiple_of": None}
PADDED |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
OLD_MERGES = description("bytes")["model"]
OLD_MERGES["merges"] = [" ".join(pair) for pair in OLD_MERGES["merges"]]
NUMBERED = {END: SIZE, START: SIZE + 1, STOP: SIZE + 2, "red ball": SIZE + 3}
# Llama 3 splits by a pattern first, takes a word of the vocabulary whole, and puts a token in front.
_SPLIT = {
    "type": "Split",
    "pattern": {"Regex": r"\p{N}{1,3}| ?\p{L}+"},
    "behavior": "Isolated",
    "invert": False,
}
_BYTES = description("bytes")["pre_tokenizer"]
_FIRST = json.loads(json.dumps(description("pieces")["post_processor"]).replace("<s>", START))
_FIRST["special_tokens"][START]["ids"] = [SIZE + 1]
LLAMA3 = {
    "model": description("bytes")["model"] | {"ignore_merges": True},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_SPLIT, _BYTES]},
    "post_processor": {"type": "Sequence", "processors": [_BYTES, _FIRST]},
}
_FIRST_WORD = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
PIECES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
GEMMA = PIECES | {"pad_token": "<pad>", "extra_special_tokens": {"image_token": "<image_soft_token>"}}
GEMMA |= listed(token("\n\n", special=False), first=len(description("pieces")["model"]["vocab"]))

WAYS = {
    "Qwen2.5": way("qwen2", "bytes", "Qwen2Tokenizer", listed(*CHAT, *TAGS) | {"bos_token": None}),
    "Llama's class for Qwen2": way("qwen2", "bytes", "LlamaTokenizerFast", {"eos_token": STOP}),
    "Qwen2's class for Qwen3.5-MoE": way("qwen3_5_moe", "bytes", "Qwen2Tokenizer"),
    "Qwen2's class for Qwen3.5-MoE's text": way("qwen3_5_moe_text", "bytes", "Qwen2Tokenizer"),
    "Llama 3": way("llama", "bytes", "PreTrainedTokenizerFast", {"eos_token": STOP}, stored=LLAMA3),
    "Mistral, with a prepended space": way("mistral", "pieces", "LlamaTokenizer", PIECES),
    "Mistral, with Metaspace": way(
        "mistral",
        "pieces",
        "LlamaTokenizer",
        PIECES,
        stored={"normalizer": None, "pre_tokenizer": _FIRST_WORD},
    ),
    "Mistral, on bytes": way(
        "mistral", "bytes", "PreTrainedTokenizerFast", {"eos_token": STOP}, stored=LLAMA3
    ),
    "Gemma's class": way("gemma3", "pieces", "GemmaTokenizer", GEMMA),
    "no class, Gemma": way("gemma3_text", "pieces", None),
    "as stored": way("llama", "bytes", "PreTrainedTokenizerFast", {"eos_token": STOP}),
    "as stored, for a Qwen": way("qwen3", "bytes", "TokenizersBackend", {"eos_token": STOP}),
    "no class, Llama": way("llama", "bytes", None, {"eos_token": STOP}),
    "no class, Qwen3": way("qwen3_moe", "bytes", None),
    "no class, Qwen3.5": way("qwen3_5_text", "bytes", None),
    "the class in config.json": way("llama", "bytes", None, config={"tokenizer_class": "Qwen2TokenizerFast"}),
    "Qwen2's class": way("qwen3", "bytes", "Qwen2Tokenizer", {"bos_token": None, "unk_token": None}),
    "Qwen2's class for Qwen3.5": way("qwen3_5", "bytes", "Qwen2Tokenizer"),
    "any class for Qwen3.5": way("qwen3_5", "bytes", "TokenizersBackend"),
    "Qwen2's class for Qwen3.5's text": way("qwen3_5_text", "bytes", "Qwen2Tokenizer"),
    "GPT-2's class": way("llama", "bytes", "GPT2Tokenizer"),
    "GPT-2's class with a space": way("llama", "bytes", "GPT2TokenizerFast", {"add_prefix_space": True}),
    "GPT-NeoX's class": way("llama", "bytes", "GPTNeoXTokenizer"),
    "Llama's class on bytes": way("qwen3", "bytes", "LlamaTokenizerFast", {"eos_token": STOP}),
    "Llama's class": way("llama", "pieces", "LlamaTokenizer", {"add_bos_token": False}),
    "Llama's legacy class": way("llama", "pieces", "LlamaTokenizer", {"legacy": True}),
    "Llama's class without a space": way("llama", "pieces", "LlamaTokenizer", {"add_prefix_space": False}),
    "Llama's misspelt class": way("llama", "pieces", "LLaMATokenizer", {"eos_token": "</s>"}),
    "Code Llama's class": way("llama", "pieces", "CodeLlamaTokenizer", stored={"post_processor": None}),
    "SentencePiece as stored": way("llama", "pieces", "PreTrainedTokenizerFast", {"eos_token": "</s>"}),
    "Unigram as stored": way("llama", "unigram", "PreTrainedTokenizerFast", {"eos_token": "</s>"}),
    "tokens that take spaces": way(
        "llama",
        "pieces",
        "LlamaTokenizer",
        {"legacy": True}
        | listed(token("<unk>"), token("<s>", lstrip=True), token("</s>", rstrip=True), first=0),
    ),
    "merges as strings": way("qwen3", "bytes", "Qwen2Tokenizer", stored={"model": OLD_MERGES}),
    "cut and padded": way(
        "llama", "bytes", None, {"eos_token": STOP}, stored={"truncation": CUT, "padding": PADDED}
    ),
    "tags only in the settings": way("qwen3", "bytes", "Qwen2Tokenizer", listed(*CHAT, *TAGS)),
    "tags only in the settings, as stored": way(
        "llama", "bytes", None, listed(*CHAT, *TAGS) | {"eos_token": STOP}
    ),
    "fewer tokens in the settings": way("qwen3", "bytes", "Qwen2Tokenizer", listed(CHAT[0])),
    "flags that Qwen2's class resets": way(
        "qwen3",
        "bytes",
        "Qwen2Tokenizer",
        listed(token(END, rstrip=True), token(START, lstrip=True), CHAT[2]),
    ),
    "tokens that only have a name": way(
        "qwen3",
        "bytes",
        "Qwen2Tokenizer",
        {"pad_token": "<pad>", "image_token": "<image>", "additional_special_tokens": ["<a>", START]}
        | {"bos_token": {"__type": "AddedToken"} | token("<b>")},
    ),
    "further tokens by name": way(
        "qwen3", "bytes", None, {"extra_special_tokens": {"audio_token": "<audio>"}}
    ),
    "both lists of further tokens": way(
        "qwen3",
        "bytes",
        None,
        {"extra_special_tokens": {"a_token": "<a>"}, "additional_special_tokens": ["<b>"]},
    ),
    "a letter as padding": way("llama", "bytes", "GPT2Tokenizer", {"pad_token": "!"}),
    "special_tokens_map.json": way(
        "qwen3",
        "bytes",
        None,
        {"eos_token": END},
        files={"special_tokens_map.json": {"eos_token": token(STOP), "additional_special_tokens": ["<a>"]}},
    ),
    "an outdated special_tokens_map.json": way(
        "qwen3", "bytes", None, listed(*CHAT), files={"special_tokens_map.json": {"eos_token": STOP}}
    ),
    "added_tokens.json": way("qwen3", "bytes", None, files={"added_tokens.json": NUMBERED}),
    "vocab.json and merges.txt": way("qwen3", "bytes", "Qwen2Tokenizer", listed(*CHAT, *TAGS), stored=False),
    "vocab.json with added_tokens.json": way(
        "llama",
        "bytes",
        "GPT2Tokenizer",
        {"add_bos_token": True, "additional_special_tokens": [START, STOP]},
        stored=False,
        files={"added_tokens.json": NUMBERED},
    ),
}
