"""The loop of a training job: compile once, then update, record and evaluate."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tribes_jax.config.schema import Config, due
from tribes_jax.envs.spec import reward_functions
from tribes_jax.files import read_json, write_json
from tribes_jax.jobs.hosts import Hosts
from tribes_jax.jobs.train.display import Display
from tribes_jax.jobs.train.loggers import Loggers
from tribes_jax.jobs.train.recorder import Recorder
from tribes_jax.methods import method_of
from tribes_jax.methods.interface import Trainer, Training
from tribes_jax.methods.memory import naming_memory_settings
from tribes_jax.runs.checkpoints import state_to_arrays
from tribes_jax.runs.folder import evaluation_path, evaluations
from tribes_jax.terminal import duration
from tribes_models.progress import progress

if TYPE_CHECKING:
    from tribes_jax.rl.state import TrainState


@dataclass
class Loop:
    config: Config
    training: Training
    trainer: Trainer
    folder: Path
    hosts: Hosts
    recorder: Recorder
    display: Display
    loggers: Loggers
    _evaluation_compiled: bool = False

    def run(self, state: "TrainState", *, profile: bool) -> None:
        config, first = self.config, self.recorder.update
        if first == config.updates and first > 0:
            self.display.say(f"The run is at update {first} already. To train on, raise --updates.")
        # A kill may have come between a checkpoint and the evaluation that was due with it.
        if self.hosts.decide("evaluate", lambda: not evaluation_path(self.folder, first).exists()):
            self._evaluate_if_due(first, state)
        if first < config.updates:
            with self._compiling("the update"), naming_memory_settings("training", config, self.trainer):
                self.trainer.compile(state)
                self.training.check_compiled()
        with progress("Training", config.updates, "updates") as task:
            for update in range(first + 1, config.updates + 1):
                task.done = update - 1
                with self._profiling() if profile and update == first + 1 else contextlib.nullcontext():
                    state = self._update(update, state)
                task.done = update
                self._evaluate_if_due(update, state)
        with progress("Saving"):
            self.recorder.save()
        if self.training.evaluates and self.hosts.leads:
            self._summarise()
        self.hosts.gather("done", True)  # at exit, JAX waits only minutes for the leader's summary

    def _update(self, update: int, state: "TrainState") -> "TrainState":
        import jax
        import numpy as np

        from tribes_jax.envs.protocol import without_faults

        started = time.perf_counter()
        with naming_memory_settings("training", self.config, self.trainer):
            state, metrics = jax.block_until_ready(self.trainer.update(state))
        metrics = without_faults(self.training.world, jax.device_get(metrics))
        record = {"update": update} | {name: np.asarray(value).item() for name, value in metrics.items()}
        arrays = state_to_arrays(state)
        record["seconds"] = seconds = time.perf_counter() - started
        record |= {f"{name}_per_s": record[name] / seconds for name in ("decisions", "env_steps", "tokens")}
        record["random_weights"] = self.config.model.random_weights
        if record["skipped_steps"]:
            self.display.warn(
                f"update {update} skipped {record['skipped_steps']:.0f} of {record['steps']:.0f} "
                "optimizer steps, whose gradient was not finite."
            )
        if self.hosts.leads:
            self.training.write_records(self.folder, update)
        self.recorder.finish_update(arrays, record)
        self.display.update(record, self.config.updates)
        self.loggers.log(update, record)
        return state

    def _evaluate_if_due(self, update: int, state: "TrainState") -> None:
        config, training = self.config, self.training
        if not (training.evaluates and (update in (0, config.updates) or due(update, config.eval.every))):
            return
        with naming_memory_settings("evaluating", config, self.trainer):
            if not self._evaluation_compiled:
                with self._compiling("the evaluation"):
                    training.compile_evaluation(state)
                self._evaluation_compiled = True
            started = time.perf_counter()
            with progress("Evaluating"):
                result = training.evaluate(state)
        if self.hosts.leads:
            stamp = {"update": update, "random_weights": config.model.random_weights}
            write_json(evaluation_path(self.folder, update), stamp | {"env": config.stored_env()} | result)
        self.display.evaluation(update, result, time.perf_counter() - started)
        self.loggers.log(update, {f"eval/{name}": score["mean"] for name, score in result["metrics"].items()})

    def _summarise(self) -> None:
        from tribes_jax.analysis.write_evaluation import compare, paired_change, same_opponents, same_tasks

        config, paths = self.config, evaluations(self.folder)
        results = {update: read_json(paths[update]) for update in (0, config.updates) if update in paths}
        last = results.get(config.updates)
        if not last or not config.has_env(last):
            return
        method = method_of(config)
        if summary := method.summary(last):
            self.display.say("\n".join(summary))
            return
        agents = {
            f"agents at update {update}": result
            for update, result in results.items()
            # A resume may have changed the world's settings, the opponents or the number of episodes.
            if config.has_env(result)
            and result.get("episodes") == last["episodes"]
            and same_opponents(result, last)
        }
        self.display.summary(last["episodes"], agents, method.scripted_scores(config, last["episodes"]))
        if len(agents) == 2 and "episode_scores" in last and same_tasks(*agents.values()):
            gains = compare(*agents.values())
            for name in (self.display.spec.headline(last["metrics"]), *reward_functions(gains)):
                self.display.say(paired_change(name, gains[name]))

    @contextlib.contextmanager
    def _compiling(self, what: str) -> Iterator[None]:
        self.display.say(f"Compiling {what} ...")
        started = time.perf_counter()
        with progress(f"Compiling {what}"):
            yield
            # One process may find the program in its cache while another compiles for minutes. The first
            # collective would give up waiting.
            self.hosts.gather(f"compiled {what}", True)
        self.display.say(f"Compiled {what} in {duration(time.perf_counter() - started)}")

    @contextlib.contextmanager
    def _profiling(self) -> Iterator[None]:
        import jax

        with jax.profiler.trace(self.folder / "profile"):
            yield
        self.display.say(f"The trace of this update is in {self.folder / 'profile'}")
