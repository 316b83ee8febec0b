"""Reading a command's flags: its own options, and `--config`, `--devices` and `--SECTION.KEY`."""

import argparse
import itertools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tribes_jax import envs
from tribes_jax.cli import help as pages
from tribes_jax.config import values as config_values
from tribes_jax.config.option_names import correction
from tribes_jax.config.presets import DEFAULT_PRESET, configure
from tribes_jax.config.schema import DEFAULT_WORLD, Config, flag, section_classes
from tribes_jax.config.values import Option, whole_number
from tribes_jax.errors import InputError, suggest
from tribes_jax.settings import TRUTH
from tribes_jax.settings_files import normal_name

MAX_DEVICES, MAX_SEED = 512, 2**32 - 1
# The settings that a command reads, as prefixes of their dotted names. Its help shows only those.
_SECTIONS = tuple(section_classes(DEFAULT_WORLD))
TRAINING = ("updates", "seed", *_SECTIONS)
ONE_UPDATE = tuple(name for name in TRAINING if name not in ("updates", "checkpoint", "eval", "log"))
PLAYING = ("env", "model", "agent", "teams", "rollout.max_in_flight", "mesh")


class Parser(argparse.ArgumentParser):
    """A parser whose errors are InputErrors, and which suggests a flag in place of an unknown one.

    `uses` are the settings that the command reads, and `first` those that its plain `--help` shows.
    An argument group is a further section of the help.
    """

    def __init__(
        self,
        command: str,
        description: str,
        *examples: str,
        uses: tuple[str, ...] = (),
        first: Sequence[str] = (),
        worlds: Sequence[str] = tuple(envs.SETTINGS),
    ) -> None:
        super().__init__(f"tribes {command}", description=description, allow_abbrev=False, add_help=False)
        self.examples, self.uses, self.first, self.worlds = examples, uses, first, worlds

    def add_path(self, name: str, metavar: str, help: str, *, required: bool = False) -> None:
        """Add an option that takes a file or a folder."""

        def convert(text: str) -> Path:
            if not text.strip():
                raise argparse.ArgumentError(None, f"{name} is empty; give a path")
            return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)

        self.add_argument(name, type=convert, metavar=metavar, help=help, required=required)

    def add_count(
        self, name: str, help: str, low: int, high: int, default: int | None = None, *, group: Any = None
    ) -> None:
        """Add an option that takes a whole number from `low` to `high`."""

        def convert(text: str) -> int:
            try:
                return whole_number(text, "the value", low, high)
            except InputError as error:
                raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None

        help = help if default is None else f"{help.rstrip('.')} (default {default})."
        (group or self).add_argument(name, type=convert, default=default, metavar="N", help=help)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """The options in `argv`. Flags may be in any letter case, with `_` for `-`."""
        self.answer_help(argv)
        options, extra = self.parse_known_args([_respell(word) for word in argv])
        for word in extra:
            if word.startswith("-"):
                raise self.unknown(word.partition("=")[0])
        if extra:
            self.error(f"{extra[0]!r} belongs to no flag")
        return options

    def unknown(self, typed: str) -> InputError:
        valid = ["help", *(normal_name(name[2:]) for name in self._option_string_actions)]
        valid += _all_options() if self.uses else []
        hint = correction(normal_name(typed.lstrip("-")), valid, flag)
        return InputError(f"There is no flag {typed}. {hint}")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def answer_help(self, argv: Sequence[str]) -> None:
        """If `argv` asks for help, print it and exit, whatever else is wrong with `argv`."""
        reader = Parser(self.prog.removeprefix("tribes "), "")
        reader.add_argument("-h", "--help", nargs="*")
        reader.add_argument("--config", nargs="?")
        reader.add_argument("--env.name", nargs="?", dest="world")
        asked = reader.parse_known_args([_respell(word) for word in argv])[0]
        if asked.help is not None:
            names = [normal_name(name) for name in asked.help] if self.uses else []
            parts = [self._section(name, asked.config, asked.world) for name in names]
            print("\n\n".join(parts) or self.format_help(), flush=True)
            raise SystemExit(0)

    def format_help(self) -> str:
        needed = [_label(action) for action in self._actions if action.required or not action.option_strings]
        usage = ["usage:", self.prog, *needed, "[options]", *["[settings]"] * bool(self.uses)]
        parts = [pages.paragraph(" ".join(usage), indent=7), pages.paragraph(self.description or "")]
        parts.append("\n  ".join(["Examples:", *(f"{self.prog} {line}".strip() for line in self.examples)]))
        parts.append(pages.block("Options:", _rows(self._positionals) + _rows(self._optionals)))
        if self.first:
            parts.append(pages.first_settings(self.first))
        if self.uses:
            sections = f"`{self.prog} --help SECTION` lists the rest: {', '.join(self._sections())}, or all."
            parts.append(pages.paragraph(sections))
        return "\n\n".join(parts)

    def _sections(self) -> list[str]:
        used = dict.fromkeys(name.partition(".")[0] for name in self.uses)
        settings = (name for name in used if name in _SECTIONS)
        return [*settings, *self.worlds, *(str(group.title) for group in self._action_groups[2:])]

    def _section(self, name: str, preset: str | None, world: str | None) -> str:
        sections = self._sections()
        name = next((own for own in sections if normal_name(own) == name), name)
        if name == "all":  # without repeats: env is also one of the worlds
            texts = dict.fromkeys(self._section(section, preset, world) for section in sections)
            return "\n\n".join([self.format_help(), *texts])
        if name.partition(".")[0] in set(_SECTIONS) - set(sections):
            listed = ", ".join(sections)
            raise InputError(f"`{self.prog}` reads no {name} settings. Its sections are {listed}.")
        if name not in sections:
            hint = suggest(name, [*sections, "all"])
            raise InputError(f"`{self.prog} --help` has no section {name!r}. {hint}")
        for group in self._action_groups:
            if group.title == name:
                return pages.block(f"{name}: {group.description}", _rows(group))
        return pages.section(name, self.uses, preset, world)


def _rows(group: Any) -> list[pages.Row]:
    return [(_label(own), own.help) for own in group._group_actions if own.help != argparse.SUPPRESS]


def _label(action: argparse.Action) -> str:
    value = " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar
    shape = {0: "", "?": "[{}]", "*": "[{} ...]", "+": "{} ..."}.get(action.nargs, "{}")  # type: ignore[arg-type]
    return " ".join([*action.option_strings, shape.format(value)]).strip()


def parse_with_config(
    parser: Parser, argv: Sequence[str], stored: Callable[[argparse.Namespace], Config | None] | None = None
) -> tuple[argparse.Namespace, Config]:
    """The flags go on top of `--config`, and both on top of `stored(options)`, such as a run's settings."""
    options = parse_with_overrides(parser, argv)
    return options, configure(stored(options) if stored else None, options.config, options.overrides)


def parse_with_overrides(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    """Add `--config`, `--devices` and the settings to a command's own options, and read them all.

    `options.overrides` holds the settings that were given as flags, by dotted name and not yet checked.
    `--updates` and `--seed` are settings unless the command has options of those names.
    """
    parser.add_argument(
        "--config",
        metavar="PRESET|FILE",
        help=f"A preset (see `tribes presets`), or a TOML or JSON file (default {DEFAULT_PRESET}).",
    )
    parser.add_count("--devices", "Use N GPUs, or simulate N devices on a CPU.", 1, MAX_DEVICES)
    known = _all_options()
    plain = [name for name in known if "." not in name and flag(name) not in parser._option_string_actions]
    for name in plain:
        shown = name in parser.uses
        parser.add_argument(flag(name), metavar="N", help=known[name].help if shown else argparse.SUPPRESS)

    parser.answer_help(argv)
    overrides, rest = _take_settings(parser, argv, known)
    options = parser.parse(rest)
    overrides |= {name: getattr(options, name) for name in plain if getattr(options, name) is not None}
    options.overrides = overrides
    return options


def _respell(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.lower().replace("_", "-") + equals + value if word.startswith("--") else word


def _all_options() -> dict[str, Option]:
    return {name: option for world in envs.SETTINGS for name, option in config_values.options(world).items()}


def _take_settings(
    parser: Parser, argv: Sequence[str], known: dict[str, Option]
) -> tuple[dict[str, Any], list[str]]:
    """Split `argv` into the `--SECTION.KEY` values and the rest. A repeated flag keeps its last value."""
    values: dict[str, Any] = {}
    rest: list[str] = []
    words = list(argv)
    while words:
        word = words.pop(0)
        typed, equals, attached = word.partition("=")
        if not (typed.startswith("--") and "." in typed):
            rest.append(word)
            continue
        name = normal_name(typed[2:])
        positive = name.removeprefix("no_").replace(".no_", ".")
        if name not in known and positive in known and known[positive].kind is bool and not equals:
            values[positive] = False
        elif name not in known and name.startswith("env."):  # a user's world may have it; `layer` will tell
            given = [attached] if equals else list(itertools.takewhile(_is_value, words))
            values[name], words = given or True, words[0 if equals else len(given) :]
            if given and name.startswith("env.options."):
                values[name] = list(map(_literal, given)) if given[1:] else _literal(given[0])
        elif name not in known:
            raise parser.unknown(typed)
        else:
            values[name] = attached if equals else _take_value(name, known[name], words)
    return values, rest


def _take_value(name: str, option: Option, words: list[str]) -> Any:
    if option.kind is bool and not option.many:
        return words.pop(0) if words and words[0].lower() in TRUTH else True
    taken: list[str] = []
    while words and _is_value(words[0]) and (option.many or not taken):
        taken.append(words.pop(0))
    if not taken:
        raise InputError(f"{flag(name)} needs a value: {option.limits()}.")
    return taken if option.many else taken[0]


def _literal(word: str) -> Any:
    """A number, true, false, null or a list as in JSON, or else text."""
    try:
        return json.loads(word.lower() if word in ("True", "False") else word)
    except ValueError:
        return word


def _is_value(word: str) -> bool:
    return not word.startswith("--")
