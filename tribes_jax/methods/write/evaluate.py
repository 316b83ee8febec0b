"""`tribes eval` for the `write` agent: one policy, all of a run's snapshots, or one episode for a replay."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.analysis.write_evaluation import HeldOutSet, held_out_set, show_comparison, summarise
from tribes_jax.config.schema import Config
from tribes_jax.envs.text_protocol import LEARNER, Message, Progress, Reply, Task, TextWorld
from tribes_jax.envs.viewer import Viewer
from tribes_jax.errors import InputError, RunError
from tribes_jax.files import read_json, write_json
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.methods.seats import count_episodes, seat_name, stored_settings
from tribes_jax.methods.write.build import BARE_BASE, LoadedPolicy, seat_policy
from tribes_jax.outputs import check_writable
from tribes_jax.rl.mesh import replicated
from tribes_jax.rl.write.episodes import RolloutWorker, scripted_outcomes
from tribes_jax.runs.folder import STABLE, adapter_snapshots, evaluation_path, open_run
from tribes_jax.runs.records import extra_of
from tribes_jax.terminal import cell, cut_note
from tribes_models.progress import track

_DECODING = ("temperature", "menu", "thinking", "max_reply_tokens", "max_episode_tokens")


def evaluate(request: EvalRequest) -> dict[str, Any]:
    """The one seat is a run, an export, a PEFT folder, `base`, or a scripted player's name."""
    config, world = request.config, request.config.env.text_world()
    seat = name_seat(world, request.seats)
    if seat not in (*world.players, BARE_BASE):
        _leave_out_trained(world, seat)
    held_out = _asked_for(request, world)
    if seat in world.players and not world.opponent_adapters:
        return _score_scripted(config, world, held_out, seat) | {"seats": [{"player": seat}]}
    for warning in world.check():
        print(f"warning: {warning}")
    policy = seat_policy(config, world, seat, request.overrides)
    world.progress = Progress(policy.record.get("update") or 0, config.updates)
    result = score_policy(config, policy.worker, held_out, policy.bank, policy.player)
    return result | {"seats": [policy.record]}


def evaluate_snapshots(request: EvalRequest, out: Path | None) -> dict[int, dict[str, Any]]:
    """Write an evaluation of each snapshot to `out`, or else to the run. Existing ones are reused."""
    config, run = request.config, str(request.seats)
    folder = open_run(run).folder
    snapshots = {n: path for n, path in adapter_snapshots(folder).items() if (path / STABLE).exists()}
    if not snapshots:
        raise InputError(
            f"{folder} has no snapshot yet. --checkpoint.adapters-every says when they are saved."
        )
    paths = {update: evaluation_path(out or folder, update) for update in snapshots}
    check_writable(paths[min(paths)], "--out")
    world = config.env.text_world()
    _leave_out_trained(world, run)
    held_out = _asked_for(request, world)
    stamp = {"random_weights": config.model.random_weights, "env": config.stored_env()}
    same = stamp | {"episodes": held_out.episodes, "seed": request.seed, "decoding": _decoding(config)}
    run_id = open_run(run).provenance()["created"]
    results = {update: read_json(path) for update, path in paths.items() if path.exists()}
    same |= {"run": run_id} if out else {}
    for update, result in results.items():
        if any(result.get(key) != value for key, value in same.items()):
            raise InputError(
                f"{paths[update]} holds another evaluation, which would be lost. Give --out DIR."
            )

    policy = None
    for update, source in track(snapshots.items(), "Evaluating", "snapshots"):
        if update not in results:
            policy = policy or seat_policy(config, world, str(source), request.overrides)
            bank, mesh = policy.adapters.read(str(source)).bank, policy.worker.sampler.mesh
            world.progress = Progress(update, config.updates)
            found = score_policy(config, policy.worker, held_out, jax.device_put(bank, replicated(mesh)))
            results[update] = {"update": update, "run": run_id} | stamp | found
            write_json(paths[update], results[update])
        cells = (f"{name} {cell(score)}" for name, score in results[update]["metrics"].items())
        print(f"update {update}: " + "  ".join(cells) + cut_note(results[update]))
    if len(results) > 1:
        print(f"Update {max(results)} against update {min(results)}:")
        show_comparison(results[min(results)], results[max(results)])
    print(f"The evaluations are in {out or folder}")
    return dict(sorted(results.items()))


def play_episode(policy: LoadedPolicy, number: int, seed: int) -> Transcript:
    """Episode `number` of the evaluation with this seed."""
    world = policy.worker.world
    task = world.held_out_task(seed, number % world.benchmark_tasks if world.benchmark_tasks else number)
    task = task._replace(seeds=(seed, number))
    return policy.worker.play_held_out([task], seed, policy.bank, policy.player, first=number)[0][-1]


def record_episode(request: EvalRequest, viewer: Viewer, number: int) -> tuple[dict[str, Any], Any]:
    world: Any = _Recording(request.config.env.text_world(), viewer)
    seat = name_seat(world, request.seats)
    policy = seat_policy(request.config, world, seat, request.overrides)
    transcript, episode = play_episode(policy, number, request.seed), world.started[-1]
    if transcript.outcome.error:
        raise RunError(
            f"The episode ended in the world's error each time it was played: {transcript.outcome.error}"
        )
    found = {"reward": transcript.reward, **transcript.outcome.metrics}
    random_weights = request.config.model.random_weights
    about = {"player": seat} if policy.player else {"source": seat, "random_weights": random_weights}
    last = {"world": viewer.snapshot(episode.state, None), "decisions": [None]}
    return {
        "teams": [{"name": world.teams[0]} | about],
        "scores": {name: [found[name]] for name in world.scores if name in found},
        "stops": {transcript.outcome.stop: 1},
        "cut_replies": transcript.cut_replies,
        "legend": _joined(world.shared_prefix),
        "frames": [*world.frames[id(episode)], last],
    }, episode


class _Recording:
    """Wraps a world, to keep the episodes that it starts and a frame for each of the policy's turns."""

    def __init__(self, world: TextWorld, viewer: Viewer) -> None:
        self._world, self._viewer = world, viewer
        self.started: list[Any] = []
        self.frames: dict[int, list[dict[str, Any]]] = defaultdict(list)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._world, name)

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        episodes = self._world.start(tasks)
        self.started += episodes
        return episodes

    def advance(self, episodes: Sequence[Any], replies: Sequence[Sequence[Reply]]) -> None:
        for episode, answers in zip(episodes, replies, strict=True):
            read = [own for turn in episode.requests if turn.speaker == LEARNER for own in turn.messages]
            said = [{"prompt": _joined(read), "reply": own.text} for own in answers if own.speaker == LEARNER]
            if said:
                drawing = self._viewer.snapshot(episode.state, None)
                self.frames[id(episode)].append({"world": drawing, "decisions": said})
        self._world.advance(episodes, replies)


def _joined(messages: Sequence[Message]) -> str:
    return "\n\n".join(message.content for message in messages)


def score_policy(
    config: Config, worker: RolloutWorker, held_out: HeldOutSet, bank: Bank | None, player: str | None = None
) -> dict[str, Any]:
    tries = worker.play_held_out(held_out.episode_tasks, held_out.seed, bank, player)
    played = [own[-1] for own in tries]
    if all(episode.overflowed and not episode.played_turns for episode in played):
        raise RunError(
            f"No episode has room for one whole turn in {config.agent.max_episode_tokens:,} tokens, so there "
            "is nothing to score. Raise --agent.max-episode-tokens."
        )
    return summarise(worker.world, held_out, [episode.outcome for episode in played]) | {
        "cut_replies": sum(episode.cut_replies for episode in played),
        "errors": sum(bool(episode.outcome.error) for own in tries for episode in own),
        "decoding": _decoding(config),
        "usage": dict(worker.world.usage()),
        "replies": [_readable(episode, len(worker.world.shared_prefix)) for episode in played],
    }


def _readable(episode: Transcript, shared: int) -> dict[str, Any]:
    outcome, messages = episode.outcome, [message._asdict() for message in episode.messages[shared:]]
    result = {"error": outcome.error} if outcome.error else {"reward": episode.reward}
    return {"task": episode.task.name, **result, "messages": messages} | extra_of(outcome)


def scripted_scores(config: Config, episodes: int) -> dict[str, dict[str, Any]]:
    """Each scripted player on a run's held-out episodes. Skipped if the opponents are language models."""
    if config.env.outside_service:
        return {}
    world = config.env.text_world()
    if world.opponent_adapters:
        return {}
    held_out = held_out_set(world, episodes, max(1, episodes // (world.benchmark_tasks or episodes)))
    return {
        player: _score_scripted(config, world, held_out, player)
        for player in track(world.players, "Scripted baselines", "players")
    }


def name_seat(world: TextWorld, seats: str | Sequence[str]) -> str:
    """A scripted player's exact name, `base`, or else where weights are stored."""
    seats = [seats] if isinstance(seats, str) else seats
    if len(seats) != 1:
        raise InputError(
            f"--seats names {len(seats)} players; give one. Opponents are settings of the world."
        )
    return seat_name(seats[0], (*world.players, BARE_BASE))


def _leave_out_trained(world: TextWorld, source: str) -> None:
    if found := world.leave_out_trained((stored_settings(source) or {}).get("env", {})):
        print(f"warning: {found} They are not scored.")


def _asked_for(request: EvalRequest, world: TextWorld) -> HeldOutSet:
    rollouts = request.rollouts_per_task or request.config.eval.rollouts_per_task
    return held_out_set(world, count_episodes(request, world), rollouts, request.seed)


def _score_scripted(config: Config, world: TextWorld, held_out: HeldOutSet, player: str) -> dict[str, Any]:
    outcomes = scripted_outcomes(world, held_out.episode_tasks, player, config.rollout.retries)
    return summarise(world, held_out, outcomes) | {"usage": dict(world.usage())}


def _decoding(config: Config) -> dict[str, Any]:
    return {name: getattr(config.agent, name) for name in _DECODING} | config.agent.truncation
