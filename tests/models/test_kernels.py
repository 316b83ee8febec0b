"""Each fused kernel against plain XLA, and how a model's kernels are chosen. Pallas is interpreted here."""

import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.small import assert_trees_close
from tribes_models.base import PUBLISHED_SHAPES, find_base
from tribes_models.kernels import CPU, XLA, Kernels, choice, fused, products
from tribes_models.kernels.choice import kernels_for, matches_xla, suitable_kernels
from tribes_models.kernels.comparison import error_against_xla
from tribes_models.kernels.fused import cudnn, fused_kernels
from tribes_models.weights import abstract_model

QWEN = PUBLISHED_SHAPES["Qwen/Qwen3.5-0.8B-Base"]
FEW_HEADS = replace(QWEN, delta_key_heads=1, delta_value_heads=1, heads=2, kv_heads=1, head_dim=8)
HOPPER = suitable_kernels(QWEN, "bfloat16", 9.0, split=False)
causal = partial(cudnn.cudnn_attention, interpret=True)
PALLAS = {f"pallas_{name}" for name in ("convolution", "decode_attention", "delta_rule", "delta_step")}


NEW_KERNEL = """
import jax
from tribes_models.kernels import FusedKernel

def attend(q, k, v, ends, interpret=False):
    mask = None if ends is None else jax.numpy.arange(q.shape[1])[:, None] < ends[:, None, None]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)

KERNEL = FusedKernel("new", "attention", attend, lambda shape, capability: True)
"""


@pytest.mark.parametrize("kernel", list(fused_kernels()), ids=lambda kernel: kernel.name)
def test_every_fused_kernel_equals_xla_in_both_passes(kernel):
    calls = []

    def interpreted(*arguments):
        calls.append(arguments)
        return kernel.function(*arguments, interpret=True)

    assert error_against_xla(replace(kernel, function=interpreted), FEW_HEADS, jax.devices()[0]) < 0.01
    assert calls


def test_a_kernel_in_one_new_file_is_found_checked_and_chosen(tmp_path, monkeypatch):
    (tmp_path / "new.py").write_text(NEW_KERNEL)
    (tmp_path / "outdated.py").write_text("import jax.no_such_backend")
    monkeypatch.setattr(fused, "__path__", [*fused.__path__, str(tmp_path)])
    monkeypatch.setattr(
        choice, "target_device", lambda _: SimpleNamespace(platform="gpu", compute_capability="9.0")
    )
    monkeypatch.setattr(
        choice, "error_against_xla", lambda *given: error_against_xla(*given[:2], jax.devices()[0])
    )
    with pytest.warns(UserWarning) as warned:  # cuDNN comes first, but cannot run here
        kernels = kernels_for(replace(FEW_HEADS, delta_key_dim=0), "bfloat16")
    assert kernels.fused == (sys.modules.pop(f"{fused.__name__}.new").KERNEL,)
    assert kernels.names() == {"attention": "new"}
    assert {"cudnn", "outdated"} <= {str(warning.message).split()[2] for warning in warned}


@pytest.mark.parametrize("product", [products.project, products.project_up])
@pytest.mark.parametrize("rows", [1, 5, 200])
def test_a_cpus_bfloat16_products_equal_xlas_in_both_passes(product, rows):
    generator = np.random.default_rng(rows)
    shapes = (rows, 256), (320, 256), (rows, 320)
    x, weight, cotangent = (generator.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)

    def both_passes(kernels):
        result, pull_back = jax.vjp(partial(product, kernels), x, weight)
        return result, *pull_back(cotangent)

    for found, expected in zip(*(jax.jit(partial(both_passes, own))() for own in (CPU, XLA)), strict=True):
        assert found.dtype == expected.dtype == jnp.bfloat16
        assert_trees_close(found.astype(np.float32), expected.astype(np.float32), 1e-2)


def test_a_cpu_is_asked_for_the_only_bfloat16_product_that_it_does_not_widen():
    def total(x, weight):
        return jnp.square(products.project(CPU, x, weight)).sum()

    x, weight = jnp.ones((8, 256), jnp.bfloat16), jnp.ones((320, 256), jnp.bfloat16)
    lines = jax.jit(jax.grad(total)).lower(x, weight).as_text().splitlines()
    types = [re.findall(r"x(b?f\d+)>", line) for line in lines if "dot_general" in line]
    assert types == [["bf16", "bf16", "f32"]] * 2


def test_the_pallas_kernels_lower_for_cuda_in_both_passes():
    shape = replace(QWEN, layer_types=QWEN.layer_types[:2])
    pallas = tuple(kernel for kernel in HOPPER.fused if kernel.name != "cudnn")
    model = abstract_model(shape, "bfloat16", None, Kernels(fused=pallas))

    def total(model, tokens):
        return model.hidden(tokens, depths=tokens)[0].sum()

    h100 = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)):
        traced = jax.jit(jax.grad(total)).trace(model, np.zeros((2, 256), np.int32))
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("xla.gpu.triton") >= 3


def test_cudnn_is_given_an_even_length_and_the_padding_changes_nothing(monkeypatch):
    """JAX refuses its gradient at an odd one."""
    real, lengths = jax.nn.dot_product_attention, set()

    def stand_in(q, k, v, *, implementation=None, **masks):
        if implementation == "cudnn":
            lengths.update({q.shape[1], k.shape[1]})
        return real(q, k, v, **masks)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    assert error_against_xla(cudnn.KERNEL, FEW_HEADS, jax.devices()[0]) < 0.01
    assert lengths == {260}


@pytest.mark.parametrize(
    ("dtype", "capability", "split", "expected"),
    [
        ("bfloat16", 9.0, False, {"cudnn", *PALLAS}),
        ("bfloat16", 8.0, False, PALLAS),  # heads of 256 need Hopper
        ("bfloat16", 7.5, False, set()),
        ("bfloat16", 9.0, True, set()),
        ("float32", 9.0, False, set()),
    ],
)
def test_kernels_follow_the_device_the_dtype_and_the_mesh(dtype, capability, split, expected):
    assert set(suitable_kernels(QWEN, dtype, capability, split).names().values()) == expected


def wrong_gradient(*qkv):
    return 2 * causal(*qkv) - jax.lax.stop_gradient(causal(*qkv))


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda q, k, v, ends: causal(q, k, v, None), "differ"),
        (lambda q, k, v, ends: jax.nn.dot_product_attention(q, k, v), "differ"),  # not causal
        (wrong_gradient, "differ"),
        (lambda *qkv: causal(*qkv) * jnp.nan, "nan"),
        (cudnn.cudnn_attention, "."),  # it raises, with no GPU
    ],
)
def test_a_kernel_that_is_wrong_or_raises_gives_way_and_says_so(kernel, reason):
    with pytest.warns(UserWarning, match=f"cudnn is disabled.*{reason}"):
        assert not matches_xla(replace(cudnn.KERNEL, function=kernel), FEW_HEADS, jax.devices()[0])


def test_a_kernel_that_is_right_stays():
    assert matches_xla(replace(cudnn.KERNEL, function=causal), FEW_HEADS, jax.devices()[0])


def test_a_model_gets_the_kernels_of_its_devices_whatever_the_default_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    mesh = jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("data", "model"))
    assert find_base("tiny").load("bfloat16", mesh).kernels == CPU
    assert choice.compiler_options(mesh) is None
