"""A base's tokenizer, read without importing transformers, which would import torch."""

import json
from pathlib import Path

from tokenizers import Tokenizer

from tribes_models.errors import ModelError
from tribes_models.hub import EMBEDDED_FOLDER
from tribes_models.shape import read_json


def read_tokenizer(folder: Path) -> Tokenizer:
    return _tokenizer(read_json(folder / "tokenizer.json"), folder)


def stand_in_tokenizer() -> Tokenizer:
    """For a shape whose own tokenizer is not at hand.

    It is the embedded one without its whole-phrase tokens. That leaves a token for each word, digit and
    mark, so rows are about as long as a pretrained tokenizer makes them, and timings carry over.
    """
    description = read_json(EMBEDDED_FOLDER / "tokenizer.json")
    description["added_tokens"] = [token for token in description["added_tokens"] if token["special"]]
    return _tokenizer(description, EMBEDDED_FOLDER)


def _tokenizer(description: dict, folder: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"Cannot read {folder / 'tokenizer.json'}: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # text stays text: a special token comes only from its id
    return tokenizer
