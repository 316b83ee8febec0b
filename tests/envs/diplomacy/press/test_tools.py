import json
import random
import re

import pytest

from tests.envs.diplomacy.press.playing import Game, call, results
from tribes_jax.envs.diplomacy.notation import parse_order
from tribes_jax.envs.diplomacy.press import rulebook
from tribes_jax.envs.diplomacy.press.order_objects import to_object
from tribes_jax.envs.diplomacy.press.schema import ACTIONS, TOOLS

HOLDS = ["A PAR H", "A MAR H", "F BRE H"]
CROWDED = {
    "units": {
        "FRANCE": ["A BRE", "F ENG", "F MAO", "A GAS", "F SPA/SC", "F STP/NC"],
        "ENGLAND": ["A LON", "F NTH", "F POR"],
    },
    "centers": {"FRANCE": ["BRE"], "ENGLAND": ["LON"]},
}
BUILDING = {"units": {"FRANCE": ["A SPA"]}, "centers": {"FRANCE": ["BRE", "MAR", "PAR"]}}
SHRINKING = {"units": {"FRANCE": ["A SPA", "F STP/NC", "A PAR"]}, "centers": {"FRANCE": ["PAR", "SPA"]}}
RETREATING = {
    "units": {"FRANCE": ["*A BEL"], "ENGLAND": ["F BEL"]},
    "retreats": {"FRANCE": {"A BEL": ["PIC", "BUR"]}},
    "centers": {"FRANCE": ["PAR"], "ENGLAND": ["LON"]},
}
BOARDS = [("S1902M", CROWDED), ("W1901A", BUILDING), ("W1901A", SHRINKING), ("S1902R", RETREATING)]


def order(place, action, **fields):
    return {"unit_location": place, "action": action, **fields}


def test_the_board_as_the_tools_show_it():
    game = Game()
    units = game.use("list_units")
    assert units["count"] == 22 and {"province": "STP/SC", "type": "F", "owner": "RUSSIA"} in units["units"]
    game.use("submit_all_orders", orders=["A PAR - BUR"])
    state = game.use("get_game_state")
    assert (state["phase"], state["phase_type"], state["power"]) == ("S1901M", "movement", "FRANCE")
    assert (state["my_centers"], state["my_current_orders"]) == (["BRE", "MAR", "PAR"], ["A PAR - BUR"])
    assert state["all_units"]["ITALY"] == ["A ROM", "A VEN", "F NAP"]
    assert "A PAR S A MUN - BUR" in game.use("get_possible_orders", unit_location="a par")["orders"]
    assert game.use("get_possible_orders", unit_location="MUN")["your_locations"] == ["BRE", "MAR", "PAR"]
    assert Game("S1902R", RETREATING).use("get_game_state")["retreats"] == {"A BEL": ["BUR", "PIC"]}


def test_every_legal_order_is_taken_as_an_object_with_no_repair():
    actions = set()
    for phase, board in BOARDS:
        game = Game(phase, board, turns=1000)
        for texts in game.use("get_possible_orders")["possible_orders"].values():
            for text in texts:
                assert game.use("submit_all_orders", orders=[to_object(text)])["submitted_orders"] == [text]
                actions.add(to_object(text)["action"])
        assert game.metrics["repairs"] == 0
    assert actions == set(ACTIONS)


@pytest.mark.parametrize(
    ("board", "written", "meant", "repair"),
    [
        (0, "A GAS - PAR", "A GAS - PAR", "order_form"),
        (0, order("A GAS", "MOVE", destination="Paris"), "A GAS - PAR", "order_spelling"),
        (0, order("GAS", "hold", destination=None), "A GAS H", "order_form"),
        (0, order("STP", "HOLD"), "F STP/NC H", "order_spelling"),
        (0, order("BRE", "MOVE", destination="WAL"), "A BRE - WAL VIA", "order_spelling"),
        (0, order("GAS", "SUPPORT", support_unit_location="BRE"), "A GAS S A BRE", "order_form"),
        (
            0,
            order("GAS", "SUPPORT_MOVE", support_unit_location="BRE", destination="PAR"),
            "A GAS S A BRE - PAR",
            "order_form",
        ),
        (1, order("PAR", "BUILD"), "A PAR B", "order_spelling"),
        (1, order("F BRE", "BUILD"), "F BRE B", "order_spelling"),
        (2, order("STP", "DISBAND"), "F STP/NC D", "order_spelling"),
        (3, order("BEL", "MOVE", destination="PIC"), "A BEL R PIC", "order_form"),
    ],
)
def test_a_misspelt_order_is_repaired_and_counted(board, written, meant, repair):
    game = Game(*BOARDS[board])
    assert game.use("submit_all_orders", orders=[written])["submitted_orders"] == [meant]
    assert game.metrics[f"repair_{repair}"] == game.metrics["repairs"] == 1


def test_one_illegal_order_refuses_all_and_shows_the_legal_ones():
    game = Game(power="turkey")
    game.use("submit_all_orders", orders=["A CON - BUL"])
    result = game.use("submit_all_orders", orders=["F ANK - BLA", order("SMY", "MOVE", destination="AEG")])
    [error] = result["errors"]
    assert (error["unit_location"], error["attempted_order"]) == ("SMY", "A SMY - AEG")
    assert "A SMY - ARM" in error["valid_orders"] and result["partial_orders"] == ["F ANK - BLA"]
    assert game.use("get_game_state")["my_current_orders"] == ["A CON - BUL"]
    assert "two orders" in game.use("submit_all_orders", orders=["A CON H", "A CON - BUL"])["error"]
    assert "no unit in PAR" in game.use("submit_all_orders", orders=["A PAR H"])["error"]


def test_a_new_submission_replaces_the_old_one():
    game = Game(must_message=False)
    game.use("submit_all_orders", orders=HOLDS)
    assert game.use("submit_all_orders", orders=["A PAR - BUR"])["still_to_order"] == ["BRE", "MAR"]
    assert game.use("finish_phase") == {"error": "Still to order: BRE, MAR."}


def test_orders_in_a_string_or_a_further_object():
    game = Game()
    for orders in (json.dumps(HOLDS), {"orders": HOLDS}):
        assert game.use("submit_all_orders", orders=orders)["submitted_orders"] == HOLDS
    assert game.use("submit_all_orders", orders="A PAR H") == {
        "error": "orders must be a JSON list, not text."
    }


def test_builds_are_shown_limited_and_enforced():
    game = Game("W1901A", BUILDING)
    assert game.use("get_possible_orders")["possible_orders"]["BRE"] == ["A BRE B", "F BRE B"]
    assert game.use("get_game_state")["builds"] == 2
    assert "no more" in game.order("A PAR B", "A MAR B", "F BRE B")
    assert "Say what to build" in game.order(order("BRE", "BUILD"))
    assert "1 to build or WAIVE" in game.order("A PAR B")
    assert "FRANCE (3 centres): A SPA\n" in game.order("WAIVE") + "\n"


def test_a_disband_and_a_retreat_are_enforced():
    game = Game("W1901A", SHRINKING)
    assert "1 to disband" in game.use("finish_phase")["error"]
    assert "A PAR, F STP/NC" in game.order("A SPA D")
    assert Game("S1902R", RETREATING).use("finish_phase") == {"error": "Still to order: BEL."}


def test_every_living_power_must_have_a_private_message():
    game = Game(
        "S1902M", {"units": {"FRANCE": ["A PAR"], "ITALY": ["A ROM"]}, "centers": {"RUSSIA": ["MOS"]}}
    )
    game.use("send_message", recipient="GLOBAL", message="Hello")
    assert "to each of: ITALY, RUSSIA." in game.order("A PAR H")
    game.say(
        call("send_message", recipient="italian", message="a"),
        call("send_message", recipient="RUSSIA", message="b"),
    )
    assert "out of the game" in game.use("send_message", recipient="TURKEY", message="c")["error"]
    assert "F1902M" in game.say(call("finish_phase"))


def test_only_a_delivered_message_earns_anything():
    game = Game()
    for recipient, message in [("FRANCE", "me"), ("NARNIA", "hi"), ("ITALY", " "), ("ITALY", "x" * 4001)]:
        assert "error" in game.use("send_message", recipient=recipient, message=message)
    assert game.rewards == {}
    sent = results(game.say(call("send_message", recipient="EGMANY", message="hi") * 7))
    assert [result.get("messages_remaining_with_recipient") for result in sent] == [4, 3, 2, 1, 0, None, None]
    assert game.rewards == {"messages": 0.1}


def test_a_diary_lasts_for_its_game_and_no_longer():
    game = Game(must_message=False)
    game.say(call("write_diary", message="one"), call("write_diary", message="two"))
    game.order(*HOLDS)
    game.use("write_diary", message="three")

    def read(**args):
        return [entry["message"] for entry in game.use("read_diary", **args)["entries"]]

    assert (read(), read(last_n="2"), read(phase="s1901m", last_n=1)) == (
        ["one", "two", "three"],
        ["two", "three"],
        ["one", "two"],
    )
    [game.episode] = game.world.start([game.episode.task])
    assert read() == []


def test_the_rulebook_reaches_only_its_own_pages(tmp_path):
    (tmp_path / "notes.md").write_text("private")
    game = Game()
    names = game.use("list_rule_files")["files"]
    assert len(names) == 8 and all(
        len(game.use("cat_rule_file", filename=name)["text"]) > 300 for name in names
    )
    for name in (str(tmp_path / "notes.md"), "../rulebook.py", "../rules/map.md", "map.md\0", "."):
        assert game.use("cat_rule_file", filename=name)["error"].startswith("The files are")
    assert game.use("search_rules", query="When is support cut?")["matches"][0]["text"].startswith(
        "Support is cut"
    )
    [match] = game.use("search_rules", query="Paris", limit=1)["matches"]
    assert match == {"file": "map.md", "text": "PAR Paris, home centre of FRANCE; army to BRE BUR GAS PIC"}
    assert game.use("search_rules", query=".*(((")["matches"] == []


def test_the_rulebooks_examples_mean_what_it_says():
    examples = re.findall(r"(\{.*?\}) is (.*?)\.", rulebook.files()["orders.md"])
    assert len(examples) == 9
    for written, text in examples:
        assert parse_order(text) and to_object(text) == json.loads(written)


def test_bad_calls_get_an_error_and_no_penalty():
    game = Game()
    assert game.use("resign")["tools"] == list(TOOLS)
    assert (
        game.use("send_message", to="ITALY")["error"] == "The arguments are send_message(recipient, message)."
    )
    assert "whole number" in game.use("check_messages", limit=-1)["error"]
    assert "could not be read" in game.say("<tool_call>[3]</tool_call>", call("list_units"))
    assert "No tool was called" in game.say("Hello.")
    assert game.rewards == {}


@pytest.mark.parametrize("board", BOARDS)
def test_fuzzed_arguments_never_crash_a_tool(board):
    rng = random.Random(0)
    words = ["GAS", "BEL", "STP", "SPA/NC", "F BRE", "PAR", "ENGLAND", "map", "A GAS - PAR", "[", "\ud800"]
    odd = [None, True, 0, 3, -1, 2.5, 1e300, 10**39, "", " ", "1" + " " * 30 + "x", "x" * 5000, [], [[]], {}]

    def value():
        return rng.choice(words if rng.random() < 0.8 else odd)

    def an_order():
        action = rng.choice(list(ACTIONS))
        fields = {key: value() for key in ("unit_location", *ACTIONS[action]) if rng.random() < 0.95}
        return rng.choice([{"action": action, **fields}] * 4 + [{"action": value()}, value()])

    game = Game(*board, turns=1000)
    for _ in range(900):
        name = rng.choice([name for name in TOOLS if name != "finish_phase"] + ["submit_all_orders"] * 10)
        args = {key: rng.choice(words + odd) for key in TOOLS[name].required | TOOLS[name].optional}
        if "orders" in args and rng.random() < 0.9:
            args["orders"] = [an_order() for _ in range(rng.randrange(3))]
        told = game.say(call(name, **args))
        assert told.encode().startswith(f"[{name}] ".encode()) and len(results(told)) == 1
    assert 100 < game.metrics["refused_calls"] < 850 and game.rewards.keys() <= {"messages", "late_messages"}
