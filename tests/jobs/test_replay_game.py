"""`tribes replay GAME.json`."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.envs.diplomacy.tabletop import phase, pieces
from tribes_jax.errors import InputError
from tribes_jax.recipes.saved_games import replay_game

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '</script><img src=x onerror=alert(1)> & "{{ 7 }}" <!--é'
ATTACK = phase("F1903M", {"FRANCE": ["PAR"]}, FRANCE="A PAR - BUR; A MAR S A PAR - BUR", GERMANY="A BUR H")
TRAP = phase("F1903M", FRANCE="A SPA - POR; F MAO S A SPA - POR", ITALY="A POR H")


@pytest.fixture
def run(tmp_path):
    def replayed(*phases, text=None, out="out.json"):
        data = json.dumps({"phases": phases}).encode() if text is None else text
        (tmp_path / "game.json").write_bytes(data)
        record = replay_game(tmp_path / "game.json", tmp_path / out)
        return json.loads((tmp_path / out).read_text())["phases"] if out.endswith("json") else record

    return replayed


def names(phases):
    return [each["name"] for each in phases]


def test_it_plays_from_any_position_with_later_states_empty(run, tmp_path, capsys):
    retreat = {"name": "F1903R", "state": {}, "orders": {"GERMANY": ["A BUR R MUN"], "ITALY": None}}
    phases = run(ATTACK, retreat, {"name": "W1903A", "state": {}, "orders": {"FRANCE": None}})
    assert names(phases) == ["F1903M", "F1903R", "W1903A"]
    assert pieces(phases[-1]["state"], "centers") == {
        ("FRANCE", "PAR"),
        ("FRANCE", "MAR"),
        ("GERMANY", "MUN"),
    }
    assert pieces(phases[-1]["state"]) == {("FRANCE", "A BUR"), ("FRANCE", "A MAR"), ("GERMANY", "A MUN")}
    assert run(text=(tmp_path / "out.json").read_bytes()) == phases
    assert "agree with the saved game's later positions (2 compared)" in capsys.readouterr().out
    assert run(*phases[1:]) == phases[1:]


def test_later_states_are_compared_and_never_copied(run, capsys):
    phases = run(ATTACK, {"name": "F1903R", "state": {"units": {"TURKEY": ["A SMY"]}}})
    assert not phases[1]["state"]["units"]["TURKEY"]
    assert "first in F1903R" in capsys.readouterr().out


def test_a_retreat_phase_with_no_way_out_appears_only_if_the_record_has_it(run):
    kept = run(TRAP, {"name": "F1903R", "orders": {"ITALY": ["A POR D"]}}, {"name": "W1903A"})
    assert names(kept) == ["F1903M", "F1903R", "W1903A"]
    assert (kept[1]["state"]["retreats"]["ITALY"], "refused" in kept[1]) == ({"A POR": []}, False)
    assert run(TRAP, {"name": "W1903A"})[1:] == run(TRAP)[1:] == kept[2:]


def test_phases_that_the_record_leaves_out_are_played_without_orders(run):
    phases = run(ATTACK, {"name": "F1904M", "orders": {"FRANCE": ["A BUR - BEL"]}})
    assert names(phases) == ["F1903M", "F1903R", "S1904M", "F1904M", "W1904A"]
    assert phases[1]["results"] == {"A BUR": ["disband"]}


def test_the_diplomacy_package_reads_what_is_written(run, tmp_path):
    export = pytest.importorskip("diplomacy.utils.export")
    last = run(ATTACK)[-1]["state"]
    game = export.from_saved_game_format(json.loads((tmp_path / "out.json").read_text()))
    assert (game.get_current_phase(), pieces(game.get_state())) == ("F1903R", pieces(last))
    assert run(text=json.dumps(export.to_saved_game_format(game)).encode())[-1]["state"] == last


@pytest.mark.parametrize("time_sent", [1700000000, 1700000000.25, "noon"])
def test_a_message_keeps_its_time(run, time_sent):
    message = {"sender": "FRANCE", "recipient": "ITALY", "message": "Hi", "time_sent": time_sent}
    assert run(ATTACK | {"messages": [message]})[0]["messages"] == [message]


def test_the_powers_chats_are_kept(run):
    turns = [{"power": "FRANCE", "read": "Your move", "wrote": MARKUP}]
    assert run(ATTACK | {"turns": turns})[0]["turns"] == turns


def test_ordinary_variations_of_a_file(run, capsys):
    text, expected = json.dumps({"phases": [ATTACK]}, indent=1), run(ATTACK)
    for data in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        text.lower().encode(),
    ):
        assert run(text=data) == expected
    assert run(text="\n".join(json.dumps({"phases": [each]}) for each in (ATTACK, TRAP)).encode()) == expected
    assert "holds 2 games" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b"", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        ({"frames": []}, "no saved game"),
        ({"phases": [ATTACK], "map": "ancmed"}, "standard map"),
        ({"phases": [ATTACK], "format_version": 2}, "Upgrade"),
        ({"phases": [ATTACK, {}] * 501}, "limit is 1,000"),
        ({"phases": [{"name": "S1901M", "state": {}}]}, "needs the position"),
        ({"phases": [phase("W1901M")]}, "not a phase"),
        ({"phases": [ATTACK, {"name": "S1903M"}]}, "S1903M follows F1903M"),
        ({"phases": [ATTACK, {"name": "S9999M"}]}, "more than 200 years"),
        ({"phases": [ATTACK, {"orders": {"SPAIN": ["A SPA H"]}}]}, "phase 2: 'SPAIN' is not a power"),
        ({"phases": [ATTACK, {"orders": {"FRANCE": [7]}}]}, "not text"),
        ({"phases": [ATTACK, {"orders": {"FRANCE": ["A PAR H"] * 501}}]}, "limit is 500"),
        ({"phases": [ATTACK, {"messages": [1]}]}, "messages cannot be read"),
        ({"phases": [phase(FRANCE="A PAR H", ITALY="A PAR H")]}, "Two units stand in PAR"),
        ({"phases": [phase(FRANCE="F SPA H")]}, "Name its coast"),
        ({"phases": [phase(FRANCE="A NTH H")]}, "no A NTH"),
        ({"phases": [phase(FRANCE="*A PAR H")]}, "not a retreat phase"),
        ({"phases": [phase(centers={"FRANCE": ["BUR"]})]}, "not a supply centre"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_clear_error_and_nothing_is_written(run, tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        run(text=record if isinstance(record, bytes) else json.dumps(record).encode())
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    ("out", "message"), [("game.json", "itself"), ("notes.html", "lost"), ("a.gif", "format")]
)
def test_no_other_file_is_replaced(run, tmp_path, out, message):
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(InputError, match=message):
        run(ATTACK, out=out)
    assert (tmp_path / "notes.html").read_text() == "mine"


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
def test_the_page_shows_orders_messages_diary_and_each_power_s_chat_as_text(run, tmp_path):
    press = {
        "messages": [{"sender": "FRANCE", "recipient": "GERMANY", "message": MARKUP}],
        "diary": [{"power": "FRANCE", "message": "Burgundy first"}],
        "turns": [
            {"power": "FRANCE", "read": "Your move", "wrote": "Secret plan"},
            {"power": "GERMANY", "read": MARKUP, "wrote": "I hold"},
        ],
    }
    run(ATTACK | press, {"name": "F1903R", "orders": {"GERMANY": [MARKUP, "A BUR R MUN"]}}, out="a.html")
    troubles, address = [], (tmp_path / "a.html").as_uri()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page()
        page.on("pageerror", troubles.append)
        page.on("request", lambda request: request.url == address or troubles.append(request.url))
        page.goto(address)
        expect(page.locator("#title")).to_have_text("Fall 1903 movement")
        expect(page.locator("#map .unit")).to_have_count(3)
        expect(page.locator("#orders")).to_contain_text("A BUR H dislodged")
        expect(page.locator("#messages")).to_have_text(f"France to Germany: {MARKUP}")
        expect(page.locator("#diary")).to_have_text("France: Burgundy first")
        expect(page.locator("#turns")).to_have_text("Click a power to see its chat.")
        page.get_by_role("button", name="Germany").click()
        expect(page.locator("#turns pre")).to_have_text([MARKUP, "I hold"])
        expect(page.locator("#diary")).not_to_contain_text("Burgundy")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#orders")).to_contain_text(f"{MARKUP} refused")
        assert not page.locator("img").count()
    assert not troubles
