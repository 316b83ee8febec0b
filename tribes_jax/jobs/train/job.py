"""The training job: from a Config to a run folder, with nothing lost however it ends."""

import atexit
import contextlib
import sys
import time
import traceback
from functools import partial
from pathlib import Path

from tribes_jax.config import reads
from tribes_jax.config.schema import Config
from tribes_jax.config.trust import trust_own
from tribes_jax.errors import InputError, RunError
from tribes_jax.jobs.hosts import Hosts
from tribes_jax.jobs.train.display import Display
from tribes_jax.jobs.train.loggers import Loggers
from tribes_jax.jobs.train.loop import Loop
from tribes_jax.jobs.train.pause import Watcher, exit_now
from tribes_jax.jobs.train.recorder import NonFinite, Recorder
from tribes_jax.jobs.train.start import Setup, TrainOptions
from tribes_jax.runs.checkpoints import Arrays, state_to_arrays
from tribes_jax.runs.folder import LOG, checkpoints
from tribes_jax.runs.log import RunLog
from tribes_jax.runs.objective import departures
from tribes_jax.terminal import duration, shell_path
from tribes_models.errors import ModelError
from tribes_models.progress import progress


def train(config: Config, options: TrainOptions) -> Path:
    """Train up to `config.updates` and return the run folder."""
    with contextlib.closing(RunLog()) as log:
        return _Job(config, options, log).run()


class _Job:
    def __init__(self, config: Config, options: TrainOptions, log: RunLog) -> None:
        self.options, self.log = options, log
        self.display = Display(log, config.env.world_spec, random_weights=config.model.random_weights)
        self.setup = Setup(config, options, self.display)
        self.loggers = Loggers(self.display.warn)
        self.watcher = Watcher(self._stop, takes_signals=options.own_process)
        self.hosts = Hosts()
        self.recorder: Recorder | None = None  # set once the folder is a run

    def run(self) -> Path:
        started, failed = time.perf_counter(), False
        with self.watcher:
            try:
                folder = self._train()
                self.watcher.dismiss()
                self.display.say(f"Done in {duration(time.perf_counter() - started)}. The run is in {folder}")
                return folder
            except KeyboardInterrupt:  # only where the watcher has no signals
                self.watcher.dismiss()
                self._stop(None)
                raise
            except Exception as error:
                failed = True
                self.watcher.dismiss()
                self._fail(error)
                raise
            finally:
                self._close(seconds_for_loggers=60, failed=failed)

    def _train(self) -> Path:
        devices = self.setup.connect()
        hosts = self.hosts = self.watcher.hosts = Hosts.current()
        self.display.silent = not hosts.leads
        self.display.say(str(devices))
        self.display.say(self.setup.summary())
        for sentence in departures(reads.used(self.setup.config.flat())):
            self.display.say(f"Objective: {sentence}")
        with self.watcher.shield:
            folder = self.setup.claim(hosts)
        with progress("Preparing"):
            training, trainer, state = self.setup.load(hosts, folder)
        config, arrays = self.setup.config, state_to_arrays(state)

        trust_own(config.flat(), folder)
        snapshot = partial(training.write_snapshot, folder)
        with self.watcher.shield:
            saved = hosts.decide("begin", partial(self._begin, folder, arrays))
            writer = self.setup.writer
            self.recorder = Recorder(folder, writer, config.checkpoint, snapshot, arrays, saved=saved)
        loop = Loop(config, training, trainer, folder, hosts, self.recorder, self.display, self.loggers)
        loop.run(state, profile=self.options.profile)
        return folder

    def _begin(self, folder: Path, arrays: Arrays) -> bool:
        """On the leader. True if the folder holds the checkpoint of `arrays`."""
        update, provenance = int(arrays["update"]), self.setup.begin(arrays)
        self.log.open(folder / LOG)
        self.loggers.open(self.setup.config, folder, update, provenance["created"])
        self.display.say(f"Run folder: {folder}")
        return update in checkpoints(folder)

    def _stop(self, failure: str | None) -> bool:
        """A pause, or another process's failure. The watcher's thread calls it before ending the process.

        False if the last update could not be saved.
        """
        saved = True
        try:
            if self.recorder:
                self.recorder.stop()
        except RunError as error:
            failure, saved = str(error), False
        if failure:
            self.log.write(f"error: {failure}")
            with contextlib.suppress(OSError):
                print(f"error: {failure}", file=sys.stderr)
        self.display.say(self._how_to_resume("Stopped" if failure else "Paused"))
        self.display.silent = True  # the main thread is still at work
        self._close(seconds_for_loggers=5, failed=failure is not None)
        self._leave()
        return saved

    def _fail(self, error: Exception) -> None:
        """Keep the error and the last finished update. The caller reports the error."""
        bad_input = isinstance(error, InputError | ModelError)
        status = 2 if bad_input else 1
        self.watcher.report_failure(str(error), status)
        if bad_input or isinstance(error, RunError):
            self.log.write(f"error: {error}")
        else:
            self.log.write("crash:\n" + "".join(traceback.format_exception(error)))
        if self.recorder:
            if self.recorder.update and not isinstance(error, NonFinite):
                try:
                    self.recorder.stop()
                except Exception as second:
                    self.log.write(f"The last update could not be saved: {second}")
            self.display.say(self._how_to_resume("Stopped"))
        if self.hosts.count > 1:
            self._leave()
            # Runs before JAX's own shutdown barrier, which would wait minutes for processes that have gone.
            atexit.register(exit_now, status)

    def _leave(self) -> None:
        """A launcher may kill all processes once one has ended, so none ends before the leader has saved."""
        with contextlib.suppress(RuntimeError, TimeoutError):
            self.hosts.decide("saved", lambda: True)
        self.hosts.leave()

    def _close(self, seconds_for_loggers: float, *, failed: bool) -> None:
        self.loggers.close(seconds_for_loggers, failed=failed)
        if self.setup.writer:
            self.setup.writer.close()

    def _how_to_resume(self, verb: str) -> str:
        if not self.recorder:
            return "Stopped before training began. Nothing was changed."
        folder = self.recorder.folder
        saved = max(checkpoints(folder), default=None)
        where = "before the first checkpoint" if saved is None else f"with update {saved} saved"
        cluster = ", and the flags that join the hosts" if self.options.cluster else ""
        command = f"{self.options.command} --resume {shell_path(folder)}"
        return f"{verb} {where}. Go on with this{cluster}:\n  {command}"
