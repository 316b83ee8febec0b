"""Positive signalling, shared noise and the entropy's schedule."""

import jax
import numpy as np
import pytest
from scipy.stats import entropy

import tribes_jax
from tests.rl.test_critic import standard
from tests.small import assert_trees_close, lively_state, small_trainer
from tribes_jax.rl.choose.loss import decision_terms
from tribes_jax.rl.choose.rollout import Decisions, Rollout, partly_shared_gumbels
from tribes_jax.rl.choose.signalling import signalling_advantages, signalling_rewards
from tribes_jax.rl.policy_loss import PolicyLoss
from tribes_jax.rl.settings import LossSettings


def test_a_message_earns_what_it_adds_to_an_ideal_listeners_belief_and_silence_nothing():
    counts = np.random.default_rng(0).integers(1, 50, (3, 2, 5))
    for own, free, costly in zip(
        counts, *(signalling_rewards(counts, cost) for cost in (0, 0.25)), strict=True
    ):
        spoken = own[:, 1:]
        gains = entropy(spoken, own.sum(axis=1, keepdims=True))  # KL of each posterior from the prior
        np.testing.assert_allclose(np.average(free[:, 1:], 0, spoken), gains, atol=1e-6)
        np.testing.assert_allclose(
            (free - costly)[:, 1:], 0.25 * np.average(gains, 0, spoken.sum(0)), atol=1e-6
        )
        assert not free[:, 0].any() and not costly[:, 0].any()


def test_each_team_is_rewarded_for_keeping_to_its_own_code_and_the_dead_do_not_count():
    world = tribes_jax.make("tribes", factions=2, units=10)
    secret = np.arange(8).reshape(8, 1, 1) % 2 + np.zeros((8, 1, 20), int)
    said = np.where(np.arange(20) < 10, 1 + secret, 2 - secret)  # opposite codes
    said[..., [0, 10]] = 3 - said[..., [0, 10]]  # one liar in each
    alive = np.broadcast_to(np.arange(20) % 10 < 4, said.shape)
    said = np.where(alive, said, said[..., [0] * 10 + [10] * 10])  # the dead would outvote the honest
    actions = np.stack([said, said, said], axis=-1).astype(np.uint8)
    rollout = Rollout(alive, Decisions(actions), None, secret[..., None].astype(np.uint8))
    found = np.asarray(signalling_advantages(world, rollout, 0))
    assert not found[..., [0, 2]].any()
    expected = np.tile(standard(np.array([0, 1, 1, 1])), (8, 1, 2))
    np.testing.assert_allclose(found[..., 1][alive].reshape(8, 1, 8), expected, atol=1e-4)


@pytest.mark.parametrize("per_question", [False, True])
def test_a_scheduled_entropy_coefficient_replaces_the_setting(per_question):
    chances = np.array([[[0.5, 0.5], [0.9, 0.1]]], np.float32)
    decisions = Decisions(np.zeros((1, 2), np.uint8), None, np.log(chances[..., 0]))
    advantages, ppo = np.zeros((1, 2) if per_question else 1), PolicyLoss(LossSettings(entropy=7), "choose")
    terms = decision_terms(ppo, np.log(chances), decisions, advantages, entropy_coefficient=np.float32(0.3))
    entropies = entropy(chances[0], axis=-1)
    assert terms["loss"][0] == pytest.approx(-0.3 * entropies.sum(), rel=1e-5)
    assert terms["entropy"][0] == pytest.approx(entropies.sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "halfway", "afterwards"),
    [
        ({"loss.final_entropy": 0.1}, 0.3, 0.1),
        ({"loss.final_entropy": 0.1, "loss.entropy": 0}, 0.05, 0.1),
        ({"loss.final_entropy": 0.1, "optim.decay_updates": 0}, 0.5, 0.5),
    ],
)
def test_the_entropy_falls_until_the_decay_ends(settings, halfway, afterwards):
    trainer = small_trainer({"loss.entropy": 0.5, "optim.decay_updates": 10} | settings)
    found = [trainer.entropy_coefficient(np.int32(update)) for update in (5, 20)]
    np.testing.assert_allclose(found, [halfway, afterwards], atol=1e-6)


def test_messages_can_be_left_out_of_the_shared_noise():
    trainer = small_trainer({"rollout.shared_noise": 1, "rollout.shared_message_noise": False})
    noise = np.asarray(partly_shared_gumbels(jax.random.key(0), (4, 3, 10), trainer.shared_noise()))
    assert (noise == noise[0]).all(axis=(0, 2)).tolist() == [True, False, False]


SOCIAL = {"critic.enabled": True, "rollout.group_size": 1, "rollout.shared_noise": 1, "loss.signalling": 0.6}
SOCIAL |= {"loss.entropy": 0.5, "loss.final_entropy": 0.1, "optim.decay_updates": 10}
SOCIAL |= {"optim.algorithm": "muon"}


@pytest.mark.slow
def test_an_update_uses_and_logs_the_scheduled_entropy_coefficient():
    trainer = small_trainer(SOCIAL)
    state = lively_state(trainer)
    trainer.compile(state)
    played = trainer.collect(trainer.model, state)
    first, last = (
        trainer.learn(trainer.model, lively_state(trainer)._replace(update=state.update + n), *played)[1]
        for n in (0, 10)
    )
    first, last = jax.tree.map(float, (first, last))
    assert [first["entropy_coefficient"], last["entropy_coefficient"]] == pytest.approx([0.5, 0.1])
    assert last["loss"] - first["loss"] == pytest.approx(0.4 * first["entropy"], rel=1e-4)


@pytest.mark.slow
def test_the_social_learner_takes_the_same_step_on_four_devices():
    def step(devices):
        trainer = small_trainer(SOCIAL | ({"mesh.model": 2} if devices > 1 else {}), devices)
        before = jax.device_get(lively_state(trainer).banks)
        after, metrics = trainer.update(lively_state(trainer))
        moved = jax.tree.map(np.subtract, jax.device_get(after.banks["lora"]), before["lora"])
        return moved, float(metrics["loss"])

    (found, loss), (expected, expected_loss) = step(4), step(1)
    assert_trees_close(found, expected, 1e-2)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
