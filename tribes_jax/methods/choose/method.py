"""The `Method` of the `choose` agent, and its record of an episode for a replay."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from tribes_jax.agents.choose.prompts import Prompt
from tribes_jax.analysis import evaluate, timing
from tribes_jax.analysis.evaluate import ModelPlayer, Player
from tribes_jax.analysis.scores import summarise
from tribes_jax.config.schema import Config
from tribes_jax.envs.protocol import World
from tribes_jax.envs.spec import load
from tribes_jax.envs.viewer import Viewer
from tribes_jax.methods import tokenizer_checks
from tribes_jax.methods.choose import build
from tribes_jax.methods.choose.arena import ChooseArena
from tribes_jax.methods.choose.build import ChooseTraining, checked_loss
from tribes_jax.methods.choose.seats import ChoosePolicy, PlayerLoader, name_seats
from tribes_jax.methods.choose.workload import ChooseWorkload
from tribes_jax.methods.interface import EvalRequest, LanguageModelMethod, built_world
from tribes_jax.methods.memory import naming_memory_settings
from tribes_jax.methods.seats import count_episodes, evaluation_mesh, one_world_mesh
from tribes_jax.rl.choose.rollout import Decisions, Tick
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.runs.probes import describe_probes, describe_prompt, probe_facts
from tribes_models.base import Base
from tribes_models.shape import Shape
from tribes_models.tokenizer import Tokenizer

DECIMALS = 4  # of probabilities and rewards


class ChooseMethod(LanguageModelMethod):
    prepare = staticmethod(ChooseTraining)
    resolve = staticmethod(build.resolve)
    arena = staticmethod(ChooseArena)
    load_policy = staticmethod(ChoosePolicy)

    def world(self, config: Config) -> Any:
        return built_world(config.env.offline(), as_text=False)

    def evaluate(self, request: EvalRequest) -> dict[str, Any]:
        config, world = request.config, request.config.env.world()
        names, count = name_seats(world, request.seats), count_episodes(request, world)
        mesh = evaluation_mesh(config, request.overrides)
        opponent = build.scripted_opponent(config, world) if isinstance(request.seats, str) else None
        loader = PlayerLoader(config, request.overrides, world, mesh)
        players, records = loader.enter([*names, *filter(None, [opponent])])
        seats = {"seats": [records[name] for name in names]}
        if opponent:
            return (
                evaluate.Evaluator(world, players, mesh, count).evaluate(names, request.seed, opponent)
                | seats
            )
        measures = load(world.spec.measures)
        hooks: dict[str, Any] = {"on_tick": partial(measures.on_tick, world)} if measures else {}
        played = evaluate.Evaluator(world, players, mesh, count, **hooks).play(names, request.seed)
        result = summarise(world, played)
        if measures:
            measures.describe(world, played, result)
        return result | seats

    def scripted_scores(self, config: Config, episodes: int) -> dict[str, dict[str, Any]]:
        world = self.world(config)
        return evaluate.scripted_scores(world, episodes, build.scripted_opponent(config, world))

    def check_replay(self, request: EvalRequest, viewer: Viewer) -> None:
        viewer.check_size(world := self.world(request.config))
        name_seats(world, request.seats)

    def record_episode(self, request: EvalRequest, viewer: Viewer, number: int) -> tuple[dict[str, Any], Any]:
        config, world = request.config, self.world(request.config)
        names, mesh = name_seats(world, request.seats), one_world_mesh(config, request.overrides)
        loader = PlayerLoader(config, request.overrides, world, mesh)
        players, records = loader.enter(names)
        for name, player in players.items():
            if not isinstance(player, str):
                records[name]["prompt"] = prompt_text(player.agent.prompt, loader.base(name).tokenizer())
        teams = [
            {"name": team, "individual_weight": weight} | records[name]
            for team, weight, name in zip(world.teams, world.individual_weights, names, strict=True)
        ]
        for team, name in enumerate(names):
            if not isinstance(players[name], str):
                teams[team] |= loader.objective(name, team)
        seated = [players[name] for name in names]
        played = record_episode(world, viewer.snapshot, seated, mesh, request.seed, number)
        return {"teams": teams} | played, None

    def benchmark(self, config: Config, world_only: bool, repeats: int) -> dict[str, Any]:
        mesh = make_mesh(config.mesh)
        build.check_rollout(config, mesh)
        config, base = (config, None) if world_only else build.resolve_base(checked_loss(self.trial(config)))
        point = timing.time_world(config.env.world(), config.rollout.worlds, mesh, repeats)
        if base is None:
            return point
        on_cpu = mesh.local_devices[0].platform == "cpu"
        peak = timing.matmul_peak(config.model.dtype) * (1 if on_cpu else mesh.size)
        with naming_memory_settings("loading", config):
            trainer = build.build_trainer(config, base, mesh)
        with naming_memory_settings("training", config, trainer):
            return point | timing.time_updates(trainer, config.seed, repeats, peak)

    def check(self, config: Config) -> None:
        build.check_rollout(config, make_mesh(config.mesh))
        checked_loss(config)

    def workload(self, config: Config, base: Base, shape: Shape, platform: str) -> ChooseWorkload:
        workload = ChooseWorkload(config, shape, platform, build.build_agent(config, base))
        build.check_rollout(config, workload.mesh)
        return workload

    def export_records(self, config: Config, base: Base) -> tuple[dict[str, Any], Callable[..., Any]]:
        world, agent = self.world(config), build.build_agent(config, base)
        return describe_prompt(world, agent), partial(describe_probes, world, agent)

    def checks(self) -> dict[str, Callable[[Config, Base], str]]:
        return {
            "tokenizer": self._check_phrases,
            "markers": lambda config, base: tokenizer_checks.check_markers(base),
            "chat template": lambda config, base: tokenizer_checks.check_chat_template(base),
        }

    def sample_tokens(self, config: Config, base: Base) -> list[int]:
        prompt = build.build_agent(config, base).prompt
        return [*prompt.prefix, *(token for slot in prompt.rows.slots for token in slot[-1])]

    def _check_phrases(self, config: Config, base: Base) -> str:
        states, wording = probe_facts(self.world(config)), build.build_agent(config, base).prompt.wording
        return tokenizer_checks.check_phrases(base, wording, list(np.concatenate(states)))


def record_episode(
    world: World,
    snapshot: Callable[[Any, Any], Any],
    seats: Sequence[Player],
    mesh: Mesh,
    seed: int,
    number: int,
) -> dict[str, Any]:
    """The `phrases`, `questions`, `scores` and `frames` of a record."""

    def keep(tick: Tick) -> tuple[None, Tick]:
        return None, tick._replace(decisions=Decisions(tick.decisions.actions, world.facts(tick.obs)))

    wording, players = world.wording(), {str(team): player for team, player in enumerate(seats)}
    played = evaluate.Evaluator(world, players, mesh, 1, first=number, on_tick=keep).play(list(players), seed)
    length = played.series.playing.sum()
    ticks = jax.tree.map(lambda leaf: leaf[0, :length], played.series)
    (answers, facts, _), alive, frames = ticks.decisions, ticks.obs.alive, []
    probabilities = _probabilities(world, seats, alive, facts)

    def decision(at: tuple[int, int]) -> dict[str, Any]:
        found = {
            "facts": facts[at].tolist(),
            "answers": answers[at].tolist(),
            "reward": _rounded(ticks.timestep.reward[at]),
        }
        if at in probabilities:
            rows = zip(probabilities[at], wording.questions, strict=True)
            found["probabilities"] = [_rounded(row[: question.size]) for row, question in rows]
        return found

    def drawn(states: Any, observations: Any, tick: int) -> Any:
        return snapshot(*jax.tree.map(lambda leaf: leaf[tick], (states, observations)))

    for tick, living in enumerate(alive):
        decisions = [decision((tick, unit)) if decides else None for unit, decides in enumerate(living)]
        frames.append({"world": drawn(ticks.before, ticks.obs, tick), "decisions": decisions})
    frames.append({"world": drawn(ticks.after, ticks.timestep.obs, -1), "decisions": [None] * alive.shape[1]})
    return {
        "scores": {name: score[0].tolist() for name, score in played.scores.items()},
        "phrases": wording.phrases,
        "questions": [question._asdict() for question in wording.questions],
        "frames": frames,
    }


def _probabilities(
    world: World, seats: Sequence[Player], alive: np.ndarray, facts: np.ndarray
) -> dict[tuple[int, int], np.ndarray]:
    """[questions, most options] by (tick, unit). A rollout keeps only those of the options taken."""
    found: dict[tuple[int, int], np.ndarray] = {}
    team_of = np.arange(alive.shape[1]) // world.team_size
    places = [np.argwhere(alive & (team_of == team)) for team in range(len(seats))]
    for player in {id(own): own for own in seats if not isinstance(own, str)}.values():
        score = jax.jit(lambda weights, *own, player=player: _score(player.with_weights(weights), *own))
        for team, own in enumerate(places):
            if seats[team] is player and len(own):
                padded = np.resize(own, (max(map(len, places)), 2))  # so that one shape is compiled
                rows = np.exp(score(player.weights, team, facts[tuple(padded.T)]))
                found |= {(tick, unit): row for (tick, unit), row in zip(own.tolist(), rows, strict=False)}
    return found


def _score(player: ModelPlayer, team: jax.Array, facts: jax.Array) -> jax.Array:
    return player.log_probabilities(player.prefixes(), team, facts)


def prompt_text(prompt: Prompt, tokenizer: Tokenizer) -> dict[str, Any]:
    """The text around a unit's state: what comes `before` it, and `after` it in each row that it gets.

    `phrases` are those of the state itself, as this seat reads them.
    """

    def text(*parts: Sequence[int]) -> str:
        return tokenizer.decode([token for part in parts for token in part])

    prefix = prompt.prefix or prompt.rows.slots[0][0]
    before = text(prefix)
    # Decoded on its own, a tail would lose its leading space under some tokenizers.
    after = [text(prefix, tail)[len(before) :] for tail in prompt.rows.slots[-1]]
    return {"before": before, "phrases": list(map(list, prompt.wording.phrases)), "after": after}


def _rounded(values: np.ndarray) -> Any:
    return np.round(values.astype(float), DECIMALS).tolist()


METHOD = ChooseMethod()
