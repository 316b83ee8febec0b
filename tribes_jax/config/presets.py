"""A Config from a preset's name, a file or a run's stored settings, with overrides on top."""

import os
import sys
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from tribes_jax import envs
from tribes_jax.config.files import flatten, is_dump, read_tree
from tribes_jax.config.schema import Config, data_settings
from tribes_jax.config.trust import distrusted, is_stored
from tribes_jax.config.values import build, layer
from tribes_jax.envs.spec import load
from tribes_jax.errors import InputError, nearest
from tribes_jax.kept_files import look_beside
from tribes_jax.rl.settings import EmbeddedBaseRate
from tribes_jax.runs.folder import CONFIG, Run, split_name
from tribes_jax.settings_files import dotted, normal_name

DEFAULT_PRESET = "tribes-tiny"
# Other programs' files. A module has `recognises(tree)`, and `translate(tree, source) -> (values, unused)`.
_IMPORTERS = {
    program: code for world in envs.SETTINGS.values() for program, code in world.world_spec.importers.items()
}
# No other program's file has these keys.
_OUR_SECTIONS = {field.name for field in fields(Config)} - {"model", "seed", "log", "agent"}
_OURS_ALONE = {"extends", "format_version", "model.base", "agent.kind", *_OUR_SECTIONS}
_DIGESTS = {f"env.{name}_sha256" for world in envs.SETTINGS.values() for name in world.file_settings}
_DIGESTS |= {f"{name}_sha256" for world in envs.SETTINGS for name in data_settings(world)}


def preset_files() -> dict[str, Path]:
    """Each preset's file, by name. A wheel holds them in the package, and a clone beside it."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return dict(sorted((path.stem, path) for path in folder.glob("*.toml")))


def describe_preset(path: Path) -> str:
    """The comment on a preset's first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ").strip()


def describe_source(source: str) -> str:
    """A value of `--config` in words. A file of a preset's name comes before the preset."""
    path = _find(source, Path())
    return f"preset {path.stem}" if path in preset_files().values() else f"file {path}"


def load_config(source: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """The preset or file `source`, under `overrides` such as `{"optim.lr": 1e-3}`."""
    given = flatten(overrides or {}, "The command line")
    if source is not None:
        return build(layer(_values(_find(str(source), Path())), given))
    own_defaults = "env.name" in given and has_defaults(given["env.name"])
    return build(layer({} if own_defaults else _values(preset_files()[DEFAULT_PRESET]), given))


def has_defaults(world: Any) -> bool:
    """Whether this value of `env.name` brings settings that take the default preset's place."""
    return bool(envs.settings_class(layer({}, {"env.name": world})["env.name"]).world_spec.defaults)


def stored_config(stored: Mapping[str, Any], source: str = "config.json", *, resumed: bool = False) -> Config:
    """The Config in the contents of a config.json, which may be someone else's."""
    look_beside(split_name(source)[0])
    values = flatten(stored, source, stored=True)
    return build(layer({}, distrusted(values, source, resumed=resumed), source))


def run_config(run: Run, *, resumed: bool = False) -> Config:
    return stored_config(run.config(), str(run.folder / CONFIG), resumed=resumed)


def override(config: Config, overrides: Mapping[str, Any], source: str | Path | None = None) -> Config:
    """`config` under what the preset or file `source` sets, if given, and then under `overrides`."""
    values = config.flat()
    if source is not None:
        values = layer(values, _values(_find(str(source), Path())), str(source))
    return build(layer(values, flatten(overrides, "The command line")))


def configure(stored: Config | None, source: str | None, overrides: Mapping[str, Any]) -> Config:
    """`overrides` on top of the preset or file `source`, and both on top of any `stored` settings."""
    return load_config(source, overrides) if stored is None else override(stored, overrides, source)


def _find(source: str, folder: Path) -> Path:
    presets = preset_files()
    path = folder / os.path.expanduser(source.strip())  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (Path's raises for a name too long)
        return path
    for name, preset in presets.items():
        if normal_name(source).removesuffix(".toml") == normal_name(name):
            return preset
    if source.strip() and os.path.isfile(path / "config.json"):  # noqa: PTH113
        return path / "config.json"
    raise InputError(
        f"{source!r} is neither a settings file nor a preset. The nearest preset is "
        f"{nearest(source.lower(), presets)}; `tribes presets` lists them all."
    )


def _values(path: Path, children: tuple[Path, ...] = (), stored: bool = False) -> dict[str, Any]:
    """`stored`: a run's or an export's file extends this one."""
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, directly or through other files. Remove one `extends`.")
    tree = read_tree(path)
    values, note = _own_terms(tree, str(path))
    is_preset = path.resolve() in preset_files().values()
    if stored := not is_preset and (stored or is_stored(path)):
        logs, values = values.get("log.wandb"), distrusted(values, str(path))
        if logs and not values["log.wandb"]:
            note = f"note: {path} may be someone else's, so it logs to W&B only with --log.wandb."
        look_beside(path)
    else:  # the user may have edited a file since `tribes presets` printed its digest
        values = {name: value for name, value in values.items() if name not in _DIGESTS}
    parent = values.pop("extends", None)
    if parent is not None and not isinstance(parent, str):
        raise InputError(f"{path}: extends is {parent!r}; it must be the name of one preset or file.")
    below = {} if parent is None else _values(_find(parent, path.parent), (*children, path.resolve()), stored)
    written_by_us = is_preset or is_dump(tree, str(path))
    if written_by_us and "optim.lr" in values and (below | values).get("model.base", "tiny") == "tiny":
        rate = layer({}, {"optim.lr": values["optim.lr"]}, str(path))["optim.lr"]
        values["optim.lr"] = EmbeddedBaseRate(rate)
    values = layer(below, values, str(path))
    if note:
        print(note, file=sys.stderr)
    return values


def _own_terms(tree: Mapping[str, Any], source: str) -> tuple[dict[str, Any], str | None]:
    """A file's values under our dotted names, and a note for the user if it is another program's."""
    ours = any({name, name.partition(".")[0]} & _OURS_ALONE for name in dotted(tree, source))
    for program, code in _IMPORTERS.items():
        if not ours and (importer := load(code)).recognises(tree):
            values, unused = importer.translate(tree, source)
            listed = "".join(f"\n  {name if name.isprintable() else ascii(name)}" for name in unused)
            rest = f"These have no use here:{listed}" if unused else "All its keys are used."
            return dict(values), f"note: {source} is read as a {program} config. {rest}"
    return flatten(tree, source), None
