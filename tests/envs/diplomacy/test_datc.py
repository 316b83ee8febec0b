"""The Diplomacy Adjudicator Test Cases, from two outside collections, and real games."""

import json
import re

import pytest

from tests.envs.diplomacy.tabletop import pieces, played, ways_out
from tribes_jax.envs.diplomacy import board
from tribes_jax.envs.diplomacy.notation import parse_order, parse_power, parse_unit
from tribes_jax.envs.diplomacy.replay import replay
from tribes_jax.envs.diplomacy.saved_game import read_game

# Exactly these cases come out otherwise, each under the rule choice of docs/diplomacy-engine.md that says so.
OTHERWISE = {
    "coasts are repaired": {"6.B.2", "6.B.10", "6.B.12"},
    "supports ignore coasts": {"6.B.9", "6.B.15"},
    "intent to go by sea": {"6.G.2 1971", "6.G.7 1971", "6.G.19 1971", "6.G.11"},
    "VIA with no convoy walks": {"6.G.8"},
    "civil disorder counts from home": {
        "6.J.3 2023",
        "6.J.6 2023",
        "6.J.9 2023",
        "6.J.10 2023",
        "6.J.11 2023",
    },
    "an illegal support is refused": {"6.A.5"},
    "the collection marks the case as ignored, and leaves most of it out": {"6.H.1", "6.H.2", "6.H.3"},
}
# After an attack by convoy the package offers retreats into occupied provinces and standoffs. We do not.
CLOSED_RETREATS = {"test_6_f_21", "test_6_g_10", "test_6_g_15", "test_6_h_11", "test_6_h_12"}


def label(case):
    section, number = re.match(r"t6(\w)(\d+)", case["name"]).groups()
    return f"6.{section.upper()}.{int(number)} {case.get('edition', '')}".strip()


def split(entry):
    power, text = entry.split(":")
    return board.POWERS[parse_power(power)], text.strip()


def by_power(entries):
    table = {}
    for power, text in map(split, entries):
        table.setdefault(power, []).append(text)
    return table


def unit_of(text):
    return " ".join(text.split()[:2])


def phases_of(case):
    """The collection's convention: a unit is wherever an order says, unless the case gives a position."""
    first = case.get("preceding_main_phase", case)["orders"]
    if case["phase"] == "Build":
        units = by_power(case.get("starting_state", ()))
        owners = {name: board.POWERS[power] for name, power in zip(board.PROVINCES, board.HOME) if power >= 0}  # noqa: B905
        owners |= {
            name.upper(): board.POWERS[parse_power(of)] for name, of in case.get("occupiers", {}).items()
        }
        owners |= {parse_unit(unit).location[:3]: power for power, listed in units.items() for unit in listed}
        centers = by_power(
            f"{of}: {name}" for name, of in owners.items() if board.IS_CENTRE[board.INDEX[name]]
        )
        return [
            {"name": "W1901A", "state": {"units": units, "centers": centers}, "orders": by_power(first)},
            {},
        ]
    units = {
        power: list(map(unit_of, texts))
        for power, texts in by_power(case.get("starting_state", first)).items()
    }
    phases = [{"name": "S1901M", "state": {"units": units}, "orders": by_power(first)}]
    return (
        phases
        + [{"name": "S1901R", "orders": by_power(case["orders"])}] * (case["phase"] == "Retreat")
        + [{}]
    )


def outcomes_match(expected, phase):
    refused = {(entry["power"], entry["order"]) for entry in phase.get("refused", ())}
    results = {unit[2:5]: labels for unit, labels in phase["results"].items()}
    for entry, outcome in expected.items():
        power, text = split(entry)
        order = parse_order(text)
        # The collection calls a support a success if it is not cut, whether or not it is of any use.
        fails = (power, text) in refused or set(results[order.places[0].location[:3]]) - {"void"}
        if outcome is not None and bool(fails) != (outcome == "Fails"):
            return False
    return True


def passes(case):
    ours = played(*phases_of(case))
    before = case.get("preceding_main_phase")
    if before and not outcomes_match(before["orders"], ours[0]):
        return False
    removed = {unit for unit, labels in ours[0]["results"].items() if labels == ["disband"]}
    if "civil_disorder" in case and removed != {split(entry)[1].upper() for entry in case["civil_disorder"]}:
        return False
    return outcomes_match(case["orders"], ours[bool(before)])


def test_datc_version_3(reference_data):
    cases = json.loads((reference_data / "diplomacy" / "datc.json").read_text())["cases"]
    assert len(cases) == 171
    assert sorted(label(case) for case in cases if not passes(case)) == sorted(
        set().union(*OTHERWISE.values())
    )


def test_the_160_cases_of_the_diplomacy_package():
    """Each phase that they play, from the raw text of its orders, reaches the package's position."""
    datc = pytest.importorskip("diplomacy.tests.test_datc")
    captured, written = [], {}

    class Recorder(datc.TestDATC):
        def set_orders(self, game, power, orders):
            written.setdefault(power, []).extend([orders] if isinstance(orders, str) else orders)
            super().set_orders(game, power, orders)

        def process(self, game):
            before = game.get_state()
            super().process(game)
            bounced = {
                unit for unit, labels in game.result_history.last_value().items() if "bounce" in labels
            }
            moves = [order for listed in game.order_history.last_value().values() for order in listed or ()]
            standoffs = {
                order.split()[3][:3] for order in moves if " - " in order and unit_of(order) in bounced
            }
            captured.append((name, before, dict(written), game.get_state(), standoffs))
            written.clear()

    names = [name for name in dir(Recorder) if name.startswith("test_")]
    for name in names:
        getattr(Recorder(), name)()
    assert (len(names), len({name for name, *_ in captured}), len(captured)) == (160, 160, 178)

    mended = set()
    for name, before, orders, after, standoffs in captured:
        ours = played({"name": before["name"], "state": before, "orders": orders}, {})[-1]["state"]
        standing = {piece for piece in pieces(after) if "*" not in piece[1]}
        closed = {unit[2:5] for _, unit in standing} | (standoffs if name in CLOSED_RETREATS else set())
        ways = {
            unit: [way for way in listed if way[:3] not in closed] for unit, listed in ways_out(after).items()
        }
        assert {piece for piece in pieces(ours) if "*" not in piece[1]} == standing, name
        assert pieces(ours, "centers") == pieces(after, "centers"), name
        assert ways_out(ours) == {unit: listed for unit, listed in ways.items() if listed}, name
        if ways == ways_out(after):
            assert ours["name"] == after["name"], name
        else:
            mended.add(name)
    assert mended == CLOSED_RETREATS


def test_real_games_reach_the_recorded_positions(reference_data):
    paths = sorted((reference_data / "diplomacy" / "games").glob("*.json"))
    assert len(paths) == 30
    for path in paths:
        recorded, game = json.loads(path.read_text())["phases"], read_game(path)
        # Only the first position is given.
        ours = replay(game._replace(phases=[phase._replace(state=None) for phase in game.phases])).record[
            "phases"
        ]
        if "443777" in path.name:  # its server wants VIA for a swap; here a convoy by one's own fleet will do
            end = [phase["name"] for phase in recorded].index("F1907M") + 1
            assert ("TURKEY", "A BUL") in pieces(ours[end]["state"]) - pieces(recorded[end]["state"])
            ours, recorded = ours[:end], recorded[:end]
        assert [phase["name"] for phase in ours] == [phase["name"] for phase in recorded], path.name
        for mine, theirs in zip(ours, recorded, strict=True):
            where = path.name, mine["name"]
            assert pieces(mine["state"]) == pieces(theirs["state"]), where
            assert pieces(mine["state"], "centers") == pieces(theirs["state"], "centers"), where
            assert ways_out(mine["state"]) == ways_out(theirs["state"]), where
