"""Keeps the last finished update on the host, and writes it out without holding up the next."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tribes_jax.config.schema import CheckpointSettings, due
from tribes_jax.errors import RunError
from tribes_jax.runs.checkpoints import Arrays, save_checkpoint
from tribes_jax.runs.folder import METRICS, append_metrics, checkpoint_path, sync_metrics
from tribes_jax.runs.writer import RunWriter

# Each queued save holds a copy of the state. If the disk falls further behind than this, training waits.
_MAX_QUEUED_SAVES = 2


class Recorder:
    """Every process has one. The state is replicated, so only the leader's has a `writer`, and saves."""

    def __init__(
        self,
        folder: Path,
        writer: RunWriter | None,
        settings: CheckpointSettings,
        write_adapters: Callable[[int, Arrays], None],
        arrays: Arrays,
        *,
        saved: bool,
    ) -> None:
        self.update = int(arrays["update"])
        self._arrays = arrays
        self.folder, self._writer, self._settings = folder, writer, settings
        self._write_adapters = write_adapters
        self._last_queued = self.update if saved else None
        self._saves: deque[Future[None]] = deque()
        self._skipped_in_a_row = 0
        self._gate = threading.Condition()
        self._stopped = False

    def finish_update(self, arrays: Arrays, record: dict[str, Any]) -> None:
        """Record one more update. After `stop`, this never returns."""
        update, settings = record["update"], self._settings
        with self._gate:
            self._gate.wait_for(lambda: not self._stopped)
            self._collect(leave=_MAX_QUEUED_SAVES - 1)
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if record["skipped_steps"] else 0
            if self._skipped_in_a_row == 1:
                self._queue_save(adapters=False)  # the last good state
            if self._writer:
                append_metrics(self.folder / METRICS, record)
            self.update, self._arrays = update, arrays
            if self._skipped_in_a_row >= settings.max_skipped_updates:
                self._collect()
                raise NonFinite(self._skipped_in_a_row, good=update - self._skipped_in_a_row)
            adapters = due(update, settings.adapters_every)
            wanted = adapters or due(update, settings.every) or update in settings.pinned
            if wanted and not self._skipped_in_a_row:
                self._queue_save(adapters=adapters)

    def save(self) -> None:
        """Save the last finished update with its adapters, and wait until all is on the disk."""
        with self._gate:
            self._queue_save(adapters=True)
            self._collect()

    def stop(self) -> None:
        """Take no further update and save the last one. Any thread may call; no device is needed."""
        with self._gate:
            self._stopped = True
            self.save()

    def _queue_save(self, *, adapters: bool) -> None:
        update, arrays, checkpoint = self.update, self._arrays, self._last_queued != self.update
        self._last_queued = update
        before = self._saves[-1] if self._saves else None
        future: Future[None] = Future()

        def work() -> None:
            try:
                if before:
                    before.result()
                self._write(update, arrays, checkpoint=checkpoint, adapters=adapters)
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        self._saves.append(future)
        # Not an executor, whose threads Python waits for at exit even if the disk hangs.
        threading.Thread(target=work, name="save", daemon=True).start()

    def _collect(self, leave: int = 0) -> None:
        """Raise the error of any save that failed, waiting until at most `leave` are unfinished."""
        while self._saves and (len(self._saves) > leave or self._saves[0].done()):
            self._saves[0].result()
            self._saves.popleft()

    def _write(self, update: int, arrays: Arrays, *, checkpoint: bool, adapters: bool) -> None:
        if not self._writer:
            return
        if checkpoint:
            sync_metrics(self.folder / METRICS)
            save_checkpoint(checkpoint_path(self.folder, update), arrays)
        self._writer.mark_latest(update)
        self._writer.keep_newest(self._settings.keep, self._settings.pinned)
        if adapters:
            self._write_adapters(update, arrays["banks"])


class NonFinite(RunError):
    def __init__(self, updates: int, good: int) -> None:
        super().__init__(
            f"The gradient was not finite in {updates} updates in a row, so training stopped. The last good "
            f"state is that of update {good}. Try a lower --optim.lr, or --model.dtype float32."
        )
