"""The training job: from a Config to a run folder, with nothing lost however it ends."""

import atexit
import contextlib
import dataclasses
import shlex
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tribes_jax.errors import InputError
from tribes_jax.jobs import resume
from tribes_jax.jobs.config import Config, flag
from tribes_jax.jobs.config_values import show
from tribes_jax.jobs.devices import Devices, start_devices
from tribes_jax.jobs.display import RANDOM_MARK, Display, duration
from tribes_jax.jobs.hosts import Cluster, Hosts
from tribes_jax.jobs.loggers import Loggers
from tribes_jax.jobs.pause import Watcher, exit_now
from tribes_jax.jobs.presets import stored_config
from tribes_jax.jobs.recorder import NonFinite, Recorder
from tribes_jax.jobs.train_loop import Loop, naming_memory_settings
from tribes_jax.runs import folder as layout
from tribes_jax.runs.checkpoints import Arrays, arrays_to_state, state_to_arrays
from tribes_jax.runs.errors import RunError
from tribes_jax.runs.folder import Run, open_run
from tribes_jax.runs.log import RunLog
from tribes_jax.runs.provenance import new_provenance, with_resume
from tribes_jax.runs.writer import RunWriter, fresh_folder
from tribes_models.errors import ModelError

if TYPE_CHECKING:
    from tribes_jax.jobs.build import Base
    from tribes_jax.rl.trainer import Trainer, TrainState


@dataclass(frozen=True)
class Launch:
    """How one start of training goes. None of it is a setting of the run."""

    out: Path | None = None
    resume: str | None = None  # RUN or FOLDER@N
    warm_start: str | None = None  # RUN, an export or a PEFT folder
    devices: int | None = None
    deterministic: bool = False
    profile: bool = False
    cluster: Cluster | None = None
    command: str = "tribes train"  # how to start training, for the hint on how to go on


def train(config: Config, launch: Launch) -> Path:
    """Train up to `config.updates` and return the run folder. A pause ends the process."""
    return _Job(config, launch).run()


class _Job:
    def __init__(self, config: Config, launch: Launch) -> None:
        if launch.resume is not None and launch.warm_start is not None:
            raise InputError(
                "Give --resume to go on with a run, or --warm-start to take only its weights; not both."
            )
        self.config, self.launch = config, launch
        self.source = None if launch.resume is None else open_run(launch.resume)
        self.folder = launch.out or (self.source.folder if self.source else None)
        self.in_place = bool(
            self.source and self.folder and self.source.folder.resolve() == self.folder.resolve()
        )
        if self.source:
            self.stored = stored_config(self.source.config(), str(self.source.folder / layout.CONFIG))
            resume.check_settings(self.source, self.stored, config, fork=not self.in_place)
        self.hosts = Hosts()
        self.writer: RunWriter | None = None
        self.recorder: Recorder | None = None
        self.log = RunLog()
        self.display = Display(self.log, random_weights=config.model.random_weights)
        self.loggers = Loggers(self.display.warn)
        self.watcher = Watcher(self._stop)

    def run(self) -> Path:
        with contextlib.closing(self.log), self.watcher:
            try:
                return self._train()
            except Exception as error:
                self.watcher.dismiss()
                self._fail(error)
                raise
            finally:
                self.display.stop()
                self.loggers.close(seconds=60)
                if self.writer:
                    self.writer.close()

    def _train(self) -> Path:
        started = time.perf_counter()
        devices = self._start_devices()
        folder = self._claim()
        arrays = self.source.arrays() if self.source and self.source.update is not None else None
        if self.source:
            self.config = resume.fit_mesh(self.stored, self.config, devices.count)

        from tribes_jax.jobs import build

        self.config, base = build.resolve(self.config)
        with naming_memory_settings("loading", self.config):
            trainer = build.build_trainer(self.config, base)
            state = self._first_state(trainer, arrays)
        self._describe(base, trainer)
        arrays = state_to_arrays(state)
        with self.watcher.shield:
            saved = self.hosts.decide("begin", lambda: self._begin(folder, base, trainer, devices, arrays))
            self.recorder = Recorder(
                folder, self.writer, self.hosts, self.config.checkpoint, lambda *_: None, arrays, saved=saved
            )
        loop = Loop(self.config, trainer, folder, self.hosts, self.recorder, self.display, self.loggers)
        loop.run(state, profile=self.launch.profile)
        self.watcher.dismiss()
        self.display.say(f"Done in {duration(time.perf_counter() - started)}. The run is in {folder}")
        return folder

    def _start_devices(self) -> Devices:
        """A resumed run stays deterministic if it was, and on a CPU simulates as many devices as it did."""
        launch, last = self.launch, {}
        if self.source:
            provenance = self.source.provenance()
            last = [provenance, *provenance["resumes"]][-1]["devices"]
        alone = launch.cluster is None and last.get("processes") == 1
        devices = start_devices(
            launch.devices,
            deterministic=launch.deterministic or last.get("deterministic", False),
            cluster=launch.cluster,
            cpu_default=last["count"] if alone and last["simulated"] else None,
        )
        self.hosts = self.watcher.hosts = Hosts.current()
        self.display.silent = not self.hosts.leads
        self.display.say(str(devices))
        return devices

    def _claim(self) -> Path:
        """Lock the folder. The leader's choice of folder and checkpoint holds for all processes."""

        def claim() -> tuple[str, int | None]:
            self.writer = RunWriter(self.folder or fresh_folder(Path("runs")), new=not self.in_place)
            # Looked up again, since another trainer may have saved until the lock was ours.
            return str(self.writer.folder), open_run(
                self.launch.resume
            ).update if self.launch.resume else None

        name, update = self.hosts.decide("folder", claim)
        self.source = self.source and Run(self.source.folder, update)
        self.folder = Path(name)
        settings = self.hosts.gather("settings", self.config.flat())
        if any(other != settings[0] for other in settings):
            raise InputError(
                "The processes were given different settings. Start them all with the same flags."
            )
        return self.folder

    def _first_state(self, trainer: "Trainer", arrays: Arrays | None) -> "TrainState":
        fresh = trainer.init(self.config.seed)
        if arrays is None:
            return fresh
        try:
            state = arrays_to_state(arrays, fresh)
        except ValueError as misfit:
            raise InputError(
                f"The checkpoint of {self.source} does not fit these settings: {misfit}. "
                "Resume with the settings that it was trained with."
            ) from None
        return state if self.config.seed == self.stored.seed else state._replace(key=fresh.key)

    def _describe(self, base: "Base", trainer: "Trainer") -> None:
        config, mesh = self.config, trainer.mesh.shape
        revision = f" at {base.revision[:12]}" if base.revision else ""
        mark = f"  {RANDOM_MARK} Scores say nothing about the real model." if base.random_weights else ""
        self.display.say(f"Base: {base.name}{revision}, {config.model.dtype}{mark}")
        self.display.say(
            f"World: {trainer.world.name}, {config.rollout.worlds} in each update, "
            f"on a {mesh['data']} × {mesh['model']} mesh (data × model)"
        )

    def _begin(
        self, folder: Path, base: "Base", trainer: "Trainer", devices: Devices, arrays: Arrays
    ) -> bool:
        """On the leader: make the folder a run that stands at `arrays`. True if it holds their checkpoint."""
        assert self.writer
        update, source = int(arrays["update"]), self.source
        base_facts = {
            "id": base.name,
            "revision": base.revision,
            "weight_digest": base.digest(),
            "random_weights": base.random_weights,
        }
        world_facts = {"name": trainer.world.name, "version": trainer.world.version}
        device_facts = {**dataclasses.asdict(devices), "mesh": dict(trainer.mesh.shape)}
        provenance: dict[str, Any] = {}
        if source:
            resume.check_provenance(source, base_facts, world_facts)
            changed = resume.changes(self.stored, self.config)
            self.display.say(
                f"{'Resuming' if self.in_place else 'Forking'} {source.folder} at update {update}"
            )
            for name, (old, new) in changed.items():
                self.display.say(f"  changed: {flag(name)} {show(old)} -> {show(new)}")
            if self.in_place:
                provenance = with_resume(source.provenance(), update, changed, device_facts)
                if aside := self.writer.rewind(update):
                    self.display.say(f"What came after update {update} was moved to {aside}")
            else:
                self.writer.copy_history(source, None if source.update is None else arrays)
                provenance["forked_from"] = {
                    "run": str(source.folder.resolve()),
                    "update": update,
                    "changed": changed,
                }
        if not self.in_place:
            provenance = new_provenance(base_facts, world_facts, device_facts) | provenance
        self.writer.begin(self.config.to_json(), provenance)
        self.log.open(folder / layout.LOG)
        self.loggers.open(self.config, folder, update, provenance["created"])
        self.display.say(f"Run folder: {folder}")
        return update in layout.checkpoints(folder)

    def _stop(self, failure: str | None) -> None:
        """On the watcher's thread, just before it ends the process: a pause, or another process's failure."""
        self.display.stop()
        try:
            if self.recorder:
                self.recorder.stop(together=failure is None)
        except RunError as error:
            failure = str(error)
        if failure:
            self._complain(failure)
        self.display.say(self._how_to_go_on("Stopped" if failure else "Paused"))
        self.display.silent = True  # the main thread is still at work
        self.loggers.close(seconds=5)
        if self.writer:
            self.writer.close()
        self.hosts.part()

    def _fail(self, error: Exception) -> None:
        """Keep the error and the last finished update. The caller reports the error."""
        expected = isinstance(error, InputError | ModelError | RunError)
        self.watcher.report_failure(str(error))
        self.display.stop()
        self.log.write(
            f"error: {error}" if expected else "crash:\n" + "".join(traceback.format_exception(error))
        )
        if self.recorder:
            if self.recorder.update and not isinstance(error, NonFinite):
                try:
                    self.recorder.stop(together=False)
                except Exception as second:
                    self.log.write(f"The last update could not be saved: {second}")
            self.display.say(self._how_to_go_on("Stopped"))
        if self.hosts.count > 1:
            self.hosts.part()
            # Runs before JAX's own farewell, which would wait minutes for processes that have gone.
            atexit.register(exit_now, 2 if isinstance(error, InputError | ModelError) else 1)

    def _complain(self, message: str) -> None:
        self.log.write(f"error: {message}")
        with contextlib.suppress(OSError):
            print(f"error: {message}", file=sys.stderr)

    def _how_to_go_on(self, verb: str) -> str:
        if not (self.recorder and self.folder):
            return f"{verb} before training began. Nothing was changed."
        saved = max(layout.checkpoints(self.folder), default=None)
        where = "before the first checkpoint" if saved is None else f"with update {saved} saved"
        name = f"./{self.folder}" if str(self.folder).startswith("-") else str(self.folder)
        cluster = ", and this job's flags for several hosts" if self.launch.cluster else ""
        return (
            f"{verb} {where}. Go on with this{cluster}:\n  {self.launch.command} --resume {shlex.quote(name)}"
        )
