"""Mixtures of experts: parity with transformers, what it costs, and how it is split over devices."""

import math
import re
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, Mesh

from tests.compilations import compile_optimized
from tests.models import reference
from tests.models.reference import assert_close, jax_logits, random_factors, random_tokens, torch_logits
from tests.small import lively_state, small_trainer
from tribes_jax.agents.banks import from_tensors, to_tensors
from tribes_jax.rl.mesh import BY_WORLD, WHOLE, across_worlds
from tribes_models import moe
from tribes_models.base import PUBLISHED_SHAPES, find_base
from tribes_models.hf_config import shape_from_config
from tribes_models.kernels import CPU
from tribes_models.loops import shard_over_data
from tribes_models.lora import Lora
from tribes_models.targets import factors_to_tensors, init_factors
from tribes_models.weights import abstract_model

TARGETS = ["v_proj", "gate_proj", "up_proj", "down_proj", "gate", "lm_head"]
VARIANTS = {
    "all sparse": {},
    "every other layer": {"num_hidden_layers": 4, "decoder_sparse_step": 2, "norm_topk_prob": False},
    "first layer dense": {"mlp_only_layers": [0]},
    "a shared expert": {"name": "qwen3_5_moe"},
}
SCALE = 1.5


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    @cache
    def build(variant):
        model = reference.torch_base(**{"name": "qwen3_moe"} | VARIANTS[variant])
        return model, find_base(str(reference.save_base(model, tmp_path_factory.mktemp("moe"))))

    return build


def torch_gradient(model, shape, factors, rows, weights):
    """transformers with the updates added to its weights, which lets its experts share a factor too."""
    leaves = jax.tree.map(lambda factor: torch.tensor(factor, requires_grad=True), factors)
    merged = {name: weight.detach() for name, weight in model.named_parameters()}
    for path, factor in leaves.items():
        fused = re.sub(r"experts\.(gate|up)_proj", "experts.gate_up_proj", path)
        names = [name for name in merged if name.removesuffix(".weight").endswith(fused)]
        for name, update in zip(names, SCALE * factor["b"] @ factor["a"], strict=True):
            if fused != path:
                halves = [update, torch.zeros_like(update)]
                update = torch.cat(halves if "gate" in path else halves[::-1], dim=1)
            merged[name] = merged[name] + update
    logits = [
        torch.func.functional_call(model, merged, torch.tensor(row)[None].long()).logits[0] for row in rows
    ]
    sum((own * torch.tensor(w)).sum() for own, w in zip(logits, weights, strict=True)).backward()
    gradient = jax.tree.map(lambda leaf: leaf.grad.numpy(), leaves)
    return torch.cat(logits).detach().numpy(), factors_to_tensors(shape, gradient)


def problem(shape, shared=True):
    """Factors, and rows padded on either side, with enough tokens that experts need several blocks."""
    mask = np.ones((4, 150), bool)
    mask[1, :9] = mask[2, -30:] = False
    weights = np.random.default_rng(0).standard_normal((*mask.shape, shape.vocabulary), np.float32)
    assert mask.size * 3 / 8 > moe.block_size(CPU, mask.size, 3, 8)
    return random_factors(shape, TARGETS, shared), random_tokens(*mask.shape), mask, weights * mask[..., None]


def gradient_and_logits(model, factors, tokens, mask, weights):
    def total(factors):
        logits = model.logits(tokens, mask, lora=Lora(factors, SCALE))
        return (logits * weights).sum(), logits

    return jax.grad(total, has_aux=True)(factors)


def assert_matches_torch(found, model, shape, factors, tokens, mask, weights):
    rows, weights = map(np.extract, mask, tokens), [w[m] for w, m in zip(weights, mask, strict=True)]
    logits, gradient = torch_gradient(model, shape, factors, rows, weights)
    assert_close(np.asarray(found[1])[mask], logits)
    assert_close(factors_to_tensors(shape, found[0]), gradient)


@pytest.mark.parametrize(
    ("variant", "shared"),
    [
        ("all sparse", True),
        ("every other layer", False),
        ("first layer dense", True),
        ("a shared expert", True),
    ],
)
def test_logits_and_gradients_match_transformers(base_of, variant, shared):
    model, base = base_of(variant)
    arguments = problem(base.shape, shared)
    found = jax.jit(gradient_and_logits)(base.load("float32"), *arguments)
    assert_matches_torch(found, model, base.shape, *arguments)


@pytest.mark.parametrize(("data", "devices"), [(2, 2), pytest.param(1, 4, marks=pytest.mark.slow)])
def test_devices_keep_their_own_experts(base_of, data, devices):
    model, base = base_of("all sparse")
    mesh = Mesh(np.reshape(jax.devices(), (data, devices)), ("data", "model"))
    ours, arguments = base.load("float32", mesh), problem(base.shape)

    def own(*arguments):
        gradient, logits = gradient_and_logits(*arguments)
        return across_worlds(jax.lax.psum, gradient, mesh), logits

    step = shard_over_data(own, mesh, (WHOLE, WHOLE, BY_WORLD, BY_WORLD, BY_WORLD), (WHOLE, BY_WORLD))
    compiled = jax.jit(step).lower(ours, *arguments).compile()
    assert_matches_torch(compiled(ours, *arguments), model, base.shape, *arguments)
    assert ours.experts["0"].up_proj[...].addressable_shards[0].data.shape == (2, 8 // devices, 12, 40)
    assert f"[2,{8 // devices},12,40]" in compiled.as_text()
    assert not re.search(r"\[(\d+,)?8,(12,40|40,12)\]", compiled.as_text())  # no device ever has all eight


def test_each_row_uses_its_own_bank(base_of):
    model, base = base_of("all sparse")
    banks, tokens = [random_factors(base.shape, TARGETS, seed=n) for n in range(2)], random_tokens(3, 20)
    both = Lora(jax.tree.map(lambda *own: np.stack(own), *banks), SCALE)
    logits = jax.jit(lambda model, lora: model.logits(tokens, lora=lora.for_rows([1, 0, 1])))
    expected = [
        torch_gradient(model, base.shape, banks[bank], [row], [1.0])[0]
        for bank, row in zip([1, 0, 1], tokens, strict=True)
    ]
    assert_close(logits(base.load("float32"), both), np.stack(expected))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**16), skew=st.sampled_from([0, 2, 100]))
def test_no_token_is_dropped_however_uneven_the_routing(seed, skew):
    """At the highest skew all 400 tokens choose the same two experts, and six are idle."""
    generator = np.random.default_rng(seed)

    def normal(*size):
        return generator.standard_normal(size, np.float32)

    chosen = np.argsort(normal(400, 8) + skew * normal(8))[:, :2].astype(np.int32)
    x, shares = normal(400, 5), normal(400, 2)
    weights = {moe.GATE: normal(2, 8, 3, 5), moe.UP: normal(2, 8, 3, 5), moe.DOWN: normal(2, 8, 5, 3)}
    gate, up, down = (weights[path][1, chosen] for path in moe.EXPERT_PATHS)
    gate, up = np.einsum("nkoi,ni->nko", gate, x), np.einsum("nkoi,ni->nko", up, x)
    expected = np.einsum("nkoi,nki,nk->no", down, gate / (1 + np.exp(-gate)) * up, shares)
    assert_close(
        jax.jit(moe.mix, static_argnums=0)(CPU, moe.Inputs(x, shares.ravel(), {}), weights, 1, chosen[None]),
        expected,
    )


def abstract_gradient(shape, dtype, mesh, rows):
    factors = jax.eval_shape(lambda: init_factors(jax.random.key(0), shape, reference.TARGETS, 2))

    def total(factors, model, tokens):
        return model.hidden(tokens, lora=Lora(factors, 2.0))[0].sum()

    model, tokens = abstract_model(shape, dtype, mesh), jax.ShapeDtypeStruct(rows, jnp.int32)
    return jax.jit(jax.grad(total)).trace(factors, model, tokens), model


def test_a_gradient_copies_no_layer_of_experts():
    shape = replace(
        shape_from_config(reference.CONFIGS["qwen3_moe"]), experts=64, expert_width=256, hidden=256
    )
    traced, model = abstract_gradient(shape, "float32", None, (2, 8))
    one_projection_of_a_layer = 4 * math.prod(model.experts["0"].up_proj.get_value().shape[1:])
    memory = compile_optimized(traced.lower()).memory_analysis()
    assert memory.temp_size_in_bytes < one_projection_of_a_layer / 2


def test_a_gradient_of_the_235b_lowers_for_eight_gpus():
    shape, mesh = (
        PUBLISHED_SHAPES["Qwen/Qwen3-235B-A22B-Instruct-2507"],
        AbstractMesh((1, 8), ("data", "model")),
    )
    traced, _ = abstract_gradient(shape, "bfloat16", mesh, (4, 512))
    assert "tensor<94x16x1536x4096xbf16>" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_acting_and_scoring_choose_the_same_experts(base_of, monkeypatch):
    """One continues a cache a token at a time, the other takes whole rows. RL fails if they route apart."""
    model, base = base_of("all sparse")
    tokens, route, seen = random_tokens(16, 10), moe.SparseMlp.route, []

    def recorded(*arguments):
        shares, chosen = route(*arguments)
        jax.debug.callback(lambda chosen: seen.append(np.sort(chosen)), chosen, ordered=True)
        return shares, chosen

    @jax.jit
    def both(model):
        _, cache = model.hidden(tokens[:, :-1], keep_cache=True)
        return model.unembed(model.hidden(tokens[:, -1:], cache=cache)[0]), model.hidden(tokens)[0]

    monkeypatch.setattr(moe.SparseMlp, "route", recorded)
    acted, _ = both(base.load("float32"))
    jax.effects_barrier()
    np.testing.assert_array_equal(np.concatenate([seen[0:2], seen[2:4]], axis=2), seen[4:6])
    assert_close(acted, torch_logits(model, tokens)[:, -1:])


def test_bfloat16_stays_near_float32(base_of):
    """Rounding flips a few close routings, so it is the typical token that must be near."""
    (model, base), tokens = base_of("all sparse"), random_tokens(4, 30)
    expected = torch_logits(model, tokens)
    apart = np.abs(jax_logits(base.load("bfloat16"), tokens) - expected).max(axis=-1)
    assert 0 < np.median(apart) < 0.03 * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "split"), [(1, 1), (4, 2)])
def test_an_update_trains_the_experts_factors(base_of, devices, split):
    _, base = base_of("all sparse")
    trainer = small_trainer({"model.base": base.name, "mesh.model": split, "lora.rank": 2}, devices)
    state = lively_state(trainer)
    after, metrics = trainer.update(state)
    assert metrics["sampler_drift"] < 1e-4 and metrics["steps"] == 4 and metrics["skipped_steps"] == 0
    for path in moe.EXPERT_PATHS:
        for side in "ab":
            moved = np.asarray(after.banks["lora"][path][side] != state.banks["lora"][path][side])
            assert moved.shape[2] == (1 if (side == "b") == (path == moe.DOWN) else 8)
            assert moved.any(axis=(2, 3, 4)).all()  # in each team and layer
    teams = trainer.world.teams
    again = from_tensors(base.shape, teams, to_tensors(base.shape, teams, after.banks))
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), again, after.banks)
