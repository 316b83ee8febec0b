"""Several speakers in one batch: each has its own adapter, and reads only what it is shown."""

import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.envs.diplomacy.press.mock_server import MockServer, error, holding, said
from tests.envs.diplomacy.press.playing import call
from tests.teams.worlds import Whispers, small_sampler
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.passes import Passes
from tribes_jax.agents.write.sampler import Sampler
from tribes_jax.config.presets import load_config
from tribes_jax.envs.diplomacy.press.episode import PressEpisode
from tribes_jax.envs.own.settings import wrap_rules
from tribes_jax.envs.text.endpoint import Endpoint
from tribes_jax.envs.text.endpoint_settings import EndpointSettings
from tribes_jax.envs.text_protocol import Player
from tribes_jax.errors import RunError
from tribes_jax.methods.base_model import pin_base
from tribes_jax.methods.write.seating import seated
from tribes_jax.rl.mesh import make_mesh

TELLER, REMOTE = Player("script", "teller"), Player("endpoint", "model")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return small_sampler(tmp_path_factory.mktemp("base"))


def play(table, lineup=None, world=None, count=5, adapters=None):
    world = world or wrap_rules(Whispers(), "")
    tasks, lineup = [world.training_task(0, n) for n in range(count)], lineup or tuple(table.adapters)
    keys = [(n,) for n in range(count)]
    return table.sampler.play_lineups(world, tasks, keys, [lineup] * count, adapters or table.adapters)


def test_each_speaker_samples_from_its_own_adapter_and_all_decode_together(table, monkeypatch):
    batches, decode = [], Passes._decode
    monkeypatch.setattr(Passes, "_decode", lambda self, *own: batches.append(own[0]) or decode(self, *own))
    logits = jax.jit(lambda model, lora, ids: jax.nn.log_softmax(model.logits(ids[None], lora=lora)[0]))
    for episode in play(table):
        for own in episode:
            ids, places = np.pad(own.ids, (0, 256 - len(own.ids))), np.flatnonzero(own.sampled)
            errors = [
                np.abs(
                    np.asarray(logits(table.model, lora, ids))[places - 1, ids[places]] - own.logprobs[places]
                ).max()
                for lora in table.adapters.values()
            ]
            assert [error < 1e-4 for error in errors] == [n == own.speaker for n in range(3)]
    assert any(len({own.adapter_id for own in batch}) == 3 for batch in batches)


def test_a_private_message_reaches_no_other_speaker_s_tokens(table):
    north, _, west = table.adapters
    sampled, told = play(table), play(table, (north, TELLER, west))
    for before, after in zip(sampled, told, strict=True):
        secret = after[1].messages[-1].content
        texts = [table.agent.chat.text(own.ids.tolist(), False) for own in after]
        assert secret.startswith("south") and secret in texts[0] and secret not in texts[2]
        # Whatever south writes, west reads and samples the same. North does until it has heard south.
        assert np.array_equal(before[2].ids, after[2].ids)
        assert before[2].logprobs == pytest.approx(after[2].logprobs, abs=1e-4)
        first = after[0].turns[0].stop
        assert np.array_equal(before[0].ids[:first], after[0].ids[:first])


def test_a_full_context_ends_one_speaker_s_turns_and_earns_it_nothing_more(table):
    class Talkative(Whispers):
        def observe(self, state, team):
            return "word " * 300 if team == "south" and state["said"] else "Guess"

        def advance(self, rng, state, replies):
            return super().advance(rng, state, replies)[0], 1, False

    for north, south, _ in play(table, world=wrap_rules(Talkative(), "")):
        assert (len(north.turns), north.outcome.stop, north.outcome.metrics["rounds"]) == (3, "max_turns", 3)
        assert (len(south.turns), south.outcome.stop, south.overflowed) == (1, "max_total_tokens", True)
        for own in (north, south):
            paid = [float(not turn.cut) for turn in own.turns]
            assert (own.reward, own.outcome.earned) == (sum(paid), tuple(np.cumsum([0, *paid[:-1]])))


def with_endpoint(server, **settings):
    world = wrap_rules(Whispers(), "")
    world.endpoint = Endpoint(EndpointSettings(endpoint_url=server.url, **settings))
    return world


def test_other_episodes_go_on_while_one_waits_for_its_endpoint(table):
    north, _, west = table.adapters
    with MockServer() as server:
        others_done = threading.Event()

        def answer(request):
            if len(server.requests) == 1 + 4 * 3:
                others_done.set()
            return said("South here")

        server.script, server.otherwise = [lambda _: said(f"Waited {others_done.wait(60)}")], answer
        played = play(table, (north, REMOTE, west), with_endpoint(server))
    heard = [own[0].messages[3].content.partition(" ")[2] for own in played]
    assert sorted(heard) == ["South here"] * 4 + ["Waited True"]
    assert [message["role"] for message in server.requests[-1]["messages"]] == [
        "system",
        *["user", "assistant"] * 2,
        "user",
    ]
    assert not any("west" in message["content"] for own in server.requests for message in own["messages"])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(error(400), "failed"), (said("<think>Hm"), "is empty"), (said("I", finish="length"), "truncated")],
)
def test_an_endpoint_that_gives_no_reply_fails_its_episode_and_pays_nobody(table, answer, cause):
    north, _, west = table.adapters
    with MockServer() as server:
        server.script = [answer]
        played = play(table, (north, REMOTE, west), with_endpoint(server))
    (failed,) = [own for own in played if own[0].outcome.error]
    assert all(cause in own.outcome.error and not own.reward for own in failed)


def test_a_cap_stops_the_calls_of_all_episodes(table):
    north, _, west = table.adapters
    with MockServer() as server:
        world = with_endpoint(server, endpoint_max_calls=4)
        with pytest.raises(RunError, match="has had 4 calls"):
            play(table, (north, REMOTE, west), world)
    assert len(server.requests) == 4 and world.endpoint.meter.totals["prompt_tokens"] == 400


def press(settings, count):
    """Diplomacy through the sampler, with the script `terse` writing for the trained powers."""
    values = {"env.name": "diplomacy", "agent.kind": "write", "env.phases": 2}
    config = load_config(
        None, values | {"agent.max_reply_tokens": 2000, "agent.max_episode_tokens": 16000} | settings
    )
    world = seated(config)
    agent = build_agent(pin_base(config)[1], world.shared_prefix, config.agent, config.lora)
    own = SimpleNamespace(sampler=Sampler(agent, None, make_mesh(config.mesh, jax.devices()[:1])))
    tasks, keys = [world.training_task(0, n) for n in range(count)], [(n,) for n in range(count)]
    lineups, adapters = [world.lineup] * count, dict.fromkeys(world.lineup)
    return agent, own.sampler.play_lineups(world, tasks, keys, lineups, adapters, teacher="terse")


def test_in_diplomacy_only_the_recipient_reads_a_message_and_nobody_a_diary(monkeypatch):
    def scripted(self, player, speaker, own=PressEpisode.scripted_reply):
        secrets = call("send_message", recipient="ITALY", message="Xyzzy") + call(
            "write_diary", message="Plugh"
        )
        return secrets * (speaker == 0) + own(self, player, speaker)

    monkeypatch.setattr(PressEpisode, "scripted_reply", scripted)
    agent, (episode,) = press({"env.powers": ["all"]}, 1)
    texts = [agent.chat.text(own.ids.tolist(), False) for own in episode]
    assert ["Xyzzy" in text for text in texts] == [True, False, False, False, True, False, False]
    assert ["Plugh" in text for text in texts] == [True, *[False] * 6]
    for own, start in zip(episode, (3, 3, 3, 3, 3, 4, 3), strict=True):
        assert own.outcome.rewards["centers_gained"] == own.outcome.metrics["centers"] - start
    assert sum(own.outcome.metrics["centers"] for own in episode) > 22


def test_in_diplomacy_a_slow_endpoint_holds_up_only_its_own_game():
    with MockServer() as server:
        others_done, waited = threading.Event(), []

        def answer(request):
            if len(server.requests) == 2 + 2 * 2:
                others_done.set()
            return holding(request)

        slow = lambda request: waited.append(others_done.wait(60)) or holding(request)  # noqa: E731
        server.script, server.otherwise = [holding, slow], answer  # the first is the trial call
        settings = {"env.endpoint_url": server.url, "env.endpoint_model": "m", "env.endpoint_max_spend": 9}
        _, played = press(settings | {"env.opponents": ["hold", "russia=endpoint"]}, 3)
    assert waited == [True] and [own.outcome.stop for (own,) in played] == ["game_done"] * 3
