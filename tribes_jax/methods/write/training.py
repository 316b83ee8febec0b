"""One training run of the `write` agent."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.sampler import chats, check_slots
from tribes_jax.analysis.write_evaluation import held_out_set
from tribes_jax.config.schema import Config, due
from tribes_jax.envs.text_protocol import TextWorld
from tribes_jax.errors import InputError
from tribes_jax.methods import plan
from tribes_jax.methods.base_model import load_model, pin_base
from tribes_jax.methods.interface import Training
from tribes_jax.methods.seats import check_league, player_name, stored_settings
from tribes_jax.methods.write.build import PlayerLoader, build_worker, check_prompts, label, resolved
from tribes_jax.methods.write.evaluate import opponent_record, score_matches
from tribes_jax.methods.write.seating import (
    calls_endpoint,
    connect,
    held_out_matches,
    most_trajectories,
    seated,
)
from tribes_jax.methods.write.warm_up import WarmUp
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.policy_loss import PolicyLoss
from tribes_jax.rl.state import TrainState
from tribes_jax.rl.write.batches import observed_tokens
from tribes_jax.rl.write.groups import Trajectory
from tribes_jax.rl.write.learner import WriteLearner
from tribes_jax.rl.write.schedule import phases
from tribes_jax.rl.write.trainer import WriteTrainer
from tribes_jax.runs.records import Trace, write_records
from tribes_models.base import Base
from tribes_models.targets import targeted


def prepare(config: Config, warn: Callable[[str], None]) -> "WriteTraining":
    check_settings(config)
    PolicyLoss(config.loss, "write")
    plan.check_memory(config, warn)
    return WriteTraining(config, seated(config), warn)


def check_settings(config: Config) -> None:
    ahead = phases(config.updates, config.loss, config.schedule, config.intrinsic)
    reinforces = any(phase.reinforces for phase in ahead)
    if reinforces and config.rollout.group_size < 2:
        raise InputError(
            "An episode alone in its group has no advantage. Give --rollout.group-size 2 or more."
        )
    if reinforces and (greedy := config.agent.greedy_flag):
        raise InputError(f"At {greedy} a group's episodes are all alike. Give a value that samples.")
    if config.critic.enabled:
        raise InputError("--agent.kind write takes its baseline from the group. Leave --critic.enabled out.")
    if calls_endpoint(config) and jax.process_count() > 1:
        raise InputError(
            "Every process plays every episode, and an endpoint would answer each differently. "
            "Train in one process, or against opponents that need no endpoint."
        )


class WriteTraining(Training):
    base: Base

    def __init__(self, config: Config, world: TextWorld, warn: Callable[[str], None]) -> None:
        matches = held_out_matches(config, world) if config.eval_episodes else []
        lineups = [world.lineup, *(own.lineup for own in matches)]
        check_slots(config.rollout.max_in_flight, max(chats(world, own) for own in lineups))
        check_league(config, len(world.team_of_seat))
        if config.teams.shared and len(world.team_of_seat) < 2:
            warn("--teams.shared has no effect with one trained seat.")
        self._mesh = make_mesh(config.mesh)
        for warning in world.check():
            warn(warning)
        self.config, self.base = pin_base(_with_exact_players(config, world))
        targeted(self.base.shape, config.lora.targets)
        self.world = world
        self._agent = build_agent(self.base, world.shared_prefix, config.agent, config.lora, world.tools)
        check_prompts(world, self._agent)
        self._warm_up = WarmUp(self.config, world, self._agent, warn) if config.schedule.sft_data else None
        if self._warm_up:
            self.config = self._warm_up.config
        self._loader = loader = PlayerLoader(self.base, world, warn)
        self._matches, self._opponent_adapters = resolved(loader, matches), loader.opponent_adapters()
        if world.speakers[1:]:
            world.lineup = loader.resolve(world.lineup)
        self._frozen = loader.frozen([world.lineup, *(own.lineup for own in self._matches)])
        connect(config, world, lineups)
        parts = world.describe(), _describe_seats(world), f"{config.rollout.worlds} episodes in each update"
        self.size = ", ".join(filter(None, parts))
        self.evaluates = config.eval_episodes > 0
        if config.eval.episodes and world.benchmark_tasks:
            warn(f"--eval.episodes has no effect: the {world.benchmark_tasks:,} held-out tasks are fixed.")

    def check_held_out(self, source: str) -> None:
        if found := self.world.leave_out_trained((stored_settings(source) or {}).get("env", {})):
            raise InputError(f"In {source}, {found} Keep its test rows, or give new ones as --env.test.")

    def load(self) -> WriteTrainer:
        config, mesh = self.config, self._mesh
        model = load_model(config, self.base, mesh)
        most = most_trajectories(config, self.world)
        self._trainer = WriteTrainer(
            build_worker(config, self.world, self._agent, model, mesh, self._frozen, self._opponent_adapters),
            WriteLearner(
                self._agent, model, mesh, config.loss, config.resolved_optim, most, config.rollout.group_size
            ),
            config.rollout,
            config.filter,
            config.schedule,
            config.intrinsic,
            config.log.update_kl,
            config.log.base_kl,
            config.updates,
            self._warm_up.chats if self._warm_up else None,
            config.league,
        )
        return self._trainer

    def digests(self) -> dict[str, str | None]:
        """An opponent's run may have trained further since the last start."""
        return self._loader.digests()

    def compile_evaluation(self, state: TrainState) -> None:
        """Evaluation uses the training sampler, which compiles on first use."""
        config = self.config
        self._held_out = held_out_set(self.world, config.eval_episodes, config.eval.rollouts_per_task)

    def evaluate(self, state: TrainState) -> dict[str, Any]:
        self._trainer.tell_progress(state)
        worker, adapters = self._trainer.worker, self._trainer.adapters(state)
        result = score_matches(self.config, worker, self._held_out, self._matches, adapters)
        return result | opponent_record(self.config, self.world)

    def write_records(self, folder: Path, update: int) -> None:
        traces = [_trace(trajectory, self.config, self.world) for trajectory in self._trainer.trajectories]
        episodes = bool(traces) and due(update, self.config.log.traces_every)
        write_records(folder, update, traces, self._trainer.metrics, episodes=episodes)


def _with_exact_players(config: Config, world: TextWorld) -> Config:
    teacher, observer = config.loss.teacher, config.schedule.observe_player
    ahead = phases(config.updates, config.loss, config.schedule, config.intrinsic)
    imitates = any(own.objective == "imitation" for own in ahead) and not config.schedule.sft_data
    if not world.players and (teacher or observer or imitates):
        raise InputError(
            f"{world.name} has no scripted player to imitate or watch. Give it a scripted(), or give "
            "--schedule.sft-data."
        )
    teacher = teacher and player_name(teacher, world.players, "--loss.teacher")
    observer = observer and player_name(observer, world.players, "--schedule.observe-player")
    loss, schedule = replace(config.loss, teacher=teacher), replace(config.schedule, observe_player=observer)
    return replace(config, loss=loss, schedule=schedule)


def _describe_seats(world: TextWorld) -> str:
    if not world.speakers[1:]:
        return ""
    teams, fixed = world.teams, zip(world.speakers, world.lineup, strict=True)
    others = "".join(f", {seat} played by {label(own)}" for seat, own in fixed if not own.learns)
    shared = f" in {len(world.team_of_seat)} seats" * (len(world.team_of_seat) > len(teams))
    return f"{len(teams)} adapter{'s' * (len(teams) > 1)} ({', '.join(teams)}){shared}{others}"


def _trace(trajectory: Trajectory, config: Config, world: TextWorld) -> Trace:
    episode = trajectory.transcript
    if config.intrinsic.signal != "none":
        metrics = {**episode.outcome.metrics, "intrinsic_reward": trajectory.intrinsic}
        episode = replace(episode, outcome=episode.outcome._replace(metrics=metrics))
    observed = observed_tokens(episode, config.loss.echo_roles)
    more: dict[str, Any] = (
        {"turn_advantages": trajectory.turn_advantages} if trajectory.turn_advantages else {}
    )
    if world.speakers[1:]:
        seat, team = world.speakers[episode.speaker], world.lineup[episode.speaker].team
        more |= {"member": trajectory.episode, "seat": seat, "team": team}
    return Trace(episode, trajectory.group, observed, trajectory.advantage, trajectory.dropped, more)
