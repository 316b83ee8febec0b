from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tribes_jax
from tests.small import assert_trees_close, first_gradients, lively_state, small_trainer
from tribes_jax.envs.protocol import Channel, PrivilegedState
from tribes_jax.rl.choose.critic import Critic
from tribes_jax.rl.choose.returns import discounted_returns, question_advantages, td_errors, value_targets
from tribes_jax.rl.choose.rollout import partly_shared_gumbels
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import CriticSettings, MeshSettings
from tribes_jax.runs.checkpoints import arrays_to_state, state_to_arrays

STRONGER = {"critic.enabled": True, "rollout.shared_noise": 0.5}


def one_team(weight, size):
    """Its questions are to act, to speak and to note."""
    channels = (Channel(1, (0,), to_others=True), Channel(2, (1,), to_others=False))
    return SimpleNamespace(
        teams=("all",),
        team_size=size,
        individual_weights=(weight,),
        wording=lambda: SimpleNamespace(questions="abc"),
        privileged_state=lambda: PrivilegedState((2,), None, channels),
    )


def standard(values):
    return (values - values.mean()) / values.std()


def test_worked_td_errors_and_targets():
    rewards, values = jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])
    np.testing.assert_allclose(td_errors(rewards, values, 0.5), [1 + 2 - 3, 2 - 4])
    np.testing.assert_allclose(value_targets(rewards, values, 0.5), [3 + 0 + 0.4 * -2, 2])


@pytest.mark.parametrize("weight", [0.1, 0.9])
def test_with_a_full_trace_acting_is_credited_with_the_mixed_return_less_its_value(weight):
    generator = np.random.default_rng(0)
    rewards, values = generator.normal(size=(5, 2, 3)), generator.normal(size=(5, 2, 3, 3))
    found, _ = question_advantages(
        one_team(weight, 3), rewards, values, np.ones((5, 2, 3), bool), 0.9, CriticSettings(trace=1)
    )
    own = np.asarray(discounted_returns(jnp.array(rewards), 0.9)) - values[..., 0]
    mixed = weight * own + (1 - weight) * own.mean(axis=2, keepdims=True)
    np.testing.assert_allclose(found[..., 0], standard(mixed), atol=1e-5)


def test_speech_is_credited_with_what_the_others_gain_and_a_note_with_what_its_writer_does():
    values = np.zeros((2, 1, 3, 3), np.float32)
    values[1, 0, 0] = 1, 0, 1  # unit 0 gains by what it hears
    values[1, 0, 2] = 1, 1, 0  # unit 2 gains by its note
    arguments = (
        np.ones((2, 1, 3), np.float32),
        values,
        np.ones((2, 1, 3), bool),
        1,
        CriticSettings(trace=0, speech_scale=1),
    )
    found, spread = question_advantages(one_team(0.4, 3), *arguments)
    np.testing.assert_allclose(found[..., 1].ravel(), standard(np.array([0, 1, 1, 0, 0, 0])), atol=1e-5)
    noted = np.array([0, 0, 0.4 + 0.6 / 3, 0, 0, 0])
    np.testing.assert_allclose(found[..., 2].ravel(), (noted - noted.mean()) / spread[0], atol=1e-5)
    selfish, _ = question_advantages(one_team(1.0, 3), *arguments)
    assert not selfish[..., 1].any()


def test_a_channels_answer_changes_its_facts_and_nothing_else():
    world = tribes_jax.make("tribes", size=4, units=3, symbols_shown=2)
    key = jax.random.key(0)
    state, _ = jax.jit(world.reset)(key)

    @jax.jit
    def after(action):
        following, timestep = world.step(key, state, action)
        return world.facts(timestep.obs), world.privileged_state().read(following), timestep.reward

    quiet = np.zeros((12, 3), np.int32)
    facts, *rest = after(quiet)
    for channel in world.privileged_state().channels:
        action = quiet.copy()
        action[:, channel.question] = 1 + np.arange(12) % 8
        changed, *same = after(action)
        assert tuple(np.flatnonzero((changed != facts).any(axis=0))) == channel.facts
        assert not facts[:, np.array(channel.facts)].any()
        assert_trees_close(same, rest, tolerance=0)
    assert (rest[0] < np.array(world.privileged_state().sizes)).all()


def test_the_critic_learns_what_a_symbol_is_worth_under_each_secret():
    world = tribes_jax.make("tribes", units=16)
    critic = Critic(world, CriticSettings(lr=0.01), make_mesh(MeshSettings(), jax.devices()[:1]))
    generator, shape = np.random.default_rng(0), (19, 2, 64)
    facts = generator.integers(0, 2, (*shape, len(world.wording().phrases)), np.uint8)
    privileged_state = generator.integers(0, 2, (*shape, len(world.privileged_state().sizes)), np.uint8)
    alive = generator.random(shape) < 0.8
    alive[..., :16] = False
    worth = facts[..., world.privileged_state().channels[0].facts[0]] * (2.0 * privileged_state[..., 0] - 1)
    state = fresh = jax.jit(critic.init)(jax.random.key(0))
    fit = jax.jit(critic.fit)
    for _ in range(12):
        state = fit(state, facts, privileged_state, alive, np.where(alive, 1 + worth, 100))
    values = np.asarray(jax.jit(critic.values)(state.weights, facts, privileged_state))[alive]
    expected = np.stack([1 + worth, np.ones(shape), 1 + worth], axis=-1)[alive]
    assert np.abs(values - expected).mean(axis=0).max() < 0.1
    assert_trees_close(*(jax.tree.map(lambda leaf: leaf[0], each) for each in (state, fresh)), tolerance=0)


@pytest.mark.parametrize("chance", [0.25, 1])
def test_shared_noise_leaves_each_units_distribution_alone(chance):
    probabilities = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.1, 0.3, 0.6]])
    keys = jax.random.split(jax.random.key(0), 20_000)
    noise = jax.vmap(lambda key: partly_shared_gumbels(key, (3, 1, 3), chance))(keys)[:, :, 0]
    chosen = np.argmax(np.log(probabilities) + noise, axis=-1)
    np.testing.assert_allclose((chosen[..., None] == np.arange(3)).mean(axis=0), probabilities, atol=0.015)
    agreeing = chance + (1 - chance) * (probabilities[1] ** 2).sum()
    assert (chosen[:, 1] == chosen[:, 2]).mean() == pytest.approx(agreeing, abs=0.015)


@pytest.mark.slow
def test_an_update_with_a_critic_is_the_same_on_any_mesh_and_survives_a_checkpoint():
    def second_update(devices):
        trainer = small_trainer(STRONGER | {"optim.lr": 0, "critic.lr": 1e-4}, devices)
        state, _ = trainer.update(lively_state(trainer))
        restored = arrays_to_state(state_to_arrays(state), trainer.init(1))
        after, metrics = trainer.update(restored)
        assert_trees_close(after, trainer.update(state)[0], tolerance=0)
        assert metrics["sampler_drift"] < 1e-4 and after.critic.weights["value"].any(axis=1).all()
        return first_gradients(after), first_gradients(after.critic)

    assert_trees_close(second_update(4), second_update(1), tolerance=1e-3)
