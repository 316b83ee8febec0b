"""A sweep's folder: the list of its members, and how far each has come."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock

from tribes_jax.config.history import affects_learning, comparable, periods
from tribes_jax.config.presets import run_config
from tribes_jax.config.schema import Config, flag
from tribes_jax.config.values import show
from tribes_jax.errors import InputError
from tribes_jax.files import PARTIAL, read_json, write_json, writing
from tribes_jax.jobs.sweep.grid import Member
from tribes_jax.outputs import check_not_a_file
from tribes_jax.runs import folder as layout
from tribes_models.hub import EMBEDDED_NAME

SWEEP_VERSION = 1
MEMBERS = "members.json"
_LOCKS = ".locks"
# What a trainer writes before config.json, which is what makes its folder a run.
_STARTUP_FILES = (".lock", layout.METRICS, layout.PROVENANCE, "checkpoints")


class Status(NamedTuple):
    stage: Literal["new", "unfinished", "finished"]
    update: int
    changes: dict[str, Any]  # settings that a resume must be given


def read_members(folder: Path) -> dict[str, dict[str, Any]]:
    """What members.json says of each member, by name. Empty if there is no such file."""
    path = folder / MEMBERS
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
        return {}
    members = read_json(path, SWEEP_VERSION).get("members")
    if not isinstance(members, dict) or not all(isinstance(entry, dict) for entry in members.values()):
        raise InputError(f"{path} is not a sweep's list of members. Move it away.")
    return members


def check_folder(out: Path) -> None:
    if layout.is_run(out):
        raise InputError(f"--out {out} is a run. A sweep needs a folder to put its runs in.")
    check_not_a_file(out)
    read_members(out)


def with_existing_names(out: Path, members: Sequence[Member]) -> list[Member]:
    """Older releases made folder names ASCII. A member that has a run under such a name keeps it."""

    def placed(member: Member) -> Member:
        earlier = member.ascii_name
        moved = earlier and not layout.is_run(out / member.name) and layout.is_run(out / earlier)
        name = earlier if moved else member.name
        return replace(member, name=name, parent=member.parent and placed(member.parent))

    return list(map(placed, members))


def add_members(out: Path, members: Sequence[Member]) -> None:
    """Earlier members stay listed while they have a folder. Shards that start together take turns."""
    with writing(out):
        (out / _LOCKS).mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(out / _LOCKS / MEMBERS):
            listed = {name: entry for name, entry in read_members(out).items() if layout.is_run(out / name)}
            listed |= {member.name: {"variant": member.variant} for member in members}
            index = {"format_version": SWEEP_VERSION, "members": dict(sorted(listed.items()))}
            write_json(out / MEMBERS, index)


@contextlib.contextmanager
def claim(out: Path, member: Member) -> Iterator[bool]:
    """False if another sweep is at work on this member."""
    lock = filelock.FileLock(out / _LOCKS / member.name, timeout=0)
    with writing(out / _LOCKS), contextlib.suppress(filelock.Timeout):
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()


def status(out: Path, member: Member, world_version: int | None = None) -> Status:
    """Refuses a folder that holds anything but this member's own training."""
    folder, config = out / member.name, member.config

    def refusal(cause: str) -> InputError:
        return InputError(f"{folder} is not this sweep's member: {cause}. Move it, or give another --out.")

    if not layout.is_run(folder):
        if os.path.lexists(folder) and not (folder.is_dir() and all(map(_is_startup_file, folder.iterdir()))):
            raise refusal("it holds something other than a run")
        return Status("new", 0, {} if member.parent is None else _fork_changes(out, member, member.parent))
    run = layout.open_run(folder)
    stored = run_config(run)
    if config.agent.punctuation is None and _lacks_punctuation(stored):
        raise InputError(
            f"{folder} reads prompts without punctuation, and new members would read them with it. "
            "Give the sweep --agent.punctuation false, or another --out."
        )
    changes = _changes(stored, config)
    for name, value in changes.items():
        if affects_learning(name):
            raise refusal(
                f"its {flag(name)} is {show(comparable(stored.flat()).get(name))}, not {show(value)}"
            )
    *earlier, latest = periods(run, stored)
    inherited = {}
    if member.parent is not None:
        origin = run.provenance()["forked_from"] or {}
        if (Path(origin.get("run", "")).name, origin.get("update")) != (
            member.parent.name,
            member.fork_after,
        ):
            raise refusal(f"it was not forked from {member.parent.name} at update {member.fork_after}")
        own, before_fork = comparable(config.flat()), comparable(member.parent.config.flat())
        inherited = {name: value for name, value in before_fork.items() if own.get(name) != value}
    for period in earlier:
        expected = latest.settings | (inherited if period.after < member.fork_after else {})
        for name, value in period.settings.items():
            if affects_learning(name) and value != expected[name]:
                raise refusal(f"it was trained in part with {flag(name)} {show(value)}")
    if (folder / layout.WARM_START).exists():
        raise refusal("it began with another run's weights")
    if world_version is not None and run.provenance().get("world", {}).get("version") != world_version:
        raise refusal("it was trained in another version of the world")
    if (run.update or 0) > config.updates:
        raise refusal(f"it has {run.update} updates, which is past --updates {config.updates}")
    outputs = [layout.adapters_path(folder, config.updates) / layout.STABLE] * config.agent.traits.has_base
    outputs += [layout.evaluation_path(folder, config.updates)] * (config.eval.episodes != 0)
    finished = run.update == stored.updates == config.updates and all(path.exists() for path in outputs)
    return Status("finished" if finished else "unfinished", run.update or 0, changes)


def can_fork(out: Path, member: Member) -> bool:
    return member.parent is not None and member.fork_after in layout.checkpoints(out / member.parent.name)


def _fork_changes(out: Path, member: Member, parent: Member) -> dict[str, Any]:
    """What the member's first start must be given, once its parent has come far enough."""
    folder = out / parent.name
    if can_fork(out, member):
        return _changes(run_config(layout.open_run(folder)), member.config)
    if max(layout.checkpoints(folder), default=0) > member.fork_after:
        raise InputError(
            f"{member.name} forks from {folder}@{member.fork_after}, whose checkpoint was not kept. "
            "Move that run away to train it again, or give a --fork-after that it has."
        )
    return {}


def names_a_branch(config: Config) -> bool:
    """Only the hub knows which commit such a revision is."""
    return not re.fullmatch("[0-9a-fA-F]*", config.model.revision or "")


def _changes(stored: Config, wanted: Config) -> dict[str, Any]:
    """The wanted settings that differ from the stored ones, except those that training resolves and pins."""
    old, new, model = comparable(stored.flat()), comparable(wanted.flat()), wanted.model
    base = Path(os.path.expanduser(model.base))  # noqa: PTH111 (Path's raises for an unknown user)
    pinned = {
        "model.dtype": model.dtype == "auto",
        "optim.decay_updates": stored.optim.decay_updates == wanted.resolved_optim.decay_updates,
        "agent.punctuation": wanted.agent.punctuation is None,
        "model.base": os.path.isdir(base) and str(base.resolve()) == stored.model.base,  # noqa: PTH112
        "model.revision": names_a_branch(wanted)
        or (stored.model.revision or "").startswith((model.revision or "").lower()),
    }
    return {name: value for name, value in new.items() if old.get(name) != value and not pinned.get(name)}


def _lacks_punctuation(stored: Config) -> bool:
    """Whether the run reads no punctuation, where a new run would."""
    pretrained = stored.model.base != EMBEDDED_NAME
    return stored.env.world_spec.has_punctuation and pretrained and stored.agent.punctuation is False


def _is_startup_file(path: Path) -> bool:
    return path.name in _STARTUP_FILES or path.name.endswith(PARTIAL)
