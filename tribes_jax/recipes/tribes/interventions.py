"""Ablations of speech and memory in Tribes, with a record of what is said."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tribes_jax.analysis.evaluate import Evaluator, Player, by_team
from tribes_jax.envs.tribes.observe import Observation
from tribes_jax.envs.tribes.state import BLUE, NO_MEAL, RED, Act, int_holding
from tribes_jax.envs.tribes.text import ACTS
from tribes_jax.envs.tribes.world import Tribes
from tribes_jax.rl.choose.rollout import Decisions, Policy, Tick
from tribes_jax.rl.keys import fold_each

LISTENERS = 16  # observations sampled in each episode for each faction, to be scored with other messages


class Intervention(NamedTuple):
    """The flags are traced, so one compiled program serves all interventions."""

    mute: bool = False
    scramble: bool = False
    mute_strangers: bool = False
    wipe_note: bool = False
    wipe_meal: bool = False


INTERVENTIONS = {
    "intact": Intervention(),
    "muted": Intervention(mute=True),
    "scrambled": Intervention(scramble=True),
    "strangers_muted": Intervention(mute_strangers=True),
    "note_wiped": Intervention(wipe_note=True),
    "meal_wiped": Intervention(wipe_meal=True),
    "memory_wiped": Intervention(wipe_note=True, wipe_meal=True),
}
# What may be true of a speaker, in the order of `_circumstances`.
CIRCUMSTANCES = (
    *("red is safe", "blue is safe", "last meal favours red", "last meal favours blue"),
    *("just ate", "just ate, favours red", "just ate, favours blue"),
    *("low energy", "high energy", "red here", "blue here", "stag in sight", "ally here", "stranger here"),
    *(f"act: {act}" for act in ACTS),
)


def evaluator(world: Tribes, players: Mapping[str, Player], mesh: Mesh, episodes: int) -> Evaluator:
    """Its `play` takes an `Intervention` as the condition."""
    on_tick, changed = partial(_record_speech, world), partial(intervene, world)
    return Evaluator(world, players, mesh, episodes, on_tick=on_tick, intervene=changed)


def intervene(world: Tribes, policy: Policy, intervention: Intervention) -> Policy:
    def noise(key: jax.Array) -> jax.Array:
        bits = jax.random.bits(jax.random.fold_in(key, 1), (world.settings.all_units,), jnp.uint32)
        return (1 + bits % world.settings.symbols).astype(jnp.uint8)

    def changed(keys: jax.Array, obs: Observation) -> Decisions:
        forget = intervention.wipe_meal
        obs = obs._replace(
            heard_strangers=jnp.where(intervention.mute_strangers, 0, obs.heard_strangers),
            meal_colour=jnp.where(forget, NO_MEAL, obs.meal_colour),
            meal_fed=jnp.where(forget, False, obs.meal_fed),
            meal_age=jnp.where(forget, 0, obs.meal_age),
        )
        act, say, remember = jnp.unstack(policy(keys, obs).actions, axis=-1)
        say = jnp.where(intervention.scramble & (say > 0), jax.vmap(noise)(keys), say)
        say, remember = jnp.where(intervention.mute, 0, say), jnp.where(intervention.wipe_note, 0, remember)
        return Decisions(jnp.stack([act, say, remember], axis=-1))

    return changed


def _record_speech(world: Tribes, tick: Tick) -> tuple[Any, Any]:
    """A message is 0 for none, or a symbol's number."""
    obs, teams = tick.obs, partial(by_team, world)
    # Each listener is a uniform tick and unit, so those found alive are uniform over the faction's decisions.
    # Ticks count from 1, which leaves the policy's key of tick 0 unused.
    count, size, key = len(world.teams), world.team_size, fold_each(tick.keys.policy[None], 0)[0]
    bits = jax.random.bits(key, (2, count, LISTENERS), jnp.uint32)
    ticks = 1 + (bits[0] % world.ticks).astype(jnp.int32)
    units = (bits[1] % size).astype(jnp.int32) + size * np.arange(count)[:, None]

    def one_hot(message: jax.Array) -> jax.Array:
        return (message[:, None] == jnp.arange(world.settings.symbols + 1)) & obs.alive[:, None]

    def most_heard(heard: jax.Array) -> jax.Array:
        return one_hot(jnp.where(heard.any(axis=1), 1 + heard.argmax(axis=1), 0))

    def sampled(leaf: jax.Array) -> jax.Array:
        now = (ticks == tick.number).reshape(*ticks.shape, *[1] * (leaf.ndim - 1))
        return now * leaf[units]

    said, from_kin = one_hot(tick.action[:, 1]), most_heard(obs.heard_kin)
    speakers, circumstances = (
        rows.reshape(count, size, -1).astype(jnp.float32) for rows in (said, _circumstances(world, tick))
    )
    added = {
        "heard": jnp.stack([teams(from_kin), teams(most_heard(obs.heard_strangers))], axis=1),
        "circumstances": jnp.einsum("tum,tuc->tmc", speakers, circumstances),
        "listeners": jax.tree.map(sampled, obs),  # each is added once, so its total is itself
    }
    messages = {"said": said, "heard": from_kin, "note": one_hot(obs.note)}
    kept = {name: teams(rows).astype(int_holding(world.team_size)) for name, rows in messages.items()}
    return added, kept | {"toxic": tick.before.toxic}


def _circumstances(world: Tribes, tick: Tick) -> jax.Array:
    """[units, circumstances] bool."""
    obs, settings = tick.obs, world.settings
    has_eaten, favoured = obs.meal_colour != NO_MEAL, obs.meal_colour ^ ~obs.meal_fed
    just_ate = has_eaten & (obs.meal_age == 0)
    columns = [
        *(jnp.broadcast_to(tick.before.toxic != colour, obs.alive.shape) for colour in (RED, BLUE)),
        *(has_eaten & (favoured == colour) for colour in (RED, BLUE)),
        just_ate,
        *(just_ate & (favoured == colour) for colour in (RED, BLUE)),
        obs.energy < settings.max_energy // 4,
        obs.energy > max(settings.max_energy - settings.berry_gain, 0),
        obs.red[:, 0] > 0,
        obs.blue[:, 0] > 0,
        obs.stag.any(axis=1),
        obs.kin[:, 0] > 0,
        obs.strangers[:, 0] > 0,
    ]
    return jnp.column_stack([*columns, tick.action[:, :1] == jnp.arange(len(Act))])
