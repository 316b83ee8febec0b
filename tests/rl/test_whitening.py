import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.small import assert_trees_close, small_trainer
from tribes_jax.rl.optimizer import Optimizer
from tribes_jax.rl.settings import OptimSettings
from tribes_jax.rl.whitening import fit_whitening
from tribes_models.pointer import init_head, row_logits

HIDDEN = 24
WHITENED = {"optim.whiten_head": True, "optim.head_lr_scale": 3}


def like_a_pretrained_base(seed):
    """States [decisions, 1, hidden] with a large common part, and labels that lie in a faint direction."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, 2, 256)
    states = generator.standard_normal((256, HIDDEN)) * np.geomspace(1, 0.01, HIDDEN)
    states[:, -1] += 0.2 * labels
    rotation = np.linalg.qr(generator.standard_normal((HIDDEN, HIDDEN)))[0]
    states = states @ rotation + 10 * generator.standard_normal(HIDDEN)
    return jnp.asarray(states[:, None], jnp.float32), labels, generator.standard_normal((2, HIDDEN))


def fitted_logits(states, labels, options, head, steps, whitening=None):
    optimizer = Optimizer(OptimSettings())

    def logits(bank):
        return row_logits(bank["head"], options[None], states[:, 0])

    def loss(bank):
        return optax.softmax_cross_entropy_with_integer_labels(logits(bank), labels).mean()

    def step(own, _):
        return optimizer.step(own, jax.grad(loss)(own[0]), jnp.float32(3e-3), whitening=whitening)

    bank = {"head": head}
    return np.asarray(logits(jax.lax.scan(step, (bank, optimizer.init(bank)), length=steps)[0][0]))


@pytest.mark.parametrize("seed", range(3))
def test_steps_are_those_of_plain_adam_on_whitened_states(seed):
    states, labels, options = like_a_pretrained_base(seed)
    whitening, head = fit_whitening(states), init_head(jax.random.key(seed), HIDDEN)
    weight = head["query"]["weight"] @ whitening.matrix
    same_policy = head | {"query": {"weight": weight, "bias": -weight @ whitening.mean}}
    expected = fitted_logits((states - whitening.mean) @ whitening.matrix, labels, options, head, 5)
    assert_trees_close(fitted_logits(states, labels, options, same_policy, 5, whitening), expected, 1e-2)


def test_a_faint_direction_is_learned_only_with_whitening():
    states, labels, options = like_a_pretrained_base(0)
    head = init_head(jax.random.key(0), HIDDEN)
    plain, whitened = (
        (fitted_logits(states, labels, options, head, 40, whitening).argmax(axis=1) == labels).mean()
        for whitening in (None, fit_whitening(states))
    )
    assert plain < 0.75 and whitened == 1


def test_states_that_never_differ_give_a_finite_matrix():
    assert np.isfinite(fit_whitening(jnp.ones((8, 1, HIDDEN))).matrix).all()


def test_the_head_has_its_own_learning_rate():
    bank = {"lora": {"a": jnp.zeros(3)}, "head": {"b": jnp.zeros(3)}}
    optimizer = Optimizer(OptimSettings(head_lr_scale=50))
    (stepped, _), _ = optimizer.step(
        (bank, optimizer.init(bank)), optax.tree.ones_like(bank), jnp.float32(1e-3)
    )
    assert_trees_close(stepped, {"lora": {"a": np.full(3, -1e-3)}, "head": {"b": np.full(3, -5e-2)}})


@pytest.mark.parametrize("layout", ["shared", pytest.param("kev", marks=pytest.mark.slow)])
def test_the_whitening_is_of_the_states_that_the_head_reads_in_play(layout):
    trainer = small_trainer(WHITENED | {"agent.layout": layout})
    agent, model, state = trainer.agent, trainer.model, trainer.init(0)
    rollout = jax.device_get(trainer.collect(model, state)[0])
    bank = jax.tree.map(lambda leaf: leaf[0], state.banks)
    facts = rollout.decisions.facts[rollout.alive]
    states = jax.jit(lambda: agent.decision_states(model, bank, agent.prefix(model, bank), facts))()
    assert states.shape == (len(facts), 3, model.shape.hidden)
    whitened = np.asarray((states - state.whitening.mean) @ state.whitening.matrix).reshape(
        -1, states.shape[-1]
    )
    assert np.abs(whitened.mean(axis=0)).max() < 0.5
    assert 0.7 < np.linalg.eigvalsh(np.cov(whitened.T)).max() < 4


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"mesh.data": 4}, {"mesh.data": 2, "mesh.model": 2}])
def test_an_update_with_whitening_is_the_same_on_any_mesh(mesh):
    alone, sharded = small_trainer(WHITENED), small_trainer(WHITENED | mesh, devices=4)
    first = alone.init(0)
    (expected, _), (found, _) = alone.update(first), sharded.update(sharded.init(0))
    assert_trees_close(expected.whitening, first.whitening, 0)
    assert_trees_close(found.whitening, first.whitening, 1e-3)
    assert_trees_close(*(state.optimizer[1].mu["head"]["query"] for state in (found, expected)), 1e-2)
