"""Attention in blocks and the vocabulary in slices, against the plain forms."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.agents.write.bases import SHAPES, random_bank
from tests.compilations import compile_optimized
from tribes_models.attention import KeysValues, attend, attend_in_rows, extend
from tribes_models.kernels import CPU
from tribes_models.kernels.fused import cudnn
from tribes_models.layout import BatchLayout
from tribes_models.lora import Lora
from tribes_models.vocabulary import NO_TOKEN, score_among, score_tokens
from tribes_models.weights import abstract_model, random_model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_same(found, expected):
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4 * np.abs(other).max())


@pytest.mark.parametrize("case", ["gaps in the cache", "cudnn"])
def test_a_long_row_attends_as_a_short_one_does(case):
    length, seen, used = 333, 70, []

    def stand_in(*qkv):
        used.append(True)
        return jax.nn.dot_product_attention(*qkv, is_causal=True)

    in_rows = partial(attend_in_rows, replace(CPU, fused=(replace(cudnn.KERNEL, function=stand_in),)))
    layout = BatchLayout(None, None, None, None, False)
    if case != "cudnn":
        moved = np.stack([np.random.default_rng(n).permutation(length) for n in range(2)])
        layout = replace(layout, cache_mask=normal(1, seen) > 0, read_at=moved)
    own, past = (KeysValues(*normal(2, *size, 2, 8)) for size in [(2, length), (1, seen)])

    @partial(jax.jit, static_argnums=0)
    def both_passes(function, *inputs):
        mixed, pull_back = jax.vjp(lambda *inputs: function(*inputs, layout), *inputs)
        return mixed, pull_back(normal(*mixed.shape, seed=1))

    inputs = normal(2, length, 4, 8), own, past
    assert_same(both_passes(in_rows, *inputs), both_passes(attend, *inputs))
    assert bool(used) == (case == "cudnn")


@pytest.mark.parametrize("seed", range(4))
def test_a_window_hides_the_same_keys_from_every_kernel(seed):
    """JAX's own attention is the oracle. The fused kernel knows no window, so it must be passed over."""
    generator = np.random.default_rng(seed)
    length, seen, block = generator.integers(257, 300), generator.integers(1, 90), 16 << seed % 3
    fused = (replace(cudnn.KERNEL, function=partial(cudnn.cudnn_attention, interpret=True)),)
    kernels = replace(CPU, attention_block=block, longest_plain_row=0, fused=fused)
    layout = BatchLayout(seen + np.arange(length)[None], None, None, None, False)

    def oracle(q, new, past, _, window):
        index = np.arange(seen + length)
        distance = index[seen:, None] - index
        return jax.nn.dot_product_attention(q, *extend(past, new), mask=(distance >= 0) & (distance < window))

    @partial(jax.jit, static_argnums=0)
    def both_passes(function, window, *inputs):
        mixed, pull_back = jax.vjp(lambda *inputs: function(*inputs, layout, window), *inputs)
        return mixed, pull_back(normal(*mixed.shape, seed=1))

    own, past = (KeysValues(*normal(2, *size, 2, 8)) for size in [(2, length), (1, seen)])
    inputs, in_rows = (normal(2, length, 4, 8), own, past), partial(attend_in_rows, kernels)
    for window in (2, block, block + 1, *map(int, generator.integers(3, 400, 4))):
        expected = both_passes(oracle, window, *inputs)
        for function in (in_rows, attend):
            assert_same(both_passes(function, window, *inputs), expected)


@pytest.mark.parametrize("held", [False, True])
def test_scores_and_their_gradients_equal_those_of_all_the_logits(held):
    shape, generator = SHAPES["llama"], np.random.default_rng(0)
    model, factors = random_model(shape, "float32"), random_bank(shape, ["lm_head"])["lora"]
    allowed = generator.permuted(np.tile(np.arange(shape.vocabulary), (2, 90, 1)), axis=2)[..., :5]
    allowed[:, ::2, 3:] = NO_TOKEN
    tokens, wanted = allowed[..., 1], held | (normal(2, 90) > -0.5)  # over two slices

    def sliced(hidden, lora):
        return (score_among if held else score_tokens)(
            model, lora, hidden, tokens, allowed if held else wanted, 0.7
        )

    def plain(hidden, lora):
        offered = (allowed[..., None] == np.arange(shape.vocabulary)).any(axis=2) | (not held)
        logprobs = jax.nn.log_softmax(jnp.where(offered, model.unembed(hidden, lora=lora) / 0.7, -1e9))
        chosen = jnp.take_along_axis(logprobs, tokens[..., None], axis=2)[..., 0]
        return chosen * wanted, -(jnp.exp(logprobs) * logprobs).sum(axis=2) * wanted

    @partial(jax.jit, static_argnums=0)
    def both_passes(function, *inputs):
        def loss(hidden, factors):
            scores = function(hidden, Lora(factors, 2.0))
            return (scores[0] * normal(2, 90, seed=1)).sum(), scores

        return jax.grad(loss, (0, 1), has_aux=True)(*inputs)

    inputs = normal(2, 90, shape.hidden), factors
    assert_same(both_passes(sliced, *inputs), both_passes(plain, *inputs))


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_a_gradient_at_32000_tokens_holds_neither_all_scores_nor_all_logits(family):
    length, shape = 32_000, replace(SHAPES[family], vocabulary=50_000)

    def loss(factors, model, tokens):
        lora = Lora(factors, 2.0)
        _, opening = model.hidden(tokens[:, :100], lora=lora, keep_cache=True)
        hidden, _ = model.hidden(tokens, lora=lora, cache=opening, remat=True)
        return score_tokens(model, lora, hidden, tokens, tokens > 0, 0.7).logprobs.sum()

    inputs = random_bank(shape, ["v_proj", "lm_head"])["lora"], abstract_model(shape, "float32")
    compiled = compile_optimized(jax.jit(jax.grad(loss)).lower(*inputs, np.zeros((1, length), np.int32)))
    one_head, all_logits = 4 * length * length, 4 * length * shape.vocabulary
    assert compiled.memory_analysis().temp_size_in_bytes < min(one_head, all_logits) / 5
    sizes = [
        np.prod(list(map(int, dims.split(",")))) for dims in re.findall(r"\[([\d,]+)\]", compiled.as_text())
    ]
    assert max(sizes) < length * length / 50
