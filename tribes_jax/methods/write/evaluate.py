"""`tribes eval` for the `write` agent: one lineup, or all of a run's snapshots."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tribes_jax.agents.write.sampler import Adapters
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.analysis.write_evaluation import (
    OPPONENT_FIELDS,
    HeldOutSet,
    held_out_set,
    show_comparison,
    summarise_seats,
)
from tribes_jax.config.schema import Config
from tribes_jax.envs.text_protocol import Lineup, Outcome, Player, Progress, TextWorld
from tribes_jax.errors import InputError, RunError
from tribes_jax.files import read_json, write_json
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.methods.seats import count_episodes, stored_settings
from tribes_jax.methods.write.build import label, resolved, seat_players
from tribes_jax.methods.write.seating import (
    Match,
    calls_endpoint,
    held_out_matches,
    opponent_of,
    read_player,
    seated,
)
from tribes_jax.outputs import check_writable
from tribes_jax.rl.write.episodes import RolloutWorker, scripted_outcomes
from tribes_jax.runs.folder import STABLE, adapter_snapshots, evaluation_path, open_run
from tribes_jax.runs.records import extra_of
from tribes_jax.terminal import cell, cut_note
from tribes_models.progress import track

_DECODING = ("temperature", "menu", "thinking", "max_reply_tokens", "max_episode_tokens")


def evaluate(request: EvalRequest) -> dict[str, Any]:
    """A seat is a run, an export, a PEFT folder, `base`, an endpoint or a scripted player's name."""
    config, world = request.config, seated(request.config)
    players = name_seats(config, world, request.seats)
    if players[1:]:
        matches, opponent = [Match(players, tuple(range(len(players))))], {}
    else:
        matches, opponent = held_out_matches(config, world, players[0]), opponent_record(config, world)
    for source in dict.fromkeys(own.source for own in players if own.kind == "adapter"):
        _leave_out_trained(world, source)
    held_out, scored = _asked_for(request, world), [own.lineup[n] for own in matches for n in own.scored]
    if _only_scripts(world, matches):
        seats = [{"player": own.source} for own in scored]
        return _score_scripted(config, world, held_out, matches) | opponent | {"seats": seats}
    for warning in world.check():
        print(f"warning: {warning}")
    table = seat_players(config, world, matches, request.overrides)
    records = list(map(table.loader.record, scored))
    world.progress = Progress(records[0].get("update") or 0, config.updates)
    result = score_matches(config, table.worker, held_out, table.matches, table.adapters(table.matches))
    return result | opponent | {"seats": records}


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
    world = seated(config)
    _leave_out_trained(world, run)
    held_out = _asked_for(request, world)
    stamp = {"random_weights": config.model.random_weights} | opponent_record(config, world)
    same = dict.fromkeys(OPPONENT_FIELDS) | stamp | {"episodes": held_out.episodes, "seed": request.seed}
    same, stamp = same | {"decoding": _decoding(config)}, stamp | {"env": config.stored_env()}
    run_id = open_run(run).provenance()["created"]
    results = {update: read_json(path) for update, path in paths.items() if path.exists()}
    same |= {"run": run_id} if out else {}
    for update, result in results.items():
        if not config.has_env(result) or any(result.get(key) != value for key, value in same.items()):
            raise InputError(
                f"{paths[update]} holds another evaluation, which would be lost. Give --out DIR."
            )

    table = None
    for update, source in track(snapshots.items(), "Evaluating", "snapshots"):
        if update not in results:
            matches = held_out_matches(config, world, Player("adapter", str(source)))
            table = table or seat_players(config, world, matches, request.overrides)
            world.progress, matches = Progress(update, config.updates), resolved(table.loader, matches)
            found = score_matches(config, table.worker, held_out, matches, table.adapters(matches))
            table = table._replace(loader=table.loader.emptied())
            results[update] = {"update": update, "run": run_id} | stamp | found
            write_json(paths[update], results[update])
        cells = (f"{name} {cell(score)}" for name, score in results[update]["metrics"].items())
        print(f"update {update}: " + "  ".join(cells) + cut_note(results[update]))
    if len(results) > 1:
        print(f"Update {max(results)} against update {min(results)}:")
        show_comparison(results[min(results)], results[max(results)])
    print(f"The evaluations are in {out or folder}")
    return dict(sorted(results.items()))


def score_matches(
    config: Config, worker: RolloutWorker, held_out: HeldOutSet, matches: Sequence[Match], adapters: Adapters
) -> dict[str, Any]:
    world, played, errors = worker.world, dict[int, list[Transcript]](), 0
    for lineup, scored in matches:
        tries = worker.play_held_out(held_out.episode_tasks, held_out.seed, adapters, lineup)
        played |= {speaker: [own[-1][speaker] for own in tries] for speaker in scored}
        errors += sum(bool(episode[0].outcome.error) for own in tries for episode in own)
    every = [episode for own in played.values() for episode in own]
    if any(own.overflowed for own in every) and not any(own.played_turns for own in every):
        raise RunError(
            f"No episode has room for one whole turn in {config.agent.max_episode_tokens:,} tokens, so there "
            "is nothing to score. Raise --agent.max-episode-tokens."
        )
    outcomes = {speaker: [episode.outcome for episode in own] for speaker, own in played.items()}
    return summarise_seats(world, held_out, outcomes) | {
        "cut_replies": sum(episode.cut_replies for episode in every),
        "errors": errors,
        "decoding": _decoding(config),
        "usage": dict(world.usage()),
        "replies": [_readable(episode, world) for episode in every],
    }


def _readable(episode: Transcript, world: TextWorld) -> dict[str, Any]:
    outcome, own = episode.outcome, episode.messages[len(world.shared_prefix) :]
    result = {"error": outcome.error} if outcome.error else {"reward": episode.reward}
    seat = {"seat": world.speakers[episode.speaker]} if world.speakers[1:] else {}
    messages = [message._asdict() for message in own]
    return {"task": episode.task.name, **seat, **result, "messages": messages} | extra_of(outcome)


def opponent_record(config: Config, world: TextWorld) -> dict[str, Any]:
    """Whom the trained seats play against."""
    opponent, seats = opponent_of(config, world), zip(world.speakers, world.lineup, strict=True)
    fixed = {seat: label(own) for seat, own in seats if not own.learns}
    return ({"opponent": label(opponent)} if opponent else {}) | ({"fixed_seats": fixed} if fixed else {})


def scripted_scores(config: Config, episodes: int) -> dict[str, dict[str, Any]]:
    """Each scripted player on a run's held-out episodes. Skipped if the opponents are language models."""
    if calls_endpoint(config):
        return {}
    world = seated(config)
    matches = {name: held_out_matches(config, world, Player("script", name)) for name in world.players}
    if not all(_only_scripts(world, own) for own in matches.values()):
        return {}
    held_out = held_out_set(world, episodes, max(1, episodes // (world.benchmark_tasks or episodes)))
    return {
        name: _score_scripted(config, world, held_out, matches[name])
        for name in track(world.players, "Scripted baselines", "players")
    }


def name_seats(config: Config, world: TextWorld, seats: str | Sequence[str]) -> Lineup:
    """One player for all the trained seats, or one for each speaker."""
    seats, count = [seats] if isinstance(seats, str) else seats, len(world.speakers)
    if len(seats) not in (1, count):
        cure = (
            f", or {count} for {', '.join(world.speakers)}."
            if count > 1
            else ". Opponents are settings of the world."
        )
        raise InputError(f"--seats names {len(seats)} players; give one{cure}")
    return tuple(read_player(config, world, seat, "--seats") for seat in seats)


def _leave_out_trained(world: TextWorld, source: str) -> None:
    if found := world.leave_out_trained((stored_settings(source) or {}).get("env", {})):
        print(f"warning: {found} They are not scored.")


def _asked_for(request: EvalRequest, world: TextWorld) -> HeldOutSet:
    rollouts = request.rollouts_per_task or request.config.eval.rollouts_per_task
    return held_out_set(world, count_episodes(request, world), rollouts, request.seed)


def _only_scripts(world: TextWorld, matches: Sequence[Match]) -> bool:
    return not world.opponent_adapters and all(own.kind == "script" for one in matches for own in one.lineup)


def _score_scripted(
    config: Config, world: TextWorld, held_out: HeldOutSet, matches: Sequence[Match]
) -> dict[str, Any]:
    @functools.cache
    def play(lineup: Lineup) -> list[list[Outcome]]:
        names = [own.source for own in lineup]
        return scripted_outcomes(world, held_out.episode_tasks, names, config.rollout.retries)

    outcomes = {n: [own[n] for own in play(lineup)] for lineup, scored in matches for n in scored}
    return summarise_seats(world, held_out, outcomes) | {"usage": dict(world.usage())}


def _decoding(config: Config) -> dict[str, Any]:
    return {name: getattr(config.agent, name) for name in _DECODING} | config.agent.truncation
