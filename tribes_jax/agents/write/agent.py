"""The `write` agent in training: pure functions that give the log-probabilities of sampled episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.agents.banks import Bank, adapter_of
from tribes_jax.agents.settings import AgentSettings, LoraSettings
from tribes_jax.agents.write.chat import Chat, read_chat
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import Message
from tribes_jax.errors import InputError
from tribes_models.base import Base
from tribes_models.decoder import Cache, LanguageModel
from tribes_models.kernels.delta_rule import tree_chunk
from tribes_models.layout import Tree, take_tokens
from tribes_models.lora import Lora
from tribes_models.shape import DELTANET
from tribes_models.vocabulary import NO_TOKEN, Scores, score_among, score_tokens

FEWEST_CHOICES = 16


class Rows(NamedTuple):
    """Transcripts without their shared prefix, padded on the right. Each leads with [rows, length]."""

    tokens: np.ndarray  # int32
    sampled: np.ndarray  # bool: the completion mask
    logprobs: np.ndarray  # float32, the sampler's
    allowed: np.ndarray  # [rows, length, choices] int32: constrained decoding's ids, padded with NO_TOKEN
    kept: np.ndarray | None = None  # int32, as in `Transcript`; None if the agent does not truncate
    # [rows, 3, length] int32: the depths, ends and parents, if each row packs transcripts as a prefix tree.
    tree: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class WriteAgent:
    """It reads only `bank["lora"]`. If the bank is None, the policy is the base model."""

    chat: Chat
    settings: AgentSettings
    lora: LoraSettings

    def adapter(self, bank: Bank | None) -> Lora | None:
        return None if bank is None else adapter_of(bank, self.lora)

    def prefix(self, model: LanguageModel, bank: Bank | None, remat: bool = False) -> Cache | None:
        """The shared prefix's KV cache, which all rows continue. Gradients flow through it."""
        return prefix_cache(model, self.adapter(bank), self.chat.shared_prefix.ids, remat)

    def rows(self, transcripts: Sequence[Transcript], count: int, length: int, choices: int) -> Rows:
        """`count` rows, the spare ones empty. `choices` is at least what `menu_width` gives."""
        blanks = [np.zeros((count, length), kind) for kind in (np.int32, bool, np.float32)]
        kept = np.zeros((count, length), np.int32) if self.settings.truncation else None
        rows = Rows._make([*blanks, np.full((count, length, choices), NO_TOKEN, np.int32), kept, None])
        for row, episode in enumerate(transcripts):
            parts = episode.ids, episode.sampled, episode.logprobs, episode.kept
            for padded, part in zip([*blanks, kept], parts, strict=True):
                if padded is not None and part is not None:
                    padded[row, : len(part) - episode.prefix_length] = part[episode.prefix_length :]
            for place, ids in episode.allowed.items():
                rows.allowed[row, place - episode.prefix_length, : len(ids)] = ids
        return rows

    def menu_width(self, transcripts: Sequence[Transcript]) -> int:
        """The most ids allowed at one position, rounded up to avoid recompiling."""
        widest = max((len(ids) for episode in transcripts for ids in episode.allowed.values()), default=1)
        return padded_choices(widest) if self.settings.menu else 0

    def score(
        self,
        model: LanguageModel,
        bank: Bank | None,
        prefix: Cache | None,
        rows: Rows,
        wanted: jax.Array,
        remat: bool = False,
        entropy_gradient: bool = False,
    ) -> Scores:
        """Each token's log-probability and entropy, [rows, length], in the sampler's distribution.

        That is under its temperature, its menu, and its truncation of the tokens that it sampled. They are
        computed only where `wanted` is True, and are 0 elsewhere. The entropy's gradient costs one more
        product with the output head.
        """
        lora, temperature = self.adapter(bank), self.settings.temperature or 1.0
        tokens = jnp.asarray(rows.tokens)
        # A sequence's first token is the template's. It has no parent, and is never wanted.
        tree, parents = None, jnp.arange(-1, tokens.shape[1] - 1)[None]
        if rows.tree is not None:
            depths, ends, parents = jnp.unstack(jnp.asarray(rows.tree), axis=1)
            chunk = packing_chunk(model, tokens.shape[1])
            tree = Tree.from_parents(depths, ends, parents, model.shape.conv_window, chunk)
        hidden, _ = model.hidden(tokens, lora=lora, cache=prefix, remat=remat, depths=tree)
        before = take_tokens(hidden, parents.clip(0))
        options = temperature, entropy_gradient, jax.tree.map(jnp.asarray, rows.kept)
        if not rows.allowed.shape[-1]:
            return score_tokens(model, lora, before, tokens, wanted, *options)
        allowed, constrained = jnp.asarray(rows.allowed), rows.allowed[..., 0] != NO_TOKEN
        free = score_tokens(model, lora, before, tokens, wanted & ~constrained, *options)
        among = score_among(model, lora, before, tokens, allowed, *options)
        return jax.tree.map(lambda own, other: jnp.where(wanted & constrained, own, other), among, free)


def prefix_cache(
    model: LanguageModel, lora: Lora | None, ids: Sequence[int], remat: bool = False
) -> Cache | None:
    return model.hidden(jnp.array([ids]), lora=lora, keep_cache=True, remat=remat)[1] if ids else None


def packing_chunk(model: LanguageModel, length: int) -> int:
    """`Tree.chunk` for packed rows of this length, which it divides. Attention alone needs none."""
    return tree_chunk(model.kernels, length) if DELTANET in model.shape.layer_types else 0


def padded_choices(count: int) -> int:
    return max(FEWEST_CHOICES, 1 << (count - 1).bit_length())


def build_agent(
    base: Base,
    shared_prefix: Sequence[Message],
    settings: AgentSettings,
    lora: LoraSettings,
    tools: Sequence[Mapping[str, Any]] = (),
) -> WriteAgent:
    """Checks the template, the tokenizer and the token limits. Reads no weights."""
    cap, context = settings.max_episode_tokens, base.shape.context
    if cap > context:
        raise InputError(
            f"--agent.max-episode-tokens is {cap:,}, but {base.name} has a context of {context:,}. "
            "Lower it, or use another base."
        )
    chat = read_chat(base, shared_prefix, settings.thinking, tools)
    if len(chat.shared_prefix.ids) + 2 > cap:
        raise InputError(
            f"The world's shared prefix takes {len(chat.shared_prefix.ids):,} tokens, which leaves no room "
            f"under --agent.max-episode-tokens ({cap:,}). Raise it."
        )
    return WriteAgent(chat, settings, lora)
