"""What only a GPU can show. Run with `make test-gpu`."""

import jax
import numpy as np
import pytest

from tests.small import assert_trees_close, first_gradients, lively_state, small_trainer
from tribes_models.base import find_base

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU: run `make test-gpu`")


def test_float32_gradients_on_a_gpu_equal_those_on_the_cpu():
    trainer = small_trainer({"model.dtype": "float32"})
    state = lively_state(trainer)
    played = trainer.collect(trainer.model, state)
    found = first_gradients(trainer.learn(trainer.model, state, *played)[0])
    on_cpu = jax.device_put(jax.device_get((trainer.model, state, *played)), jax.devices("cpu")[0])
    assert_trees_close(found, first_gradients(jax.jit(trainer._learn)(*on_cpu)[0]), tolerance=1e-3)


@pytest.mark.parametrize("layout", ["shared", "kev"])
def test_a_bfloat16_update_at_the_real_shape_drifts_little_and_never_waits_for_the_host(layout):
    real_shape = {"model.base": "Qwen/Qwen3.5-0.8B-Base", "model.random_weights": True}
    trainer = small_trainer(real_shape | {"agent.layout": layout, "rollout.worlds": 8}, jax.device_count())
    state = trainer.init(0)
    trainer.compile(state)
    with jax.transfer_guard("disallow"):
        _, metrics = jax.block_until_ready(trainer.update(state))
    assert trainer.model.embedding[...].dtype == "bfloat16"
    assert metrics["skipped_steps"] == 0
    assert metrics["sampler_drift"] < 0.02


def test_cudnn_gives_the_same_logits_as_xla():
    model = find_base("tiny").load("bfloat16")
    if not model.cudnn:
        pytest.skip("cuDNN attention does not run on this GPU")
    tokens = np.random.default_rng(0).integers(0, 256, (2, 99))
    fused = jax.jit(type(model).logits)(model, tokens)
    model.cudnn = False
    assert_trees_close(fused, jax.jit(type(model).logits)(model, tokens), tolerance=0.05)
