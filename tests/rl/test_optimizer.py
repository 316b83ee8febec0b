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


@pytest.mark.parametrize("shape", [(4, 12), (12, 4)])
def test_muon_steps_each_factor_as_pytorchs_does_and_the_head_by_adam(shape):
    generator = np.random.default_rng(0)
    start, *gradients = generator.standard_normal((4, 2, 3, *shape), np.float32)  # [layers, experts, ...]
    factor, head = (
        torch.nn.Parameter(torch.tensor(start[1, 2])),
        torch.nn.Parameter(torch.tensor(start[0, 0])),
    )
    theirs = [
        torch.optim.Muon([factor], lr=0.1, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([head], lr=0.1),
    ]

    def bank(values):
        return {"lora": {"mlp.up_proj": {"a": values}}, "head": {"weight": values[0, 0]}}

    optimizer = Optimizer(OptimSettings(algorithm="muon", max_grad_norm=None))
    own, step = (bank(start), jax.jit(optimizer.init)(bank(start))), jax.jit(optimizer.step)
    for gradient in gradients:
        own, _ = step(own, bank(gradient), 0.1)
        factor.grad, head.grad = torch.tensor(gradient[1, 2]), torch.tensor(gradient[0, 0])
        for each in theirs:
            each.step()
    # PyTorch orthogonalises in bfloat16, and does not correct the momentum's bias.
    moved, expected = (
        own[0]["lora"]["mlp.up_proj"]["a"][1, 2] - start[1, 2],
        factor.detach().numpy() - start[1, 2],
    )
    assert np.linalg.norm(moved - expected) < 0.1 * np.linalg.norm(expected)
    np.testing.assert_allclose(own[0]["head"]["weight"], head.detach(), atol=1e-5)


def test_muon_leaves_a_factor_with_no_gradient_alone_and_needs_no_head():
    """LoRA's A has none at first, and a text policy has no head."""
    optimizer, bank = (
        Optimizer(OptimSettings(algorithm="muon")),
        {"lora": {"a": np.ones((1, 2, 3), np.float32)}},
    )
    (after, _), outcome = optimizer.step((bank, optimizer.init(bank)), jax.tree.map(np.zeros_like, bank), 0.1)
    assert outcome["taken"] and (after["lora"]["a"] == 1).all()
