"""Top-k, top-p and min-p from the settings through the sampler to the learner, against transformers."""

from dataclasses import replace
from types import SimpleNamespace

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.agents.write.alone import play_alone
from tests.agents.write.bases import chat_base, random_bank
from tests.models.warpers import kept_by_transformers
from tests.runs.made_up import WRITER, make_run, quick_export
from tests.small import assert_trees_close
from tests.text_world import Guessing
from tribes_jax.agents.settings import AgentSettings, LoraSettings
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.sampler import Sampler
from tribes_jax.config.presets import load_config
from tribes_jax.errors import InputError
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import LossSettings, MeshSettings, OptimSettings
from tribes_jax.rl.write.batches import Example, equal_examples
from tribes_jax.rl.write.learner import WriteLearner
from tribes_jax.rl.write.schedule import Phase

CAP, TEMPERATURE, TRUNCATION = 160, 0.7, {"top_k": 30, "top_p": 0.85, "min_p": 0.05}
SETTINGS = AgentSettings(
    kind="write", temperature=TEMPERATURE, max_reply_tokens=5, max_episode_tokens=CAP, **TRUNCATION
)
ECHO, ENTROPY = 0.5, 0.3


def set_up(folder, data=1, split=1):
    base, lora = chat_base(folder), LoraSettings(targets=("v_proj", "lm_head"))
    mesh = make_mesh(MeshSettings(data, split), jax.devices()[: data * split])
    agent, model = build_agent(base, Guessing.shared_prefix, SETTINGS, lora), base.load("float32", mesh)
    own = SimpleNamespace(model=model, bank=random_bank(base.shape, lora.targets, spread=0.3))
    own.free, own.held = agent, replace(agent, settings=replace(SETTINGS, menu=True))
    own.sampler, loss = Sampler(agent, model, mesh, 4), LossSettings(objective="importance", entropy=ENTROPY)
    own.learner = WriteLearner(own.held, model, mesh, loss, OptimSettings(microbatch=3), 6)
    own.learner.lengths = own.learner.lengths[-1:]  # to compile once
    own.episodes = play(own, own.free) + play(own, own.held)
    return own


def play(own, agent, **options):
    own.sampler.agent, world = agent, Guessing()
    tasks = [world.training_task(0, n) for n in range(3)]
    return play_alone(own.sampler, world, tasks, [(3, n) for n in range(3)], own.bank, **options)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return set_up(tmp_path_factory.mktemp("base"))


def stacked(episodes, name):
    return np.stack([np.pad(getattr(one, name), (0, CAP - len(one.ids))) for one in episodes])


def logits_of(own, episodes, bank):
    """[episodes, CAP, vocabulary], from one plain pass: what each token was drawn from."""
    return jnp.roll(own.model.logits(stacked(episodes, "ids"), lora=own.free.adapter(bank)), 1, axis=1)


def sets_of(own, episodes):
    """Like `logits_of`: the menu's ids, and of those what transformers keeps where a token was sampled."""
    logits, sampled = np.array(logits_of(own, episodes, own.bank)), stacked(episodes, "sampled")
    for row, episode in enumerate(episodes):
        for place, ids in episode.allowed.items():
            logits[row, place, ~np.isin(np.arange(logits.shape[-1]), ids)] = -np.inf
    offered = np.isfinite(logits)
    kept = offered.copy()
    kept[sampled] = kept_by_transformers(logits[sampled], TEMPERATURE, **TRUNCATION)
    return offered, kept


def policy_of(own, episodes, bank, sets, temperature=TEMPERATURE):
    return distrax.Categorical(jnp.where(sets, logits_of(own, episodes, bank) / temperature, -1e9))


def examples_of(episodes):
    return [Example(one, one.sampled, one.body, n - 2.5) for n, one in enumerate(episodes)]


def test_the_sampler_records_the_set_and_the_probabilities_that_transformers_gives(own):
    ids, sampled, logprobs, counts = (
        stacked(own.episodes, n) for n in ("ids", "sampled", "logprobs", "kept")
    )
    offered, kept = sets_of(own, own.episodes)
    expected = np.asarray(policy_of(own, own.episodes, own.bank, kept).log_prob(ids))
    np.testing.assert_allclose(logprobs[sampled], expected[sampled], atol=1e-4)
    np.testing.assert_array_equal(counts, kept.sum(axis=2) * sampled * (offered.sum(axis=2) > 1))
    assert counts[:3].max() > 5 and (kept != offered)[3:].any()  # without the menu, and with it


def test_the_learners_gradient_is_that_of_the_samplers_distribution_and_echo_is_not_truncated(own):
    episodes, examples = own.episodes, examples_of(own.episodes)
    ids, sampled, body, sampler = (stacked(episodes, n) for n in ("ids", "sampled", "body", "logprobs"))
    advantages, kept = np.float32([[one.advantage] for one in examples]), sets_of(own, episodes)[1]

    def loss(bank):
        policy = policy_of(own, episodes, bank, kept)
        now, entropy = policy.log_prob(ids), policy.entropy().mean(where=sampled)
        gain = (advantages * jnp.exp(jnp.where(sampled, now - sampler, 0))).sum(where=sampled)
        return -gain - ENTROPY * entropy - ECHO * now.mean(where=body), entropy

    (expected, entropy), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(own.bank)
    found, sums = own.learner.gradient(own.bank, examples, Phase("importance", ECHO))
    assert_trees_close(found, gradient, 1e-3)
    assert sums["log_ratio_size"] / sampled.sum() < 1e-5
    np.testing.assert_allclose([sums["loss"], sums["entropy"] / sampled.sum()], [expected, entropy], 1e-4)


def test_under_other_weights_a_sampled_token_stays_in_a_set_of_the_same_size(own):
    episodes, base = own.episodes[:3], own.learner.zeros_like(own.bank)
    found = own.learner.log_probabilities(base, examples_of(episodes))
    fallen = 0
    for episode, logprobs, logits in zip(
        episodes, found, np.asarray(logits_of(own, episodes, base)), strict=True
    ):
        for place in np.flatnonzero(episode.sampled):
            scaled, token, count = logits[place] / TEMPERATURE, episode.ids[place], episode.kept[place]
            others = np.sort(np.delete(scaled, token))[::-1][: count - 1]
            expected = scaled[token] - np.logaddexp.reduce([scaled[token], *others])
            assert logprobs[place] == pytest.approx(expected, abs=1e-4)
            fallen += (scaled > scaled[token]).sum() >= count
    assert fallen > 5


def test_scripted_replies_are_imitated_under_the_whole_distribution(own):
    episodes = play(own, own.free, player=Guessing.players[0])
    assert all(episode.kept is None for episode in episodes)
    expected = policy_of(own, episodes, own.bank, True).log_prob(stacked(episodes, "ids"))
    found = own.learner.log_probabilities(own.bank, examples_of(episodes))
    for episode, ours, theirs in zip(episodes, found, np.asarray(expected), strict=True):
        places = np.flatnonzero(episode.sampled)
        np.testing.assert_allclose(ours[places], theirs[places], atol=1e-4)


def test_greedy_decoding_is_not_truncated(own):
    episodes = play(own, own.free, temperature=0)
    ids, sampled, logprobs = (stacked(episodes, name) for name in ("ids", "sampled", "logprobs"))
    policy = policy_of(own, episodes, own.bank, True, temperature=1)
    np.testing.assert_array_equal(ids[sampled], policy.mode()[sampled])
    np.testing.assert_allclose(logprobs[sampled], policy.log_prob(ids)[sampled], atol=1e-4)
    assert all(episode.kept is None for episode in episodes)


def test_equal_episodes_whose_sets_were_rounded_apart_do_not_share_a_row(own):
    first = own.episodes[0]
    episodes = first, replace(first, kept=first.kept + first.sampled), replace(first, kept=first.kept.copy())
    assert equal_examples([Example(one, one.sampled, one.body) for one in episodes]) == [[0, 2], [1]]


@pytest.mark.slow
def test_a_sharded_vocabulary_draws_the_same_tokens_and_gives_the_same_gradient(own, tmp_path):
    jax.config.update("jax_disable_most_optimizations", True)
    split = set_up(tmp_path, data=2, split=2)
    assert not split.model.head_table.is_fully_replicated
    for name in ("ids", "kept", "logprobs"):
        np.testing.assert_allclose(stacked(split.episodes, name), stacked(own.episodes, name), atol=1e-4)
    found, expected = (
        one.learner.gradient(one.bank, examples_of(one.episodes), Phase("importance", ECHO))[0]
        for one in (split, own)
    )
    assert_trees_close(found, expected, 1e-3)


def test_the_settings_are_off_by_default_and_only_a_sampling_writer_reads_them():
    assert AgentSettings(kind="write").truncation == replace(SETTINGS, temperature=0).truncation == {}
    assert SETTINGS.truncation == TRUNCATION
    for settings, warnings in (
        (WRITER, []),
        ({}, ["--agent.top-p has no effect with --agent.kind choose."]),
        (WRITER | {"agent.temperature": 0}, ["--agent.top-p has no effect with --agent.temperature 0."]),
    ):
        found = load_config(None, settings | {"agent.top_p": 0.9}).without_effect()
        assert [warning for warning in found if "top-p" in warning] == warnings


@pytest.mark.parametrize(
    ("name", "value"), [("top_k", -1), ("top_p", 1.5), ("top_p", np.nan), ("min_p", -0.1)]
)
def test_a_value_out_of_range_is_refused(name, value):
    with pytest.raises(InputError, match=AgentSettings.flag(name)):
        replace(SETTINGS, **{name: value})


@pytest.mark.parametrize(("name", "value"), [("temperature", 0), ("top_k", 1), ("top_p", 0), ("min_p", 1)])
def test_a_setting_that_leaves_one_token_is_named(name, value):
    assert SETTINGS.greedy_flag is None
    assert replace(SETTINGS, **{name: value}).greedy_flag == f"{AgentSettings.flag(name)} {value}"


def test_a_model_card_states_those_that_are_on(tmp_path):
    make_run(tmp_path / "run", WRITER | {"agent.top_k": 20, "agent.min_p": 0.05})
    card = (quick_export(tmp_path / "run", tmp_path / "out", "native") / "README.md").read_text()
    assert "temperature 1, top-k 20, min-p 0.05, thinking off" in card
