"""The `choose` agent: a pointer head scores the options of each question."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.agents.banks import Bank, adapter_of, init_bank
from tribes_jax.agents.choose.prompts import Prompt
from tribes_jax.agents.choose.tiles import Tiles, TileSize, pack
from tribes_jax.agents.pointer import option_readouts, pointer_logits, row_logits
from tribes_jax.agents.settings import LoraSettings
from tribes_models.decoder import Cache, LanguageModel
from tribes_models.shape import Shape

NO_SUCH_OPTION = -1e30  # finite, so that probability x log-probability is 0 there and not NaN
LENGTH_STEP = 0.86  # the ratio of one length bucket to the next longer
LONGEST_TILE = 256  # tokens in a packed sequence; attention within it is quadratic
SORT_WORDS = 2  # uint32 keys to sort by


class Prefix(NamedTuple):
    """The shared prefix under one bank. It is computed once for all of that team's units."""

    cache: Cache
    readouts: Any  # `option_readouts`, [questions, most options, ...]; None with a menu


@dataclass(frozen=True, eq=False)
class ChooseAgent:
    """Pure functions of a model and one bank. Sampling and training compute the same probabilities."""

    prompt: Prompt
    lora: LoraSettings
    temperature: float
    row_lengths: int = 1
    packed: bool = False  # microbatches are packed sequences (`Tiles`), not padded rows
    remat: bool = False

    @property
    def tokens_per_decision(self) -> int:
        """The most tokens that the model computes for one decision, padding included."""
        return self.prompt.rows_per_decision * self.prompt.rows.longest_row

    @property
    def longest_tree(self) -> int:
        """The most tokens of one packed decision, whose rows share all but their tails."""
        *facts, tails = self.prompt.rows.slots
        return sum(max(map(len, slot)) for slot in facts) + sum(map(len, tails))

    @property
    def shortest_tree(self) -> int:
        *facts, tails = self.prompt.rows.slots
        return sum(min(map(len, slot)) for slot in facts) + sum(map(len, tails))

    @property
    def padded_lengths(self) -> list[int]:
        """The length buckets, in ascending order."""
        longest = self.prompt.rows.longest_row
        return sorted({math.ceil(longest * LENGTH_STEP**n) for n in range(self.row_lengths)})

    def init_bank(self, key: jax.Array, shape: Shape) -> Bank:
        return init_bank(key, shape, self.lora)

    def length_classes(self, facts: jax.Array) -> jax.Array:
        """[..., facts] -> [...]: the first of `padded_lengths` that each decision's rows fit in."""
        if len(self.padded_lengths) == 1:
            return jnp.zeros(facts.shape[:-1], jnp.int32)
        choices = self._row_choices(facts.reshape(-1, facts.shape[-1]))
        longest = self.prompt.rows.lengths(choices).reshape(*facts.shape[:-1], -1).max(axis=-1)
        return (longest[..., None] > np.array(self.padded_lengths)).sum(axis=-1)

    def sort_keys(self, facts: jax.Array) -> list[jax.Array]:
        """[..., facts] -> keys [...] uint32. Sorting by them makes rows with a common prefix adjacent."""
        slots = self.prompt.rows.slots[0 if self.prompt.prefix else 1 : -1]
        keys: list[jax.Array] = []
        room = 0
        for column, slot in zip(jnp.unstack(facts.astype(jnp.uint32), axis=-1), slots, strict=True):
            if len(slot) <= room:
                keys[-1], room = keys[-1] * len(slot) + column, room // len(slot)
            elif len(keys) < SORT_WORDS:
                keys, room = [*keys, column], 2**32 // len(slot)
            else:
                break
        return keys

    def pack(self, facts: jax.Array, banks: jax.Array, size: TileSize) -> Tiles:
        """Pack as many of [decisions, facts] as fit, in order."""
        rows, choices = self.prompt.rows, self._row_choices(facts)
        parts = jax.lax.optimization_barrier(
            (rows.assemble(choices), rows.lengths(choices), self._places(choices))
        )
        tokens, lengths, places = (part.reshape(len(facts), -1, *part.shape[1:]) for part in parts)
        return pack(tokens, lengths, places, banks, size)

    def prefix(self, model: LanguageModel, bank: Bank) -> Prefix | None:
        prompt = self.prompt
        if not prompt.prefix:
            return None
        read_at = jnp.zeros((1, 1), int) if prompt.menu else jnp.asarray(prompt.option_places.reshape(1, -1))
        tokens, lora = jnp.array([prompt.prefix]), adapter_of(bank, self.lora)
        options, cache = model.hidden(tokens, lora=lora, read_at=read_at, keep_cache=True, remat=self.remat)
        assert cache is not None
        if prompt.menu:
            return Prefix(cache, None)
        return Prefix(cache, option_readouts(bank["head"], options.reshape(*prompt.option_places.shape, -1)))

    def log_probabilities(
        self,
        model: LanguageModel,
        bank: Bank,
        prefix: Prefix | None,
        facts: jax.Array,
        length: int | None = None,
    ) -> jax.Array:
        """[decisions, facts] -> [decisions, questions, most options]"""
        return self._read_out(bank, prefix, facts, self._row_states(model, bank, prefix, facts, length))

    def decision_states(
        self, model: LanguageModel, bank: Bank, prefix: Prefix | None, facts: jax.Array
    ) -> jax.Array:
        """[decisions, facts] -> [decisions, questions, hidden]: the inputs of the head's query map."""
        hidden = self._row_states(model, bank, prefix, facts, None)
        own_options = prefix is None or self.prompt.menu
        return (hidden[:, -1] if own_options else hidden).reshape(len(facts), -1, hidden.shape[-1])

    def _row_states(
        self, model: LanguageModel, bank: Bank, prefix: Prefix | None, facts: jax.Array, length: int | None
    ) -> jax.Array:
        """[rows, reads, hidden]: the hidden states at `_places`."""
        choices = self._row_choices(facts)
        # Without the barrier, XLA fuses the assembly of the rows into each consumer, and recompiles it.
        rows = self.prompt.rows.assemble(choices, length), self._places(choices)
        return self._hidden(model, bank, prefix, *jax.lax.optimization_barrier(rows))

    def _hidden(
        self, model: LanguageModel, bank: Bank, prefix: Prefix | None, tokens: Any, read_at: Any, **more: Any
    ) -> jax.Array:
        lora, cache = adapter_of(bank, self.lora), None if prefix is None else prefix.cache
        return model.hidden(tokens, lora=lora, cache=cache, read_at=read_at, remat=self.remat, **more)[0]

    def packed_log_probabilities(
        self, model: LanguageModel, bank: Bank, prefix: Prefix | None, tiles: Tiles, facts: jax.Array
    ) -> jax.Array:
        """`facts` [tiles, decisions, facts] -> [tiles x decisions, questions, most options]"""
        read_at = tiles.read_at.reshape(len(facts), -1)
        hidden = self._hidden(model, bank, prefix, tiles.tokens, read_at, depths=tiles.depths)
        hidden = hidden.reshape(-1, tiles.read_at.shape[-1], hidden.shape[-1])
        return self._read_out(bank, prefix, facts.reshape(-1, facts.shape[-1]), hidden)

    def _read_out(self, bank: Bank, prefix: Prefix | None, facts: jax.Array, hidden: jax.Array) -> jax.Array:
        """Log-probabilities, from the hidden states [rows, reads, hidden] at `_places`."""
        prompt = self.prompt
        if prefix is None or prompt.menu:
            hidden = hidden.reshape(len(facts), len(prompt.option_counts), *hidden.shape[1:])
            logits = row_logits(bank["head"], hidden[:, :, :-1], hidden[:, :, -1])
        else:
            logits = pointer_logits(prefix.readouts, hidden)
        return jax.nn.log_softmax(jnp.where(self.on_offer(facts), logits / self.temperature, NO_SUCH_OPTION))

    def on_offer(self, facts: jax.Array) -> Any:
        """The action mask: [decisions, facts] -> bool, broadcastable to [decisions, questions, options]"""
        if self.prompt.menu:
            return facts[:, None, np.array(self.prompt.menu)] != 0
        counts = np.array(self.prompt.option_counts)
        return np.arange(counts.max()) < counts[:, None]

    def sample(self, log_probabilities: jax.Array, uniforms: jax.Array) -> jax.Array:
        """One option for each of [decisions, questions], by inverse-CDF sampling at `uniforms`."""
        cumulative = jnp.cumsum(jnp.exp(log_probabilities), axis=-1)
        passed = (cumulative <= uniforms[..., None] * cumulative[..., -1:]).sum(axis=-1)
        on_offer = log_probabilities > NO_SUCH_OPTION / 2
        return jnp.minimum(passed, (on_offer * jnp.arange(on_offer.shape[-1])).max(axis=-1))

    def sample_by_noise(self, log_probabilities: jax.Array, gumbels: jax.Array) -> jax.Array:
        """Gumbel-max sampling. Units that share `gumbels` make correlated choices."""
        return jnp.argmax(log_probabilities + gumbels, axis=-1)

    def token_counts(self, facts: jax.Array) -> jax.Array:
        """[decisions, facts] -> [decisions] real tokens, the prefix left out."""
        return self.prompt.rows.lengths(self._row_choices(facts)).reshape(len(facts), -1).sum(axis=1)

    def _places(self, choices: jax.Array) -> jax.Array:
        """[rows, slots] -> [rows, reads]: the positions of any options in the row, then of its decisions."""
        prompt = self.prompt
        ends = jnp.cumsum(prompt.rows.phrase_lengths(choices), axis=1)
        if prompt.menu:
            slots = np.array(prompt.menu) + (0 if prompt.prefix else 1)
            return jnp.maximum(ends[:, [*slots, -1]] - 1, 0)
        if prompt.prefix:
            return ends[:, -1:] + prompt.decision_places
        places = np.column_stack([prompt.option_places, prompt.decision_places])
        return ends[:, -1:] + np.tile(places, (len(choices) // len(places), 1))

    def _row_choices(self, facts: jax.Array) -> jax.Array:
        """[decisions, facts] -> [decisions x rows_per_decision, slots]"""
        rows = self.prompt.rows_per_decision
        tails = jnp.tile(jnp.arange(rows), len(facts))
        start = [] if self.prompt.prefix else [jnp.zeros_like(tails)]
        return jnp.column_stack([*start, jnp.repeat(facts.astype(jnp.int32), rows, axis=0), tails])


def chosen_log_probabilities(log_probabilities: jax.Array, actions: jax.Array) -> jax.Array:
    """[decisions, questions, options] -> [decisions, questions]"""
    chosen = actions[..., None] == jnp.arange(log_probabilities.shape[-1])
    return jnp.where(chosen, log_probabilities, 0).sum(axis=-1)
