"""Learning from one rollout: for each team, one optimizer step on each minibatch of its decisions."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.choose import ChooseAgent
from tribes_jax.rl.decision_loss import TERMS, decision_loss
from tribes_jax.rl.keys import fold_each
from tribes_jax.rl.mesh import across_worlds
from tribes_jax.rl.microbatches import at_fitting_length, fold_microbatches
from tribes_jax.rl.optimizer import Optimizer
from tribes_jax.rl.rollout import Decisions
from tribes_jax.rl.settings import LossSettings, OptimSettings
from tribes_models.decoder import LanguageModel


class Minibatch(NamedTuple):
    """This device's share of a minibatch is `order[start : start + size]`."""

    start: jax.Array
    size: jax.Array
    total: jax.Array  # over all devices


@dataclass(frozen=True, eq=False)
class Learner:
    """Its methods run inside `on_own_worlds`, where arrays hold one device's worlds."""

    agent: ChooseAgent
    loss: LossSettings
    optim: OptimSettings
    mesh: Mesh
    minibatches: int
    microbatch: int

    @property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.optim)

    def learn(
        self,
        model: LanguageModel,
        trained: tuple[Bank, optax.OptState],
        rate: jax.Array,
        batch: tuple[jax.Array, Decisions, jax.Array],
        keys: jax.Array,
    ) -> tuple[tuple[Bank, optax.OptState], dict[str, jax.Array]]:
        """`batch` is (alive, decisions, advantages). Statistics are [epochs, teams, minibatches]."""
        alive, teams = batch[0], len(jax.tree.leaves(trained[0])[0])
        rows = jax.tree.map(lambda leaf: leaf.reshape(alive.size, *leaf.shape[3:]), batch[1:])
        # A tick at a time, so that the work space does not grow with the whole rollout.
        length_classes = jax.lax.map(self.agent.length_classes, batch[1].facts)

        def epoch(trained: Any, number: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
            order, minibatches = self.deal(alive, length_classes, teams, fold_each(keys, number))

            def step(own: Any, minibatch: Minibatch) -> tuple[Any, dict[str, jax.Array]]:
                gradient, sums = self.gradient(model, own[0], rows, order, minibatch)
                own, outcome = self.optimizer.step(own, gradient, rate, minibatch.total > 0)
                return own, sums | outcome | {"decisions": minibatch.total}

            return jax.lax.map(lambda team: jax.lax.scan(step, *team), (trained, minibatches))

        return jax.lax.scan(epoch, trained, jnp.arange(self.optim.epochs))

    def deal(
        self, alive: jax.Array, length_classes: jax.Array, teams: int, keys: jax.Array
    ) -> tuple[jax.Array, Minibatch]:
        """Sort the living decisions by team, minibatch and length. Minibatches are [teams, minibatches].

        Each world draws its decisions' minibatches from its own key, so they are the same on any mesh.
        """
        ticks, _, units = alive.shape
        draw = jax.vmap(lambda key: jax.random.randint(key, (ticks, units), 0, self.minibatches), out_axes=1)
        piles = teams * self.minibatches
        pile = jnp.where(alive, jnp.arange(units) // (units // teams) * self.minibatches + draw(keys), piles)
        counts = jnp.bincount(pile.ravel(), length=piles + 1)[:piles]
        starts = jnp.cumsum(counts) - counts
        minibatches = Minibatch(starts, counts, across_worlds(jax.lax.psum, counts, self.mesh))
        order = jnp.argsort((pile * self.agent.row_lengths + length_classes).ravel())
        return order, jax.tree.map(lambda leaf: leaf.reshape(teams, -1), minibatches)

    def gradient(
        self,
        model: LanguageModel,
        bank: Bank,
        rows: tuple[Decisions, jax.Array],
        order: jax.Array,
        minibatch: Minibatch,
    ) -> tuple[Bank, dict[str, jax.Array]]:
        """The gradient of the minibatch's mean loss, and the sums of the loss's terms."""
        agent, remat = self.agent, self.optim.remat
        # The prefix is computed once, and pulled back once with the sum of all microbatches' cotangents.
        prefix, pull_back = jax.vjp(lambda bank: agent.prefix(model, bank, remat), bank)

        def add_microbatch(totals: Any, chosen: jax.Array, real: jax.Array) -> Any:
            decisions, advantages = jax.tree.map(lambda leaf: leaf[chosen], rows)

            def loss(bank: Bank, prefix: Any, length: int) -> tuple[jax.Array, dict[str, jax.Array]]:
                log_probabilities = agent.log_probabilities(
                    model, bank, prefix, decisions.facts, length, remat
                )
                terms = decision_loss(log_probabilities, decisions, advantages, self.loss)
                terms["tokens"] = agent.token_counts(decisions.facts)
                sums = {name: jnp.where(real, term, 0).sum() for name, term in terms.items()}
                return sums["loss"] / minibatch.total, sums

            differentiate = partial(jax.grad(loss, (0, 1), has_aux=True), bank, prefix)
            return jax.tree.map(jnp.add, totals, at_fitting_length(agent, decisions.facts, differentiate))

        sums = dict.fromkeys((*TERMS, "tokens"), 0.0)
        zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.float32), ((bank, prefix), sums))
        (direct, cotangent), sums = fold_microbatches(
            add_microbatch, zeros, order, minibatch.start, minibatch.size, self.microbatch
        )
        (through_prefix,) = pull_back(jax.tree.map(lambda x, like: x.astype(like.dtype), cotangent, prefix))
        return across_worlds(jax.lax.psum, (jax.tree.map(jnp.add, direct, through_prefix), sums), self.mesh)
