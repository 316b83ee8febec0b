"""Diplomacy by `choose`: the menu says the order that is played, and the bots lose nothing by it."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tribes_jax.config.presets import load_config, stored_config
from tribes_jax.envs.diplomacy import bots, legal, menus, orders, position
from tribes_jax.envs.diplomacy.board import PROVINCES, SEAS, SHORES
from tribes_jax.envs.diplomacy.settings import MOST_LEGAL_ORDERS, START_CENTERS, DiplomacySettings
from tribes_jax.envs.diplomacy.submenus import entry_bounds

FRANCE, PHASES = 2, 6
WORLD = DiplomacySettings(
    phases=PHASES, opponents=("random",), menu_size=12, menu_levels=1, menu_hints=False
).world()


def lines(facts, world=WORLD):
    phrases = world.wording().phrases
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


def test_hints_count_the_moves_to_a_centre_and_mark_help_for_another_power():
    world = DiplomacySettings(opponents=("hold",)).world()
    obs = jax.device_get(jax.jit(world.reset)(jax.random.key(0)))[1].obs
    rows = {PROVINCES[obs.place[n]]: lines(obs.facts[n], world) for n in np.flatnonzero(obs.alive)}
    assert {
        "Move to SPA (free centre)",
        "Move to GAS (no centre) one",
        "Stay in MAR (own centre, friend there) one",
    } < set(rows["MAR"])
    assert "Stay in PAR (own centre, friend there) two" in rows["PAR"]
    assert "Support from MUN to BUR (no centre, enemy near) enemy" in rows["PAR"]
    assert "\n".join(rows["BRE"]) in (Path(__file__).parents[3] / "docs" / "diplomacy.md").read_text()


@pytest.mark.parametrize("version", [1, 3, 4])
def test_a_stored_run_keeps_the_menus_that_it_learned(version):
    stored = load_config("diplomacy-tiny").to_json() | {"format_version": version}
    stored["env"] = {
        name: own
        for name, own in stored["env"].items()
        if name not in ("menu_levels", "menu_hints", "powers")
    }
    world = stored_config(stored).env.world()
    assert (world.ticks, len(world.wording().phrases)) == ((10, 68) if version < 4 else (30, 84))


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


@pytest.mark.parametrize("size", [2, 5, 16, 46, 255])
def test_the_submenus_of_any_count_hold_each_order_once(size):
    levels, counts = DiplomacySettings(menu_size=size).levels, np.arange(1, MOST_LEGAL_ORDERS + 1)
    for level in reversed(range(levels)):
        bounds = np.asarray(entry_bounds(counts, size, min(size**level, MOST_LEGAL_ORDERS)))
        sizes = np.diff(bounds)
        assert (bounds[:, 0] == 0).all() and (bounds[:, -1] == counts).all() and sizes.min() >= 0
        assert (sizes[counts <= size] <= 1).all()
        if size == 16 and level == levels - 1:  # a fleet in the North Sea has a hold and 11 moves
            assert (sizes[(counts >= 12) & (counts <= 1000), :12] == 1).all()
        counts = np.unique(sizes[sizes > 0])
    assert counts.tolist() == [1]


def crowded_board():
    """Fleets in 12 seas and armies on 20 coasts, which gives a fleet hundreds of convoys."""
    seas = ["NTH", "ENG", "MAO", "WES", "TYS", "ION", "NWG", "IRI", "LYO", "AEG", "HEL", "ADR"]
    assert set(seas) <= set(PROVINCES[:SEAS])
    armies = [f"A {name}" for name in PROVINCES[SHORES][:20]]
    board = {"FRANCE": [f"F {name}" for name in seas], "ENGLAND": armies[:10], "ITALY": armies[10:]}
    return position.from_description("S1905M", {"units": board, "centers": {}})


@pytest.mark.slow
def test_every_legal_order_of_a_crowded_board_can_be_picked_through_the_menus():
    world, state = DiplomacySettings(opponents=("hold",)).world(), jax.tree.map(jnp.asarray, crowded_board())
    start = world._new_phase(jax.random.key(0), state, world.reset(jax.random.key(0))[0].report)
    place = PROVINCES.index("MAO")
    unit = world._places(state).tolist().index(place)
    places, expected = legal.listed(legal.legal_mask(crowded_board()))
    expected = expected[places == place]
    assert len(expected) > 16**2

    step = jax.jit(
        jax.vmap(
            lambda game, entry: world.step(
                jax.random.key(0), game, jnp.zeros((12, 1), int).at[unit].set(entry)
            )
        )
    )
    games, offered = jax.tree.map(lambda leaf: leaf[None], start), np.ones((1, 16), bool)
    ends = np.array(world.wording().questions[0].menu)
    for _ in range(world.ticks_per_action):
        parents, entries = np.nonzero(offered)
        games, then = step(jax.tree.map(lambda leaf, own=parents: leaf[own], games), entries)
        offered = np.where(
            then.obs.alive[:, unit, None], then.obs.facts[:, unit][:, ends] > 0, np.arange(16) == 0
        )
    assert sorted(np.asarray(games.report.orders[:, place]).tolist()) == sorted(expected.tolist())
    numbers = jax.jit(lambda own: menus.Menus(legal.legal_mask(state)).number(state, jnp.int32(place), own))
    assert numbers(expected).tolist() == list(range(len(expected)))


@pytest.mark.slow
@pytest.mark.parametrize("bot", ["random", "dumbbot"])
def test_seven_powers_reach_a_bot_s_orders_through_submenus_and_each_earns_its_own_reward(bot):
    world = DiplomacySettings(powers=("all",), phases=9, menu_size=6).world()

    def episode(key):
        def tick(carry, key):
            game, now = carry
            answers = world.players[bot](key, now.obs)
            after, then = world.step(key, game, answers)
            ends = jnp.array(world.wording().questions[0].menu)
            on_menu = jnp.take_along_axis(now.obs.facts[:, ends], answers, axis=1)[:, 0] > 0
            wanted = bots.BOTS[bot](jax.random.wrap_key_data(game.bot_key), game.board)
            return (after, then), (game, after, wanted, world.scores(then), on_menu | ~now.obs.alive)

        return jax.lax.scan(tick, world.reset(key), jax.random.split(key, world.ticks))[1]

    *played, scores, on_menu = jax.device_get(jax.jit(episode)(jax.random.key(2)))
    assert on_menu.all()
    for power in range(7):
        reward = 0
        for n in range(world.ticks_per_action - 1, world.ticks, world.ticks_per_action):
            before, after, wanted = jax.tree.map(lambda leaf, n=n: leaf[n], played)
            given = (orders.order_texts(before.board, own, power) for own in (after.report.orders, wanted))
            assert next(given) == next(given)
            had, has = (len(position.centres(game.board, power)) for game in (before, after))
            reward += has - had + 0.2 * (has - START_CENTERS[power])
        assert scores["centers"][:, power].sum() == has
        assert scores["reward"][:, power].sum() == pytest.approx(reward, abs=1e-5)
