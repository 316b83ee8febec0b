"""What each faction of a trained population does on held-out worlds."""

from functools import partial
from typing import Any

import numpy as np
from jax.sharding import Mesh

from tribes_jax.analysis.evaluate import Evaluator, Player
from tribes_jax.envs.tribes.events import events
from tribes_jax.envs.tribes.state import Act
from tribes_jax.envs.tribes.world import Tribes
from tribes_jax.recipes.tribes import interventions, language
from tribes_jax.recipes.tribes.studies.cooperation import count_choices
from tribes_jax.rl.choose.rollout import Tick

LOSSES = ("muted", "scrambled", "strangers_muted")  # lifetime lost under these interventions
RATES = ("hunting", "raiding", "giving", "restraint")


class Measurer:
    """One compiled program serves all players that differ only in their banks."""

    def __init__(self, world: Tribes, player: Player, mesh: Mesh, episodes: int) -> None:
        on_tick, intervene = partial(_count, world), partial(interventions.intervene, world)
        self.world, name = world, player if isinstance(player, str) else ""
        self._evaluator = Evaluator(
            world, {name: player}, mesh, episodes, on_tick=on_tick, intervene=intervene
        )

    def __call__(self, player: Player, seed: int) -> dict[str, list[float | None]]:
        """Each measure, by faction. A rate is None if the faction never had the chance."""
        teams = self.world.teams
        intact, *others = (
            self._evaluator.play([player] * len(teams), seed, interventions.INTERVENTIONS[name])
            for name in ("intact", *LOSSES)
        )
        lifetime, said = intact.scores["lifetime"], intact.answers[1].sum(axis=0)
        found = {"lifetime": lifetime.mean(axis=0)}
        for name, played in zip(LOSSES, others, strict=True):
            found[name] = (lifetime - played.scores["lifetime"]).mean(axis=0)
        with np.errstate(invalid="ignore"):
            for name in RATES:
                found[name] = intact.totals[name].taken.sum(axis=0) / intact.totals[name].offered.sum(axis=0)
        # The control for hunting: with no stag a hunt is a wait, so a faction may use it as one.
        acts = intact.answers[0].sum(axis=0)
        found["hunting_anywhere"] = acts[:, Act.HUNT] / acts.sum(axis=1)
        found["stags"] = np.full(len(teams), intact.totals["stags"].mean())  # killed in an episode, by anyone
        found["speaking"] = 1 - said[:, 0] / said.sum(axis=1)
        rows = language.dictionaries(self.world, intact)
        accuracy = np.array([row["accuracy"]["mean"] for row in rows], float).reshape(len(teams), -1)
        found["dictionary"] = accuracy.diagonal()
        found["others_dictionaries"] = (accuracy.sum(axis=0) - accuracy.diagonal()) / max(1, len(teams) - 1)
        return {name: [None if np.isnan(x) else float(x) for x in own] for name, own in found.items()}


def _count(world: Tribes, tick: Tick) -> tuple[Any, None]:
    happened = events(world.settings, tick.step_key, tick.before, tick.action)
    return count_choices(world, tick)[0] | {"stags": happened.stags_killed}, None
