"""Log-probabilities and entropies of tokens, computed in chunks so that a row's logits never all exist."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from tribes_models.decoder import LanguageModel
from tribes_models.kernels import Kernels
from tribes_models.kernels.products import precision_for, project
from tribes_models.loops import max_over_shards
from tribes_models.lora import HEAD, Lora
from tribes_models.truncation import NOT_ALLOWED, truncate_to_count

NO_TOKEN = -1  # pads a list of allowed ids

# The logits are the sum of `inputs[n] @ matrices[n].T`: one term for the head, and one for its adapter.
Terms = tuple[Array, ...]


class Scores(NamedTuple):
    logprobs: Array  # of the given token, float32
    entropy: Array  # of the distribution there. It has a gradient only on request


def head_terms(model: LanguageModel, lora: Lora | None, hidden: Array) -> tuple[Terms, Terms]:
    """From [..., hidden], the inputs [positions, width] and the matrices [vocabulary, width]."""
    lora, hidden = model.adapter if lora is None else lora, hidden.reshape(-1, hidden.shape[-1])
    if lora is None or HEAD not in lora.factors:
        return (hidden,), (model.head_table,)
    a, b = (lora.factors[HEAD][side][0].astype(hidden.dtype) for side in "ab")
    low = _einsum_f32("ni,ri->nr", hidden, a) * lora.scale * (1 if lora.rank_mask is None else lora.rank_mask)
    return (hidden, low.astype(hidden.dtype)), (model.head_table, b)


def all_logits(kernels: Kernels, inputs: Terms, matrices: Terms) -> Array:
    """[positions, vocabulary] float32"""
    with jax.default_matmul_precision(precision_for(inputs[0])):
        return jnp.asarray(sum(map(partial(project, kernels, dtype=jnp.float32), inputs, matrices)))


def logits_among(inputs: Terms, matrices: Terms, allowed: Array) -> Array:
    """[positions, choices] float32: only the rows of the matrices that `allowed` names are read."""
    ids = jnp.maximum(allowed, 0)
    logits = sum(_einsum_f32("ni,nci->nc", x, w[ids]) for x, w in zip(inputs, matrices, strict=True))
    return jnp.where(allowed == NO_TOKEN, NOT_ALLOWED, logits)


def score_among(
    model: LanguageModel,
    lora: Lora | None,
    hidden: Array,
    tokens: Array,
    allowed: Array,
    temperature: float,
    entropy_gradient: bool = False,
    kept: Array | None = None,
) -> Scores:
    """`tokens` [...] after `hidden` [..., hidden], each limited to the ids in `allowed` [..., choices]."""
    chex.assert_shape(hidden, (*tokens.shape, model.shape.hidden))
    chex.assert_shape(allowed, (*tokens.shape, None))
    inputs, matrices = head_terms(model, lora, hidden)

    @jax.checkpoint
    def score(position: tuple[Terms, Array, Array, Array | None]) -> Scores:
        terms, ids, token, count = jax.tree.map(lambda leaf: leaf[None], position)
        logits = logits_among(terms, matrices, ids)
        if count is not None:
            logits = truncate_to_count(logits, ids == token, count)
        logprobs = jax.nn.log_softmax(logits / temperature)
        entropy = -(jnp.exp(logprobs) * logprobs).sum()
        entropy = entropy if entropy_gradient else jax.lax.stop_gradient(entropy)
        return Scores(jnp.where(ids == token, logprobs, 0).sum(), entropy)

    positions = inputs, jnp.reshape(allowed, (tokens.size, -1)), *jax.tree.map(jnp.ravel, (tokens, kept))
    scores = jax.lax.map(score, positions, batch_size=min(tokens.size, 2048))
    return jax.tree.map(lambda leaf: leaf.reshape(tokens.shape), scores)


def score_tokens(
    model: LanguageModel,
    lora: Lora | None,
    hidden: Array,
    tokens: Array,
    wanted: Array,
    temperature: float,
    entropy_gradient: bool = False,
    kept: Array | None = None,
) -> Scores:
    """`tokens` [...] after `hidden` [..., hidden]. Computed only where `wanted` is True, else 0.

    Where `kept` [...] is not 0, the distribution is truncated to that many tokens: see `truncate_to_count`.
    """
    chex.assert_shape(hidden, (*tokens.shape, model.shape.hidden))
    chex.assert_shape(wanted, tokens.shape)
    operands = *head_terms(model, lora, hidden), *jax.tree.map(jnp.ravel, (tokens, wanted, kept))
    scores = _scores(_Head(model.kernels, temperature, entropy_gradient), *operands)
    return jax.tree.map(lambda leaf: leaf.reshape(tokens.shape), scores)


class _Head(NamedTuple):
    kernels: Kernels
    temperature: float
    entropy_gradient: bool


class _Chunk(NamedTuple):
    positions: Array  # [size]; padded with out-of-range indices
    inputs: Terms
    scores: Scores
    grads: list[Array]  # [size, vocabulary]: d logprob / d logits, then d entropy / d logits if requested


def _fold_chunks(add: Callable[[Any, _Chunk], Any], total: Any, head: _Head, *operands: Any) -> Any:
    (all_inputs, matrices, tokens, wanted, kept), (kernels, temperature, entropy_gradient) = operands, head
    size = min(len(tokens), kernels.logit_block)
    (order,) = jnp.nonzero(wanted, size=-(-len(tokens) // size) * size, fill_value=len(tokens))

    def body(step: Array, total: Any) -> Any:
        index = jax.lax.dynamic_slice_in_dim(order, step * size, size)
        inputs, token = jax.tree.map(lambda leaf: leaf.at[index].get(mode="clip"), (all_inputs, tokens))
        logits = all_logits(kernels, inputs, matrices)
        if kept is not None:
            sampled = token[:, None] == jnp.arange(len(matrices[0]))
            logits = truncate_to_count(logits, sampled, kept.at[index].get(mode="clip"))
        # Not `log_softmax`: XLA on a CPU would fuse it with the matmul, and then run that twice.
        one_hot, logits = token[:, None] == jnp.arange(len(matrices[0])), logits / temperature
        peak = logits.max(axis=1, keepdims=True)
        log_sum = jnp.log(jnp.exp(logits - peak).sum(axis=1, keepdims=True))
        chosen = jnp.where(one_hot, logits, 0).sum(axis=1, keepdims=True) - peak - log_sum
        probabilities = jnp.exp(logprobs := logits - peak - log_sum)
        scores = Scores(chosen[:, 0], -(probabilities * logprobs).sum(axis=1))
        grads = [one_hot - probabilities]
        if entropy_gradient:
            grads.append(-probabilities * (logprobs + scores.entropy[:, None]))
        grads = [(grad / temperature).astype(matrices[0].dtype) for grad in grads]
        return add(total, _Chunk(index, inputs, scores, grads))

    with jax.named_scope("logit_blocks"):
        return jax.lax.fori_loop(0, max_over_shards(-(-wanted.sum() // size)), body, total)


def _scores_and_grads(head: _Head, operands: tuple, with_grads: bool) -> tuple[Scores, Any]:
    inputs, matrices = operands[:2]

    def add(totals: Any, chunk: _Chunk) -> Any:
        grads = [[_einsum_f32("nv,vi->ni", x, w) for x in chunk.grads] for w in matrices if with_grads]
        new = chunk.scores, grads
        return jax.tree.map(lambda x, y: x.at[chunk.positions].set(y, mode="drop"), totals, new)

    zeros = jnp.zeros(len(inputs[0]))
    grads = [[jnp.zeros(x.shape)] * (1 + head.entropy_gradient) for x in inputs if with_grads]
    return _fold_chunks(add, (Scores(zeros, zeros), grads), head, *operands)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(
    head: _Head, inputs: Terms, matrices: Terms, tokens: Array, wanted: Array, kept: Array | None
) -> Scores:
    return _scores_and_grads(head, (inputs, matrices, tokens, wanted, kept), False)[0]


def _forward(head: _Head, *operands: Any) -> tuple[Scores, Any]:
    """A score depends on one hidden state only, so that gradient is saved in place of the logits."""
    scores, grads = _scores_and_grads(head, operands, True)
    return scores, (grads, operands)


def _backward(head: _Head, residuals: Any, cotangent: Scores) -> tuple[Any, ...]:
    """Of the matrices only LoRA's B has a gradient, and only that needs the logits recomputed."""
    grads, operands = residuals
    matrices, weights = operands[1], [part[:, None] for part in cotangent]
    d_inputs = tuple(jnp.asarray(sum(map(jnp.multiply, g, weights)), matrices[0].dtype) for g in grads)
    if len(matrices) == 1:
        return d_inputs, (None,), None, None, None

    def add(total: Array, chunk: _Chunk) -> Array:
        for grad, weight in zip(chunk.grads, weights, strict=False):
            weighted = chunk.inputs[1] * weight.at[chunk.positions].get(mode="fill", fill_value=0)
            total += _einsum_f32("nv,nr->vr", grad, weighted.astype(grad.dtype))
        return total

    d_b = _fold_chunks(add, jnp.zeros(matrices[1].shape), head, *operands)
    return d_inputs, (None, d_b.astype(matrices[1].dtype)), None, None, None


_scores.defvjp(_forward, _backward)


def _einsum_f32(subscripts: str, x: Array, y: Array) -> Array:
    return jnp.einsum(subscripts, x, y, precision=precision_for(x), preferred_element_type=jnp.float32)
