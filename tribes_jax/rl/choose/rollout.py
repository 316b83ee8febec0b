"""Collecting trajectories on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.choose.agent import ChooseAgent, chosen_log_probabilities
from tribes_jax.envs.protocol import TimeStep, World
from tribes_jax.rl.choose.microbatches import (
    Microbatch,
    Microbatching,
    Queue,
    for_each_team,
    in_groups,
    microbatching,
)
from tribes_jax.rl.keys import EpisodeKeys, fold_each
from tribes_models.decoder import LanguageModel


class Decisions(NamedTuple):
    """Leaves lead with [worlds, units]. Facts are kept, not tokens: they take a tenth of the memory."""

    actions: jax.Array  # [..., questions] uint8
    facts: jax.Array | None = None  # [..., facts] uint8 or uint16
    log_probabilities: jax.Array | None = None  # [..., questions] of the actions


class Rollout(NamedTuple):
    """Leaves lead with [ticks, worlds, units]."""

    alive: jax.Array  # the unit made this decision
    decisions: Decisions
    rewards: jax.Array
    privileged_state: jax.Array | None = None  # [..., columns] uint8, for a critic


def by_action(rollout: Rollout, ticks: int) -> Rollout:
    """The first of each action's `ticks`, with the rewards of all of them."""
    if ticks == 1:
        return rollout
    rewards = rollout.rewards.reshape(-1, ticks, *rollout.rewards.shape[1:]).sum(axis=1)
    return jax.tree.map(lambda leaf: leaf[::ticks], rollout)._replace(rewards=rewards)


Policy = Callable[[jax.Array, Any], Decisions]  # ([worlds] keys, observations) -> decisions


class Tick(NamedTuple):
    """One step. Leaves lead with [worlds]."""

    number: jax.Array  # from 1
    keys: EpisodeKeys  # the episode's
    playing: jax.Array  # it was not over before this step
    before: Any  # the state
    obs: Any
    decisions: Decisions
    after: Any
    timestep: TimeStep

    @property
    def action(self) -> jax.Array:
        return self.decisions.actions.astype(jnp.int32)

    @property
    def step_key(self) -> jax.Array:
        """Of one world: the key that `step` got."""
        return fold_each(self.keys.world[None], self.number)[0]


class Episodes(NamedTuple):
    start: Any  # [worlds] states
    scores: dict[str, jax.Array]  # [worlds, teams]
    totals: Any  # [worlds, ...] float32
    series: Any  # [ticks, worlds, ...]


def run_episodes(
    world: World,
    policy: Policy,
    keys: EpisodeKeys,
    record: Callable[[Tick], tuple[Any, Any]],
    tasks: jax.Array | None = None,
    noise: float = 0,
) -> Episodes:
    """The episode loop. `record(tick)` returns what to add to the totals, and what to keep in the series.

    `tasks` [worlds] numbers fixed held-out tasks. The player `random` makes the share `noise` of the moves,
    and `record` still sees the policy's own.
    """
    worlds = len(keys.world)

    def disturb(key: jax.Array, obs: Any, actions: jax.Array) -> jax.Array:
        coin_key, move_key = jax.random.split(key)
        at_random = jax.random.uniform(coin_key, (len(actions), 1)) < noise
        return jnp.where(at_random, world.players["random"](move_key, obs), actions)

    def seen(number: Any, state: Any, now: TimeStep, decisions: Decisions, after: Any) -> tuple[Any, Any]:
        playing = ~(now.terminated | now.truncated)
        return record(Tick(jnp.full(worlds, number), keys, playing, state, now.obs, decisions, *after))

    def tick(carry: Any, number: jax.Array) -> tuple[Any, Any]:
        (state, now), totals = carry
        decisions = policy(fold_each(keys.policy, number), now.obs)
        with jax.named_scope("world"):
            actions = decisions.actions.astype(jnp.int32)
            if noise:
                actions = jax.vmap(disturb)(fold_each(keys.policy, -number), now.obs, actions)
            after = jax.vmap(world.step)(fold_each(keys.world, number), state, actions)
        added, kept = seen(number, state, now, decisions, after)
        return (after, jax.tree.map(jnp.add, totals, added)), (jax.vmap(world.scores)(after[1]), kept)

    start = (
        jax.vmap(world.reset)(fold_each(keys.world, 0))
        if tasks is None
        else jax.vmap(world.reset_task)(tasks)
    )
    blank = Decisions(jnp.zeros((*start[1].reward.shape, len(world.wording().questions)), jnp.uint8))
    added = jax.eval_shape(seen, 0, *start, blank, start)[0]
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.float32), added)
    (_, totals), (scores, series) = jax.lax.scan(tick, (start, zeros), jnp.arange(1, world.ticks + 1))
    return Episodes(start[0], {name: score.sum(axis=0) for name, score in scores.items()}, totals, series)


def play(
    world: World, policy: Policy, keys: EpisodeKeys, with_privileged_state: bool = False, noise: float = 0
) -> tuple[Rollout, dict[str, jax.Array]]:
    """One trajectory in each world, and its scores, [worlds, teams]."""

    def record(tick: Tick) -> tuple[None, Rollout]:
        privileged = jax.vmap(world.privileged_state().read)(tick.before) if with_privileged_state else None
        return None, Rollout(tick.obs.alive, tick.decisions, tick.timestep.reward, privileged)

    episodes = run_episodes(world, policy, keys, record, noise=noise)
    return episodes.series, episodes.scores


def model_policy(
    world: World,
    agent: ChooseAgent,
    model: LanguageModel,
    banks: Bank,
    max_in_flight: int | None = None,
    shared_noise: np.ndarray | None = None,
) -> Policy:
    """Each team's living units answer through that team's bank.

    `shared_noise` [questions] is the chance that in one tick all units of a world draw the same noise.
    """
    team_count, questions = len(world.teams), len(agent.prompt.option_counts)
    sample = agent.sample if shared_noise is None else agent.sample_by_noise
    batching = partial(acting_microbatches, world, agent, model, max_in_flight)
    banks = in_groups(banks, batching(1).teams_at_once)
    with jax.named_scope("prefix"):
        prefixes = jax.lax.map(partial(for_each_team, partial(agent.prefix, model)), banks)

    def policy(keys: jax.Array, obs: Any) -> Decisions:
        worlds, units = obs.alive.shape
        facts, microbatches = jax.vmap(world.facts)(obs), batching(worlds)
        if shared_noise is None:
            noise = jax.vmap(lambda key: jax.random.uniform(key, (units, questions)))(keys)
        else:
            shape = (units, questions, max(agent.prompt.option_counts))
            noise = jax.vmap(lambda key: partly_shared_gumbels(key, shape, shared_noise))(keys)
        flat_facts, noise = facts.reshape(worlds * units, -1), noise.reshape(-1, *noise.shape[2:])
        order, starts, counts = acting_queues(microbatches, obs.alive, facts, team_count)

        def answer_group(answers: Any, group: Any) -> tuple[Any, None]:
            banks, prefixes, start, count = group

            def answer(answers: Any, own: Microbatch) -> Any:
                log_probabilities = own.log_probabilities(model, banks, prefixes)
                actions = sample(log_probabilities, noise[own.decisions])
                new = (actions.astype(jnp.uint8), chosen_log_probabilities(log_probabilities, actions))
                rows = jnp.where(own.real, own.decisions, worlds * units)
                return jax.tree.map(lambda all_, some: all_.at[rows].set(some, mode="drop"), answers, new)

            queue = Queue(order, start, count, flat_facts, world.team_size)
            with jax.named_scope("microbatches"):
                return microbatches.fold(answer, answers, queue), None

        blank = (jnp.zeros((worlds * units, questions), jnp.uint8), jnp.zeros((worlds * units, questions)))
        (actions, log_probabilities), _ = jax.lax.scan(answer_group, blank, (banks, prefixes, starts, counts))
        by_unit = (worlds, units, questions)
        return Decisions(actions.reshape(by_unit), facts, log_probabilities.reshape(by_unit))

    return policy


def in_seats(world: World, policy: Policy, teams: jax.Array) -> Policy:
    """A model skips dead units, so those outside `teams`, [teams] or [worlds, teams], are marked dead."""
    own = jnp.repeat(teams, world.team_size, axis=-1)
    return lambda keys, obs: policy(keys, obs._replace(alive=obs.alive & own))


def with_opponents(world: World, learner: Policy, opponent: Policy, frozen: jax.Array) -> Policy:
    """The `opponent` plays the `frozen` [worlds, teams]."""
    learner, opponent = in_seats(world, learner, ~frozen), in_seats(world, opponent, frozen)
    theirs = jnp.repeat(frozen, world.team_size, axis=1)[..., None]

    def policy(keys: jax.Array, obs: Any) -> Decisions:
        own = learner(keys, obs)
        return own._replace(actions=jnp.where(theirs, opponent(keys, obs).actions, own.actions))

    return policy


def acting_microbatches(
    world: World, agent: ChooseAgent, model: LanguageModel, max_in_flight: int | None, worlds: int
) -> Microbatching:
    """`worlds` counts those of one device."""
    most = worlds * world.team_size
    return microbatching(agent, model, max_in_flight, most, len(world.teams), learning=False)


def acting_queues(
    microbatches: Microbatching, deciding: jax.Array, facts: jax.Array, teams: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One tick's decisions [worlds, units] in order, and the start and count of each group of teams."""
    units = deciding.shape[1]
    buckets = jnp.where(deciding, jnp.arange(units) // (units // teams), teams)
    counts = deciding.sum(axis=0).reshape(teams // microbatches.teams_at_once, -1).sum(axis=1)
    return microbatches.order(buckets[None], facts[None]), jnp.cumsum(counts) - counts, counts


def partly_shared_gumbels(key: jax.Array, shape: tuple[int, int, int], chance: Any) -> jax.Array:
    """[units, questions, options]. Each unit alone still samples its policy exactly.

    A joint action, such as a hunt, is then explored as often as one unit's part in it. This biases the
    gradient: a unit is also credited with the effect of the others' correlated choices.
    """
    noise_key, coin_key = jax.random.split(key)
    gumbels = jax.random.gumbel(noise_key, shape)
    return jnp.where((jax.random.uniform(coin_key, shape[1:2]) < chance)[:, None], gumbels[:1], gumbels)


def scripted_policy(world: World, name: str) -> Policy:
    return lambda keys, obs: Decisions(jax.vmap(world.players[name])(keys, obs).astype(jnp.uint8))


def teacher_policy(world: World, name: str) -> Policy:
    """A scripted player that also records facts, for imitation."""

    def policy(keys: jax.Array, obs: Any) -> Decisions:
        actions = scripted_policy(world, name)(keys, obs).actions
        return Decisions(actions, jax.vmap(world.facts)(obs), jnp.zeros(actions.shape))

    return policy
