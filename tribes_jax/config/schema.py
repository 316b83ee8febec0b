"""The whole configuration: one frozen dataclass with a section for each layer."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tribes_jax import envs, kept_files
from tribes_jax.agents.settings import AgentSettings, LoraSettings, ModelSettings
from tribes_jax.agents.small.settings import LearnerSettings
from tribes_jax.config import reads
from tribes_jax.rl.settings import (
    CriticSettings,
    FilterSettings,
    IntrinsicSettings,
    LossSettings,
    MeshSettings,
    OptimSettings,
    RolloutSettings,
    ScheduleSettings,
)
from tribes_jax.rl.team_settings import LeagueSettings, TeamSettings
from tribes_jax.settings import MAX_UPDATES, Settings, setting

CONFIG_VERSION = 4
DEFAULT_WORLD = "tribes"


@dataclass(frozen=True)
class CheckpointSettings(Settings):
    """Checkpoints. One is always saved at a pause and after the last update."""

    section = "checkpoint"
    every: int = setting(5, "Updates between checkpoints; 0 saves only the last.", low=0, high=MAX_UPDATES)
    keep: int = setting(3, "How many of the newest checkpoints to keep.", low=1, high=MAX_UPDATES)
    pinned: tuple[int, ...] = setting(
        (), "Updates whose checkpoint is always saved and never removed.", low=1, high=MAX_UPDATES
    )
    adapters_every: int = setting(
        50,
        "Updates between PEFT snapshots, which are all kept; 0 saves only the last.",
        low=0,
        high=MAX_UPDATES,
    )
    max_skipped_updates: int = setting(
        3, "Stop after this many updates in a row with a non-finite gradient.", low=1, high=MAX_UPDATES
    )


@dataclass(frozen=True)
class EvalSettings(Settings):
    """Evaluation on held-out episodes: before the first update, periodically, and after the last."""

    section = "eval"
    every: int = setting(10, "Updates between evaluations; 0: only first and last.", low=0, high=MAX_UPDATES)
    episodes: int | None = setting(
        None,
        "Episodes in each evaluation; by default twice --rollout.worlds, and at most 256. 0 turns it off.",
        low=0,
        high=1_000_000,
    )
    rollouts_per_task: int = setting(
        3, "Episodes on each held-out task, where those are a fixed set.", low=1, high=10_000
    )
    opponent: str | None = setting(
        None,
        "Where teams compete, each is scored alone among this player: by default the best scripted one, or "
        "else `base`. With `self` they play each other.",
    )


@dataclass(frozen=True)
class LogSettings(Settings):
    """Where metrics go besides metrics.jsonl."""

    section = "log"
    tensorboard: bool = setting(False, "Write TensorBoard events to the run's tensorboard/ folder.")
    wandb: bool = setting(False, "Send metrics to Weights & Biases.")
    wandb_project: str = setting("tribes-jax", "The Weights & Biases project.")
    update_kl: bool = setting(False, "`write`: log the KL across each update. It costs a forward pass.")
    base_kl: bool = setting(False, "`write`: log the KL to the initial policy. It costs a forward pass.")
    traces_every: int = setting(
        1,
        "`write`: updates between saved trajectories and sample episodes; 0 saves none.",
        low=0,
        high=MAX_UPDATES,
    )


@dataclass(frozen=True)
class Config(Settings):
    """Every setting of a run."""

    updates: int = setting(20, "Rollout batches to train on, counting any resumed.", low=0, high=MAX_UPDATES)
    seed: int = setting(0, "Seed of the adapters and all training episodes.", low=0, high=2**31 - 1)
    # The class depends on the world: see `envs.settings_class`.
    env: Any = field(default_factory=lambda: envs.SETTINGS[DEFAULT_WORLD]())
    model: ModelSettings = field(default_factory=ModelSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    agent: AgentSettings = field(default_factory=AgentSettings)
    teams: TeamSettings = field(default_factory=TeamSettings)
    league: LeagueSettings = field(default_factory=LeagueSettings)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    filter: FilterSettings = field(default_factory=FilterSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    intrinsic: IntrinsicSettings = field(default_factory=IntrinsicSettings)
    critic: CriticSettings = field(default_factory=CriticSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    learner: LearnerSettings = field(default_factory=LearnerSettings)
    mesh: MeshSettings = field(default_factory=MeshSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    log: LogSettings = field(default_factory=LogSettings)

    @property
    def eval_episodes(self) -> int:
        return min(2 * self.rollout.worlds, 256) if self.eval.episodes is None else self.eval.episodes

    @property
    def resolved_optim(self) -> OptimSettings:
        """What an optimizer takes: a decay that follows --updates has its end filled in."""
        end = self.optim.decay_updates
        return dataclasses.replace(self.optim, decay_updates=self.updates if end is None else end)

    def to_json(self, *, to_edit: bool = False) -> dict[str, Any]:
        """What config.json holds: the settings that the run reads.

        In a file `to_edit`, what follows from the objective stays unset, so that it follows another one.
        """
        tree: dict[str, Any] = {"format_version": CONFIG_VERSION}
        values = self.flat()
        for name, value in reads.used(values).items():
            value = values[name] if to_edit and name != "loss.objective" else value
            section, _, key = name.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[key] = value
        return tree

    def without_effect(self) -> list[str]:
        """A warning for each setting that is not at its default, and that the run never reads."""
        values = self.flat()
        changed = (item for item in reads.unread(values).items() if values[item[0]] != _DEFAULTS[item[0]])
        return [f"{flag(name)} has no effect {reason}." for name, reason in changed]

    def stored_env(self) -> dict[str, Any]:
        """The world's settings, as they read back from a file."""
        values = json.loads(json.dumps(dataclasses.asdict(self.env)))
        unused = {f"{name}_sha256" for name in self.env.file_settings if not values[f"{name}_sha256"]}
        return {name: value for name, value in values.items() if name not in unused}

    def keep_files(self, run: Path) -> None:
        """Copy the world's files and the user's data into a run."""
        self.env.keep_files(run)
        values = self.flat()
        for name in data_settings(self.env.name):
            if digest := values[f"{name}_sha256"]:
                kept_files.keep(values[name], digest, flag(name), run)

    def has_env(self, evaluation: Mapping[str, Any]) -> bool:
        """Whether a stored evaluation played this world. A setting that it lacks is newer than the file."""
        own = self.stored_env()
        return "env" in evaluation and own | evaluation["env"] == own

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted name, such as `optim.lr`."""
        values = {}
        for name, value in dataclasses.asdict(self).items():
            if isinstance(value, dict):
                values.update({f"{name}.{key}": item for key, item in value.items()})
            else:
                values[name] = value
        return values


_DEFAULTS = Config().flat()


def effective(values: Mapping[str, Any]) -> dict[str, Any]:
    """A run's dotted settings in canonical form: equal for all configs that train the same way."""
    found = dict(values) | {name: _DEFAULTS[name] for name in reads.unread(values)}
    for name, meaning in reads.automatic(found).items():
        if found[name] in (None, meaning):
            # Left unset, the others do not show up as further changes whenever one of these changes.
            found[name] = meaning if name in ("loss.objective", "loss.entropy", "loss.clip") else None
    return found


def section_classes(world: str) -> dict[str, type[Settings]]:
    """The dataclass of each section, in order, when `env.name` is `world`."""
    classes: dict[str, Any] = {
        item.name: item.type for item in dataclasses.fields(Config) if not item.metadata
    }
    return classes | {"env": envs.settings_class(world)}


def data_settings(world: str) -> list[str]:
    """The dotted names of the settings that name the user's data."""
    return [
        f"{section}.{key}" for section, kind in section_classes(world).items() for key in kind.data_settings
    ]


def flag(name: str) -> str:
    """The command-line spelling of a dotted name."""
    return "--" + name.replace("_", "-")


def due(update: int, every: int) -> bool:
    return every > 0 and update % every == 0
