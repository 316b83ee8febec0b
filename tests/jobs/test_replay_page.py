"""The replay page, in Chromium."""

import json
import re
import shutil

import pytest
from PIL import ImageColor
from playwright.sync_api import expect, sync_playwright

from tests.runs.made_up import make_run
from tribes_jax.cli.main import main
from tribes_jax.envs.tribes.viewer import TribesViewer, scene

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
NAME = '<img src=x onerror=alert(1)> & "{{ 7 }}" <!--<script>é'


def replayed(folder, *flags):
    """A page, and the record inside it."""
    assert main(["replay", *map(str, flags), "--out", str(folder / "a.html")]) == 0
    text = (folder / "a.html").read_text(encoding="utf-8")
    return folder / "a.html", json.loads(re.search('<script id="record"[^>]*>(.*?)</script>', text)[1])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    world = {"env.size": 4, "env.units": 3, "env.ticks": 8, "env.start_energy": 5, "rollout.max_in_flight": 2}
    make_run(folder / NAME, world)
    seats = ("talker", folder / NAME, "talker", folder / NAME)
    return replayed(folder, "--seats", *seats, "--seed", 7)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails on any error, dialog, or request for anything else."""
    pages, troubles = [], []

    def open_page(path, **device):
        page = browser.new_page(**device)
        page.on("pageerror", troubles.append)
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not troubles


def position(page, record, tick, unit):
    """Where a unit stands on a map of roomy cells that is not zoomed."""
    size, mark = record["env"]["size"], scene.scenes(record)[tick].units[unit]
    side = page.locator("#board").bounding_box()["width"] / size
    return {"x": (mark.cell % size + 0.5 + mark.x) * side, "y": (mark.cell // size + 0.5 + mark.y) * side}


def colour_at(page, x, y):
    read = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data.slice(0, 3)]"
    return tuple(page.locator("#board").evaluate(read, [x, y]))


def test_scrubbing_shows_each_ticks_world(small, visit):
    path, record = small
    page = visit(path)
    for tick, frame in enumerate(record["frames"]):
        world = frame["world"]
        page.locator("#scrub").fill(str(tick))
        living = [str(sum(map(bool, world["energy"][n : n + 3]))) for n in (0, 3, 6, 9)]
        assert page.locator(".living").all_text_contents() == living
        assert page.text_content("#toxic") == f"{world['toxic'].capitalize()} is toxic"
    assert living != ["3"] * 4
    assert page.locator(".lifetime").all_text_contents() == [f"{n:.3f}" for n in record["scores"]["lifetime"]]
    page.keyboard.press("Home")
    for unit in range(12):
        drawn = colour_at(page, **position(page, record, 0, unit))
        assert drawn == ImageColor.getrgb(scene.FACTION_COLOURS[unit // 3])


def test_play_pause_and_keys(small, visit):
    page, last = visit(small[0]), len(small[1]["frames"]) - 1
    for key, tick in [("ArrowLeft", 0), ("ArrowRight", 1), ("End", last), ("ArrowRight", last), ("Home", 0)]:
        page.keyboard.press(key)
        assert page.text_content("#tick") == f"{tick} / {last}"
    for key, unit in [("n", "0"), ("n", "1"), ("p", "0"), ("p", "11"), ("Escape", "")]:
        page.keyboard.press(key)
        assert page.input_value("#unit") == unit

    page.click("#play")
    expect(page.locator("#scrub")).not_to_have_value("0")
    page.keyboard.press("Space")
    paused = page.input_value("#scrub")
    page.wait_for_timeout(450)
    assert (page.input_value("#scrub"), page.text_content("#play")) == (paused, "Play")
    page.select_option("#speed", label="4×")
    page.keyboard.press("Home")
    page.keyboard.press("Space")
    expect(page.locator("#scrub")).to_have_value(str(last))
    expect(page.locator("#play")).to_have_text("Play")


def test_a_clicked_unit_shows_what_it_read_knew_and_chose(small, visit):
    path, record = small
    tick, unit = next(
        (tick, unit)
        for tick, frame in enumerate(record["frames"])
        for unit in (3, 4, 5, 9, 10, 11)
        if frame["decisions"][unit] and frame["world"]["meal_colour"][unit] and frame["world"]["note"][unit]
    )
    world, decision = record["frames"][tick]["world"], record["frames"][tick]["decisions"][unit]
    page = visit(path)
    page.locator("#scrub").fill(str(tick))
    page.click("#board", position=position(page, record, tick, unit))
    assert page.input_value("#unit") == str(unit)

    page.click("summary")
    around = record["teams"][unit // 3]["prompt"]
    state = "".join(phrases[n] for phrases, n in zip(record["phrases"], decision["facts"], strict=True))
    assert page.inner_text("#prompt pre") == around["before"] + state + around["after"][0]
    assert page.inner_text("#note") == " ABCDEFGH"[world["note"][unit]]
    effect = "fed" if world["meal_fed"][unit] else "poisoned"
    assert page.inner_text("#meal").startswith(f"{world['meal_colour'][unit]}, {effect}")
    for who in ("kin", "strangers"):
        voices = [f"{'ABCDEFGH'[n]}×{count}" for n, count in enumerate(world[f"heard_{who}"][unit]) if count]
        assert page.inner_text(f"#heard-{who}") == (" ".join(voices) or "nothing")
    for n, question in enumerate(record["questions"]):
        shown = page.locator(".question").nth(n)
        chances = [float(text[:-1]) / 100 for text in shown.locator(".chance").all_inner_texts()]
        assert chances == pytest.approx(decision["probabilities"][n], abs=0.00051)
        assert (
            shown.locator(".chosen :first-child").inner_text() == question["options"][decision["answers"][n]]
        )


def test_scripted_and_dead_units(small, visit):
    path, record = small
    page = visit(path)
    page.select_option("#unit", "0")
    assert page.is_visible("#scripted") and not page.is_visible("#whole")
    assert (page.locator(".chosen").count(), page.locator(".chance").count()) == (3, 0)
    energies = [frame["world"]["energy"] for frame in record["frames"]]
    dead = energies[-1].index(0)
    page.select_option("#unit", str(dead))
    page.keyboard.press("End")
    assert page.inner_text("#fate") == f"Died at tick {[each[dead] for each in energies].index(0)}."
    assert not page.is_visible("#details")


def test_text_stays_text(small, visit, tmp_path):
    page = visit(small[0])
    assert page.locator(".seat").nth(1).text_content().endswith(f"{NAME}@3") and NAME in page.title()
    record, markup = json.loads(json.dumps(small[1])), "</script></title><img src=x onerror=alert(1)>"
    record["teams"][1] |= {"source": markup, "prompt": {"before": markup, "after": [markup]}}
    (tmp_path / "a.html").write_text(TribesViewer().page(record), encoding="utf-8")
    page = visit(tmp_path / "a.html")
    page.select_option("#unit", "3")
    assert page.text_content("#prompt").count(markup) == 2 and not page.locator("img").count()


def test_a_phone_needs_no_sideways_scrolling(small, visit):
    path, record = small
    page = visit(path, **PHONE)
    page.tap("#board", position=position(page, record, 0, 10))
    assert page.input_value("#unit") == "10"
    page.tap("summary")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


@pytest.mark.slow
def test_a_large_map_zooms_in_on_the_chosen_unit_and_can_be_dragged(visit, tmp_path):
    page = visit(replayed(tmp_path, "idle", "--env.size", 32, "--env.units", 1, "--env.ticks", 1)[0])
    assert page.is_visible(".far-off")
    whole = page.locator("#board").evaluate("canvas => canvas.toDataURL()")
    page.select_option("#unit", "1")
    for _ in range(3):
        page.click("#zoom-in")
    assert page.is_disabled("#zoom-in") and not page.is_visible(".far-off")

    box = page.locator("#board").bounding_box()
    ink = ImageColor.getrgb(scene.FACTION_COLOURS[1])
    middle = box["width"] / 2
    assert colour_at(page, middle, middle) == ink
    page.mouse.move(box["x"] + middle, box["y"] + middle)
    page.mouse.down()
    page.mouse.move(box["x"] + middle + 60, box["y"] + middle, steps=3)
    page.mouse.up()
    assert colour_at(page, middle + 60, middle) == ink != colour_at(page, middle, middle)
    assert page.input_value("#unit") == "1"

    for key in ("Escape", "-", "-", "-"):
        page.keyboard.press(key)
    assert page.locator("#board").evaluate("canvas => canvas.toDataURL()") == whole
