"""The sampler's bookkeeping, with a scripted player and no model."""

import jax
import numpy as np
import pytest

from tests.agents.write.alone import play_alone
from tests.agents.write.bases import TEMPLATE, chat_base
from tests.text_world import WORDS, Guessing
from tribes_jax.agents.settings import AgentSettings, LoraSettings
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.sampler import Sampler, check_slots
from tribes_jax.envs.babyai.game.text_world import parse_reply
from tribes_jax.errors import InputError
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import MeshSettings


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chat_base(tmp_path_factory.mktemp("base"))


def play(base, world, episodes=1, player="in_order", **settings):
    agent = build_agent(base, world.shared_prefix, AgentSettings(kind="write", **settings), LoraSettings())
    sampler = Sampler(agent, None, make_mesh(MeshSettings(), jax.devices()[:1]), 3)
    tasks = [world.training_task(0, n) for n in range(episodes)]
    return play_alone(sampler, world, tasks, [(n,) for n in range(episodes)], player=player)


def shown(base, ids):
    return base.tokenizer().decode(list(ids))


def test_ids_only_grow_though_the_template_would_drop_earlier_thoughts(base):
    (episode,) = play(base, Guessing(words=["blue"]))
    prompt = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert shown(base, episode.ids) == (
        f"<|im_start|>system\nGuess the word.<|im_end|>\n<|im_start|>user\nTask 0. Guess.{prompt}"
        f"red<|im_end|>\n<|im_start|>user\nIt is not red.{prompt}blue<|im_end|>"
    )
    assert shown(base, episode.ids[episode.sampled]) == "red<|im_end|>blue<|im_end|>"
    assert shown(base, episode.ids[episode.body]) == "It is not red."
    assert [shown(base, episode.ids[slice(*span)]) for span in episode.spans] == [
        message.content for message in episode.messages
    ]
    assert (episode.reward, episode.outcome.stop, episode.overflowed) == (0.5, "game_done", False)


def test_slots_bound_the_episodes_in_flight_and_a_finished_one_frees_its_own(base):
    world, flying = Guessing(turns=5), []
    advance = world.advance

    def counting(episodes, replies):
        flying.append(sum(bool(episode.requests) for episode in world.started))
        advance(episodes, replies)

    world.advance = counting
    episodes = play(base, world, 20)
    assert [episode.task for episode in episodes] == [world.training_task(0, n) for n in range(20)]
    assert [len(own.turns) for own in episodes] == [
        WORDS.index(own.task.data["word"]) + 1 for own in episodes
    ]
    assert max(flying) == 3
    assert set(flying[:-5]) == {3}


def test_a_long_reply_is_cut_and_the_episode_goes_on(base):
    world = Guessing(words=["North"], turns=4)
    (episode,) = play(base, world, max_reply_tokens=2)
    assert [turn.cut for turn in episode.turns] == [False, True, True, True]
    assert [reply.cut for reply in world.started[0].heard] == [False, True, True, True]
    assert max(turn.stop - turn.start for turn in episode.turns) == 2
    assert "red one<|im_end|>\n<|im_start|>user" in shown(base, episode.ids)
    assert not episode.overflowed


@pytest.mark.parametrize("reply_cap", [2, 16])
def test_an_episode_ends_at_its_cap_wherever_that_falls(base, reply_cap):
    (whole,) = play(base, Guessing(words=["North"]), max_reply_tokens=reply_cap)
    for cap in range(16, len(whole.ids) + 2):
        world = Guessing(words=["North"])
        (episode,) = play(base, world, max_episode_tokens=cap, max_reply_tokens=reply_cap)
        assert len(episode.ids) <= cap
        np.testing.assert_array_equal(episode.ids, whole.ids[: len(episode.ids)])
        assert episode.overflowed == (cap < len(whole.ids)) == (episode.outcome.stop == "max_total_tokens")
        assert len(world.started[0].heard) == sum(turn.stop <= cap for turn in whole.turns)
        assert len(episode.played_turns) == len(world.started[0].heard)


def test_imitation_under_a_menu_records_what_was_on_offer(base):
    (episode,) = play(base, Guessing(words=["red one"]), player="oracle", menu=True)
    offers = [{shown(base, [n]) for n in ids} for ids in episode.allowed.values()]
    assert offers[1:] == [{" one", " two", "<|im_end|>"}, {"<|im_end|>"}]
    assert list(episode.allowed) == np.flatnonzero(episode.sampled).tolist()
    (stray,) = play(base, Guessing(words=["green"]), player="oracle", menu=True)
    assert stray.reward == 1
    assert not stray.allowed


@pytest.mark.parametrize("settings", [{"thinking": True}, {"menu": True}])
def test_a_teacher_moves_though_the_template_opens_a_thought(tmp_path, settings):
    always_thinks = chat_base(tmp_path, template=TEMPLATE.replace("if enable_thinking", "if true"))
    world = Guessing(words=["blue"], turns=1)
    (episode,) = play(always_thinks, world, player="oracle", **settings)
    assert shown(always_thinks, episode.ids).endswith("assistant\n<think>\n\n</think>\n\nblue<|im_end|>")
    assert parse_reply(world.started[0].heard[0].text) == "blue"
    assert bool(episode.allowed) == ("menu" in settings)


def test_an_unknown_player_and_too_few_slots_are_refused(base):
    with pytest.raises(InputError, match="choose from oracle, in_order"):
        play(base, Guessing(), player="nobody")
    with pytest.raises(InputError, match="at least 7"):
        check_slots(6, needed=7)
