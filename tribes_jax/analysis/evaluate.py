"""Playing held-out episodes, with any mix of models and scripted players in the seats."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.choose.agent import ChooseAgent
from tribes_jax.analysis.scores import Played, summarise
from tribes_jax.envs.protocol import World, without_faults
from tribes_jax.rl.choose.microbatches import default_microbatch
from tribes_jax.rl.choose.rollout import (
    Decisions,
    Policy,
    Tick,
    in_seats,
    model_policy,
    run_episodes,
    scripted_policy,
)
from tribes_jax.rl.keys import EpisodeKeys, held_out_keys
from tribes_jax.rl.mesh import BY_WORLD, DATA_AXIS, WHOLE, make_mesh, replicated
from tribes_jax.rl.settings import MeshSettings
from tribes_models.decoder import LanguageModel
from tribes_models.kernels.choice import compiler_options
from tribes_models.loops import shard_over_data
from tribes_models.progress import progress, track

UNITS_AT_ONCE = 16_384  # on one device; more episodes than that are played in chunks


class ModelPlayer(NamedTuple):
    agent: ChooseAgent
    model: LanguageModel
    banks: Bank  # leaves lead with [teams]
    max_in_flight: int | None = None

    @property
    def weights(self) -> tuple[LanguageModel, Bank]:
        """A compiled program takes these as arguments, and puts them back with `with_weights`."""
        return self.model, self.banks

    def with_weights(self, weights: tuple[LanguageModel, Bank]) -> "ModelPlayer":
        return self._replace(model=weights[0], banks=weights[1])

    def policy(self, world: World) -> Policy:
        return model_policy(world, self.agent, self.model, self.banks, self.max_in_flight)

    def prefixes(self) -> Any:
        """Each team's shared prefix."""
        return jax.lax.map(partial(self.agent.prefix, self.model), self.banks)

    def log_probabilities(self, prefixes: Any, team: Any, facts: jax.Array) -> jax.Array:
        """[decisions, facts] -> [decisions, questions, most options], under one team's bank."""
        bank, prefix = jax.tree.map(lambda leaf: leaf[team], (self.banks, prefixes))
        most = self.max_in_flight or default_microbatch(
            self.model, self.agent.tokens_per_decision, learning=False
        )
        count = -(-len(facts) // most)
        microbatches = jnp.resize(facts, (count, -(-len(facts) // count), facts.shape[-1]))  # pads by repeats
        found = jax.lax.map(partial(self.agent.log_probabilities, self.model, bank, prefix), microbatches)
        return found.reshape(-1, *found.shape[2:])[: len(facts)]


Player = str | ModelPlayer  # a str is a scripted player's name


class HeldOut:
    """`function(shared, keys, own)` on held-out worlds, a chunk at a time. It is compiled once.

    `shared` is the same for all worlds. The leaves of `keys`, `own` and the result lead with [worlds].
    """

    def __init__(self, world: World, function: Callable, mesh: Mesh, episodes: int, first: int = 0) -> None:
        self.function, self.mesh, self.episodes, self.first = function, mesh, episodes, first
        devices = mesh.shape[DATA_AXIS]
        most = devices * max(1, UNITS_AT_ONCE // (len(world.teams) * world.team_size))
        self._chunks = -(-episodes // most)
        self._chunk = -(-episodes // (self._chunks * devices)) * devices
        self._program: Any = None

    def compile(self, shared: Any, own: Any = None) -> None:
        if self._program is None:
            options = compiler_options(self.mesh, shared)
            program = jax.jit(self._play_chunk, out_shardings=replicated(self.mesh), compiler_options=options)
            self._program = program.lower(*self._arguments(shared, 0, own, 0)).compile()

    def run(self, shared: Any, seed: int, own: Any = None) -> Any:
        with progress("Compiling"):
            self.compile(shared, own)
        chunks = []
        with progress("Playing", self.episodes, "episodes") as task:
            for n in range(self._chunks):
                task.done = n * self._chunk
                chunks.append(jax.device_get(self._program(*self._arguments(shared, seed, own, n))))
        # A single chunk may hold a state's PRNG keys, which NumPy cannot join.
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks) if chunks[1:] else chunks[0]
        return jax.tree.map(lambda leaf: leaf[: self.episodes], joined)

    def _arguments(self, shared: Any, seed: int, own: Any, chunk: int) -> tuple:
        numbers = chunk * self._chunk + np.arange(self._chunk)
        own = jax.tree.map(lambda leaf: leaf.take(numbers, axis=0, mode="clip"), own)
        return shared, np.uint32(seed), np.int32(self.first + numbers[0]), own

    def _play_chunk(self, shared: Any, seed: jax.Array, first: jax.Array, own: Any) -> Any:
        keys = held_out_keys(seed, first + jnp.arange(self._chunk))
        specs = (WHOLE, BY_WORLD, BY_WORLD)
        return shard_over_data(self.function, self.mesh, specs, BY_WORLD)(shared, keys, own)


class Evaluator:
    """One compiled program for every seating of `players`. Models that differ only in banks share their code.

    `on_tick(tick)` sees one world, and returns what to add to its totals and what to append to its series.
    `intervene(policy, condition)` wraps the joint policy, as for an ablation.
    """

    def __init__(
        self,
        world: World,
        players: Mapping[str, Player],
        mesh: Mesh,
        episodes: int,
        *,
        first: int = 0,
        on_tick: Callable[[Tick], tuple[Any, Any]] = lambda tick: (None, None),
        intervene: Callable[[Policy, Any], Policy] = lambda policy, condition: policy,
    ) -> None:
        self.world, self.players, self.mesh = world, players, mesh
        self._on_tick, self._intervene = on_tick, intervene
        self._programs = {_program(player): player for player in players.values()}  # one player for each
        self._held_out = HeldOut(world, self._play_own, mesh, episodes, first)
        count = world.benchmark_tasks
        self._tasks = np.arange(first, first + episodes, dtype=np.int32) % count if count else None

    def compile(self, seats: Sequence[Player]) -> None:
        self._held_out.compile(self._seating(seats, None), self._tasks)

    def play(self, seats: Sequence[Player], seed: int = 0, condition: Any = None) -> Played:
        """Team n is played by `seats[n]`: a name in `players`, or one of them with other banks."""
        played: Played = self._held_out.run(self._seating(seats, condition), seed, self._tasks)
        return played._replace(scores=without_faults(self.world, played.scores))

    def play_alone(self, seats: Sequence[Player], opponent: Player, seed: int = 0) -> Played:
        """Each team's results come from episodes in which `opponent` has all the other seats."""
        teams = range(len(seats))
        each = [self.play([seats[n] if n == team else opponent for n in teams], seed) for team in teams]
        scores, measures, answers, messages = jax.tree.map(
            lambda *leaves: np.stack([leaf[:, team] for team, leaf in enumerate(leaves)], axis=1),
            *((own.scores, own.measures, own.answers, own.messages) for own in each),
        )
        return Played(scores, measures, answers, each[0].tasks, None, None, messages)

    def evaluate(self, seats: Sequence[Player], seed: int = 0, opponent: str | None = None) -> dict[str, Any]:
        """What an evaluation file holds. With an `opponent`, each team plays alone among it."""
        if opponent is None:
            return summarise(self.world, self.play(seats, seed)) | {"seed": seed}
        played = self.play_alone(seats, opponent, seed)
        return summarise(self.world, played) | {"seed": seed, "opponent": opponent}

    def _seating(self, seats: Sequence[Player], condition: Any) -> tuple:
        seated = [self.players[seat] if isinstance(seat, str) else seat for seat in seats]
        weights = [
            None if isinstance(player, str) else (player.model, self._banks(player, seated))
            for player in self._programs.values()
        ]
        programs = [list(self._programs).index(_program(player)) for player in seated]
        return weights, np.array(programs, np.int32), condition

    def _banks(self, player: ModelPlayer, seated: Sequence[Any]) -> Any:
        """Bank n of the player in seat n. Seats of other programs get a placeholder, which is never read."""
        own_seats = [own for own in seated if _program(own) == _program(player)]
        sources = [
            (own if _program(own) == _program(player) else [*own_seats, player][0]).banks for own in seated
        ]
        if all(banks is sources[0] for banks in sources):
            return sources[0]
        banks = jax.tree.map(
            lambda *leaves: np.stack([np.asarray(leaf)[team] for team, leaf in enumerate(leaves)]), *sources
        )
        return jax.device_put(banks, replicated(self.mesh))

    def _play_own(self, shared: Any, keys: EpisodeKeys, tasks: jax.Array | None) -> Played:
        (weights, seating, condition), world = shared, self.world
        seats = seating[:, None] == np.arange(len(weights))  # [teams, programs]
        policies = [
            scripted_policy(world, player)
            if isinstance(player, str)
            else in_seats(world, player.with_weights(own).policy(world), teams)
            for player, own, teams in zip(self._programs.values(), weights, seats.T, strict=True)
        ]
        seated = partial(_mixed, world, policies, seating) if policies[1:] else policies[0]
        policy = self._intervene(seated, condition)
        episodes = run_episodes(world, policy, keys, jax.vmap(self._record), tasks)
        series = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), episodes.series)
        measures, answers, messages, totals = episodes.totals
        tasks = jax.vmap(world.task_index)(episodes.start)
        return Played(episodes.scores, measures, answers, tasks, totals, series, messages)

    def _record(self, tick: Tick) -> tuple[Any, Any]:
        world, alive = self.world, tick.obs.alive
        measures = {
            name: by_team(world, jnp.where(tick.playing, added, jnp.zeros(alive.shape))) / world.team_size
            for name, added in world.measures(tick.before, tick.action, tick.after).items()
        }
        answers = [
            by_team(world, (tick.action[:, n, None] == jnp.arange(len(question.options))) & alive[:, None])
            for n, question in enumerate(world.wording().questions)
        ]
        privileged, messages = world.privileged_state(), {}
        if privileged.secrets:
            secret = privileged.read(tick.before)[0, 0] == jnp.arange(len(privileged.secrets))
            messages = {number: answers[number][..., None] * secret for number in privileged.spoken}
        added, kept = self._on_tick(tick)
        return (measures, answers, messages, added), kept


def _mixed(
    world: World, policies: Sequence[Policy], seating: jax.Array, keys: jax.Array, obs: Any
) -> Decisions:
    def take_turn(number: int, actions: jax.Array) -> jax.Array:
        own = jnp.repeat(seating, world.team_size) == number
        return jnp.where(own[:, None], policies[number](keys, obs).actions, actions)

    actions = jnp.zeros((*obs.alive.shape, len(world.wording().questions)), jnp.uint8)
    for number in range(len(policies)):
        is_seated = (seating == number).any()
        actions = jax.lax.cond(is_seated, partial(take_turn, number), lambda same: same, actions)
    return Decisions(actions)


def _program(player: Player) -> Any:
    """A key that is equal for players that can share compiled code."""
    if isinstance(player, str):
        return player
    leaves, structure = jax.tree.flatten(player.banks)
    return id(player.agent), id(player.model), player.max_in_flight, structure, *(own.shape for own in leaves)


def scripted_scores(world: World, episodes: int, opponent: str | None = None) -> dict[str, dict[str, Any]]:
    """Each scripted player in all the seats, on the worlds that a run is evaluated on."""
    mesh = make_mesh(MeshSettings(), jax.local_devices()[:1])
    evaluator = Evaluator(world, {name: name for name in world.players}, mesh, episodes)
    return {
        name: evaluator.evaluate([name] * len(world.teams), opponent=opponent)
        for name in track(world.players, "Scripted baselines", "players")
    }


def by_team(world: World, values: jax.Array) -> jax.Array:
    """[units, ...] -> [teams, ...] sums."""
    return values.reshape(len(world.teams), world.team_size, *values.shape[1:]).sum(axis=1)


def groups(world: World) -> dict[str, slice]:
    """Where all teams together, and then each team, lie on a [teams] axis."""
    return {"all": slice(None)} | {team: slice(n, n + 1) for n, team in enumerate(world.teams)}
