"""Sampling through slots, against one plain pass over the stored ids."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tests.agents.write.alone import play_alone
from tests.agents.write.bases import chat_base, random_bank
from tests.compilations import compile_optimized, count_compilations
from tests.text_world import WORDS, Guessing
from tribes_jax.agents.settings import LORA_TARGETS, AgentSettings, LoraSettings
from tribes_jax.agents.write import passes
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.programs import SamplerParams, draw
from tribes_jax.agents.write.sampler import Sampler
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import MeshSettings
from tribes_models.lora import Lora

CAP = 256
SETTINGS = AgentSettings(kind="write", temperature=0.7, max_reply_tokens=7, max_episode_tokens=CAP)


def set_up(
    folder, family, data=1, split=1, slots=4, opponent_adapters=(), shared_prefix=Guessing.shared_prefix
):
    base = chat_base(folder, family)
    mesh = make_mesh(MeshSettings(data, split), jax.devices()[: data * split])
    agent = build_agent(base, shared_prefix, SETTINGS, LoraSettings())
    # One token in eight ends a reply, so that replies differ in length.
    agent.chat.stop |= set(range(460, 520))
    model, bank = base.load("float32", mesh), random_bank(base.shape, (*LORA_TARGETS, "lm_head"))
    sampler = Sampler(agent, model, mesh, slots, opponent_adapters)
    return SimpleNamespace(
        agent=agent,
        model=model,
        bank=bank,
        sampler=sampler,
        world=Guessing(opponent_adapters=opponent_adapters),
    )


def play(own, numbers=range(10), menu=False, **options):
    own.sampler.agent = replace(own.agent, settings=replace(SETTINGS, menu=menu))
    tasks = [own.world.training_task(0, n // 2) for n in numbers]
    return play_alone(own.sampler, own.world, tasks, [(3, n) for n in numbers], own.bank, **options)


def full_pass(own, ids, lora=None):
    """[tokens, vocabulary]: the logits that each token was drawn from."""
    lora = lora or own.agent.adapter(own.bank)
    logits = own.model.logits(np.pad(ids, (0, CAP - len(ids)))[None], lora=lora)
    return np.roll(np.asarray(logits)[0, : len(ids)], 1, axis=0)


def assert_logprobs_are_those_of_a_full_pass(own, episodes, temperature=0.7):
    for episode in episodes:
        logits = full_pass(own, episode.ids).astype(np.float64) / temperature
        for place in np.flatnonzero(episode.sampled):
            offered = list(episode.allowed.get(place, range(logits.shape[1])))
            expected = logits[place, episode.ids[place]] - np.logaddexp.reduce(logits[place, offered])
            assert episode.logprobs[place] == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return set_up(tmp_path_factory.mktemp("base"), "qwen3_5")


def test_cached_turns_equal_one_full_pass(hybrid):
    episodes = play(hybrid)
    assert {len(episode.turns) for episode in episodes} == {3}
    assert {turn.cut for episode in episodes for turn in episode.turns} == {False, True}
    assert max(len(episode.ids) - episode.prefix_length for episode in episodes) > 64  # more than one block
    assert_logprobs_are_those_of_a_full_pass(hybrid, episodes)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return set_up(tmp_path_factory.mktemp("base"), "qwen3_5", slots=16)


@pytest.mark.slow
@pytest.mark.parametrize("size", [passes.CPU_SIZES[0], *passes.ACCELERATOR_SIZES], ids=str)
def test_cached_turns_equal_one_full_pass_at_the_sizes_of_a_wide_base(roomy, monkeypatch, size):
    jax.config.update("jax_disable_most_optimizations", True)
    monkeypatch.setattr(passes, "NARROW_BASE", 0)
    monkeypatch.setattr(passes, "CPU_SIZES", (size,))  # or only the cheapest would be picked
    decoded, blank = set(), passes.blank_decode
    monkeypatch.setattr(passes, "blank_decode", lambda shards, rows: decoded.add(rows) or blank(shards, rows))
    assert_logprobs_are_those_of_a_full_pass(roomy, play(roomy, range(16)))
    assert decoded == {8, 16}


def test_temperature_zero_takes_the_likeliest_token(hybrid):
    episodes = play(hybrid, temperature=0)
    for episode in episodes:
        likeliest = full_pass(hybrid, episode.ids).argmax(axis=1)
        np.testing.assert_array_equal(episode.ids[episode.sampled], likeliest[episode.sampled])
    assert_logprobs_are_those_of_a_full_pass(hybrid, episodes, temperature=1)


def test_a_menu_holds_replies_and_their_probabilities(hybrid):
    episodes = play(hybrid, range(20), menu=True)
    replies = {episode.messages[turn.message].content for episode in episodes for turn in episode.turns}
    assert len(replies) > 1
    assert replies <= set(WORDS)
    assert_logprobs_are_those_of_a_full_pass(hybrid, episodes)


def test_with_unchanged_weights_every_ratio_is_one(hybrid):
    episodes = play(hybrid, range(3)) + play(hybrid, range(3), menu=True)
    agent = hybrid.sampler.agent
    rows = agent.rows(episodes, 7, CAP, agent.menu_width(episodes))

    @jax.jit
    def score(model, bank, rows):
        return agent.score(model, bank, agent.prefix(model, bank), rows, rows.sampled).logprobs

    assert np.abs(np.exp(np.asarray(score(hybrid.model, hybrid.bank, rows)) - rows.logprobs) - 1).max() < 1e-4
    assert rows.logprobs.min() < -3


def test_the_sampled_ids_are_kept_though_their_text_would_be_split_otherwise(hybrid):
    chat, episodes = hybrid.agent.chat, play(hybrid)
    rows, unusual = hybrid.agent.rows(episodes, 10, CAP, 0), 0
    for episode, tokens in zip(episodes, rows.tokens, strict=True):
        for turn in episode.turns:
            ids = tokens[turn.start - episode.prefix_length : turn.stop - episode.prefix_length].tolist()
            assert chat.text(ids) == episode.messages[turn.message].content
            unusual += list(chat.reply_ids(chat.text(ids)))[:-1] != ids[: len(ids) - (not turn.cut)]
    assert unusual > 5


def test_an_episode_is_the_same_alone_and_packed_among_others(hybrid):
    together = play(hybrid)
    assert len({episode.ids.tobytes() for episode in together}) == 10
    for number in (9, 4):
        (alone,) = play(hybrid, [number])
        np.testing.assert_array_equal(alone.ids, together[number].ids)
        np.testing.assert_allclose(alone.logprobs, together[number].logprobs, atol=1e-4)


@pytest.mark.parametrize("menu", [False, True])
def test_no_token_is_computed_twice_and_nothing_compiles_anew(hybrid, menu, monkeypatch):
    names = "feed", "copy", "pick", "decode"
    programs = [count_compilations(monkeypatch, hybrid.sampler._programs, name) for name in names]
    play(hybrid, menu=menu)
    compiled = [program.compilations for program in programs]
    hybrid.sampler.usage()
    episodes = play(hybrid, range(13), menu)
    usage = hybrid.sampler.usage()

    def last_choice(episode):  # nobody needs the model's view of what comes after it
        return max(n for n in np.flatnonzero(episode.sampled) if len(episode.allowed.get(n, "ab")) > 1)

    needed = sum(last_choice(episode) - episode.prefix_length for episode in episodes)
    assert usage["tokens_computed"] + usage["tokens_shared"] == needed
    assert usage["tokens_shared"] >= episodes[0].turns[0].start - episodes[0].prefix_length
    assert [program.compilations for program in programs] == compiled
    assert compiled[0] == 1


def test_draws_follow_the_distribution():
    probabilities = np.zeros(600)
    probabilities[[0, 255, 256, 300, 599]] = 0.1, 0.2, 0.05, 0.4, 0.25
    uniforms = np.random.default_rng(0).random((4000, 2), np.float32)
    uniforms[:2] = [[0], [np.nextafter(np.float32(1), np.float32(0))]]
    drawn = jax.jit(lambda p, u: draw(jnp.tile(jnp.log(p), (len(u), 1)), u))(probabilities, uniforms)
    counts = np.bincount(np.asarray(drawn), minlength=600)
    assert not counts[probabilities == 0].any()
    assert stats.chisquare(counts[probabilities > 0], 4000 * probabilities[probabilities > 0]).pvalue > 0.001


def test_the_cache_is_written_in_place(tmp_path):
    own = set_up(tmp_path, "llama", slots=64)
    programs = own.sampler._programs
    cache = programs.empty()
    cache_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(cache))
    weights = SamplerParams(own.model, None, jax.eval_shape(programs.prefix, own.model, None))
    width, rows, length = passes.pass_sizes(own.model, 64)[0]
    for program in (
        programs.feed.lower(weights, cache, passes.blank_feed(1, rows, length), width=width),
        programs.decode.lower(weights, cache, passes.blank_decode(1, 64)),
    ):
        memory = compile_optimized(program).memory_analysis()
        assert memory.alias_size_in_bytes == cache_bytes
        assert memory.temp_size_in_bytes < cache_bytes / 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
def test_opponents_write_under_their_own_adapters_in_one_batch(tmp_path, monkeypatch, family):
    jax.config.update("jax_disable_most_optimizations", True)
    shape = chat_base(tmp_path, family).shape
    targets = ("v_proj", "up_proj", "in_proj_z")
    other = Lora(random_bank(shape, targets, rank=3, seed=1, spread=0.3, share_experts=False)["lora"], 1.5)
    own = set_up(tmp_path, family, slots=8, opponent_adapters=(other, None, other))
    chats, write = [], passes.Passes.write

    def recording(self, speakers):
        write(self, speakers)
        chats.extend((one.number, one.transcript(None, None)) for one in speakers if not one.writing)

    monkeypatch.setattr(passes.Passes, "write", recording)
    assert_logprobs_are_those_of_a_full_pass(own, play(own, range(3)))
    for speaker, chat in chats:
        logits = full_pass(own, chat.ids, [None, other, Lora({}, 1.0), other][speaker]) / 0.7
        expected = logits[np.arange(len(logits)), chat.ids] - np.logaddexp.reduce(logits, axis=1)
        np.testing.assert_allclose(chat.logprobs[chat.sampled], expected[chat.sampled], atol=1e-4)
    assert sorted(len(chat.turns) for speaker, chat in chats if speaker == 1) == [1] * 6 + [2] * 3  # afresh


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "data", "split"), [("qwen3_5", 2, 2), ("qwen3_moe", 2, 2), ("llama", 4, 1)]
)
def test_the_mesh_and_the_slots_change_only_rounding(tmp_path, monkeypatch, family, data, split):
    jax.config.update("jax_disable_most_optimizations", True)
    shared_prefix = () if family == "llama" else Guessing.shared_prefix
    expected = play(set_up(tmp_path, family, shared_prefix=shared_prefix))
    if family == "llama":
        monkeypatch.setattr(passes, "NARROW_BASE", 0)  # all sizes of pass
    found = play(set_up(tmp_path, family, data, split, slots=3, shared_prefix=shared_prefix))
    for episode, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(episode.ids, other.ids)
        np.testing.assert_allclose(episode.logprobs, other.logprobs, atol=1e-4)
