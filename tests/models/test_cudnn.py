import jax
import pytest

from tribes_models import cudnn
from tribes_models.base import find_base
from tribes_models.published import PUBLISHED_SHAPES


@pytest.mark.parametrize(
    ("dtype", "capability", "allowed"),
    [("bfloat16", 9.0, True), ("bfloat16", 8.0, False), ("float32", 9.0, False)],
)
def test_heads_of_256_need_hopper_and_half_precision(dtype, capability, allowed):
    assert cudnn.cudnn_allows(PUBLISHED_SHAPES["Qwen/Qwen3.5-0.8B-Base"], dtype, capability) == allowed


def test_a_cudnn_that_raises_is_left_out(monkeypatch):
    monkeypatch.setattr(cudnn, "_capability", lambda device: 9.0)
    with pytest.warns(UserWarning, match="cuDNN attention is left out"):
        assert not find_base("tiny").load("bfloat16").cudnn


def test_the_trial_takes_a_kernel_that_is_right_and_no_other(monkeypatch):
    monkeypatch.setattr(cudnn, "_capability", lambda device: 9.0)
    monkeypatch.setattr(
        cudnn, "cudnn_attention", lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True)
    )
    assert find_base("tiny").load("bfloat16").cudnn
    monkeypatch.setattr(cudnn, "cudnn_attention", jax.nn.dot_product_attention)
    with pytest.warns(UserWarning, match="differ"):
        assert not find_base("tiny").load("bfloat16").cudnn
