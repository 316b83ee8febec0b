"""Rows that are prefix trees, against transformers on each sequence alone."""

import jax
import numpy as np
import pytest
import torch

from tests.models import reference
from tests.models.reference import assert_close, random_tokens
from tribes_models import ModelError
from tribes_models.base import find_base

PREFIX, LENGTH = 5, 24


def random_depths(seed):
    """A token goes on from the one before it, or from any of that one's ancestors, or is a root."""
    generator, depths = np.random.default_rng(seed), [0]
    while len(depths) < LENGTH:
        depths.append(depths[-1] + 1 if generator.random() < 0.7 else generator.integers(depths[-1] + 1))
    return depths


def sequences(tokens, depths):
    """For each token: its ancestors, and then itself."""
    path = []
    for token, depth in zip(tokens, depths, strict=True):
        path = [*path[:depth], token]
        yield path


@pytest.mark.parametrize(
    ("family", "unroll"),
    [
        ("qwen3_5", False),
        ("qwen3_5_unrolled", True),
        ("llama", True),
        ("mistral", True),
        ("gemma3_text", False),
    ],
)
def test_each_token_sees_the_prefix_and_its_ancestors_alone(tmp_path, family, unroll):
    theirs = reference.torch_base(family)
    model = find_base(str(reference.save_base(theirs, tmp_path))).load("float32", unroll=unroll)
    prefix, tokens = random_tokens(1, PREFIX, seed=1), random_tokens(3, LENGTH)
    depths = np.array([random_depths(seed) for seed in range(3)])
    read_at = np.stack([np.random.default_rng(seed).permutation(LENGTH) for seed in range(3)])

    @jax.jit
    def ours(model):
        cache = model.hidden(prefix, keep_cache=True)[1]
        return model.hidden(tokens, cache=cache, depths=depths, read_at=read_at)[0]

    @torch.no_grad()
    def alone(path):
        return theirs.model(torch.tensor([[*prefix[0], *path]]), use_cache=False).last_hidden_state[0, -1]

    expected = np.array(
        [[alone(path).numpy() for path in sequences(*row)] for row in zip(tokens, depths, strict=True)]
    )
    assert_close(ours(model), np.take_along_axis(expected, read_at[..., None], axis=1))


def test_a_tree_leaves_no_cache():
    tokens = random_tokens(1, 3)
    with pytest.raises(ModelError, match="depths"):
        find_base("tiny").load("float32").hidden(tokens, depths=np.array([[0, 1, 1]]), keep_cache=True)
