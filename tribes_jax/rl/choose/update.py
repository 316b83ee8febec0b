"""PPO's epochs over one rollout: for each team, an optimizer step on each minibatch of its decisions."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.choose.agent import ChooseAgent
from tribes_jax.rl.choose.loss import TERMS, decision_terms
from tribes_jax.rl.choose.microbatches import (
    Microbatch,
    Microbatching,
    Queue,
    for_each_team,
    in_groups,
    sum_by_team,
)
from tribes_jax.rl.choose.rollout import Decisions
from tribes_jax.rl.choose.whitening import Whitening
from tribes_jax.rl.keys import fold_each
from tribes_jax.rl.mesh import across_worlds
from tribes_jax.rl.optimizer import Optimizer, Trained
from tribes_jax.rl.policy_loss import PolicyLoss
from tribes_jax.rl.settings import OptimSettings
from tribes_models.decoder import LanguageModel


class Minibatch(NamedTuple):
    """One for each of the teams that learn together. This device's shard is `order[start : start + size]`."""

    start: jax.Array
    size: jax.Array
    counts: jax.Array  # [teams at once] decisions


class Batch(NamedTuple):
    """Leaves lead with [ticks, worlds, units]."""

    alive: jax.Array
    decisions: Decisions
    advantages: jax.Array


@dataclass(frozen=True, eq=False)
class Learner:
    """Its methods run inside `shard_over_data`, where arrays hold one device's worlds."""

    agent: ChooseAgent
    loss: PolicyLoss
    imitation: PolicyLoss
    optim: OptimSettings
    mesh: Mesh
    minibatches: int
    microbatches: Microbatching
    share_imitation: bool = False  # the teams then learn one after another

    @property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.optim)

    @property
    def microbatch(self) -> int:
        return self.microbatches.decisions

    def learn(
        self,
        model: LanguageModel,
        trained: Trained,
        reference: Bank | None,
        rate: jax.Array,
        entropy: jax.Array | None,
        whitening: Whitening | None,
        imitating: jax.Array | None,
        batch: Batch,
        keys: jax.Array,
    ) -> tuple[Trained, dict[str, jax.Array]]:
        """Statistics are [epochs, teams, minibatches]. `imitating` is None in a run that never does."""
        teams, facts = len(jax.tree.leaves(trained[0])[0]), batch.decisions.facts
        rows = jax.tree.map(lambda leaf: leaf.reshape(batch.alive.size, *leaf.shape[3:]), batch)
        team_size = batch.alive.shape[2] // teams
        references = in_groups(reference, self.microbatches.teams_at_once)
        assert facts is not None

        def epoch(trained: Trained, number: jax.Array) -> tuple[Trained, dict[str, jax.Array]]:
            order, minibatches = self.shuffle(batch.alive, facts, teams, fold_each(keys, number))
            minibatches = minibatches._replace(
                counts=across_worlds(jax.lax.psum, minibatches.counts, self.mesh)
            )

            def step(reference: Bank | None, own: Trained, numbered: Any) -> tuple[Trained, Any]:
                index, minibatch = numbered
                queue = Queue(order, minibatch.start, minibatch.size, rows.decisions.facts, team_size)
                counts, first = minibatch.counts, (number == 0) & (index == 0)
                gradients, sums = self.gradients(
                    model, own[0], reference, rows, queue, counts, imitating, first, entropy
                )

                def step_team(own: Trained, gradient: Bank, count: jax.Array) -> Any:
                    return self.optimizer.step(own, gradient, rate, count > 0, whitening)

                with jax.named_scope("optimizer"):
                    own, outcome = for_each_team(step_team, own, gradients, counts)
                return own, sums | outcome | {"loss": sums["loss"] * counts, "decisions": counts}

            def steps_of(group: tuple[Trained, Bank | None, Minibatch]) -> tuple[Trained, Any]:
                return jax.lax.scan(
                    partial(step, group[1]), group[0], (jnp.arange(self.minibatches), group[2])
                )

            groups = trained, references, minibatches
            if imitating is None or not self.share_imitation:
                return jax.lax.map(steps_of, groups)

            def take_over(before: Trained, group: Any) -> tuple[Trained, Any]:
                own, steps = steps_of((if_imitating(before, group[0]), *group[1:]))
                return own, (own, steps)

            if_imitating = partial(jax.tree.map, partial(jnp.where, imitating))
            first = jax.tree.map(lambda leaf: leaf[0], trained)
            last, (trained, steps) = jax.lax.scan(take_over, first, groups)
            return if_imitating(last, trained), steps

        trained = in_groups(trained, self.microbatches.teams_at_once)
        trained, steps = jax.lax.scan(epoch, trained, jnp.arange(self.optim.epochs))
        return (
            jax.tree.map(lambda leaf: leaf.reshape(teams, *leaf.shape[2:]), trained),
            jax.tree.map(lambda leaf: leaf.swapaxes(2, 3).reshape(len(leaf), teams, -1), steps),
        )

    def shuffle(
        self, alive: jax.Array, facts: jax.Array, teams: int, keys: jax.Array
    ) -> tuple[jax.Array, Minibatch]:
        """The living decisions in order, and the minibatches, which lead with [groups of teams, minibatches].

        Each world draws its decisions' minibatches from its own key, so they are the same on any mesh.
        """
        (ticks, _, units), together = alive.shape, self.microbatches.teams_at_once
        draw = jax.vmap(lambda key: jax.random.randint(key, (ticks, units), 0, self.minibatches), out_axes=1)
        group, member = jnp.divmod(jnp.arange(units) // (units // teams), together)
        buckets = teams * self.minibatches
        bucket = jnp.where(alive, (group * self.minibatches + draw(keys)) * together + member, buckets)
        counts = jnp.bincount(bucket.ravel(), length=buckets + 1)[:buckets].reshape(
            -1, self.minibatches, together
        )
        sizes = counts.sum(axis=-1)
        starts = jnp.cumsum(sizes).reshape(sizes.shape) - sizes
        return self.microbatches.order(bucket, facts), Minibatch(starts, sizes, counts)

    def gradients(
        self,
        model: LanguageModel,
        banks: Bank,
        reference: Bank | None,
        rows: Batch,
        queue: Queue,
        counts: jax.Array,
        imitating: jax.Array | None,
        first_step: jax.Array,
        entropy: jax.Array | None,
    ) -> tuple[Bank, dict[str, jax.Array]]:
        """For each team, the gradient of its minibatch's loss, and the sums of the loss's terms."""
        agent, teams = self.agent, self.microbatches.teams_at_once
        # The prefix is computed once, and pulled back once with the sum of all microbatches' cotangents.
        with jax.named_scope("prefix"):
            prefixes_of = partial(for_each_team, partial(agent.prefix, model))
            prefixes, pull_back = jax.vjp(prefixes_of, banks)
            reference_prefixes = reference and prefixes_of(reference)

        def add_microbatch(totals: Any, own: Microbatch) -> Any:
            _, decisions, advantages = jax.tree.map(lambda leaf: leaf[own.decisions], rows)
            owners = own.decisions // queue.team_size % teams
            base = own.log_probabilities(model, reference, reference_prefixes) if reference else None

            def loss(banks: Bank, prefixes: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
                inputs = own.log_probabilities(model, banks, prefixes), decisions, advantages, counts[owners]
                terms = decision_terms(self.loss, *inputs, base, first_step, entropy)
                if imitating is not None:
                    taught = decision_terms(self.imitation, *inputs)
                    terms = jax.tree.map(partial(jnp.where, imitating), taught, terms)
                terms["tokens"] = agent.token_counts(decisions.facts)
                sums = {
                    name: sum_by_team(jnp.where(own.real, term, 0), owners, teams)
                    for name, term in terms.items()
                }
                return sums["loss"].sum(), sums

            return jax.tree.map(jnp.add, totals, jax.grad(loss, (0, 1), has_aux=True)(banks, prefixes))

        sums = dict.fromkeys((*TERMS, "tokens"), jnp.zeros(teams))
        zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.float32), ((banks, prefixes), sums))
        with jax.named_scope("microbatches"):
            (direct, cotangent), sums = self.microbatches.fold(add_microbatch, zeros, queue)
        with jax.named_scope("prefix"):
            (indirect,) = pull_back(jax.tree.map(lambda x, like: x.astype(like.dtype), cotangent, prefixes))
        return across_worlds(jax.lax.psum, (jax.tree.map(jnp.add, direct, indirect), sums), self.mesh)
