"""The two prompt layouts, as token ids and the places where the pointer head reads."""

from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from tribes_jax.agents.phrases import PhraseTable
from tribes_jax.envs.protocol import Question, Wording

# Kev's markers, and the plain text that stands in for them with a tokenizer that lacks any of them.
MARKERS = {
    "<|fim_prefix|>": "\nState:\n",
    "<|fim_middle|>": "\nQuestion:\n",
    "<|box_start|>": " [",
    "<|box_end|>": "]",
    "<|fim_suffix|>": "\nAnswer:",
}


@dataclass(frozen=True)
class Prompt:
    """A row is one phrase for each fact and then a tail, which asks the questions.

    `shared` has a prefix and one tail for all questions. `kev` has no prefix, and a row for each question.
    """

    prefix: tuple[int, ...]
    rows: PhraseTable  # slots: an opening if there is no prefix, each fact, the tail
    option_counts: tuple[int, ...]  # [questions]
    # [questions, most options]: places in the prefix if there is one, else counted from the row's end
    option_places: np.ndarray
    decision_places: np.ndarray  # [questions], counted from the row's end: -1 is its last token

    @property
    def rows_per_decision(self) -> int:
        return len(self.rows.slots[-1])


def has_markers(tokenizer: Tokenizer) -> bool:
    return all(tokenizer.token_to_id(marker) is not None for marker in MARKERS)


def build_prompt(layout: str, wording: Wording, tokenizer: Tokenizer) -> Prompt:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    native = has_markers(tokenizer)
    state_mark, question_mark, option_start, option_end, decide_mark = (
        [tokenizer.token_to_id(marker)] if native else encode(text) for marker, text in MARKERS.items()
    )
    start = tokenizer.encode("").ids  # a beginning-of-text token, for the bases that expect one
    facts = [[encode(phrase) for phrase in phrases] for phrases in wording.phrases]
    counts = tuple(len(question.options) for question in wording.questions)

    def ask(question: Question, tokens: list[int]) -> list[int]:
        """Append the question to `tokens`, and return where its options end, padded with the last."""
        tokens += question_mark + encode(question.text)
        places = []
        for option in question.options:
            tokens += option_start + encode(option) + option_end
            places.append(len(tokens) - 1)
        return places + places[-1:] * (max(counts) - len(places))

    if layout == "kev":
        tails: list[list[int]] = [[] for _ in wording.questions]
        options = [ask(question, tail) for question, tail in zip(wording.questions, tails, strict=True)]
        tails = [tail + decide_mark for tail in tails]
        from_end = np.array(options) - np.array([[len(tail)] for tail in tails])
        rows = PhraseTable([[start + state_mark], *facts, tails])
        return Prompt((), rows, counts, from_end, np.full(len(tails), -1))

    prefix = start + encode("".join(wording.rules))
    options = [ask(question, prefix) for question in wording.questions]
    cues = [encode(f" {question.name}") for question in wording.questions]
    tail = [token for cue in cues for token in cue]
    decisions = np.cumsum([len(cue) for cue in cues]) - len(tail) - 1
    rows = PhraseTable([*facts, [tail]])
    return Prompt(tuple(prefix + state_mark), rows, counts, np.array(options), decisions)
