"""Input far past each limit that the docs state is refused at once, in little memory, with one short line."""

import json
import os
import shlex
import sys
from concurrent.futures.process import BrokenProcessPool

import pytest

from tests.envs.diplomacy.press.playing import call
from tests.jobs.written import write_run
from tests.robust import oversized
from tests.robust.capped import MEMORY, capped, command
from tribes_jax.envs.babyai.tasks import tasks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")

HUGE = None  # 64 GB that take no room on the disk
DEEP = 400_000
BOARD = {"name": "S1901M", "state": {"units": {"FRANCE": ["A PAR"]}}}
WORDING = "eval --config babyai-tiny --agent.kind write --policy random --env.wording file"
SUBGOALS = "eval --config babyai-tiny --policy random --env.tasks benchmark --env.subgoal-file file"
GAME = "replay file.json --out out.html"
OWN = "--env.name tests.robust.oversized:Large"


def game(*phases):
    return json.dumps({"phases": phases})


def numbers(count, between=" "):
    return between.join(map(str, range(1, count + 1)))


def check(status, errors, message):
    assert status == 2 and len(errors.splitlines()) == 1 and len(errors) < 1000, errors[:2000]
    assert message in errors


FILES = {
    "huge config": ("train --config file", HUGE, "1 MiB"),
    "huge sweep": ("sweep file --out out", HUGE, "1 MiB"),
    "huge wording": (WORDING, HUGE, "100,000 bytes"),
    "huge subgoals": (SUBGOALS, HUGE, "2,000,000 bytes"),
    "huge game": (GAME, HUGE, "50,000,000 bytes"),
    "deep JSON": ("train --config file", '{"seed":' + "[" * DEEP + "]" * DEEP + "}", "not valid JSON"),
    "deep JSON tables": ("train --config file", '{"a":' * 100_000 + "1" + "}" * 100_000, "not valid JSON"),
    "deep TOML": ("train --config file", "seed = " + "[" * DEEP + "]" * DEEP, "not valid TOML"),
    "deep wording": (WORDING, "view = " + "[" * 40_000 + "]" * 40_000, "not valid TOML"),
    "deep subgoals": (SUBGOALS, "[" * DEEP, "line 1"),
    "deep game": (GAME, "[" * DEEP, "not JSON"),
    "long number": ("train --config file", "seed = " + "9" * 900_000, "file"),
    "long text": ("train --config file", f"model.base = '{'x' * 900_000}'", "4096"),
    "long key": ("train --config file", "x" * 900_000 + " = 1", "no setting"),
    "long list": ("train --config file", f"checkpoint.pinned = [{'-1,' * 300_000}]", "checkpoint.pinned"),
    "endless extends": ("train --config file", "extends = 'file'", "extends"),
    "long variant": ("sweep file --out out", f"[[variants]]\nname = '{'x' * 900_000}'", "1 to 40"),
    "many variants": (
        "sweep file --out out",
        "".join(f"[[variants]]\nname = 'v{n}'\n" for n in range(30_000)),
        "the limit is 1,000",
    ),
    "long axis": ("sweep file --out out", f"grid.updates = [{numbers(100_000, ',')}]", "the limit is 1,000"),
    "many phases": (GAME, game(BOARD, *[{}] * 1_000_000), "the limit is"),
    "many years": (GAME, game(BOARD, {"name": "S9999M"}), "200"),
    "many orders": (GAME, game(BOARD | {"orders": {"FRANCE": ["A PAR H"] * 1_000_000}}), "500"),
}
FLAGS = {
    "endless config": ("train --config /dev/zero", "/dev/zero"),
    "devices": ("train --devices 1000000", "512"),
    "processes": ("train --processes 1000000000", "4096"),
    "seeds": ("sweep --out out --seeds 0-999999999999999", "the limit is 1,000"),
    "grid": (
        "sweep --out out " + " ".join(f"--grid {n} {numbers(999)}" for n in ("updates", "seed", "env.ticks")),
        "the limit is 1,000",
    ),
    "players": (f"study cross-play {numbers(10_000)}", "16"),
    "study episodes": ("study cooperation talker --episodes 1000000000", "16384"),
    "variants": (
        "study generalisation talker --vary "
        + " ".join(f"{n}={numbers(999, ',')}" for n in ("size", "units", "ticks")),
        "64",
    ),
    "eval episodes": ("eval --policy talker --episodes 1000000000000", "1000000"),
    "bench worlds": ("bench --sweep-worlds 1000000000", "65536"),
    "replay size": ("replay talker --out out.html --env.size 1024", "at most 64"),
    "replay units": ("replay talker --out out.html --env.units 50000", "at most 1,000"),
    "replay ticks": ("replay talker --out out.html --env.ticks 1000000", "at most 1,000"),
    "replay numbers": ("replay talker --out out.html --env.units 1000 --env.ticks 1000", "10,000,000"),
    "replay decisions": (f"replay random --out out.html {OWN} --env.length 1000000", "100,000"),
    "phrases": (f"train {OWN} --env.phrases 5000000", "65,535"),
    "options": (f"train {OWN} --env.answers 5000000", "256"),
    "rollout": ("train --env.ticks 1000000 --env.units 50000 --rollout.worlds 65536", "--rollout.worlds"),
}


def test_the_caps_hold(tmp_path):
    with pytest.raises(MemoryError):
        capped(tmp_path, bytearray, 2 * MEMORY)
    with pytest.raises(BrokenProcessPool):
        capped(
            tmp_path, exec, "import resource; resource.setrlimit(resource.RLIMIT_CPU, (1, 1))\nwhile 1: pass"
        )


@pytest.mark.parametrize("case", FILES)
def test_a_file_past_a_limit(case, tmp_path):
    line, text, message = FILES[case]
    path = tmp_path / ("file.json" if line == GAME else "file")
    path.write_text(text or "")
    if text is HUGE:
        os.truncate(path, 1 << 36)
    check(*capped(tmp_path, command, shlex.split(line)), message)
    assert list(tmp_path.iterdir()) == [path]
    path.unlink()


@pytest.mark.parametrize("case", FLAGS)
def test_a_flag_past_a_limit(case, tmp_path):
    line, message = FLAGS[case]
    check(*capped(tmp_path, command, line.split()), message)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(
    ("world", "preset"),
    [
        ("tribes", "tribes-tiny"),
        ("babyai", "babyai-tiny"),
        ("diplomacy", "diplomacy-tiny"),
        ("babygrid", "babygrid-v0"),
    ],
)
def test_every_setting_past_its_range(world, preset, tmp_path):
    found = capped(tmp_path, oversized.settings_far_too_high, world, preset)
    assert len(found) > 3 and not any(tmp_path.iterdir())
    for flag, (status, errors) in found.items():
        check(status, errors, flag)


def test_too_many_subgoals(tmp_path):
    rows = [{"id": task.id, "goal": task.mission, "subgoals": ["a"] * 2000} for task in tasks()]
    (tmp_path / "file").write_text("\n".join(map(json.dumps, rows)))
    check(*capped(tmp_path, command, SUBGOALS.split()), "1 to 32")


def test_a_report_of_too_many_runs_or_worlds(tmp_path):
    for number in range(10_000):
        (tmp_path / f"many/{number}/checkpoints").mkdir(parents=True)
        (tmp_path / f"many/{number}/config.json").touch()
    check(*capped(tmp_path, command, ["report", "many", "--out", "out"]), "1,000 runs")
    for size in range(2, 102):
        write_run(tmp_path / f"worlds/{size}", settings={"env.size": size, "updates": 1})
    check(*capped(tmp_path, command, ["report", "worlds", "--out", "out"]), "takes 32")
    assert not (tmp_path / "out").exists()


def test_a_reply_past_the_limits_of_diplomacy(tmp_path):
    *ran, rest = capped(tmp_path, oversized.diplomacy_results, call("get_game_state"), 100_000)
    assert len(ran) == 64 and "at most 64 calls" in str(rest)
    told = capped(
        tmp_path, oversized.long_argument, "send_message", "message", 10**6, {"recipient": "ENGLAND"}
    )
    assert "4,000" in str(told).replace("4000", "4,000") and len(str(told)) < 1000
    told = capped(tmp_path, oversized.long_order, 300)
    assert "200 characters" in str(told) and len(str(told)) < 1000


@pytest.mark.parametrize(
    "piece", ["[", '{"a":', "<tool_call>", "<think>", '{"name":', "<function=a>", '"', "\\"]
)
def test_a_reply_of_a_million_openings_runs_nothing(piece, tmp_path):
    calls = capped(
        tmp_path, oversized.calls_in, ('<tool_call>{"name": "read_diary", "args": ', 1), (piece, 10**6)
    )
    assert len(calls) <= 65 and all(call.error for call in calls)
