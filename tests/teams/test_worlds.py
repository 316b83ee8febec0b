"""The rules of worlds with several speakers, with no model."""

import random

import numpy as np
import pytest

from benchmarks.self_play import kuhn
from examples.kuhn_poker import KuhnPoker
from tests.envs.diplomacy.press.mock_server import MockServer
from tests.envs.diplomacy.press.playing import Game, call
from tests.extend.test_worlds import changed
from tests.teams.worlds import Whispers
from tribes_jax.config.presets import load_config
from tribes_jax.envs.contract import check_text_world
from tribes_jax.envs.external.settings import TextArenaSettings
from tribes_jax.envs.text_protocol import Reply
from tribes_jax.errors import InputError
from tribes_jax.extend import check_world
from tribes_jax.methods.write.seating import seated
from tribes_jax.rl.write.episodes import scripted_outcomes


@pytest.mark.parametrize("rules", [KuhnPoker, Whispers])
def test_a_world_with_teams_keeps_the_contract(rules):
    check_world(rules())


def test_the_example_has_the_known_values_of_kuhn_poker():
    assert kuhn.exploitability(kuhn.UNIFORM) == pytest.approx(11 / 24)
    for alpha in (0, 0.2, 1 / 3):  # Kuhn's family of equilibria
        rows = {
            "one": (alpha, 1 / 3, 0, 0),
            "two": (0, 0, 1 / 3, alpha + 1 / 3),
            "three": (3 * alpha, 1, 1, 1),
        }
        nash = {(card, moves): rows[card][kuhn.HISTORIES.index(moves)] for card, moves in kuhn.UNIFORM}
        assert (kuhn.value(nash), kuhn.exploitability(nash)) == pytest.approx((-1 / 18, 0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"teams": "ab"}, "give a tuple of names"),
        ({"teams": ("north",)}, "name 2 to 64"),
        ({"teams": ("north", "North Pole")}, "distinct names"),
        ({"teams": ("north", "reward")}, "other metrics' names"),
        ({"observe": lambda self, state: ""}, r"observe\(\) must take \(self, state, team\)"),
        ({"menu": lambda self, state: ()}, r"menu\(\) must take \(self, state, team\)"),
        ({"advance_cut": lambda self, rng, state, reply: 0}, "cannot override advance_cut"),
        (
            {"active_teams": lambda self, state: "nrth"},
            r"'nrth' in its active_teams\(\). The nearest is north",
        ),
        ({"active_teams": lambda self, state: 0}, "names the team 0"),
        ({"active_teams": lambda self, state: []}, "must name a team"),
        ({"advance": lambda self, rng, state, replies: (state, {"east": 1}, True)}, "'east' in its reward"),
        ({"advance": lambda self, rng, state, replies: (state, [1, 2, 3], True)}, "dict of numbers by team"),
        ({"scores": lambda self, state: {"won": {"east": 1}}}, "'east' in its score 'won'"),
        ({"scripted": lambda self: {"old": lambda rng, state: ""}}, r"old must take \(rng, state, team\)"),
    ],
)
def test_a_mistake_in_the_rules_is_one_error_when_the_world_is_built(change, message):
    with pytest.raises(InputError, match=message):
        check_world(changed(Whispers, **change))


@pytest.mark.parametrize("game", ["TicTacToe-v0", "KuhnPoker-v0", "ThreePlayerTicTacToe-v0", "Nim-v0"])
def test_a_textarena_game_shows_and_pays_each_player_what_the_library_does(game):
    import textarena

    world = TextArenaSettings(game=game).text_world()
    count = len(world.speakers)
    assert (count, world.players) == (3 if "Three" in game else 2, () if "Nim" in game else ("random",))
    for number in range(8):
        task, generator = world.training_task(0, number), random.Random(number)
        theirs = textarena.make(game)
        theirs.reset(num_players=count, seed=task.data["seed"])
        (ours,), read, done = world.start([task]), [""] * count, False
        while not done:
            (request,), (player, history) = ours.requests, theirs.get_observation()
            read[player] += request.messages[0].content + "\n"
            assert request.speaker == player
            shown, whole = (set(text.replace("[GAME] ", "").splitlines()) for text in (read[player], history))
            assert shown - {"", "Your move."} == {
                own for own in whole if not own.startswith(f"[Player {player}]")
            } - {""}
            move = generator.choice([*(request.menu or ["[0 1]", "[1 2]", "[2 1]"]) * 3, "What?"])
            world.advance([ours], [[Reply(player, f"<think>Plugh</think>{move}")]])
            done, _ = theirs.step(move)
        rewards, _ = theirs.close()
        assert not ours.requests and [ours.outcome(n).rewards["game"] for n in range(count)] == [
            rewards[n] for n in range(count)
        ]


def test_textarena_counts_legal_moves_apart_from_wins():
    world = TextArenaSettings(game="TicTacToe-v0").text_world()
    (episode,) = world.start([world.training_task(0, 0)])
    for move in ("[4]", "[4]", "[0] Available Moves: '[9]'", "no", "no"):
        assert "[9]" not in episode.requests[0].menu
        world.advance([episode], [[Reply(episode.requests[0].speaker, move)]])
    found = [episode.outcome(n).metrics for n in range(2)]
    assert [(own["win"], own["win_by_invalid_move"]) for own in found] == [(0, 0), (1, 1)]
    assert [own["legal_moves"] for own in found] == pytest.approx([1 / 3, 1 / 2])
    check_text_world(world)


def test_random_tic_tac_toe_has_the_known_odds():
    world = TextArenaSettings(game="TicTacToe-v0").text_world()
    played = scripted_outcomes(world, [world.held_out_task(0, n) for n in range(1500)], ["random"] * 2, 0)
    wins = np.mean([[own.metrics["win"] for own in episode] for episode in played], axis=0)
    assert wins == pytest.approx([737 / 1260, 121 / 420], abs=0.04)


def test_a_number_of_players_that_a_game_does_not_take_is_refused():
    assert len(TextArenaSettings(game="LiarsDice-v0", num_players=4).text_world().speakers) == 4
    with pytest.raises(InputError, match=r"refuses to start with .*num-players 3"):
        TextArenaSettings(game="TicTacToe-v0", num_players=3).text_world()


def test_a_power_whose_context_is_full_holds_while_the_others_play_on():
    game = Game(powers=("england", "france"), phases=2, must_message=False)
    england = call("submit_all_orders", orders=["F LON - NTH", "F EDI H", "A LVP H"])
    game.say(
        england,
        others={
            1: call("submit_all_orders", orders=["A MAR - SPA", "A PAR H", "F BRE H"]) + call("finish_phase")
        },
    )
    game.episode.overflow(0)
    assert (game.phase, [own.speaker for own in game.episode.requests]) == ("F1901M", [1])
    assert "F LON" in game.told(1) and "NTH" not in game.told(1)
    game.say(
        others={1: call("submit_all_orders", orders=["A SPA H", "A PAR H", "F BRE H"]) + call("finish_phase")}
    )
    outcomes = [game.episode.outcome(n) for n in range(2)]
    assert [own.stop for own in outcomes] == ["max_total_tokens", "game_done"]
    assert [sum(own.rewards.values()) for own in outcomes] == pytest.approx([-0.5, 1.2])


def test_a_player_cannot_stall_a_textarena_game_into_a_draw():
    world = TextArenaSettings(game="Poker-v0").text_world()
    (episode,) = world.start([world.training_task(0, 0)])
    staller = episode.requests[0].speaker
    while episode.requests:
        speaker = episode.requests[0].speaker
        world.advance([episode], [[Reply(speaker, "hello" if speaker == staller else "[call]")]])
    assert [episode.outcome(n).rewards["game"] for n in (staller, 1 - staller)] == [-1, 1]
    short = TextArenaSettings(game="TicTacToe-v0", max_episode_steps=2).text_world()
    ((own, _),) = scripted_outcomes(short, [short.training_task(0, 0)], ["random"] * 2, 0)
    assert (own.stop, own.metrics["draw"], own.metrics["unfinished"]) == ("max_turns", 0, 1)


def test_seating_the_endpoint_in_one_power_does_not_bill_for_the_others():
    with MockServer() as server:
        env = {
            "name": "diplomacy",
            "powers": ["england", "france"],
            "endpoint_url": server.url,
            "endpoint_model": "m",
        }
        settings = {"env": env, "agent.kind": "write", "teams.seats": ["england=endpoint"]}
        with pytest.raises(InputError, match="Say who plays those"):
            seated(load_config(None, settings))
        world = seated(load_config(None, settings | {"env.opponents": ["dumbbot"]}))
    assert [own.kind for own in world.lineup] == ["endpoint", "team"] and world.endpoint is None
