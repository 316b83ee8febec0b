"""The tokenizer gives the same under every release of the library. It needs no torch."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tribes_jax
from tribes_models.base import find_base

TINY = find_base("tiny").tokenizer()
TEXTS = st.text("red ball, North\n é☃𝄞", max_size=12)


@pytest.mark.parametrize(("revision", "checksum"), [("v1", 2266361213), ("v2", 2206897639)])
def test_the_ids_that_stored_runs_learned_on_stay_the_same(revision, checksum):
    tokenizer, wording = find_base("tiny", revision).tokenizer(), tribes_jax.make("tribes").wording()
    texts = [*wording.rules, *(phrase for own in wording.phrases for phrase in own), "<|fim_prefix|> é☃"]
    assert (
        zlib.crc32(np.array([n for text in texts for n in tokenizer.encode(text)], "<i4").tobytes())
        == checksum
    )


def test_a_special_token_in_a_text_stays_text():
    ids = TINY.encode("a<|fim_prefix|>")
    assert TINY.token_to_id("<|fim_prefix|>") not in ids and TINY.decode(ids) == "a<|fim_prefix|>"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(TEXTS, TEXTS, TEXTS)
def test_a_span_covers_its_text_and_is_the_same_with_or_without_the_librarys_offsets(before, body, after):
    text, part = before + body + after, (len(before), len(before + body))
    ids, [(first, stop)] = TINY.locate(text, [part])
    assert body in TINY.decode(ids[first:stop]) and (stop > first) == bool(body)
    assert (first, stop) == TINY._locate_by_decoding(text, ids, part)
