"""Packed rows: their structure, and their gradients against transformers on each episode alone."""

from dataclasses import replace

import jax
import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import reference
from tribes_jax.agents.banks import init_bank
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.config.presets import load_config
from tribes_jax.envs.text_protocol import Message
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.write.batches import Example, _token_keys
from tribes_jax.rl.write.learner import WriteLearner
from tribes_jax.rl.write.packing import SEQUENCES_PER_ROW, pack, tree_of
from tribes_jax.rl.write.schedule import Phase
from tribes_models.base import find_base
from tribes_models.layout import Tree
from tribes_models.targets import factors_to_tensors


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 2**32), st.integers(1, 150), st.sampled_from([0, 1, 2, 4]), st.sampled_from([16, 48]))
def test_each_sequence_is_a_path_of_one_row_s_tree(seed, count, chunk, length):
    generator = np.random.default_rng(seed)
    sequences = [generator.choice(2, generator.integers(1, 17), p=[0.85, 0.15]) for _ in range(count)]
    rows = list(pack(sequences, length, chunk))
    assert sorted(number for row in rows for number, _ in row) == list(range(count))
    for row in rows:
        assert len(row) <= SEQUENCES_PER_ROW
        (depths, ends, parents), tokens = tree_of(row, length, chunk), {}
        later = [np.flatnonzero(depths[n + 1 :] <= depth) for n, depth in enumerate(depths)]
        assert ends.tolist() == [n + 1 + own[0] if len(own) else length for n, own in enumerate(later)]
        forks = np.bincount(parents[parents >= 0], minlength=length) > 1
        for number, path in row:
            assert depths[path].tolist() == list(range(len(path)))
            assert parents[path].tolist() == [-1, *path[:-1]]
            assert all(tokens.setdefault(n, token) == token for n, token in zip(path, sequences[number]))  # noqa: B905
            if chunk:
                assert forks[path].sum() <= 1 and (path % chunk == depths[path] % chunk).all()


def test_the_tree_is_the_one_that_its_depths_define():
    sequences = [np.array(own) for own in ([1, 2, 3, 4, 5], [1, 2, 6], [1, 7], [8, 9])]
    (row,) = pack(sequences, 12)
    depths, ends, parents = tree_of(row, 12)[:, None]
    jax.tree.map(
        np.testing.assert_array_equal, Tree.from_parents(depths, ends, parents, 3, 0), Tree.of(depths, 3)
    )


@pytest.mark.parametrize(("chunk", "tokens"), [(0, 2 * (200 + 8 * 30)), (64, 2 * (192 + 8 * 64))])
def test_a_group_s_prompt_appears_once(chunk, tokens):
    sequences = [np.array([group] * 200 + [reply] * 30) for reply in range(2, 10) for group in range(2)]
    (row,) = pack(sequences, 2048, chunk)
    assert max(path.max() for _, path in row) + 1 == tokens


def example(prefix, prompt, reply, advantage):
    ids = np.concatenate([prefix, prompt, reply]).astype(np.int32)
    sampled, nothing = np.arange(len(ids)) >= len(ids) - len(reply), np.zeros(len(ids), bool)
    blank = np.zeros(len(ids), np.float32)
    episode = Transcript(None, (), (), len(prefix), ids, sampled, nothing, blank, {}, (), False, None, 0.0)
    return Example(episode, sampled, nothing, advantage)


@pytest.mark.parametrize(
    ("family", "devices"),
    [("qwen3_5", 1), pytest.param("llama", 2, marks=pytest.mark.slow), ("gemma3_text", 1)],
)
def test_packed_rows_give_pytorch_s_log_probabilities_and_gradient(tmp_path, family, devices):
    theirs = reference.torch_base(family, vocab_size=800)
    reference.save_base(theirs, tmp_path)
    changes = {"agent.menu": False, "agent.max_episode_tokens": 160, "loss.objective": "grpo"}
    config, base = (
        load_config("babyai-smol", changes | {"lora.targets": ["q_proj", "v_proj", "up_proj"]}),
        find_base(str(tmp_path)),
    )
    mesh = make_mesh(config.mesh, jax.devices()[:devices])
    agent = build_agent(base, [Message("system", "Be brief.")], config.agent, config.lora)
    learner = WriteLearner(agent, base.load("float32", mesh), mesh, config.loss, config.resolved_optim, 16)
    generator = np.random.default_rng(0)
    bank = jax.eval_shape(lambda key: init_bank(key, base.shape, config.lora, head=False), jax.random.key(0))
    bank = jax.tree.map(lambda leaf: generator.normal(0, 0.05, leaf.shape).astype(np.float32), bank)
    # Groups with prompts of several chunks and of less than one, whose replies may start alike.
    prompts = [generator.integers(500, size=size) for size in (70, 41, 5)]
    examples = [
        example(agent.chat.shared_prefix.ids, prompt, generator.integers(3, size=size), generator.normal())
        for prompt in prompts
        for size in (1, 9, 40, 55, 60)
    ]
    examples += [examples[0], examples[1]._replace(advantage=2.0)]
    gradient, _ = learner.gradient(bank, examples, Phase("grpo", 0.0), detach=True)
    assert learner.tokens < 0.8 * sum(own.length for own in examples)

    lora = peft.LoraConfig(
        r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=config.lora.targets
    )
    policy = peft.get_peft_model(theirs, lora)
    named = {name.split("model.")[-1].replace(".default", ""): x for name, x in policy.named_parameters()}
    for name, tensor in factors_to_tensors(base.shape, bank["lora"]).items():
        named[name].data = torch.tensor(tensor)
    for own, found in zip(examples, learner.log_probabilities(bank, examples), strict=True):
        ids = torch.tensor(own.transcript.ids).long()
        logits = policy(ids[None, :-1], use_cache=False).logits[0]
        expected = -torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[own.written[1:]]
        assert found[own.written] == pytest.approx(expected.detach().numpy(), abs=2e-4)
        (-own.advantage * expected.mean() / len(examples)).backward()
    for name, tensor in factors_to_tensors(base.shape, jax.device_get(gradient["lora"])).items():
        expected = named[name].grad.numpy()
        assert np.abs(tensor - expected).max() < 1e-3 * np.abs(expected).max(), name


def test_tokens_with_other_menus_are_not_shared():
    plain = example([], [5, 6], [7, 8], 1.0)
    menus = [
        plain._replace(transcript=replace(plain.transcript, allowed={2: own})) for own in ((7, 8), (7, 9))
    ]
    (row,) = pack([_token_keys(own) for own in menus], 16)
    assert [path.tolist() for _, path in row] == [[0, 1, 2, 3], [0, 1, 4, 5]]


def sized_learner(**changes):
    config = load_config("babyai-smol", {"agent.menu": False, "agent.max_episode_tokens": 2048} | changes)
    base, mesh = find_base("tiny"), make_mesh(config.mesh, jax.devices()[:1])
    agent = build_agent(base, [], config.agent, config.lora)
    return WriteLearner(agent, base.load("float32", mesh), mesh, config.loss, config.resolved_optim, 256)


@pytest.mark.parametrize("longest", [30, 400, 2000])
def test_one_long_episode_does_not_lengthen_the_rows_of_the_others(longest):
    generator, learner = np.random.default_rng(0), sized_learner(**{"optim.microbatch": 4})
    replies = [generator.integers(500, size=size) for size in [longest, *generator.integers(2, 120, 255)]]
    examples = [example([], generator.integers(500, size=8), reply, 1.0) for reply in replies]
    batches = list(learner._microbatches(examples, "Learning"))
    assert sorted(n for own in batches for members in own.members.values() for n in members) == [*range(256)]
    assert sum(own.rows.tokens.size for own in batches) < 2.5 * sum(own.length for own in examples)


@pytest.mark.parametrize("microbatch", range(1, 10))
def test_no_microbatch_is_larger_than_the_one_that_is_planned(microbatch):
    learner = sized_learner(**{"optim.microbatch": microbatch, "agent.row_lengths": 2})
    sizes = [learner._size(length, 0) for length in learner.lengths]
    assert max(size.rows * size.length for size in sizes) == learner.microbatch_tokens
