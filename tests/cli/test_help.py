import re
import shlex
import subprocess
import sys

import pytest

from tribes_jax import envs
from tribes_jax.cli import flags
from tribes_jax.cli.main import COMMANDS, main
from tribes_jax.cli.study import KINDS
from tribes_jax.config.presets import load_config
from tribes_jax.config.schema import flag
from tribes_jax.config.values import options

EVERY_COMMAND = [*COMMANDS, *(f"study {kind}" for kind in KINDS)]


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def run(line):
        try:
            assert main(line.split()) == 0
        except SystemExit as exit:
            assert exit.code == 0
        return capsys.readouterr().out

    return run


def listed(text):
    return set(re.findall(r"^  (--[\w.-]+)", text, re.MULTILINE))


@pytest.mark.parametrize("command", ["", *EVERY_COMMAND])
def test_help_fits_one_screen(command, shown):
    lines = shown(f"{command} --help").splitlines()
    assert 5 < len(lines) <= 60 and max(map(len, lines)) <= 80


@pytest.mark.parametrize("command", EVERY_COMMAND)
def test_examples_are_accepted_by_their_command(command, shown, monkeypatch):
    class Accepted(Exception):
        pass

    examples = re.findall(r"^  tribes (.*?)(?: > .*)?$", shown(f"{command} --help"), re.MULTILINE)
    parse = flags.Parser.parse

    def stop(parser, argv):
        load_config(getattr(parse(parser, argv), "config", None))
        raise Accepted

    monkeypatch.setattr(flags.Parser, "parse", stop)
    assert examples
    for example in examples:
        with pytest.raises(Accepted):
            main(shlex.split(example))


def test_the_sections_that_train_names_hold_every_setting(shown):
    first = shown("train --help")
    sections = re.findall(r"[\w-]+", first.partition("lists the rest:")[2])[:-2]
    found = listed(first).union(*(listed(shown(f"train --help {section}")) for section in sections))
    assert {flag(name) for world in envs.SETTINGS for name in options(world)} | {"--coordinator"} <= found
    assert listed(shown("train --help all")) == found


@pytest.mark.parametrize("command", ["replay", "eval", "study language"])
def test_a_command_that_only_plays_shows_no_training_settings(command, shown):
    found = listed(shown(f"{command} --help all"))
    assert {"--env.size", "--agent.temperature", "--rollout.max-in-flight"} <= found
    assert not {"--optim.lr", "--loss.clip", "--rollout.group-size", "--updates"} & found
    assert ("--env.level" in found) == (not command.startswith("study"))


@pytest.mark.parametrize(
    "line", ["help train optim", "--help train optim", "train -h OPTIM", "train --help=optim"]
)
def test_ways_to_ask(line, shown):
    assert shown(line) == shown("train --nonsense --env.size --help optim")
    assert all(name.startswith("--optim.") for name in listed(shown(line)))


def test_a_section_follows_the_preset_and_the_world(shown):
    text = " ".join(shown("train --config babyai-smol --help env rollout").split())
    assert "--env.level" in text and "--env.size" not in text and "default 2; 4 in babyai-smol" in text
    assert "--env.power" in shown("train --config babyai-smol --env.name diplomacy --help env")


def test_a_world_of_your_own_lists_its_flags(shown):
    text = shown("train --env.name examples.signalling:Signalling --help env")
    assert listed(text) == {"--env.name", "--env.colours"}
    assert "(a whole number; default 2)" in " ".join(text.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --help los", "no section 'los'. Did you mean loss?"),
        ("train --help optimizer", "Did you mean optim?"),
        ("train --help zzz", "Choose from env, model"),
        ("replay --help optim", "`tribes replay` reads no optim settings"),
        ("train --env.name absent:World --help env", "no module absent"),
    ],
)
def test_a_wrong_section_is_one_line(line, message, capsys):
    assert main(line.split()) == 2
    printed = capsys.readouterr()
    (said,) = printed.err.splitlines()
    assert message in said and not printed.out


def test_help_and_bad_flags_answer_without_jax():
    script = f"""
import contextlib, sys
from tribes_jax.cli.main import main
for command in map(str.split, {EVERY_COMMAND}):
    assert main([*command, "--nonsense"]) == 2
    with contextlib.suppress(SystemExit):
        main([*command, "--help", "all"])
    assert not {{"jax", "torch", "transformers"}} & set(sys.modules), command
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
