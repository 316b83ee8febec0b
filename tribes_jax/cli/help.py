"""A command's help: one screen for `--help`, and the settings by section for `--help SECTION`."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tribes_jax import envs
from tribes_jax.config import reads
from tribes_jax.config.presets import DEFAULT_PRESET, load_config
from tribes_jax.config.schema import DEFAULT_WORLD, flag, section_classes
from tribes_jax.config.values import Option, options, show

Row = tuple[str, str]  # a flag with its value, and what it does
_MARGIN = 26


def paragraph(text: str, first: str = "", indent: int = 0) -> str:
    width = max(60, min(120, shutil.get_terminal_size().columns)) - 1
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=" " * indent, break_on_hyphens=False
    )


def block(title: str, rows: Iterable[Row]) -> str:
    lines = [paragraph(title)]
    for name, text in rows:
        if len(start := f"  {name}  ") > _MARGIN:
            lines.append(start.rstrip())
            start = ""
        lines.append(paragraph(text, start.ljust(_MARGIN), _MARGIN))
    return "\n".join(lines)


def first_settings(names: Sequence[str]) -> str:
    """Each with its value when no flag is given, and the first sentence of its help."""
    known, values = options(DEFAULT_WORLD), reads.used(load_config().flat())
    rows = (
        (f"{flag(name)} {show(values[name])}", re.split(r"(?<=\.) ", known[name].help)[0]) for name in names
    )
    return block(f"Main settings, with their values in {DEFAULT_PRESET}:", rows)


def section(name: str, uses: tuple[str, ...], preset: str | None, world: str | None) -> str:
    """The settings of a section or a world that start with one of `uses`. `env` is the chosen world's."""
    if name in envs.SETTINGS:
        name, world = "env", name
    config = load_config(preset, {"env.name": world} if world else {})
    world, values = config.env.name, config.flat()
    default = f"the world {world}" if config.env.world_spec.defaults else DEFAULT_PRESET
    rows = (
        (flag(key), _describe(key, option, values, preset or default))
        for key, option in options(world).items()
        if key.startswith(f"{name}.") and key.startswith(uses)
    )
    # A dataclass with no docstring gets its signature as one.
    summary = re.sub(r"^\w+\(.*", "", (section_classes(world)[name].__doc__ or "").partition("\n")[0])
    return block(f"{f'env, with --env.name {world}' if name == 'env' else name}: {summary}", rows)


def _describe(name: str, option: Option, values: Mapping[str, Any], preset: str) -> str:
    if name == "env.name":
        return f"The world: {', '.join(envs.SETTINGS)}, or package.module:Class for your own."
    default = "all" if option.many and option.default == option.choices else show(option.default) or "empty"
    value = "auto" if values[name] is None and "`auto`" in option.help else show(values[name])
    changed = "" if values[name] == option.default else f"; {value} in {preset}"
    return f"{option.help} ({option.limits()}; default {default}{changed})"
