"""Our rule choices, and cases that other adjudicators have got wrong."""

import pytest

from tests.envs.diplomacy.tabletop import phase, pieces, played, ways_out
from tribes_jax.envs.diplomacy import board
from tribes_jax.envs.diplomacy.routes import NO_ROUTE, ROUTES

CENTRES = [name for name in board.PROVINCES if board.IS_CENTRE[board.INDEX[name]]]


def after(*arguments, **orders):
    return played(phase(*arguments, **orders), {})[-1]["state"]


def units_after(*arguments, **orders):
    return {unit for _, unit in pieces(after(*arguments, **orders))}


def test_the_board_has_the_known_sizes():
    assert board.MOVES.sum(axis=(1, 2)).tolist() == [0, 2 * 111, 2 * 141]
    assert (board.STANDS.sum(), len(CENTRES)) == (120, 34)
    assert ((ROUTES != NO_ROUTE).sum(), (ROUTES != NO_ROUTE).any(axis=2).sum()) == (2094, 1194)


def test_no_power_helps_a_convoyed_army_to_dislodge_its_own_unit():
    orders = {"ENGLAND": "A LON - BEL VIA; F NTH C A LON - BEL", "FRANCE": "A BEL H; A PIC S A LON - BEL"}
    assert units_after(**orders) == {"A LON", "F NTH", "A BEL", "A PIC"}


def test_support_for_an_attack_on_ones_own_convoy_does_not_break_it():
    england = "A LON - BEL VIA; F NTH C A LON - BEL; F EDI S F HEL - NTH"
    assert units_after(ENGLAND=england, GERMANY="F HEL - NTH") == {"A BEL", "F NTH", "F EDI", "F HEL"}


def test_nor_does_an_attack_on_its_supporter_by_that_ones_own_side():
    units = units_after(
        ENGLAND="F ION C A TUN - GRE; A SER S F TRI - ALB",
        GERMANY="A TUN - GRE VIA; F ALB S F ION; F TRI - ALB",
        TURKEY="F APU - ION; F ADR S F APU - ION; A BUD - SER; A GRE S A BUD - SER",
    )
    assert units == {"F ION", "A SER", "A TUN", "F ALB", "F TRI", "F APU", "F ADR", "A BUD", "A GRE"}


@pytest.mark.parametrize("via", ["", " VIA"])
def test_an_army_whose_convoy_to_a_neighbour_is_broken_stays(via):
    units = units_after(
        AUSTRIA=f"A NAP - ROM{via}; F TYS C A NAP - ROM", FRANCE="F WES - TYS; F ION S F WES - TYS"
    )
    assert units == {"A NAP", "*F TYS", "F TYS", "F ION"}


def test_occupied_places_and_standoffs_are_closed_after_an_attack_by_convoy():
    england = "A LON - BEL VIA; F NTH C A LON - BEL; A HOL S A LON - BEL; A RUH - BUR"
    assert ways_out(after(ENGLAND=england, FRANCE="A BEL H; A PAR - BUR")) == {"A BEL": ["PIC"]}


def test_an_opponents_support_counts_in_defence_head_to_head():
    state = after(
        ENGLAND="F STP/NC - NWY; F BOT S A NWY - STP",
        ITALY="A NWY - STP; A MOS S A NWY - STP; A FIN S F STP/NC - NWY",
    )
    assert (state["name"], state["units"]["ENGLAND"]) == ("F1901M", ["F BOT", "F STP/NC"])


def test_it_also_counts_away_from_named_coasts():
    austria, turkey = "F EAS - SYR; F ION S F SYR - EAS", "F SYR - EAS; A SMY S F EAS - SYR"
    results = played(phase(AUSTRIA=austria, TURKEY=turkey, ITALY="F AEG S F SYR - EAS"))[0]["results"]
    assert results["F EAS"] == results["F SYR"] == ["bounce"]


def test_a_hopeless_attack_on_a_convoy_is_no_paradox():
    state = after(
        GERMANY="A HOL - LON; F NTH C A HOL - LON; F ENG S A HOL - LON; F HEL S F NTH",
        ENGLAND="F LON S F NWG - NTH; F NWG - NTH",
    )
    assert {("GERMANY", "A LON"), ("ENGLAND", "*F LON")} <= pieces(state)


def test_in_a_paradox_the_army_stays_and_cuts_nothing():
    first, _ = played(
        phase(ENGLAND="F LON S F WAL - ENG; F WAL - ENG", FRANCE="A BRE - LON; F ENG C A BRE - LON")
    )
    assert first["results"] == {"A BRE": ["no convoy"], "F ENG": ["dislodged"], "F LON": [], "F WAL": []}


def test_a_long_ring_turns_and_one_bounce_stops_all_of_it():
    ring = ["PAR", "PIC", "BEL", "HOL", "KIE", "BER", "SIL", "BOH", "TYR", "PIE", "MAR", "GAS"]
    orders = "; ".join(f"A {here} - {there}" for here, there in zip(ring, ring[1:] + ring[:1], strict=True))
    assert not any(played(phase(FRANCE=orders))[0]["results"].values())
    assert list(played(phase(FRANCE=orders, ITALY="A VEN - PIE"))[0]["results"].values()) == [["bounce"]] * 13


@pytest.mark.parametrize(
    ("retreat", "name", "centres"), [("A PIC R BEL", "W1901A", 17), ("A PIC D", "COMPLETED", 18)]
)
def test_a_win_waits_for_the_autumns_retreats(retreat, name, centres):
    owned = ["BEL", *[centre for centre in CENTRES if centre not in ("BEL", "TUN")][:16]]
    attack = phase(
        "F1901M", {"FRANCE": owned}, FRANCE="A NAF - TUN; A PAR - PIC; A BRE S A PAR - PIC", ITALY="A PIC H"
    )
    _, retreats, last = played(attack, {"name": "F1901R", "orders": {"ITALY": [retreat]}})
    assert len(retreats["state"]["centers"]["FRANCE"]) == 17
    assert (last["name"], len(last["state"]["centers"]["FRANCE"])) == (name, centres)


def test_centres_do_not_change_hands_in_spring():
    assert not pieces(after(FRANCE="A PIC - BEL"), "centers")
    assert pieces(after("F1901M", FRANCE="A PIC - BEL"), "centers") == {("FRANCE", "BEL")}


@pytest.mark.parametrize("order", ["F STP/NC D", "F STP D", "STP D", "F STP/SC D"])
def test_a_fleet_on_a_named_coast_is_disbanded_however_it_is_named(order):
    assert units_after("W1901A", {"RUSSIA": ["MOS"]}, {"RUSSIA": ["F STP/NC", "A SPA"]}, RUSSIA=order) == {
        "A SPA"
    }


@pytest.mark.parametrize(
    ("orders", "built"),
    [
        ("A WAR B; A SEV B; A MOS B", {"A WAR", "A SEV"}),
        ("F STP B; F MOS B; F STP/NC B", {"F STP/NC"}),
        ("WAIVE; A WAR B; A MOS B", {"A WAR"}),
        ("A SEV B; F SEV B; A MOS B", {"F SEV", "A MOS"}),
    ],
)
def test_the_first_legal_builds_count(orders, built):
    centres, units = {"RUSSIA": ["MOS", "SEV", "STP", "WAR"]}, {"RUSSIA": ["A UKR", "A FIN"]}
    assert units_after("W1901A", centres, units, RUSSIA=orders) == built | {"A UKR", "A FIN"}


def test_civil_disorder_takes_the_farthest_then_fleets_then_by_name():
    order = ["A NAF", "F BAR", "F BOT", "A FIN", "A UKR", "A MOS"]
    for kept in range(len(order)):
        assert units_after("W1901A", {"RUSSIA": CENTRES[:kept]}, {"RUSSIA": order}) == set(
            order[len(order) - kept :]
        )


def test_an_illegal_order_holds_and_can_be_supported():
    first, last = played(
        phase(TURKEY="A SMY - AEG; A ANK S A SMY", RUSSIA="A ARM - SMY; A SYR S A ARM - SMY")
    )
    assert first["refused"] == [
        {"power": "TURKEY", "order": "A SMY - AEG", "reason": "A SMY cannot reach AEG."}
    ]
    assert pieces(last["state"]) == pieces(first["state"])
