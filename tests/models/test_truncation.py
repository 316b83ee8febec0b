"""Top-k, top-p and min-p, against transformers' logits warpers and torch's autodiff."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.agents.write.bases import SHAPES, random_bank
from tests.models.warpers import kept_by_transformers
from tests.small import assert_trees_close
from tribes_models.lora import HEAD, Lora
from tribes_models.truncation import NOT_ALLOWED, count_kept, truncate, truncate_to_count
from tribes_models.vocabulary import NO_TOKEN, score_among, score_tokens
from tribes_models.weights import random_model

torch = pytest.importorskip("torch")


def random_logits(seed, rows=48, options=700):
    """From nearly uniform to nearly certain; some rows are all negative, and some all positive."""
    generator = np.random.default_rng(seed)
    spread, shift = np.geomspace(0.1, 12, rows)[:, None], generator.choice([-60, 0, 60], (rows, 1))
    return np.float32(spread * generator.standard_normal((rows, options)) + shift)


def kept_by_us(logits, temperature, **truncation):
    return np.asarray(jax.jit(partial(truncate, **truncation))(logits, temperature)) > NOT_ALLOWED


def random_truncation(seed):
    generator = np.random.default_rng(seed)
    values = int(generator.integers(2, 200)), generator.uniform(0.3, 0.999), 10 ** generator.uniform(-3, -0.5)
    named = zip(("top_k", "top_p", "min_p"), values, strict=True)
    return {name: value for bit, (name, value) in enumerate(named) if seed >> bit & 1}


EXTREMES = [{"top_k": k} for k in (1, 699, 700, 5000)] + [{"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}]


@pytest.mark.parametrize(
    ("seed", "truncation"), list(enumerate([*map(random_truncation, range(16)), *EXTREMES]))
)
def test_the_kept_set_is_that_of_transformers(seed, truncation):
    logits, temperature = random_logits(seed), (0.01, 0.6, 1.0, 1.7, 8.0)[seed % 5]
    expected = kept_by_transformers(logits, temperature, **truncation)
    np.testing.assert_array_equal(kept_by_us(logits, temperature, **truncation), expected)


def test_at_a_real_vocabulary_only_rounding_separates_the_two():
    logits = random_logits(0, 6, 151_936)
    differs = kept_by_us(logits, 1.0, top_p=0.95) != kept_by_transformers(logits, 1.0, top_p=0.95)
    assert (np.asarray(jax.nn.softmax(logits)) * differs).sum(axis=1).max() < 2e-5


def test_equal_logits_stay_together_and_barred_ones_are_not_counted():
    logits = np.float32([[1, 0.0, -0.0, -1, -9], [2, 2, 2, 2, 2], [3, *[NOT_ALLOWED] * 4]])
    np.testing.assert_array_equal(
        kept_by_us(logits, 1.0, top_k=2)[:2], kept_by_transformers(logits, 1.0, 2)[:2]
    )
    for truncation in ({"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.3}):
        assert count_kept(truncate(logits, 1.0, **truncation)).tolist() == [3, 5, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_not_hidden(bad):
    truncated = truncate(jnp.array([[1, bad, 0, 2]]), 1.0, top_k=2, top_p=0.5, min_p=0.1)
    assert not np.isfinite(jax.nn.log_softmax(truncated)).any()


@pytest.mark.parametrize("seed", range(1, 8))
def test_a_count_gives_the_set_back_whichever_of_its_tokens_was_sampled(seed):
    logits = random_logits(seed).round(2)  # with ties
    kept = kept_by_us(logits, 1.0, **random_truncation(seed))
    noise = np.random.default_rng(seed).random(logits.shape)
    for order in (noise, -logits):  # any token, and the least likely
        sampled = np.arange(logits.shape[1]) == np.where(kept, order, -np.inf).argmax(axis=1)[:, None]
        found = jax.jit(truncate_to_count)(logits, sampled, kept.sum(axis=1))
        np.testing.assert_array_equal(found > NOT_ALLOWED, kept)


def test_a_token_that_falls_in_rank_keeps_a_probability_that_never_jumps():
    logits = np.tile(np.float32([0, 2, 1, 0.5, -1, -3]), (800, 1))
    logits[:, 0] = np.linspace(3.001, -5, 800)
    truncated = truncate_to_count(logits, np.arange(6) == 0, np.full(800, 3))
    steps = np.diff(jax.nn.log_softmax(truncated)[:, 0])
    assert (count_kept(truncated) == 3).all() and -0.011 < steps.min() < steps.max() < 0


@pytest.mark.parametrize("menu", [False, True])
def test_scores_and_their_gradients_are_those_of_the_truncated_distribution(menu):
    shape, generator, places = SHAPES["llama"], np.random.default_rng(0), 150  # three slices of logits
    model, factors = random_model(shape, "float32"), random_bank(shape, [HEAD], spread=0.3)["lora"]
    hidden, weights = (
        generator.standard_normal(s, np.float32) for s in ((places, shape.hidden), (2, places))
    )
    allowed = generator.permuted(np.tile(np.arange(shape.vocabulary), (places, 1)), axis=1)[:, :12]
    allowed[::2, 7:] = NO_TOKEN
    offered = (allowed[..., None] == np.arange(shape.vocabulary)).any(axis=1) | (not menu)
    wanted, whole = menu | (generator.random(places) > 0.1), generator.random(places) < 0.2

    leaves = [torch.tensor(x, requires_grad=True) for x in (factors[HEAD]["a"], factors[HEAD]["b"], hidden)]
    table = torch.tensor(np.asarray(model.head_table)) + 2.0 * leaves[1][0] @ leaves[0][0]
    logits = (leaves[2] @ table.T).masked_fill(torch.tensor(~offered), -torch.inf)
    kept = kept_by_transformers(logits.detach().numpy(), 0.7, 40, 0.9, 0.01)
    kept[whole] = offered[whole]
    tokens = (kept * generator.random(kept.shape)).argmax(axis=1)
    policy = torch.distributions.Categorical(logits=logits.masked_fill(torch.tensor(~kept), -1e9) / 0.7)
    expected = torch.stack([policy.log_prob(torch.tensor(tokens)), policy.entropy()]) * torch.tensor(wanted)
    (expected * torch.tensor(weights)).sum().backward()

    def total(factors, hidden):
        score, given = (score_among, allowed) if menu else (score_tokens, wanted)
        counts = np.where(whole, 0, kept.sum(axis=1))
        found = jnp.stack(score(model, Lora(factors, 2.0), hidden, tokens, given, 0.7, True, counts))
        return (weights * found).sum(), found

    gradients, found = jax.jit(jax.grad(total, (0, 1), has_aux=True))(factors, hidden)
    assert 1 < kept[~whole].sum(axis=1).mean() < offered.sum(axis=1).mean() / 2
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)
    assert_trees_close(jax.tree.leaves(gradients), [leaf.grad.numpy() for leaf in leaves])
