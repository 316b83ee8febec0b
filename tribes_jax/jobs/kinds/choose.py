"""The jobs' side of the `choose` agent."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tribes_jax import envs
from tribes_jax.agents.banks import Bank
from tribes_jax.analysis import evaluate as evaluation
from tribes_jax.jobs import build, plan
from tribes_jax.jobs.config import Config
from tribes_jax.jobs.evaluate import evaluate
from tribes_jax.rl.trainer import Trainer, TrainState
from tribes_jax.runs.peft import write_snapshot
from tribes_models.base import Base

__all__ = ["evaluate", "prepare"]


def prepare(config: Config, warn: Callable[[str], None]) -> "ChooseTraining":
    plan.check_memory(config, warn)
    return ChooseTraining(*build.resolve(config))


class ChooseTraining:
    def __init__(self, config: Config, base: Base) -> None:
        self.config, self.base, self.world = config, base, envs.build(config.env)
        self.size = f"{config.rollout.worlds} in each update"
        self.evaluates = config.eval_episodes > 0
        self._episodes = evaluation.episode_count(
            self.world, config.eval_episodes, config.eval.rollouts_per_task
        )

    def load(self) -> Trainer:
        self._trainer = build.build_trainer(self.config, self.base)
        return self._trainer

    def begin(self, folder: Path) -> None:
        """Nothing but checkpoints has to outlast a start."""

    def compile_evaluation(self, state: TrainState) -> None:
        trainer = self._trainer
        player = (trainer.world, trainer.agent, trainer.model, trainer.mesh)
        self._evaluator = evaluation.Evaluator(*player, self._episodes, self.config.rollout.max_in_flight)
        self._evaluator.compile(state.banks)

    def evaluate(self, state: TrainState) -> dict[str, Any]:
        return self._evaluator.run(state.banks)

    def baselines(self, result: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return evaluation.scripted_scores(self.world, result["episodes"])

    def write_records(self, folder: Path, update: int) -> None:
        """An update leaves only its metrics."""

    def write_snapshot(self, folder: Path, update: int, banks: Bank) -> None:
        write_snapshot(folder, update, banks, shape=self.base.shape, teams=self.world.teams)
