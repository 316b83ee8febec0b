"""Qwen2, Llama 3, Mistral, Gemma 3 and Qwen3.5-MoE against transformers, on every path through a model."""

import json
import math
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from jax.sharding import Mesh

import tribes_models
from tests.agents.write import bases, test_sampler
from tests.models import reference
from tests.models.reference import (
    ATTENTION,
    LINEAR,
    LLAMA3,
    SLIDING,
    YARN,
    assert_close,
    gap,
    random_tokens,
    torch_logits,
)
from tests.models.test_parity import Pair, as_lora, padding_masks
from tests.models.test_saved_bases import VISION
from tribes_jax.analysis.timing import layer_parameters
from tribes_jax.runs.export import write_base
from tribes_models import slot_cache
from tribes_models.base import find_base
from tribes_models.hf_config import shape_from_config
from tribes_models.kernels import CPU
from tribes_models.kernels.comparison import DECODING_CASES
from tribes_models.kernels.fused import fused_kernels
from tribes_models.weights import abstract_model

FAMILIES = ["qwen2", "llama3", "mistral", "gemma3_text", "qwen3_5_moe"]
# Blocks so small that short rows have several, and that a window leaves some out.
SMALL_BLOCKS = replace(CPU, attention_block=4, longest_plain_row=8)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    @cache
    def build(name):
        theirs = reference.torch_base(name)
        return theirs, find_base(str(reference.save_base(theirs, tmp_path_factory.mktemp(name))))

    return build


@pytest.fixture
def pair_of(base_of, monkeypatch):
    def build(name, kernels=CPU, **options):
        monkeypatch.setattr("tribes_models.weights.kernels_for", lambda *_: kernels)
        theirs, base = base_of(name)
        adapted = reference.with_lora(theirs)
        return Pair(adapted, base.load("float32", **options), as_lora(adapted, base.shape))

    return build


def old_spelling(scaling, **more):
    return {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": scaling} | more


# A name in `reference.CONFIGS`, and edits to its saved config.json, in which None deletes.
SETTINGS = {name: (name, {}) for name in (*FAMILIES, "gemma3")} | {
    "Llama 3.1, old spelling": ("llama", old_spelling(LLAMA3)),
    "Qwen2.5 as published": (
        "qwen2",
        old_spelling(None, layer_types=None, sliding_window=4, use_sliding_window=False, max_window_layers=1),
    ),
    "yarn from Qwen2.5's card": (
        "qwen2",
        old_spelling({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}),
    ),
    "yarn from Qwen3's card": ("qwen3_moe", old_spelling(YARN)),
    "yarn with all its settings": (
        "qwen2",
        old_spelling(YARN | {"beta_fast": 3, "beta_slow": 0.5, "mscale": 3.0, "mscale_all_dim": 0.5}),
    ),
    "yarn with the original context outside": (
        "qwen2",
        old_spelling(YARN | {"attention_factor": 0.8}, original_max_position_embeddings=512),
    ),
    "linear scaling": ("llama", old_spelling({"type": "linear", "factor": 2.0})),
    "Qwen2 with a window": (
        "qwen2",
        {"layer_types": None, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "Qwen3 with a window": (
        "qwen3",
        {"layer_types": [SLIDING, ATTENTION], "use_sliding_window": True, "sliding_window": 9},
    ),
    "Mistral with layer types": ("mistral", {"layer_types": [ATTENTION, SLIDING]}),
    "Gemma 3, old spelling": (
        "gemma3_text",
        old_spelling(LINEAR, rope_local_base_freq=70.0, layer_types=None, sliding_window_pattern=2),
    ),
}


@pytest.mark.parametrize("way", SETTINGS)
def test_logits_match_transformers_and_so_do_those_of_random_weights_written_out(tmp_path, way):
    name, edits = SETTINGS[way]
    path = reference.save_base(reference.torch_base(name), tmp_path / "base") / "config.json"
    kept = {key: own for key, own in json.loads(path.read_text()).items() if key not in edits}
    path.write_text(json.dumps(kept | {key: own for key, own in edits.items() if own is not None}))
    tokens, random = random_tokens(2, 90), find_base(str(path.parent), random_weights=True)
    write_base(tmp_path / "random", random)
    for ours, folder in (tribes_models.load(path.parent), "base"), (random.load("float32"), "random"):
        assert_close(ours.logits(tokens), torch_logits(reference.load_torch(tmp_path / folder), tokens))


@pytest.mark.parametrize(
    ("name", "off"),
    [
        ("llama3", {"rope_scaling": "default"}),
        ("qwen2", {"rope_attention_factor": 1}),
        ("mistral", {"window": 8}),
        slow("gemma3_text", {"rope_scaling": "default"}),
        slow("gemma3_text", {"sliding_rope_theta": 0}),
        slow("gemma3_text", {"query_scalar": 0}),
    ],
    ids=str,
)
def test_the_small_models_are_sensitive_to_each_feature(base_of, name, off):
    (theirs, base), tokens = base_of(name), random_tokens(1, 40)
    wrong = replace(base, shape=replace(base.shape, **off)).load("float32")
    assert gap(wrong.logits(tokens), torch_logits(theirs, tokens)) > 1e-2


@pytest.mark.parametrize(
    ("name", "kernels", "unroll"),
    [
        ("qwen2", CPU, False),
        ("mistral", CPU, False),
        ("gemma3_text", SMALL_BLOCKS, False),
        slow("llama3", CPU, False),
        slow("mistral", SMALL_BLOCKS, True),
        slow("gemma3_text", CPU, False),
        slow("gemma3_text", CPU, True),
    ],
)
def test_gradients_through_a_cache_with_gaps(pair_of, name, kernels, unroll):
    pair, splits = pair_of(name, kernels, unroll=unroll), np.array([1, 3, 6, 7, 14])
    mask = np.concatenate([np.arange(14) < splits[:, None], padding_masks(35)[::-1]], axis=1)
    tokens, weights = random_tokens(*mask.shape), pair.random_weights(*mask.shape) * mask[..., None]

    def in_two(model, lora):
        first, cache = model.hidden(tokens[:, :14], mask[:, :14], lora=lora, keep_cache=True)
        second, _ = model.hidden(tokens[:, 14:], mask[:, 14:], lora=lora, cache=cache)
        return jnp.concatenate([first, second], axis=1)

    hidden, gradient = pair.found(in_two, weights)
    rows, expected = pair.expected(map(np.extract, mask, tokens), map(lambda w, m: w[m], weights, mask))
    assert_close(hidden[mask], np.concatenate(rows))
    assert_close(gradient, expected)


@pytest.mark.parametrize(
    "name", ["qwen2", "gemma3_text", slow("llama3"), slow("mistral"), slow("qwen3_5_moe")]
)
def test_a_sharded_base_gives_pefts_gradients(pair_of, name):
    pair = pair_of(name, mesh=Mesh(np.reshape(jax.devices()[:2], (1, 2)), ("data", "model")))
    tokens, weights = random_tokens(2, 40), pair.random_weights(2, 40)
    hidden, gradient = pair.found(lambda model, lora: model.hidden(tokens, lora=lora)[0], weights)
    rows, expected = pair.expected(tokens, weights)
    assert_close(hidden, np.stack(rows))
    assert_close(gradient, expected)
    last = pair.model.layers[-1]
    mlp = getattr(last.mlp, "shared_expert", last.mlp)
    split = [
        last.mixer.k_proj.weight,
        mlp.up_proj.weight,
        *([last.mixer.k_proj.bias] if name == "qwen2" else []),
    ]
    assert all(2 * own[...].addressable_shards[0].data.size == own[...].size for own in split)


@pytest.mark.parametrize(
    ("name", "shared"),
    [
        ("mistral", 0),
        ("gemma3_text", 9),
        ("qwen2", 3),
        slow("llama3", 0),
        slow("mistral", 3),
        slow("qwen3_5_moe", 9),
    ],
)
def test_slots_that_are_fed_at_random_follow_the_full_forward_pass(pair_of, name, shared):
    """Each pass gives each slot a prefill, one token or nothing, so the slots are at different depths."""
    (_, model, lora) = pair = pair_of(name, SMALL_BLOCKS)
    generator, length, tokens = np.random.default_rng(0), 40, random_tokens(3, shared + 45)
    tokens[:, :shared] = tokens[0, :shared]
    expected = np.stack(pair.expected(tokens, [1.0] * 3)[0])[:, shared:]
    opening = jax.jit(lambda model: model.hidden(tokens[:1, :shared], lora=lora, keep_cache=True)[1])
    feed = partial(
        jax.jit(slot_cache.feed, static_argnums=5), model, lora, opening(model) if shared else None
    )
    cache = slot_cache.empty_cache(model.shape, jnp.float32, 3, length, model.kernels)
    starts, slots = np.zeros(3, int), np.array([2, 0, 1])
    while starts.min() < length:
        counts = np.minimum(generator.choice([0, 1, 1, 5], 3), length - starts)
        rows = np.take_along_axis(tokens, shared + starts[:, None] + np.arange(5), axis=1)
        cache = feed(cache, slot_cache.Feed(rows, counts, slots, starts, 0 * slots), 15)
        starts = starts + counts
        if (begun := np.flatnonzero(starts)).size:
            assert_close(np.asarray(cache.last)[slots[begun]], expected[begun, starts[begun] - 1])


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_moe"])
def test_decoding_with_the_gpu_s_kernels_follows_the_full_forward_pass(pair_of, name):
    """Interpreted. A row is unused now and then, and the slots grow over several pages."""
    fused = [own for own in fused_kernels() if own.operation in DECODING_CASES]
    fused = tuple(replace(own, function=partial(own.function, interpret=True)) for own in fused)
    (_, model, lora) = pair = pair_of(name, replace(SMALL_BLOCKS, fused=fused))
    generator, tokens, slots = np.random.default_rng(0), random_tokens(3, 41), np.array([2, 0, 1])
    expected = np.stack(pair.expected(tokens, [1.0] * 3)[0])
    feed = partial(jax.jit(slot_cache.feed, static_argnums=5), model, lora, None)
    cache, starts = (
        slot_cache.empty_cache(model.shape, jnp.float32, 3, 40, model.kernels),
        np.array([9, 1, 4]),
    )
    cache = feed(cache, slot_cache.Feed(tokens[:, :9], starts, slots, 0 * slots, 0 * slots), 16)
    while starts.max() < 40:
        counts = generator.choice([0, 1, 1], 3)
        cache = feed(
            cache, slot_cache.Feed(tokens[range(3), starts, None], counts, slots, starts, 0 * slots), None
        )
        starts = starts + counts
        assert_close(np.asarray(cache.last)[slots], expected[range(3), starts - 1])


@pytest.mark.parametrize("name", [name if name == "gemma3_text" else slow(name) for name in FAMILIES])
def test_episodes_sampled_on_a_mesh_have_the_log_probabilities_that_training_sees(
    tmp_path, monkeypatch, name
):
    jax.config.update("jax_disable_most_optimizations", True)
    shape = shape_from_config(reference.CONFIGS[name] | {"vocab_size": bases.SHAPES["llama"].vocabulary})
    monkeypatch.setitem(bases.SHAPES, name, shape)
    own = test_sampler.set_up(tmp_path, name, data=2, split=2, slots=2)
    episodes, agent = test_sampler.play(own, range(6)), own.agent
    test_sampler.assert_logprobs_are_those_of_a_full_pass(own, episodes)
    rows = agent.rows(episodes, len(episodes), test_sampler.CAP, 0)

    @jax.jit
    def score(model, bank, rows):
        return agent.score(model, bank, agent.prefix(model, bank), rows, rows.sampled).logprobs

    np.testing.assert_allclose(score(own.model, own.bank, rows), rows.logprobs, atol=1e-4)


def test_qwen3_5_moe_loads_from_under_its_vision_tower(tmp_path):
    text, tokens = reference.torch_base("qwen3_5_moe"), random_tokens(2, 90)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe", text_config=text.config.to_dict(), vision_config=VISION
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    reference.save_base(whole, tmp_path)
    assert_close(tribes_models.load(tmp_path).logits(tokens), torch_logits(whole, tokens))


def test_yarn_lengthens_the_context_that_a_config_states():
    config = {"model_type": "qwen2", "max_position_embeddings": 32_768}
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    assert shape_from_config(config | {"rope_scaling": scaling}).context == 131_072


def test_gemmas_layers_are_scanned_though_its_pattern_does_not_divide_them():
    shape = shape_from_config({"model_type": "gemma3_text", "num_hidden_layers": 26})
    assert (shape.period, len(shape.sliding_layers)) == (1, 22)


@pytest.mark.parametrize("model_type", ["qwen2", "mistral", "gemma3_text", "qwen3_5_moe_text"])
def test_parameter_counts_at_full_size_are_transformers(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    shape = shape_from_config(config.to_dict())
    ours = jax.tree.leaves(abstract_model(shape, "bfloat16"))
    assert sum(math.prod(leaf.shape) for leaf in ours) == theirs.num_parameters()
    sizes = {name: own.numel() for name, own in theirs.model.layers.named_parameters()}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    idle = routed and routed - routed * config.num_experts_per_tok // config.num_experts
    assert layer_parameters(shape) == sum(sizes.values()) - idle
