"""Conformance checks for a world, like Gymnasium's `check_env`."""

import itertools
import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.envs.protocol import World, fault_in
from tribes_jax.envs.spec import load
from tribes_jax.envs.text_protocol import Reply, TextWorld

EPISODES = 8
ODD_REPLIES = ("", " \n", "???", "0", "-1", "{", "é☃\0", "word " * 400)
_MOST_TURNS = 100_000


class BrokenContract(AssertionError):
    """The message says which requirement a world fails."""


def check_choose_world(world: World) -> None:
    """It compiles under jit, vmap and scan, and random play keeps within its wording and its ticks."""
    _check_types(world)
    keys = jax.random.split(jax.random.key(0), EPISODES)
    tick_keys = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, 1), world.ticks + 2))(keys)
    traces: list[None] = []

    def tick(carry: Any, key: jax.Array) -> Any:
        traces.append(None)
        action = world.random_action(jax.random.fold_in(key, 1), carry[0])
        after = world.step(key, carry[0], action)
        proposed = {name: player(key, carry[1].obs) for name, player in world.players.items()}
        return after, (_raw(after), carry[1].obs.alive, world.facts(carry[1].obs), proposed | {"": action})

    def episode(key: jax.Array, tick_keys: jax.Array) -> Any:
        return jax.lax.scan(tick, world.reset(key), tick_keys)[1]

    # [episodes, ticks + 2], and so past the end
    (states, timesteps), alive, facts, actions = jax.device_get(jax.jit(jax.vmap(episode))(keys, tick_keys))
    _check_wording(world, facts[alive], {name: action[alive] for name, action in actions.items()})
    _require(alive.any(), "no unit ever decides")
    scores = jax.jit(jax.vmap(jax.vmap(world.scores)))(timesteps)
    for name, values in {"reward": timesteps.reward, **scores}.items():
        _require(np.isfinite(values).all(), f"its {name} is not finite")
    _check_endings(world, states, timesteps)
    if fault := fault_in(world, scores):
        raise BrokenContract(fault)

    one_tick, carry = jax.jit(lambda carry, key: tick(carry, key)[0]), jax.jit(world.reset)(keys[1])
    load(world.spec.viewer)().snapshot(*jax.device_get((carry[0], carry[1].obs)))
    traces.clear()
    for number, key in enumerate(tick_keys[1]):
        carry = one_tick(carry, key)
        pairs = zip(jax.tree.leaves(_raw(carry)), jax.tree.leaves((states, timesteps)), strict=True)
        _require(
            all(np.allclose(alone, batch[1, number], atol=1e-5, equal_nan=True) for alone, batch in pairs),
            "the same keys give another episode alone than in a batch. Take all randomness from the key",
        )
    _require(len(traces) == 1, "each step recompiles")


def check_text_world(world: TextWorld) -> None:
    """Tasks repeat exactly, alone or in a batch; episodes end whatever is written; scores are finite."""
    count = min(EPISODES, world.benchmark_tasks or EPISODES)
    tasks = [world.held_out_task(0, number) for number in range(count)]
    training = [world.training_task(0, number) for number in range(count)]
    _require(training == [world.training_task(0, n) for n in range(count)], "a training task does not repeat")
    json.dumps([dict(task.data) for task in (*tasks, *training)])
    outcomes = []
    scripted = [(name, 0) for name in world.players]
    for player, first in [*scripted, *((None, n) for n in range(len(ODD_REPLIES)))]:
        together = _play_text(world, tasks, player, first)
        _require(
            first or together == [_play_text(world, [task], player, first)[0] for task in tasks],
            "the same task and replies give another episode. Take all randomness from `rng`, and keep all "
            "that changes in the state",
        )
        outcomes += [outcome for _, own in together for outcome in own]
    names = outcomes[0].metrics.keys()
    for outcome in outcomes:
        values = (*outcome.rewards.values(), *outcome.metrics.values())
        _require(all(map(math.isfinite, values)), f"a reward or score is not finite: {outcome}")
        _require(outcome.metrics.keys() == names, "episodes differ in their scores' names")
        _require(set(world.scores) <= {"reward", *outcome.metrics}, "an episode lacks one of the scores")


def _play_text(world: TextWorld, tasks: list, player: str | None, first: int) -> list[tuple[list, Any]]:
    """Each episode's requests and outcomes. With no `player`, replies are `ODD_REPLIES` from `first` on."""
    episodes = world.start(tasks)
    requests: dict[int, list] = {id(episode): [] for episode in episodes}
    for odd in itertools.islice(itertools.cycle(ODD_REPLIES), first, _MOST_TURNS):
        running = [episode for episode in episodes if episode.requests]
        if not running:
            speakers = range(len(world.speakers))
            return [(requests[id(own)], [own.outcome(n) for n in speakers]) for own in episodes]
        replies = []
        for episode in running:
            requests[id(episode)] += episode.requests
            due = [request.speaker for request in episode.requests]
            replies.append([Reply(n, episode.scripted_reply(player, n) if player else odd) for n in due])
        world.advance(running, replies)
    raise BrokenContract(f"An episode is not over after {_MOST_TURNS:,} turns.")


def _check_types(world: World) -> None:
    def types(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)

    key, units, wording = jax.random.key(0), len(world.teams) * world.team_size, world.wording()
    state, timestep = jax.eval_shape(world.reset, key)
    action = jax.eval_shape(world.random_action, key, state)
    stepped = jax.eval_shape(world.step, key, state, action)
    _require(types(stepped) == types((state, timestep)), "reset and step give different shapes or dtypes")
    _require({leaf.shape[0] for leaf in jax.tree.leaves(timestep.obs)} == {units}, "obs is not by unit")
    facts = jax.eval_shape(world.facts, timestep.obs)
    fact_type = jnp.uint16 if facts.dtype == jnp.uint16 else jnp.uint8
    _require(max(map(len, wording.phrases)) <= 256**facts.dtype.itemsize, "facts() is too narrow")
    answers = [action, *(jax.eval_shape(player, key, timestep.obs) for player in world.players.values())]
    expected = {
        "obs.alive": ([timestep.obs.alive], (units,), bool),
        "the reward": ([timestep.reward], (units,), jnp.float32),
        "an ending": ([timestep.terminated, timestep.truncated], (), bool),
        "facts()": ([facts], (units, len(wording.phrases)), fact_type),
        "an action": (answers, (units, len(wording.questions)), jnp.int32),
        "a score": (jax.eval_shape(world.scores, timestep).values(), (len(world.teams),), jnp.float32),
    }
    for what, (arrays, shape, dtype) in expected.items():
        for array in arrays:
            wanted = f"{np.dtype(dtype)}{shape}"
            _require(types(array) == (shape, dtype, False), f"{what} is {array}, not {wanted}")


def _check_wording(world: World, facts: np.ndarray, actions: dict[str, np.ndarray]) -> None:
    """Facts and answers must be in range. JAX would silently clamp an index that is not."""
    wording = world.wording()
    for number, phrases in enumerate(wording.phrases):
        _require(
            (facts[:, number] < len(phrases)).all(),
            f"fact {number} has {len(phrases)} phrases, but takes a value outside 0 to {len(phrases) - 1}",
        )
    questions = enumerate(wording.questions)
    for (name, action), (column, question) in itertools.product(actions.items(), questions):
        answers, who = action[:, column], f"the player {name or 'random'}"
        _require(((answers >= 0) & (answers < question.size)).all(), f"{who} answers out of range")
        if question.menu:
            on_offer = facts[:, np.array(question.menu)] != 0
            _require(on_offer.any(axis=1).all(), "a unit decides with nothing on its menu")
            _require(on_offer[np.arange(len(answers)), answers].all(), f"{who} leaves the menu")


def _check_endings(world: World, states: Any, timesteps: Any) -> None:
    over = timesteps.terminated | timesteps.truncated
    _require(not (timesteps.terminated & timesteps.truncated).any(), "it is terminated and truncated at once")
    _require(over[:, world.ticks - 1 :].all(), f"an episode is not over after {world.ticks} ticks")
    for episode, end in enumerate(over.argmax(axis=1)):
        _require(not timesteps.reward[episode, end + 1 :].any(), "a finished world keeps giving rewards")
        lasting = jax.tree.leaves((states, timesteps.terminated, timesteps.truncated, timesteps.obs.alive))
        # The last tick's observation may also tell what that tick scored.
        after = [leaf[episode, end:] for leaf in lasting]
        after += [leaf[episode, end + 1 :] for leaf in jax.tree.leaves(timesteps.obs)]
        _require(all((leaf == leaf[0]).all() for leaf in after), "a finished world keeps changing")


def _raw(tree: Any) -> Any:
    """NumPy cannot hold the keys that a state may keep."""
    return jax.tree.map(
        lambda leaf: jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf,
        tree,
    )


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise BrokenContract(f"The world breaks its contract: {otherwise}.")
