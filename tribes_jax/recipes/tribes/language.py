"""Emergent communication in Tribes: ablations, positive signalling and positive listening."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from scipy.special import ndtri

from tribes_jax.analysis import statistics
from tribes_jax.analysis.evaluate import HeldOut, Player, groups
from tribes_jax.analysis.influence import causal_influence, model_listener, scripted_listener
from tribes_jax.analysis.scores import Played
from tribes_jax.analysis.statistics import POSITIVE, SHARE, mean_interval, ratio_interval, ratio_samples
from tribes_jax.envs.tribes.observe import Observation
from tribes_jax.envs.tribes.privileged import SAY
from tribes_jax.envs.tribes.text import ACTS
from tribes_jax.envs.tribes.world import Tribes
from tribes_jax.recipes.tribes import interventions
from tribes_jax.recipes.tribes.interventions import CIRCUMSTANCES, INTERVENTIONS
from tribes_jax.rl.keys import EpisodeKeys, fold_each
from tribes_models.progress import track

CHANNELS = ("said", "heard", "note")
SPEAKERS = ("kin", "strangers")
PRIORS = ("as_heard", "uniform")
LEAST_GAIN = 0.1  # a circumstance must be this much likelier under a symbol to be named as its meaning
LEAST_WORLDS = 8  # and the symbol must be said in this many worlds
LEAST_EFFECT = 0.01  # an act is a symbol's effect if its gain in probability has an interval above this

Rows = list[dict[str, Any]]


def study(world: Tribes, player: Player, mesh: Mesh, episodes: int, seed: int) -> dict[str, Rows]:
    """The tables of a language study of `player` in all seats."""
    evaluator = interventions.evaluator(world, {"": player}, mesh, episodes)
    lifetimes = {}
    for name, intervention in track(INTERVENTIONS.items(), "Language", "interventions"):
        found: Played = evaluator.play([""] * len(world.teams), seed, intervention)
        lifetimes[name] = np.asarray(found.scores["lifetime"], np.float64)
        if name == "intact":
            intact = found
    listened = _replay_listeners(world, player, mesh, seed, intact)
    return {
        "interventions": _interventions(world, lifetimes),
        "dictionaries": dictionaries(world, intact),
        "information": _information(world, intact, seed),
        "influence": _influence(world, listened),
        "symbols": _symbols(world, intact, listened),
    }


def _interventions(world: Tribes, lifetimes: dict[str, np.ndarray]) -> Rows:
    return [
        {
            "intervention": name,
            "faction": group,
            "lifetime": mean_interval(lifetime[:, teams].mean(axis=1), SHARE),
            "change": mean_interval((lifetime - lifetimes["intact"])[:, teams].mean(axis=1), (-1, 1)),
        }
        for name, lifetime in lifetimes.items()
        for group, teams in groups(world).items()
    ]


def dictionaries(world: Tribes, intact: Played) -> Rows:
    """How often each faction's dictionary reads the toxic colour rightly from each faction's symbols.

    A dictionary gives each symbol the colour that was toxic most often when the faction said it. It is
    fitted on the even worlds and scored on the odd ones, and the reverse. A tie scores a half.
    """
    counts = intact.messages[SAY][:, :, 1:].astype(np.float64)  # without silence
    halves = np.arange(len(counts)) % 2
    fitted = np.stack([counts[halves != half].sum(axis=0) for half in (0, 1)])[halves]
    guesses = (1 + np.sign(fitted - fitted[..., ::-1])) / 2  # [worlds, factions, symbols, colours]
    right, spoken = np.einsum("wdsc,wfsc->wdf", guesses, counts), counts.sum(axis=(2, 3))
    return [
        {"dictionary": owner, "speakers": speakers, "accuracy": ratio_interval(right[:, d, f], spoken[:, f])}
        for d, owner in enumerate(world.teams)
        for f, speakers in enumerate(world.teams)
    ]


def _information(world: Tribes, intact: Played, seed: int) -> Rows:
    """Factions are never pooled: each may have a code of its own."""
    series = intact.series
    return [
        {"faction": team, "channel": channel}
        | statistics.information_against_shuffled(series[channel][:, :, n], series["toxic"], seed)
        for n, team in enumerate(world.teams)
        for channel in CHANNELS
    ]


def _replay_listeners(
    world: Tribes, player: Player, mesh: Mesh, seed: int, intact: Played
) -> dict[str, np.ndarray]:
    """Sums over the living listeners that `intact` sampled, [worlds, teams, ...]."""
    heard = intact.totals["heard"].sum(axis=0, dtype=np.float64)  # [teams, speakers, messages]
    uniform = np.broadcast_to(np.arange(heard.shape[-1]) > 0, heard.shape)
    priors = np.stack([heard, uniform], axis=2)  # [teams, speakers, priors, messages]
    priors = (priors / priors.sum(axis=-1, keepdims=True)).astype(np.float32)
    blank = jax.eval_shape(world.reset, jax.random.key(0))[1].obs
    listeners = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), intact.totals["listeners"], blank)

    def replay(shared: Any, keys: EpisodeKeys, listeners: Observation) -> Any:
        priors, weights = shared
        if isinstance(player, str):
            listen = scripted_listener(world, world.players[player])
        else:
            listen = model_listener(world, player.with_weights(weights))

        def in_team(team: jax.Array, key: jax.Array, obs: Observation) -> dict[str, jax.Array]:
            responses = listen(team, jax.random.fold_in(key, team), _under_each_message(obs))
            responses = responses.reshape(len(SPEAKERS), -1, *responses.shape[1:])
            influence = jax.vmap(jax.vmap(causal_influence, (0, None)))(priors[team], responses)
            living = obs.alive[:, None]
            return {
                "listeners": obs.alive.sum(),
                "influence": (influence * living).sum(axis=2),  # [speakers, priors, questions]
                "acts": (responses[0, :, :, 0, : len(ACTS)] * living).sum(axis=1),  # [kin's messages, acts]
            }

        def in_world(own: tuple[jax.Array, Observation]) -> dict[str, jax.Array]:
            key, obs = own
            teams = jnp.arange(len(world.teams))
            return jax.lax.map(lambda team: in_team(team[0], key, team[1]), (teams, obs))

        return jax.lax.map(in_world, (fold_each(keys.policy, world.ticks + 1), listeners))

    weights = None if isinstance(player, str) else player.weights
    return HeldOut(world, replay, mesh, len(listeners.alive)).run((priors, weights), seed, listeners)


def _under_each_message(obs: Observation) -> Observation:
    """[listeners, ...] -> [speakers x messages, listeners, ...]: all kin say m, and then all strangers do.

    A listener hears as many speakers as it did, and one at least.
    """
    symbols = obs.heard_kin.shape[1]
    spoken = (jnp.arange(symbols + 1)[:, None] == 1 + jnp.arange(symbols))[:, None]

    def forced(heard: jax.Array) -> jax.Array:
        return (spoken * jnp.maximum(heard.sum(axis=1, keepdims=True), 1)).astype(heard.dtype)

    same = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (symbols + 1, *leaf.shape)), obs)
    return jax.tree.map(
        lambda *halves: jnp.concatenate(halves),
        same._replace(heard_kin=forced(obs.heard_kin)),
        same._replace(heard_strangers=forced(obs.heard_strangers)),
    )


def _influence(world: Tribes, listened: dict[str, np.ndarray]) -> Rows:
    influence, listeners = listened["influence"], listened["listeners"]
    return [
        {"faction": team, "speakers": speakers, "question": question.name}
        | {
            prior: ratio_interval(influence[:, n, s, p, q], listeners[:, n], POSITIVE)
            for p, prior in enumerate(PRIORS)
        }
        for n, team in enumerate(world.teams)
        for s, speakers in enumerate(SPEAKERS)
        for q, question in enumerate(world.wording().questions)
    ]


def _symbols(world: Tribes, intact: Played, listened: dict[str, np.ndarray]) -> Rows:
    names = [option.removeprefix("say ") for option in world.wording().questions[1].options]
    rows = []
    for n, team in enumerate(world.teams):
        said = intact.series["said"][:, :, n].sum(axis=1, dtype=np.float64)  # [worlds, messages]
        met = intact.totals["circumstances"][:, n].astype(np.float64)  # [worlds, messages, circumstances]
        decisions, met_at_all = said.sum(axis=1), met.sum(axis=1)
        acts, listeners = listened["acts"][:, n].astype(np.float64), listened["listeners"][:, n]
        rows += [
            {
                "faction": team,
                "symbol": name,
                "count": int(said[:, m].sum()),
                "share": ratio_interval(said[:, m], decisions),
                "red_safe": ratio_interval(met[:, m, CIRCUMSTANCES.index("red is safe")], said[:, m]),
                **_meaning(met[:, m], said[:, m], met_at_all - met[:, m], decisions - said[:, m]),
                **_effect(acts[:, m] - acts[:, 0], listeners),
            }
            for m, name in enumerate(names)
        ]
    return rows


def _meaning(met: np.ndarray, said: np.ndarray, met_otherwise: np.ndarray, otherwise: np.ndarray) -> dict:
    """The circumstance whose probability rises most when a symbol is said, if the rise is significant.

    `met` is [worlds, circumstances] counts among the [worlds] times that it was `said`.
    """
    nothing = {"meaning": None, "meaning_if_said": None, "meaning_otherwise": None}
    if min(np.count_nonzero(said), np.count_nonzero(otherwise)) < LEAST_WORLDS:
        return nothing
    under = np.array([ratio_samples(counts, said) for counts in met.T])  # [circumstances, worlds]
    apart = np.array([ratio_samples(counts, otherwise) for counts in met_otherwise.T])
    gain, error = (under - apart).mean(axis=1), (under - apart).std(axis=1, ddof=1) / len(said) ** 0.5
    # One-sided 95% bounds, with a Bonferroni correction since the best of many is picked.
    lower = gain - ndtri(1 - 0.05 / len(CIRCUMSTANCES)) * error
    best = int(lower.argmax())
    if lower[best] < LEAST_GAIN:
        return nothing
    return {
        "meaning": CIRCUMSTANCES[best],
        "meaning_if_said": float(under[best].mean()),
        "meaning_otherwise": float(apart[best].mean()),
    }


def _effect(gains: np.ndarray, listeners: np.ndarray) -> dict[str, Any]:
    """The act that gains most from kin saying the symbol instead of nothing. `gains` is [worlds, acts]."""
    best = int(gains.sum(axis=0).argmax())
    gain = ratio_interval(gains[:, best], listeners, (-1, 1))
    named = (gain["low"] or 0) > LEAST_EFFECT
    return {"effect": ACTS[best] if named else None, "effect_size": gain}
