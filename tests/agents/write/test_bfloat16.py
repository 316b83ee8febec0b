"""The bfloat16 of a CPU, where XLA converts to float32 whatever it slices or writes into."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from tests.models.reference import CONFIGS, random_tokens
from tribes_jax.agents.banks import adapter_of, init_bank
from tribes_jax.agents.settings import LoraSettings
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.passes import blank_decode
from tribes_jax.agents.write.programs import Programs, SamplerParams
from tribes_jax.config.presets import load_config
from tribes_jax.methods.workload import tree_bytes
from tribes_jax.rl.mesh import make_mesh
from tribes_models import slot_cache
from tribes_models.base import PUBLISHED_SHAPES, find_base
from tribes_models.hf_config import shape_from_config
from tribes_models.weights import abstract_model, random_model


def test_a_decoding_step_copies_neither_the_cache_nor_all_the_weights():
    config = load_config("babyai-smol", {"agent.max_episode_tokens": 1024})
    mesh = make_mesh(config.mesh, jax.devices()[:1])
    shape = replace(PUBLISHED_SHAPES["Qwen/Qwen3.5-0.8B-Base"], vocabulary=1024)
    model = abstract_model(shape, "bfloat16", mesh)
    programs = Programs(build_agent(find_base("tiny"), [], config.agent, config.lora), model, mesh, 8)
    lowered = programs.decode.lower(
        SamplerParams(model, None, None), programs.empty.eval_shape(), blank_decode(1, 8)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < tree_bytes(model) / 4


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_the_cache_gives_the_hidden_states_of_float32(family):
    shape, tokens, slots = shape_from_config(CONFIGS[family]), random_tokens(2, 13), np.arange(2)
    model, feed = random_model(shape, "bfloat16"), jax.jit(slot_cache.feed, static_argnums=5)
    cache = slot_cache.empty_cache(shape, model.dtype, 2, 16, model.kernels)
    for start, count, width in ((0, 12, 24), (12, 1, None)):
        rows = slot_cache.Feed(
            tokens[:, start : start + count], np.full(2, count), slots, np.full(2, start), 0 * slots
        )
        cache = feed(model, None, None, cache, rows, width)
    expected = jax.jit(lambda model: model.hidden(tokens)[0][:, -1])(random_model(shape, "float32"))
    assert np.linalg.norm(cache.last - expected) < 0.05 * np.linalg.norm(expected)


def test_the_gradient_is_near_float32_s_and_saves_fewer_bytes():
    shape, tokens = shape_from_config(CONFIGS["llama"] | {"num_hidden_layers": 8}), random_tokens(2, 64)
    bank = init_bank(jax.random.key(0), shape, LoraSettings(), head=False)
    bank = jax.tree.map(lambda leaf: np.random.default_rng(0).normal(0, 0.05, leaf.shape), bank)

    def loss(bank, model):
        return model.hidden(tokens, lora=adapter_of(bank, LoraSettings()))[0][..., 0].astype("float32").sum()

    gradients, saved = [], []
    for model in (random_model(shape, dtype) for dtype in ("bfloat16", "float32")):
        gradients.append(ravel_pytree(jax.jit(jax.grad(loss))(bank, model))[0])
        residuals = jax.eval_shape(lambda bank, model: jax.vjp(loss, bank, model)[1], bank, model)
        saved.append(tree_bytes([x for x in jax.tree.leaves(residuals) if x.shape[:3] == (8, 2, 64)]))
    assert np.linalg.norm(gradients[0] - gradients[1]) < 0.05 * np.linalg.norm(gradients[1])
    assert saved[0] < 0.8 * saved[1]
