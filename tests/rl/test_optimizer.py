import jax
import numpy as np
import pytest
import torch

from tribes_jax.rl.optimizer import Optimizer
from tribes_jax.rl.settings import OptimSettings


@pytest.mark.parametrize("norm", [0.5, None])
def test_the_step_is_pytorchs_adamw(norm):
    settings = OptimSettings(lr=0.1, beta1=0.8, beta2=0.95, eps=1e-2, weight_decay=0.3, max_grad_norm=norm)
    start, *gradients = np.random.default_rng(0).standard_normal((4, 5), np.float32)
    weight = torch.nn.Parameter(torch.tensor(start))
    theirs = torch.optim.AdamW([weight], lr=0.1, betas=(0.8, 0.95), eps=1e-2, weight_decay=0.3)
    optimizer = Optimizer(settings)
    own, step = ({"w": start}, jax.jit(optimizer.init)({"w": start})), jax.jit(optimizer.step)
    for gradient in gradients:
        own, _ = step(own, {"w": gradient}, 0.1)
        weight.grad = torch.tensor(gradient)
        if norm:
            torch.nn.utils.clip_grad_norm_([weight], norm)
        theirs.step()
    np.testing.assert_allclose(own[0]["w"], weight.detach(), atol=1e-5)


def test_a_resume_may_turn_clipping_off():
    clipped, free = (Optimizer(OptimSettings(max_grad_norm=norm)) for norm in (1.0, None))
    assert jax.eval_shape(clipped.init, {"w": np.ones(2)}) == jax.eval_shape(free.init, {"w": np.ones(2)})


def test_the_rate_warms_up_from_the_first_update():
    rates = jax.jit(jax.vmap(Optimizer(OptimSettings(lr=0.4, warmup_updates=4)).learning_rate))(np.arange(5))
    assert rates.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.4])
