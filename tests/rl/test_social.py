"""Local credit, positive signalling and the entropy's schedule."""

from itertools import product

import jax
import numpy as np
import pytest
from scipy.stats import entropy

import tribes_jax
from tests.rl.test_critic import one_team, standard
from tests.small import small_trainer
from tribes_jax.rl.choose.loss import decision_terms
from tribes_jax.rl.choose.returns import question_advantages, sum_over_teammates
from tribes_jax.rl.choose.rollout import Decisions, Rollout, partly_shared_gumbels
from tribes_jax.rl.choose.signalling import signalling_advantages, signalling_rewards
from tribes_jax.rl.policy_loss import PolicyLoss
from tribes_jax.rl.settings import CriticSettings, LossSettings


@pytest.mark.parametrize(("radius", "axes"), [(0, 2), (1, 2), (3, 1), (2, 3), (500, 2)])
def test_local_sums_are_those_of_a_plain_loop(radius, axes):
    generator = np.random.default_rng(radius)
    values = generator.normal(size=(2, 2, 12)).astype(np.float32)
    # Their differences overflow the type that they are stored in.
    positions = generator.choice(np.int8([-128, 0, 1, 2, 127]), (2, 2, 12, axes))
    expected = np.zeros_like(values)
    for tick, world, unit, other in product(range(2), range(2), range(12), range(12)):
        places = positions[tick, world].astype(int)
        if unit // 6 == other // 6 and np.abs(places[unit] - places[other]).sum() <= radius:
            expected[tick, world, unit] += values[tick, world, other]
    np.testing.assert_allclose(sum_over_teammates(2, positions, radius, values), expected, atol=1e-5)


@pytest.mark.parametrize("weight", [0, 0.3, 1])
def test_local_credit_keeps_the_weight_of_every_term_that_it_keeps(weight):
    """Units 0 and 1 stand together, and unit 2 far away. With no values, a TD error is the reward."""
    rewards = np.random.default_rng(0).normal(size=(1, 6, 3))
    positions = np.broadcast_to(np.array([[0, 0], [0, 1], [5, 5]]), (1, 6, 3, 2))

    def acting(radius):
        arguments = rewards, np.zeros((1, 6, 3, 3)), np.ones((1, 6, 3), bool), 1
        settings = CriticSettings(credit_radius=radius)
        return question_advantages(one_team(weight, 3), *arguments, settings, positions)[0][..., 0]

    near = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1]])
    expected = weight * rewards + (1 - weight) * rewards @ near / 3
    np.testing.assert_allclose(acting(1), standard(expected), atol=1e-5)
    np.testing.assert_allclose(acting(10), acting(None), atol=1e-5)


def test_a_units_position_is_its_row_and_column():
    world = tribes_jax.make("tribes", size=200, units=5)
    state, _ = jax.jit(world.reset)(jax.random.key(0))
    rows, columns = np.array(world.privileged_state().positions(state), int).T
    assert (200 * rows + columns).tolist() == state.cell.tolist() and rows.max() > 127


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
def test_each_question_takes_its_own_entropy_coefficient(per_question):
    chances = np.array([[[0.5, 0.5], [0.9, 0.1]]], np.float32)
    decisions = Decisions(np.zeros((1, 2), np.uint8), None, np.log(chances[..., 0]))
    advantages, ppo = np.zeros((1, 2) if per_question else 1), PolicyLoss(LossSettings(entropy=7), "choose")
    terms = decision_terms(
        ppo, np.log(chances), decisions, advantages, entropy_coefficients=np.array([0.1, 0.3])
    )
    entropies = entropy(chances[0], axis=-1)
    assert terms["loss"][0] == pytest.approx(-entropies @ [0.1, 0.3], rel=1e-5)
    assert terms["entropy"][0] == pytest.approx(entropies.sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "halfway", "afterwards"),
    [
        ({"loss.final_entropy": 0.1}, [0.3] * 3, [0.1] * 3),
        ({"loss.final_entropy": 0.1, "loss.message_entropy": 0}, [0.3, 0, 0], [0.1, 0, 0]),
        ({"loss.message_entropy": 0.2}, [0.5, 0.2, 0.2], [0.5, 0.2, 0.2]),
        ({"loss.final_entropy": 0.1, "optim.decay_updates": 0}, [0.5] * 3, [0.5] * 3),
    ],
)
def test_the_entropy_falls_until_the_decay_ends_but_not_for_messages(settings, halfway, afterwards):
    trainer = small_trainer({"loss.entropy": 0.5, "optim.decay_updates": 10} | settings)
    found = [trainer.entropy_coefficients(np.int32(update)) for update in (5, 20)]
    np.testing.assert_allclose(found, [halfway, afterwards], atol=1e-6)


def test_messages_can_be_left_out_of_the_shared_noise():
    trainer = small_trainer({"rollout.shared_noise": 1, "rollout.shared_message_noise": False})
    noise = np.asarray(partly_shared_gumbels(jax.random.key(0), (4, 3, 10), trainer.shared_noise()))
    assert (noise == noise[0]).all(axis=(0, 2)).tolist() == [True, False, False]
