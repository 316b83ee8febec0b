"""The sampler's compiled prefill and decoding programs. Inputs and results lead with [data devices]."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tribes_jax.agents.write.agent import WriteAgent, prefix_cache
from tribes_models import slot_cache
from tribes_models.decoder import Cache, LanguageModel
from tribes_models.deltanet import DeltaNetCache
from tribes_models.kernels.choice import compiler_options
from tribes_models.kernels.paged import SharedPages
from tribes_models.loops import max_over_shards, shard_over_data
from tribes_models.lora import Lora, join_adapters
from tribes_models.parameters import MODEL_AXIS
from tribes_models.slot_cache import Feed, SlotCache
from tribes_models.truncation import NOT_ALLOWED, count_kept, truncate
from tribes_models.vocabulary import NO_TOKEN, all_logits, head_terms, logits_among

DRAW_BLOCK = 256


class SamplerParams(NamedTuple):
    model: LanguageModel
    lora: Lora | None  # all adapters, concatenated along the rank
    prefix: Cache | None  # a row for each adapter


class Pick(NamedTuple):
    """The inputs for sampling one token in each slot, after its prefill."""

    adapter_ids: Any  # [slots]
    uniforms: Any  # [slots, 2]
    allowed: Any  # [slots, choices], or None for the whole vocabulary
    temperature: Any


class Decode(NamedTuple):
    """The inputs of the autoregressive decoding loop."""

    rows: Feed
    room: Any  # [rows] the most tokens to sample
    uniforms: Any  # [rows, steps, 2]
    leave_at: Any  # the loop ends once no more rows than this are still generating
    temperature: Any
    shared_pages: SharedPages | None = None


class Drawn(NamedTuple):
    """Sampled tokens: [slots] from a pick, and [rows, steps] from the decoding loop."""

    tokens: Any
    logprobs: Any
    kept: Any  # how many ids truncation left, or 0 when greedy; None without truncation


class Programs:
    """`feed`, `copy`, `pick` and `decode` take (weights, cache, inputs) and give (cache, results)."""

    def __init__(self, agent: WriteAgent, model: LanguageModel, mesh: Mesh, slots: int) -> None:
        self.mesh, self._data_axis = mesh, mesh.axis_names[0]
        self.shards = mesh.shape[self._data_axis]
        ids, shape = agent.chat.shared_prefix.ids, model.shape
        specs = slot_cache.cache_partition(shape, self._data_axis, mesh.shape[MODEL_AXIS])
        self._by_slot = slot_cache.cache_partition(shape, self._data_axis, 1)
        self.whole = NamedSharding(mesh, PartitionSpec())
        self.cache_sharding = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        self._options = compiler_options(mesh, model)
        size = model.dtype, self.shards * slots, agent.settings.max_episode_tokens - len(ids)
        self.page_size = slot_cache.page_size(size[-1], model.kernels)
        self.empty = jax.jit(
            partial(slot_cache.empty_cache, shape, *size, model.kernels), out_shardings=self.cache_sharding
        )
        self.prefix = jax.jit(
            lambda model, lora: prefix_cache(model, lora, ids), compiler_options=self._options
        )
        self.join = jax.jit(_join)
        self.feed = self._compile(_feed, static_argnames="width")
        self.copy = self._compile(lambda _, cache, copies: (slot_cache.copy_slots(cache, *copies), ()))
        truncation = agent.settings.truncation
        self.pick = self._compile(partial(_pick, truncation))
        self.decode = self._compile(partial(_decode, truncation, np.array(sorted(agent.chat.stop))))

    def _compile(self, function: Callable, **options: Any) -> Any:
        def program(weights: SamplerParams, cache: SlotCache, inputs: Any, width: int | None = None) -> Any:
            def on_own_slots(weights: SamplerParams, cache: SlotCache, inputs: Any) -> Any:
                own = jax.tree.map(lambda leaf: leaf[0], inputs)
                cache, results = function(weights, cache, own, *([width] if width else []))
                return cache, jax.tree.map(lambda leaf: leaf[None], results)

            by_shard = PartitionSpec(self._data_axis)
            specs = (PartitionSpec(), self._by_slot, by_shard), (self._by_slot, by_shard)
            return shard_over_data(on_own_slots, self.mesh, *specs)(weights, cache, inputs)

        # The results are replicated, since every process steps all the episodes.
        options["compiler_options"] = self._options
        return jax.jit(program, donate_argnums=1, out_shardings=(self.cache_sharding, self.whole), **options)


def _join(adapters: list[Lora | None], prefixes: list[Cache | None]) -> tuple[Lora | None, Cache | None]:
    def is_state(node: Any) -> bool:
        return isinstance(node, DeltaNetCache)

    def rows(*parts: Any) -> Any:
        if is_state(parts[0]):  # its recurrent state has the heads first
            states, histories = zip(*parts, strict=True)
            return DeltaNetCache(jnp.concatenate(states, axis=2), jax.tree.map(rows, *histories))
        return jnp.concatenate(parts, axis=1)

    return join_adapters(adapters), jax.tree.map(rows, *prefixes, is_leaf=is_state)


def _feed(weights: SamplerParams, cache: SlotCache, rows: Feed, width: int) -> tuple[SlotCache, tuple]:
    return slot_cache.feed(*weights, cache, rows, width), ()


def _pick(
    truncation: Mapping, weights: SamplerParams, cache: SlotCache, pick: Pick
) -> tuple[SlotCache, Drawn]:
    return cache, _sample(truncation, weights, cache.last, pick)


def _decode(
    truncation: Mapping, stop: np.ndarray, weights: SamplerParams, cache: SlotCache, job: Decode
) -> tuple[SlotCache, tuple]:
    count, steps, _ = job.uniforms.shape

    def goes_on(state: tuple) -> jax.Array:
        step, _, rows, *_ = state
        return max_over_shards(((step < steps) & (rows.counts.sum() > job.leave_at)).astype(jnp.int32)) > 0

    def write_one(state: tuple) -> tuple:
        step, cache, rows, (tokens, logprobs, kept) = state
        cache = slot_cache.feed(*weights, cache, rows, None, job.shared_pages)
        pick = Pick(rows.adapter_ids, job.uniforms[:, step], None, job.temperature)
        token, logprob, own_kept = _sample(truncation, weights, cache.last[rows.slots], pick)
        live = rows.counts > 0
        tokens = tokens.at[:, step].set(jnp.where(live, token, NO_TOKEN))
        live &= (token[:, None] != stop).all(axis=1) & (step + 1 < job.room)
        rows = rows._replace(tokens=token[:, None], counts=live.astype(jnp.int32), starts=rows.starts + 1)
        kept = kept.at[:, step].set(own_kept) if truncation else None
        return step + 1, cache, rows, Drawn(tokens, logprobs.at[:, step].set(logprob), kept)

    kept = jnp.zeros((count, steps), jnp.int32) if truncation else None
    blank = Drawn(jnp.full((count, steps), NO_TOKEN, jnp.int32), jnp.zeros((count, steps)), kept)
    with jax.named_scope("decoding_steps"):
        taken, cache, _, drawn = jax.lax.while_loop(goes_on, write_one, (0, cache, job.rows, blank))
    return cache, (drawn, taken)


def _sample(truncation: Mapping, weights: SamplerParams, hidden: jax.Array, pick: Pick) -> Drawn:
    """At temperature 0 it takes the argmax, with its log-probability at temperature 1 and untruncated."""
    lora = None if weights.lora is None else weights.lora.for_tokens(pick.adapter_ids)
    terms = head_terms(weights.model, lora, hidden)
    kernels = weights.model.kernels
    logits = all_logits(kernels, *terms) if pick.allowed is None else logits_among(*terms, pick.allowed)
    greedy, kept = pick.temperature == 0, None
    temperature = jnp.where(greedy, 1, pick.temperature)
    if truncation:
        logits = jnp.where(greedy, logits, truncate(logits, temperature, **truncation))
        kept = jnp.where(greedy, 0, count_kept(logits))
    logprobs = jax.nn.log_softmax(logits / temperature)
    place = jax.lax.cond(greedy, lambda: jnp.argmax(logits, axis=1), lambda: draw(logprobs, pick.uniforms))
    rows = jnp.arange(len(place))
    return Drawn(place if pick.allowed is None else pick.allowed[rows, place], logprobs[rows, place], kept)


def draw(logprobs: jax.Array, uniforms: jax.Array) -> jax.Array:
    """[rows, options] and [rows, 2] -> [rows], by inverse-CDF sampling of a block, then within it.

    That needs neither Gumbel noise for each token nor a cumulative sum over the whole vocabulary.
    """
    size = min(DRAW_BLOCK, logprobs.shape[1])
    padded = jnp.pad(logprobs, [(0, 0), (0, -logprobs.shape[1] % size)], constant_values=NOT_ALLOWED)
    blocks = jnp.exp(padded).reshape(len(padded), -1, size)
    block = _invert(blocks.sum(axis=2), uniforms[:, 0])
    return block * size + _invert(blocks[jnp.arange(len(block)), block], uniforms[:, 1])


def _invert(weights: jax.Array, uniforms: jax.Array) -> jax.Array:
    cumulative = jnp.cumsum(weights, axis=1)
    passed = (cumulative <= uniforms[:, None] * cumulative[:, -1:]).sum(axis=1)
    last_possible = jnp.where(weights > 0, jnp.arange(weights.shape[1]), 0).max(axis=1)
    return jnp.minimum(passed, last_possible)  # rounding can carry a draw past the end
