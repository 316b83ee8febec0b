"""Crowded random positions with coordinated orders, beside the `diplomacy` package."""

import random
import re
from collections import Counter

import numpy as np
import pytest

from tests.envs.diplomacy.tabletop import pieces, ways_out
from tribes_jax.envs.diplomacy import board, orders, position
from tribes_jax.envs.diplomacy.legal import legal_mask, listed
from tribes_jax.envs.diplomacy.replay import replay
from tribes_jax.envs.diplomacy.saved_game import SavedGame, SavedPhase

diplomacy = pytest.importorskip("diplomacy")

CENTRES = [name for name in board.PROVINCES if board.IS_CENTRE[board.INDEX[name]]]
UNITS = [
    [f"{'?AF'[unit]} {board.LOCATIONS[location]}" for unit, location in np.argwhere(board.STANDS & part)]
    for part in board.PART_OF.T
]


def crowded_game(rng):
    """Units gather round one province, and belong to few powers, so that they get in each other's way."""
    game, powers = diplomacy.Game(), rng.sample(board.POWERS, rng.choice([2, 3, 7]))
    game.clear_units()
    game.clear_centers()
    distance, spread = board.STEPS[rng.randrange(len(board.PROVINCES))], rng.choice([2, 4, 12])
    nearest = sorted(range(len(distance)), key=lambda province: distance[province] + spread * rng.random())
    units = [rng.choice(UNITS[province]) for province in nearest[: rng.randint(6, 34)]]
    centres = rng.sample(CENTRES, len(units) // 2)
    for number, power in enumerate(powers):
        own = units[number :: len(powers)][:17]
        game.set_units(power, own)
        game.set_centers(power, centres[number :: len(powers)])
    game.set_current_phase(rng.choice(["S1901M", "F1901M"]))
    game.clear_cache()
    return game


def their_legal_orders(game):
    """By province. Ours name no coast as the target of a support, and leave waiving unsaid."""
    found = {}
    for location, texts in game.get_all_possible_orders().items():
        for text in set(texts) - {"WAIVE"}:
            plain = re.sub(r"/..$", "", text) if " S " in text and " - " in text else text
            found.setdefault(location[:3], set()).add(plain)
    return found


def our_legal_orders(state):
    found = {}
    places, fields = listed(legal_mask(state))
    for place, order in zip(places.tolist(), fields.tolist(), strict=True):
        if order[0] or position.phase_name(state).endswith("M"):
            found.setdefault(board.PROVINCES[place], set()).add(orders.order_text(state, place, order))
    return found


def coordinated(rng, legal):
    """Some units move. Most of the rest convoy or support what was in fact ordered."""
    legal, chosen = {place: sorted(texts) for place, texts in sorted(legal.items())}, {}
    for place, texts in legal.items():
        moves = [text for text in texts if text.split()[2] == "-"]
        attacks = [text for text in moves if text.split()[3][:3] in legal]
        if rng.random() < (0.3 if board.INDEX[place] < board.SEAS else 0.55):
            chosen[place] = rng.choice(attacks if attacks and rng.random() < 0.7 else moves)
    moving = {(place, text.split()[3][:3]) for place, text in chosen.items()}
    movers = set(chosen)
    for place, texts in legal.items():
        if place not in movers:
            helps = [words for words in map(str.split, texts) if words[2] in "SC"]
            fitting = [words for words in helps if (words[4][:3], words[-1]) in moving]
            convoys = [words for words in fitting if words[2] == "C"]
            in_place = [words for words in helps if len(words) == 5 and words[4][:3] not in movers]
            options = convoys if convoys and rng.random() < 0.85 else fitting * 3 + in_place
            chosen[place] = (
                " ".join(rng.choice(options)) if options and rng.random() < 0.93 else rng.choice(texts)
            )
    # A convoy to a neighbour is sometimes left to the fleets to imply.
    return {
        place: plain if (plain := text.removesuffix(" VIA")) in legal[place] and rng.random() < 0.3 else text
        for place, text in chosen.items()
    }


def known_fault(owners, chosen, results):
    """Which of the package's departures from the rules these orders can bring out. Each has its own test."""
    words = {place: text.split() for place, text in chosen.items()}
    moves = {place: order[3][:3] for place, order in words.items() if order[2] == "-"}
    helping = [
        (order[2], place, order[4][:3])
        for place, order in words.items()
        if len(order) == 7 and moves.get(order[4][:3]) == order[6]
    ]
    convoying = {place for verb, place, _ in helping if verb == "C"}
    for verb, place, mover in helping:
        target = moves[mover]
        if verb == "S" and owners[place] == owners.get(target):
            if words[mover][-1] == "VIA":
                return "helps a convoyed army against its own unit"
            if target in convoying:
                return "helps an attack on its own convoy"
            if moves.get(target) == mover:
                return "helps its opponent head to head"
        guards = words.get(target, [])[2:3] == ["S"] and words[target][-1] in convoying
        if verb == "S" and guards and owners[mover] == owners[target]:
            return "a convoy's supporter is attacked by its own side"
        implied = verb == "C" and words[mover][-1] != "VIA"
        if implied and "no convoy" in results[" ".join(words[mover][:2])]:
            return "an implied convoy is broken"
    return None


def beaten_by_convoy(chosen):
    return {text.split()[3] for text in chosen.values() if text.endswith("VIA")} | {
        text.split()[-1] for text in chosen.values() if " C " in text
    }


def compare_phase(rng, game, tally):
    """Play one phase on both sides. The result says whether they are still in the same position."""
    before, legal = game.get_state(), their_legal_orders(game)
    name, state = before["name"], position.from_description(before["name"], before)
    assert our_legal_orders(state) == legal, before
    owners = {
        place[:3]: power for power, places in game.get_orderable_locations().items() for place in places
    }
    if name.endswith("M"):
        chosen = coordinated(rng, legal)
    else:  # with too many orders, or too few
        some = rng.sample(sorted(legal), rng.randint(len(legal) // 3, len(legal)))
        chosen = {place: rng.choice(sorted(legal[place])) for place in some}
    given = {power: [chosen[place] for place in chosen if owners[place] == power] for power in board.POWERS}
    for power, texts in given.items():
        game.set_orders(power, texts, expand=False)
    game.process()
    phases = [SavedPhase(name, dict(enumerate(given.values())), None, {})]
    first, last = replay(SavedGame("", state, phases, 0)).record["phases"]
    ours, theirs = last["state"], game.get_state()
    tally[name[-1]] += 1
    tally.update(label for labels in first["results"].values() for label in labels)

    def differences(ignored):
        ways = ways_out(ours), ways_out(theirs)
        standing = [{piece for piece in pieces(side) if "*" not in piece[1]} for side in (ours, theirs)]
        return (standing[0] ^ standing[1]) | {
            unit
            for unit in {*ways[0], *ways[1]}
            if ways[0].get(unit) != ways[1].get(unit) and unit[2:5] not in ignored
        }

    if not differences(()):
        assert (ours["name"], pieces(ours, "centers")) == (theirs["name"], pieces(theirs, "centers")), (
            before,
            given,
        )
        return True
    fault = None
    if name.endswith("M"):
        only_retreats = not differences(beaten_by_convoy(chosen))
        fault = (
            "retreats from a convoyed army"
            if only_retreats
            else known_fault(owners, chosen, first["results"])
        )
    assert fault, f"{name}: {differences(())} after {given}"
    tally["differs"] += 1
    tally[fault] += 1
    return False


def compare(seed, positions, followed):
    """The first `followed` positions go on through their retreats and winter."""
    rng, tally = random.Random(seed), Counter()
    for number in range(positions):
        game = crowded_game(rng)
        while compare_phase(rng, game, tally) and number < followed and game.get_current_phase()[-1] in "RA":
            pass
    print(dict(tally))
    return tally


def test_the_board_is_the_packages():
    theirs = diplomacy.Game().map
    for unit, letter in ((board.ARMY, "A"), (board.FLEET, "F")):
        for location in np.flatnonzero(board.STANDS[unit]):
            name = board.LOCATIONS[location]
            reached = [bool(theirs.abuts(letter, name, "-", other)) for other in board.LOCATIONS]
            assert (board.STANDS[unit] & reached).tolist() == board.MOVES[unit, location].tolist(), name
    for key in ("units", "centers", "homes"):
        assert pieces(position.describe(position.start()), key) == pieces(diplomacy.Game().get_state(), key)
    assert sorted(CENTRES) == sorted(theirs.scs)


def test_a_few_positions():
    tally = compare(seed=0, positions=120, followed=120)
    assert min(tally[key] for key in ("R", "A", "dislodged", "cut", "no convoy", "disband")) >= 20
    assert tally["differs"] <= 12


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 11))
def test_ten_thousand_positions(seed):
    tally = compare(seed, positions=1_000, followed=100)
    assert tally["M"] == 1_000
    assert tally["differs"] < 100
