"""The sweep job: each member in turn, in a process of its own, until all are finished."""

import contextlib
import functools
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tribes_jax.config import resume
from tribes_jax.config.schema import Config, flag
from tribes_jax.config.trust import without_untrusted
from tribes_jax.errors import InputError
from tribes_jax.files import write_json
from tribes_jax.jobs.devices import start_devices
from tribes_jax.jobs.own_process import in_own_process
from tribes_jax.jobs.sweep import folder as sweep_folder
from tribes_jax.jobs.sweep.folder import Status, can_fork, names_a_branch, status
from tribes_jax.jobs.sweep.grid import Member, shard_of
from tribes_jax.jobs.train.pause import PAUSE_SIGNALS, handle_pauses
from tribes_jax.methods import method_of
from tribes_jax.outputs import check_writable
from tribes_jax.runs.folder import Run
from tribes_jax.terminal import aligned, say, shell_path
from tribes_models.errors import ModelError
from tribes_models.progress import track


@dataclass(frozen=True)
class SweepOptions:
    """The options of one `tribes sweep` command that are not settings of its members."""

    out: Path
    trainer: Sequence[str]  # the command that takes the flags of `tribes train`
    shard: tuple[int, int] = (1, 1)  # I of N, counted from 1
    devices: int | None = None
    deterministic: bool = False
    dry_run: bool = False


def sweep(members: Sequence[Member], options: SweepOptions) -> int:
    """The exit status: 0 if this shard has nothing left to train, that of a pause, or else 1."""
    out, (index, shards) = options.out, options.shard
    sweep_folder.check_folder(out)
    members = sweep_folder.with_existing_names(out, members)
    own = shard_of(members, index, shards)
    states = [status(out, member) for member in own]
    if own and not options.dry_run:
        check_writable(out / sweep_folder.MEMBERS, "--out")
        pending = {one.name for one, state in zip(own, states, strict=True) if state.stage != "finished"}
        # JAX never releases a GPU's memory, so the process that starts the trainers must not start JAX.
        killed = "The check of the members was killed. Nothing was trained."
        own, versions = in_own_process(_check, own, pending, options, if_killed=killed)
        states = [status(out, member, versions.get(member.name)) for member in own]
    part = f"; shard {index}/{shards} has {len(own)}" if shards > 1 else ""
    say(f"The sweep in {out} has {len(members)} member{'s' * (len(members) != 1)}{part}.")
    if len(seeds := {member.config.seed for member in members}) == 1 and (seed := seeds.pop()) > 1:
        say(f"Its only seed is {seed}. For {seed} seeds, give --seeds 0-{seed - 1}.")
    _list({member.name: _describe(member, state) for member, state in zip(own, states, strict=True)})
    # A trainer gets only the settings that it reads, so it cannot warn of the others.
    for warning in dict.fromkeys(text for member in own for text in member.config.without_effect()):
        say(f"warning: {warning}")
    if options.dry_run or not own:
        say("Nothing was trained or written.")
        return 0

    sweep_folder.add_members(out, members)
    problems: dict[str, str] = {}
    with _Trainers(options) as trainers:
        for number, member in enumerate(own, 1):
            if problem := trainers.train(member, f"{number} of {len(own)}"):
                problems[member.name] = problem
            if trainers.paused:
                break
        if _summarise(own, problems, options, paused=bool(trainers.paused)):
            return 0
        return trainers.paused if trainers.paused and not trainers.failed_to_pause else 1


class _Trainers:
    """Starts one trainer at a time, and passes a signal on to it as a pause."""

    def __init__(self, options: SweepOptions) -> None:
        self.options = options
        self.paused = 0  # the exit status: 128 + the signal's number
        self.failed_to_pause = False
        self._child: subprocess.Popen | None = None
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "_Trainers":
        if threading.current_thread() is threading.main_thread():
            handle_pauses(self._pause, self._undo)
        self._settings = Path(self._undo.enter_context(tempfile.TemporaryDirectory()), "settings.json")
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def train(self, member: Member, place: str) -> str | None:
        """What kept the member from finishing, unless it was a pause."""
        options = self.options
        with sweep_folder.claim(options.out, member) as ours:
            if not ours:
                return "another sweep is training it"
            try:
                state = status(options.out, member)  # hours may have passed since the first look
            except InputError as error:
                return f"failed: {error}"
            if state.stage == "finished":
                return None
            new, folder = state.stage == "new", options.out / member.name
            flags = [f"{'--out' if new else '--resume'}={folder}"]
            settings = member.config.to_json() if new and member.parent is None else state.changes
            if new and member.parent is not None:
                if not can_fork(options.out, member):
                    return f"{member.parent.name} has not reached update {member.fork_after}, where it forks"
                flags.append(f"--resume={options.out / member.parent.name}@{member.fork_after}")
            say(f"\nMember {place}: {member.name}")
            write_json(self._settings, without_untrusted(settings))
            flags += [f"--config={self._settings}"] if settings else []
            flags += [f"--devices={options.devices}"] if options.devices else []
            flags += ["--deterministic"] if options.deterministic else []
            cause = self._run(flags)
        self.failed_to_pause = bool(cause and self.paused)
        return cause and f"failed: {cause}"

    def _run(self, flags: list[str]) -> str | None:
        """Its output goes straight to ours. The last line of its errors is the cause of a failure."""
        last = ""
        command = [*self.options.trainer, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as child:
            self._child = child
            if self.paused:  # the signal came before there was a child to pass it to
                child.terminate()
            for line in child.stderr or ():
                last = line.strip() or last
                with contextlib.suppress(OSError):
                    sys.stderr.write(line)
        self._child = None
        # A trainer that is still starting has no handler yet, and dies of the signal.
        number = -child.returncode if child.returncode < 0 else child.returncode - 128
        if number in PAUSE_SIGNALS:
            self.paused = self.paused or 128 + number
            return None
        if child.returncode < 0:
            hint = ", perhaps out of memory" if number == signal.SIGKILL else ""
            return f"it was killed by signal {number}{hint}"
        return (last.removeprefix("error: ")[:500] or "it was stopped") if child.returncode else None

    def _pause(self, number: int, _frame: Any) -> None:
        self.paused = self.paused or 128 + number
        if child := self._child:
            child.terminate()


def _check(
    members: Sequence[Member], pending: set[str], options: SweepOptions
) -> tuple[list[Member], dict[str, int]]:
    """All that training checks before it loads weights. Returns the members with any branch of their base
    pinned to its commit, and the version of each one's world."""
    say(str(start_devices(options.devices, deterministic=options.deterministic)))

    from tribes_models.hub import locate

    @functools.cache
    def resolved(config: Config, trains: bool) -> tuple[str | None, int]:
        if trains:
            training = method_of(config).prepare(config, lambda _warning: None)  # its trainer will print it
            return training.config.model.revision, training.world.version
        base, branch = config.model.base, config.model.revision
        revision = locate(base, branch, weights=False)[1] if names_a_branch(config) else None
        return revision, method_of(config).world(config).version

    checked, versions = [], {}
    for member in track(members, "Checking the sweep", "runs"):
        config = member.config
        try:
            if parent := member.parent:
                resume.check_settings(
                    Run(Path(parent.name), member.fork_after), parent.config, config, fork=True
                )
            revision, versions[member.name] = resolved(replace(config, seed=0), member.name in pending)
        except (InputError, ModelError) as error:
            raise InputError(f"Member {member.name}: {error}") from None
        if names_a_branch(config):
            config = replace(config, model=replace(config.model, revision=revision))
        checked.append(replace(member, config=config))
    return checked, versions


def _summarise(
    members: Sequence[Member], problems: dict[str, str], options: SweepOptions, *, paused: bool
) -> bool:
    left = {}
    for member in members:
        try:
            if (state := status(options.out, member)).stage != "finished":
                left[member.name] = problems.get(member.name) or _describe(member, state)
        except InputError as error:
            left[member.name] = f"failed: {error}"
    say(f"\n{'Paused. ' * (paused and bool(left))}{len(members) - len(left)} of {len(members)} finished.")
    _list(left)
    if left:
        say("Give the same command again to go on with the rest.")
    else:
        folder, report = shell_path(options.out), shell_path(options.out / "report")
        say(f"Compare them with:\n  tribes report {folder} --out {report}")
    return not left


def _describe(member: Member, state: Status) -> str:
    if state.stage == "unfinished":
        return f"at update {state.update} of {member.config.updates}"
    if state.stage == "finished":
        return "finished" + (f", with another {', '.join(map(flag, state.changes))}" if state.changes else "")
    return "not started" + (f"; forks from {member.parent.name}@{member.fork_after}" if member.parent else "")


def _list(states: dict[str, str]) -> None:
    for line in aligned(states.items(), "  "):
        say(line)
