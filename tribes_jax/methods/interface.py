"""All that a job may ask of an agent kind."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tribes_jax.config import reads
from tribes_jax.config.schema import Config
from tribes_jax.envs.settings import WorldSettings
from tribes_jax.envs.spec import load
from tribes_jax.errors import InputError
from tribes_jax.rl.settings import ScheduleSettings

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from tribes_jax.agents.banks import Bank
    from tribes_jax.envs.viewer import Viewer
    from tribes_jax.methods.workload import Workload
    from tribes_jax.rl.state import TrainState
    from tribes_models.base import Base
    from tribes_models.shape import Shape


@dataclass(frozen=True)
class EvalRequest:
    """The players of an evaluation or a replay, and its held-out episodes."""

    config: Config
    seats: str | Sequence[str]  # a run, an export or a scripted player: one for all teams, or one for each
    seed: int = 0
    overrides: Mapping[str, Any] = field(default_factory=dict)  # the settings that were given as flags
    episodes: int | None = None  # of generated tasks; by default as in training
    rollouts_per_task: int | None = None  # the same, for a fixed set of tasks


class Policy:
    """A trained policy, from `tribes_jax.load_policy`. A `choose` policy has `act` and `probabilities`, and
    a text policy has `reply` and `play`."""

    kind: str
    world: Any  # the one that it was trained in
    _acts_by: str

    def probabilities(self, obs: Any) -> Any:
        """[units, questions, most options] for one world's `timestep.obs`. It works under jit and vmap."""
        raise self._lacks("probabilities")

    def act(self, key: Any, obs: Any) -> Any:
        """[units, questions] answers, sampled from `probabilities`."""
        raise self._lacks("act")

    def reply(
        self,
        chat: str | Sequence[Mapping[str, str]],
        *,
        menu: Sequence[str] = (),
        seed: int = 0,
        seat: str | None = None,
    ) -> str:
        """The next reply after the world's instructions and `chat`: one message, or several with a "role" and
        a "content". A policy that was trained with `agent.menu` is constrained to `menu`, if one is given.
        In a world with several speakers, `seat` says whose adapter replies."""
        raise self._lacks("reply")

    def play(self, number: int = 0, *, seed: int = 0, seat: str | None = None) -> Any:
        """One seat's transcript of a held-out episode, with its `messages`, token `ids` and `reward`."""
        raise self._lacks("play")

    def _lacks(self, what: str) -> InputError:
        return InputError(f"This policy learned to {self.kind}, so it has no {what}. Use {self._acts_by}.")


class Arena(Protocol):
    """Players that can meet in any lineup, on the same held-out episodes."""

    seats: Sequence[str]
    names: Sequence[str]  # of the players, checked and spelt exactly

    def load(self) -> dict[str, dict[str, Any]]:
        """Read the weights. Returns what a study records about each player."""

    def play(self, lineup: Sequence[str]) -> Any:
        """The rewards [episodes, seats], with NaN for an episode that failed."""


class Trainer(Protocol):
    mesh: "Mesh"

    def init(self, seed: int) -> "TrainState": ...

    def compile(self, state: "TrainState") -> None: ...

    def update(self, state: "TrainState") -> tuple["TrainState", Mapping[str, Any]]:
        """The metrics are scalars, with loss, decisions, env_steps, tokens, steps and skipped_steps."""


class Training(ABC):
    """One run's world, agent and trainer. Its settings are validated before `load` reads any weights."""

    config: Config  # resolved
    world: Any  # has a name, a version, a spec and teams
    base: "Base | None"
    size: str  # the batch size in words, such as "16 episodes in each update"
    evaluates: bool

    def check_held_out(self, source: str) -> None:
        """Refuse held-out tasks that `source`, which the weights come from, trained on."""
        return

    @abstractmethod
    def load(self) -> Trainer: ...

    def first_state(self, state: "TrainState", *, warm: bool) -> "TrainState":
        """Finish the initial state of a new run. A warm start's weights are the KL's reference policy."""
        if not warm:
            return state
        from tribes_jax.rl.league import new_league

        return state._replace(reference=state.banks, league=new_league(state.banks, self.config.league.size))

    def digests(self) -> dict[str, str | None]:
        """Checksums of the outside files that the run reads at each start, by name."""
        return {}

    def check_compiled(self) -> None:
        """Once the trainer has compiled: raise a MemoryError if its programs cannot fit."""
        return

    @abstractmethod
    def compile_evaluation(self, state: "TrainState") -> None: ...

    @abstractmethod
    def evaluate(self, state: "TrainState") -> dict[str, Any]:
        """The contents of an evaluation file. Every process calls it."""

    def write_records(self, folder: Path, update: int) -> None:
        """Write an update's traces and tables. The leader process calls it before it writes the metrics."""
        return

    def write_snapshot(self, folder: Path, update: int, banks: "Bank") -> None:
        if self.base is not None:
            from tribes_jax.runs.peft import write_snapshot

            write_snapshot(folder, update, banks, shape=self.base.shape, teams=self.world.teams)


class Method(ABC):
    @abstractmethod
    def prepare(self, config: Config, warn: Callable[[str], None]) -> Training: ...

    @abstractmethod
    def describe(self, config: Config) -> str:
        """What is trained, by which algorithm and at what learning rate."""

    @abstractmethod
    def world(self, config: Config) -> Any:
        """The world that this agent kind plays, with bots in place of any endpoint."""

    @abstractmethod
    def evaluate(self, request: EvalRequest) -> dict[str, Any]:
        """The contents of an evaluation file, with its "seats"."""

    def evaluate_snapshots(self, request: EvalRequest, out: Path | None) -> dict[int, dict[str, Any]]:
        raise InputError("--all-snapshots is for --agent.kind write. Leave it out.")

    def arena(self, request: EvalRequest, players: Sequence[str]) -> Arena:
        raise InputError("Cross-play is for agents that choose or write. Use `tribes eval`.")

    def summary(self, result: Mapping[str, Any]) -> list[str]:
        """The lines that print an evaluation. If there are none, the default table is printed."""
        return []

    def scripted_scores(self, config: Config, episodes: int) -> dict[str, dict[str, Any]]:
        """Each scripted player's evaluation on a run's held-out episodes."""
        return {}

    def viewer(self, config: Config) -> "Viewer":
        return load(self.world(config).spec.viewer)()

    def check_replay(self, request: EvalRequest, viewer: "Viewer") -> None:
        return

    @abstractmethod
    def record_episode(
        self, request: EvalRequest, viewer: "Viewer", number: int
    ) -> tuple[dict[str, Any], Any]:
        """A replay's "teams", "scores" and "frames", and the finished episode if the world keeps one."""

    def load_policy(self, source: str, config: Config, overrides: Mapping[str, Any]) -> Policy:
        raise InputError(f"{source} holds many small learners, not one policy. Use evaluate or a replay.")

    def figures(self, runs: Mapping[str, Path]) -> Iterator[tuple[str, Any]]:
        """(name, Matplotlib figure) pairs that a report shows in place of the evaluation curves."""
        return iter(())

    def call_endpoint(self, config: Config) -> bool:
        """Make the trial calls to any endpoint that would play. False if none would."""
        return False

    def trial(self, config: Config) -> Config:
        """Settings for a test update: RL from the start, no filtering of episodes, and no endpoint."""
        return replace(config, env=config.env.offline(), schedule=ScheduleSettings())

    def batch_size(self, config: Config) -> int:
        """How many environments run in parallel."""
        return config.rollout.worlds

    def with_batch_size(self, config: Config, size: int) -> Config:
        group_size = math.gcd(size, config.rollout.group_size)
        return replace(config, rollout=replace(config.rollout, worlds=size, group_size=group_size))

    def time_world(self, config: Config, repeats: int) -> dict[str, Any]:
        return {}

    def benchmark(self, config: Config, world_only: bool, repeats: int) -> dict[str, Any]:
        """One point of `tribes bench`."""
        from tribes_jax.methods.timing import time_training

        point = self.time_world(config, repeats)
        if world_only and not point:
            raise InputError(
                "With these settings the world does not play without a learner. Leave --world-only out."
            )
        return point if world_only else point | time_training(self.prepare, self.trial(config), repeats)


class LanguageModelMethod(Method):
    """An agent kind that trains LoRA adapters, and so can be planned, exported and compared with PyTorch."""

    def describe(self, config: Config) -> str:
        algorithm = config.loss.custom or config.loss.objective_for(config.agent.kind)
        values = config.flat()
        defaults, used = reads.automatic(values), reads.used(values)
        if changed := [
            f"{name.replace('_', '-')} {used[key]}"
            for name in ("advantage", "normalisation", "clip", "clip_high")
            if (key := f"loss.{name}") in used and key in defaults and used[key] != defaults[key]
        ]:
            algorithm += f" ({', '.join(changed)})"
        # All but the first change what is optimised, so a run names them.
        parts = {
            "a critic": used.get("critic.enabled"),
            "shared noise": used.get("rollout.shared_noise"),
            "a signalling reward": used.get("loss.signalling"),
            "a league": used.get("league.size"),
        }
        if named := [name for name, on in parts.items() if on]:
            algorithm += f" with {' and '.join(filter(None, [', '.join(named[:-1]), named[-1]]))}"
        if imitated := config.schedule.imitate_updates:
            algorithm += f", after {imitated} update{'s' * (imitated > 1)} of imitation"
        rate = f"{config.optim.lr:g}{' with Muon' * (config.optim.algorithm == 'muon')}"
        return f"base {config.model.base}; algorithm {algorithm}; learning rate {rate}"

    def check(self, config: Config) -> None:
        """Reject settings that are invalid for any base model."""

    def resolve(self, config: Config) -> tuple[Config, "Base"]:
        """Pin the base and all settings that follow from it. Loads no weights."""
        from tribes_jax.methods.base_model import pin_base

        return pin_base(config)

    @abstractmethod
    def workload(self, config: Config, base: "Base", shape: "Shape", platform: str) -> "Workload": ...

    @abstractmethod
    def export_records(self, config: Config, base: "Base") -> tuple[dict[str, Any], Callable[..., Any]]:
        """prompt.json, and a function from (model, banks, dtype) to probes.json."""

    @abstractmethod
    def checks(self) -> dict[str, Callable[[Config, "Base"], str]]:
        """The checks that `tribes doctor` adds for this agent kind."""

    @abstractmethod
    def sample_tokens(self, config: Config, base: "Base") -> list[int]:
        """The token ids of a typical training sequence."""


@functools.lru_cache(maxsize=16)
def built_world(settings: WorldSettings, as_text: bool) -> Any:
    return settings.text_world() if as_text else settings.world()
