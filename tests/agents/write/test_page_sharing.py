"""Decoding reads the pages of a group's prompt once."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.agents.write.alone import play_alone
from tests.agents.write.test_sampler import assert_logprobs_are_those_of_a_full_pass, set_up
from tribes_jax.agents.write import passes
from tribes_jax.agents.write.page_sharing import shared_pages
from tribes_models.kernels import choice


@pytest.mark.parametrize("seed", range(20))
def test_a_row_reads_only_pages_that_equal_its_own(seed):
    generator = np.random.default_rng(seed)
    prompts = [generator.integers(2, size=generator.integers(3, 12)) for _ in range(2)]

    def chat():
        reply = generator.integers(2, size=generator.integers(6))
        return int(generator.integers(2)), np.concatenate([prompts[generator.integers(2)], reply])

    by_shard = [[chat() for _ in range(generator.integers(shard == 0, 25))] for shard in range(2)]
    groups, places, (count, other) = shared_pages(by_shard, 24, 2)
    assert count == other >= (min(map(len, prompts)) // 2 if max(map(len, by_shard)) <= 16 else 0)
    for shard, chats in enumerate(by_shard if count else []):
        for row, (adapter, ids) in enumerate(chats):
            group, member = divmod(places[shard, row], groups.shape[2])
            first_adapter, first_ids = chats[groups[shard, group, 0]]
            assert groups[shard, group, member] == row and first_adapter == adapter
            assert len(ids) >= 2 * count and (ids[: 2 * count] == first_ids[: 2 * count]).all()


@pytest.mark.parametrize(
    ("family", "devices"), [("llama", 1), pytest.param("qwen3_5", 2, marks=pytest.mark.slow)]
)
def test_shared_pages_give_the_log_probabilities_of_a_full_pass(tmp_path, monkeypatch, family, devices):
    jax.config.update("jax_disable_most_optimizations", True)
    counts = []

    def recorded(*arguments):
        counts.append((found := shared_pages(*arguments)).pages[0])
        return found

    monkeypatch.setattr(choice, "CPU", replace(choice.CPU, attention_block=4))
    monkeypatch.setattr(passes, "CPU_SIZES", passes.CPU_SIZES[:1])
    monkeypatch.setattr(passes, "NARROW_BASE", 0)
    monkeypatch.setattr(passes, "shared_pages", recorded)
    own = set_up(tmp_path, family, data=devices, slots=12)
    tasks = [own.world.training_task(0, n // 5) for n in range(15)]
    episodes = play_alone(own.sampler, own.world, tasks, [(3, n) for n in range(15)], own.bank)
    assert max(counts) >= 2
    assert_logprobs_are_those_of_a_full_pass(own, episodes)
