"""The PyTorch peer does the same job: so it is a fair peer, and an outside check of a whole update."""

import jax
import numpy as np
import pytest
import torch

from benchmarks.torch_policy import TorchPolicy, load_base
from benchmarks.torch_trainer import Decision, TorchTrainer
from tests.small import SMALL, assert_trees_close, first_gradients, lively_state, small_trainer
from tribes_jax.agents.banks import to_tensors
from tribes_jax.config.presets import load_config
from tribes_models.base import find_base


def weights_by_name(policy, team):
    return {
        f"{team}."
        + (name.removeprefix("model.").replace(".default", "") if "lora_" in name else f"head.{name}"): weight
        for name, weight in policy.named_parameters()
        if "lora_" in name or not name.startswith("model.")
    }


@pytest.mark.parametrize("layout", ["shared", pytest.param("kev", marks=pytest.mark.slow)])
def test_pytorch_finds_the_same_gradients_for_the_same_rollout(layout):
    trainer = small_trainer({"agent.layout": layout})
    state, shape, teams = lively_state(trainer), trainer.model.shape, trainer.world.teams
    played = trainer.collect(trainer.model, state)
    expected = to_tensors(shape, teams, first_gradients(trainer.learn(trainer.model, state, *played)[0]))

    config, base = load_config(None, SMALL), load_base(find_base("tiny"), torch.float32)
    policies = [TorchPolicy(base, config.lora, trainer.agent.prompt) for _ in teams]
    weights = {
        name: w for pair in zip(policies, teams, strict=True) for name, w in weights_by_name(*pair).items()
    }
    for name, tensor in to_tensors(shape, teams, state.banks).items():
        weights[name].data = torch.tensor(tensor)
    peer = TorchTrainer(config, policies, microbatch=16)
    alive, (actions, facts, log_probabilities), rewards, *_ = jax.device_get(played[0])
    advantages = peer.advantages(rewards, alive)
    for team, policy in enumerate(policies):
        places = [place for place in zip(*alive.nonzero(), strict=True) if place[2] // 3 == team]
        rows = [
            Decision(at, *(leaf[at].tolist() for leaf in (facts, actions, log_probabilities.sum(-1))))
            for at in places
        ]
        peer.backward(policy, rows, advantages)
    found = {name: np.zeros(w.shape) if w.grad is None else w.grad.numpy() for name, w in weights.items()}
    assert_trees_close(found, expected)

    before = policies[3].query.weight.clone()
    assert 48 <= peer.update() < 4 * 12 * 6
    assert not torch.equal(before, policies[3].query.weight)
