"""A settings file's values under their dotted names, migrated to the present format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tribes_jax import envs
from tribes_jax.config.reads import automatic
from tribes_jax.config.schema import CONFIG_VERSION
from tribes_jax.errors import InputError
from tribes_jax.settings_files import dotted, read_tables

# Every config that tribes-jax has written states both of these, and a hand-written file has no reason to.
_IN_EVERY_DUMP = {"checkpoint.max_skipped_updates", "log.wandb_project"}


def read_settings(path: Path) -> dict[str, Any]:
    """The file's values under their dotted names, not yet checked."""
    return flatten(read_tree(path), str(path))


def read_tree(path: Path) -> dict[str, Any]:
    """The file's tables, with their keys as written."""
    tree = read_tables(path, "settings file")
    flatten(tree, str(path))  # refuses a later version
    return tree


def is_dump(tree: Mapping[str, Any], source: str) -> bool:
    """Whether tribes-jax wrote this whole config, as config.json or in `tribes presets NAME`."""
    return dotted(tree, source).keys() >= {"format_version", *_IN_EVERY_DUMP}


def flatten(tree: Mapping[str, Any], source: str, *, stored: bool = False) -> dict[str, Any]:
    """Nested sections as dotted names, without the version stamp, which is checked.

    Only a dump or a run's `stored` settings are migrated. A hand-written file means what it states.
    """
    values = dotted(tree, source)
    written_by_us = "format_version" in values if stored else is_dump(tree, source)
    version = values.pop("format_version", CONFIG_VERSION)
    known = [str(number) for number in range(1, CONFIG_VERSION + 1)]
    if str(version).strip().removesuffix(".0") not in known:
        raise InputError(
            f"{source} has format_version {version!r}, and this tribes-jax reads up to {CONFIG_VERSION}. "
            "Upgrade tribes-jax."
        )
    if not written_by_us:
        return values
    if float(version) < 2:
        values = _from_version_1(values)
    if float(version) < 3:
        values = _from_version_2(values)
    world = envs.SETTINGS.get(str(values.get("env.name")))
    for added_in, settings in world.world_spec.added_settings.items() if world else ():
        if float(version) < added_in:
            values = {f"env.{name}": value for name, value in settings.items()} | values
    # A stored default is unset again, so that it follows a flag for another objective.
    return values | {name: None for name, own in automatic(values).items() if values.get(name, ...) == own}


# By agent kind, what older versions stored and never read, and the values that say what the run did.
_VERSION_1 = {"choose": {"schedule.imitate_updates": 0, "loss.teacher": None}}
_VERSION_2: dict[str, dict[str, Any]] = {
    "choose": {"loss.objective": "ppo", "loss.base_kl": 0.0, "loss.advantage_scale": 1.0},
    "write": {"loss.entropy": 0.0},
    "small": dict.fromkeys(("loss.objective", "loss.clip", "loss.entropy")),
}
_OLD_OBJECTIVES = ("dppo", "importance", "clipped", "imitation", "echo")


def _from_version_1(values: dict[str, Any]) -> dict[str, Any]:
    """In version 1 the decay began during the warm-up, and `choose` had no punctuation or imitation."""
    if values.get("optim.warmup_updates") and values.get("optim.decay_updates"):
        values = {"optim.decay_start": 0} | values
    unread = _VERSION_1.get(str(values.get("agent.kind")))
    return {"agent.punctuation": False} | values | unread if unread else values


def _from_version_2(values: dict[str, Any]) -> dict[str, Any]:
    """In version 2 `choose` always trained with PPO and no KL penalty, and `write` with no entropy bonus."""
    unread = _VERSION_2.get(str(values.get("agent.kind")), {})
    if "loss.objective" in unread and values.get("loss.objective") not in (None, *_OLD_OBJECTIVES):
        return values  # the user has edited its loss since
    return values | {name: value for name, value in unread.items() if name in values}
