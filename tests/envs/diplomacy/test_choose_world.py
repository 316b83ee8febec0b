"""Diplomacy by `choose`: the menu says the order that is played, and the bots lose nothing by it."""

from pathlib import Path

import jax
import numpy as np
import pytest

from tribes_jax.envs.diplomacy import bots, orders, position
from tribes_jax.envs.diplomacy.board import PROVINCES
from tribes_jax.envs.diplomacy.settings import DiplomacySettings

FRANCE, PHASES = 2, 6
WORLD = DiplomacySettings(phases=PHASES, opponents=("random",), menu_size=12).world()


def lines(facts):
    phrases = WORLD.wording().phrases
    return "".join(phrases[n][value] for n, value in enumerate(facts)).split("\n")


def test_the_first_menu_lists_the_legal_orders_of_each_unit():
    game, start = jax.device_get(jax.jit(WORLD.reset)(jax.random.key(0)))
    rows = {PROVINCES[start.obs.place[n]]: lines(start.obs.facts[n]) for n in np.flatnonzero(start.obs.alive)}
    legal = orders.legal_orders(game.board, FRANCE)
    assert {place: len(row) - 1 for place, row in rows.items()} == {
        place: min(len(texts), 12) for place, texts in legal.items()
    }
    assert rows["MAR"][:2] == ["Spring moves. Army in MAR", "Stay in MAR (own centre, friend there)"]
    assert {"Move to SPA (free centre)", "Move to BUR (no centre, enemy near)"} < set(rows["MAR"])
    assert "Support from PAR to BUR (no centre, enemy near)" in rows["MAR"]
    assert "\n".join(rows["BRE"]) in (Path(__file__).parents[3] / "docs" / "diplomacy.md").read_text()


@pytest.mark.slow
def test_a_bot_s_answers_play_its_own_orders_and_the_scores_add_up():
    def episode(key):
        def phase(carry, key):
            game, now = carry
            answers = WORLD.players["dumbbot"](key, now.obs)
            after, then = WORLD.step(key, game, answers)
            return (after, then), (game, after, bots.dumbbot(key, game.board), WORLD.scores(then))

        return jax.lax.scan(phase, WORLD.reset(key), jax.random.split(key, PHASES))[1]

    played = jax.device_get(jax.jit(episode)(jax.random.key(1)))
    reward, games = 0, []
    for n in range(PHASES):
        before, after, wanted, _ = jax.tree.map(lambda leaf, n=n: leaf[n], played)
        given = (orders.order_texts(before.board, action, FRANCE) for action in (after.report.orders, wanted))
        assert next(given) == next(given)
        had, has = (len(position.centres(game.board, FRANCE)) for game in (before, after))
        reward += has - had + 0.2 * (has - 3)
        games.append(before)
    assert has > 3
    assert played[3]["centers"].sum() == has
    assert played[3]["reward"].sum() == pytest.approx(reward)
    saved = WORLD.saved_game([*games, after])["phases"]
    assert len(saved) == PHASES + 1 and len(saved[0]["orders"]["FRANCE"]) == 3
