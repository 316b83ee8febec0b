"""One update, as two compiled programs with no host work between them: collect, then learn."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.choose.agent import ChooseAgent
from tribes_jax.envs.protocol import FAULT, World
from tribes_jax.rl.choose.critic import Critic, CriticState
from tribes_jax.rl.choose.microbatches import microbatching
from tribes_jax.rl.choose.returns import (
    discounted_returns,
    mixed_advantages,
    question_advantages,
    standardise_by_team,
    value_targets,
)
from tribes_jax.rl.choose.rollout import (
    Rollout,
    acting_microbatches,
    by_action,
    model_policy,
    play,
    teacher_policy,
    with_opponents,
)
from tribes_jax.rl.choose.signalling import signalling_advantages
from tribes_jax.rl.choose.update import Batch, Learner
from tribes_jax.rl.choose.whitening import Whitening, fit_whitening, head_inputs, sample_facts
from tribes_jax.rl.keys import EpisodeKeys, numbered_keys, training_keys
from tribes_jax.rl.league import draw_opponents, new_league, with_snapshot
from tribes_jax.rl.mesh import BY_TICK_AND_WORLD, BY_WORLD, DATA_AXIS, WHOLE, placed, replicated
from tribes_jax.rl.policy_loss import PolicyLoss
from tribes_jax.rl.settings import (
    CriticSettings,
    LossSettings,
    OptimSettings,
    RolloutSettings,
    ScheduleSettings,
)
from tribes_jax.rl.state import TrainState
from tribes_jax.rl.team_settings import LeagueSettings
from tribes_jax.settings import MAX_UPDATES
from tribes_models.decoder import LanguageModel
from tribes_models.kernels.choice import compiler_options
from tribes_models.loops import shard_over_data

Scores = dict[str, jax.Array]  # [worlds, teams]
Metrics = dict[str, jax.Array]  # scalars


class Trainer:
    def __init__(
        self,
        world: World,
        agent: ChooseAgent,
        model: LanguageModel,
        mesh: Mesh,
        rollout: RolloutSettings,
        loss: LossSettings,
        optim: OptimSettings,
        critic: CriticSettings | None = None,
        schedule: ScheduleSettings | None = None,
        league: LeagueSettings | None = None,
    ) -> None:
        """While imitating, the scripted player `loss.teacher` collects the rollouts."""
        schedule, self.league = schedule or ScheduleSettings(), league or LeagueSettings()
        self.world, self.agent, self.model, self.mesh, self.rollout = world, agent, model, mesh, rollout
        self.schedule, devices = schedule, mesh.shape[DATA_AXIS]
        self.acting = acting_microbatches(
            world, agent, model, rollout.max_in_flight, rollout.worlds // devices
        )
        self.max_in_flight = self.acting.decisions
        most_decisions = (
            rollout.worlds * world.team_size * world.ticks // world.ticks_per_action
        )  # of one team
        minibatches = optim.minibatch_count(most_decisions)
        per_device = -(-most_decisions // (minibatches * devices))
        self.loss = PolicyLoss(loss, "choose")
        self._imitate_updates = schedule.imitate_updates if self.loss.reinforces else MAX_UPDATES
        shared = schedule.share_imitation and self._imitate_updates > 0
        teams = 1 if shared else len(world.teams)
        learning = microbatching(agent, model, optim.microbatch, per_device, teams, learning=True)
        losses = self.loss, PolicyLoss(loss, "choose", "imitation")
        self.learner = Learner(agent, *losses, optim, mesh, minibatches, learning, shared)
        self.critic = Critic(world, critic, mesh) if critic and critic.enabled else None
        self.collect, self.learn = self._programs()

    def init(self, seed: int) -> TrainState:
        return jax.jit(self._init, out_shardings=replicated(self.mesh))(jnp.uint32(seed))

    def with_whitening(self, state: TrainState, seed: int) -> TrainState:
        """Until this has fitted it to the state's adapters, the whitening is the identity."""
        jit = jax.jit(self._fit_whitening, out_shardings=replicated(self.mesh))
        return state._replace(whitening=jit(self.model, state.banks, jnp.uint32(seed)))

    def compile(self, state: TrainState) -> None:
        """Ahead of time, in place of the first update."""
        collect, learn = self._programs()
        self.collect = collect.lower(self.model, state).compile()
        played = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            self.collect.out_info,
            self.collect.output_shardings,
        )
        self.learn = learn.lower(self.model, state, *played).compile()

    def traced(self) -> tuple[Any, Any]:
        """The programs that collect and learn, from shapes alone. The model may be abstract."""
        state = placed(jax.eval_shape(self._init, 0), self.mesh)
        collect, learn = self._programs()
        collect = collect.trace(self.model, state)
        played = map(placed, collect.out_info, [self.mesh] * 2, (BY_TICK_AND_WORLD, BY_WORLD))
        return collect, learn.trace(self.model, state, *played)

    def update(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """`state` is not donated, so it can still be saved while the update runs."""
        return self.learn(self.model, state, *self.collect(self.model, state))

    def _programs(self) -> tuple[Any, Any]:
        jit = partial(jax.jit, compiler_options=compiler_options(self.mesh, self.model))
        return jit(self._collect), jit(self._learn, out_shardings=replicated(self.mesh))

    def _init(self, seed: jax.Array) -> TrainState:
        bank_key, run_key = jax.random.split(jax.random.key(seed))
        make_bank = partial(self.agent.init_bank, shape=self.model.shape)
        banks = jax.vmap(make_bank)(jax.random.split(bank_key, len(self.world.teams)))
        optimizer = jax.vmap(self.learner.optimizer.init)(banks)
        critic = (
            self.critic.init(jax.random.fold_in(bank_key, len(self.world.teams))) if self.critic else None
        )
        width = self.model.shape.hidden
        whitening = Whitening(jnp.zeros(width), jnp.eye(width)) if self.learner.optim.whiten_head else None
        key = jax.random.key_data(run_key)
        league = new_league(banks, self.league.size)
        return TrainState(banks, optimizer, key, jnp.int32(0), critic, whitening=whitening, league=league)

    def _fit_whitening(self, model: LanguageModel, banks: Bank, seed: jax.Array) -> Whitening:
        bank_key, _ = jax.random.split(jax.random.key(seed))
        facts = sample_facts(self.world, self.agent, jax.random.fold_in(bank_key, len(self.world.teams) + 1))
        read = shard_over_data(partial(head_inputs, self.agent, self.max_in_flight), self.mesh, WHOLE, WHOLE)
        return fit_whitening(read(model, banks, facts))

    def _collect(self, model: LanguageModel, state: TrainState) -> tuple[Rollout, Scores]:
        world, teacher = self.world, self.loss.settings.teacher or ""

        def collect_shard(
            model: LanguageModel,
            banks: Bank,
            snapshots: Bank | None,
            imitating: jax.Array | None,
            keys: EpisodeKeys,
            frozen: jax.Array | None,
        ) -> tuple[Rollout, Scores]:
            play_shard = partial(play, world, keys=keys, with_privileged_state=self.critic is not None)

            def by_model() -> tuple[Rollout, Scores]:
                under = partial(
                    model_policy, world, self.agent, model, max_in_flight=self.rollout.max_in_flight
                )
                learner = under(banks, shared_noise=self.shared_noise())
                if snapshots is None or frozen is None:
                    return play_shard(learner)
                rollout, scores = play_shard(with_opponents(world, learner, under(snapshots), frozen))
                learning = jnp.repeat(~frozen, world.team_size, axis=1)
                return rollout._replace(alive=rollout.alive & learning), scores

            if imitating is None:
                return by_model()
            by_teacher = partial(
                play_shard, teacher_policy(world, teacher), noise=self.schedule.imitation_noise
            )
            return jax.lax.cond(imitating, by_teacher, by_model)

        keys = training_keys(_update_keys(state)[0], self.rollout.worlds, self.rollout.group_size)
        collect = shard_over_data(
            collect_shard, self.mesh, (*[WHOLE] * 4, BY_WORLD, BY_WORLD), (BY_TICK_AND_WORLD, BY_WORLD)
        )
        snapshots, frozen = self._opponents(state)
        return collect(model, state.banks, snapshots, self._imitating(state), keys, frozen)

    def _opponents(self, state: TrainState) -> tuple[Bank | None, jax.Array | None]:
        """The league's banks for this update, and [worlds, teams] bool, the seats that they play."""
        if state.league is None:
            return None, None
        size, teams = self.rollout.group_size, len(self.world.teams)
        groups = self.rollout.worlds // size
        banks, frozen = draw_opponents(state.league, state.key, state.update, groups, teams, self.league)
        return banks, jnp.repeat(frozen, size, axis=0)

    def _learn(
        self, model: LanguageModel, state: TrainState, rollout: Rollout, scores: Scores
    ) -> tuple[TrainState, Metrics]:
        world, learner = self.world, self.learner
        actions = by_action(rollout, world.ticks_per_action)
        if state.critic is None:
            (advantages, std), critic = self._group_advantages(actions), None
        else:
            with jax.named_scope("critic"):
                advantages, std, critic = self._critic_advantages(actions, state.critic)
        advantages = jnp.repeat(advantages, world.ticks_per_action, axis=0)

        rate = learner.optimizer.learning_rate(state.update)
        entropy_coefficient = self.entropy_coefficient(state.update)
        keys = numbered_keys(_update_keys(state)[1], jnp.arange(self.rollout.worlds))
        learn = shard_over_data(learner.learn, self.mesh, (*[WHOLE] * 7, BY_TICK_AND_WORLD, BY_WORLD), WHOLE)
        (banks, optimizer), steps = learn(
            model,
            (state.banks, state.optimizer),
            state.reference if self.loss.needs_reference else None,
            rate,
            entropy_coefficient,
            state.whitening,
            self._imitating(state),
            Batch(rollout.alive, rollout.decisions, advantages),
            keys,
        )

        frozen = self._opponents(state)[1]
        own = None if frozen is None else ~frozen | frozen.all(axis=0)  # a snapshot's score is not the team's
        by_team = {name: score.mean(axis=0, where=own) for name, score in scores.items() if name != FAULT}
        by_team["advantage_spread"] = std
        metrics = _step_metrics(steps, self._imitating(state)) | {
            "lr": rate,
            "env_steps": actions.alive.any(axis=-1).sum(),
        }
        if entropy_coefficient is not None:
            metrics["entropy_coefficient"] = entropy_coefficient
        if not self.loss.needs_reference:
            del metrics["base_kl"]
        if FAULT in scores:
            metrics[FAULT] = scores[FAULT].max()
        for name, values in by_team.items():
            metrics[name] = values.mean()
            metrics |= {f"{team}/{name}": value for team, value in zip(world.teams, values, strict=True)}
        update = state.update + 1
        league = with_snapshot(state.league, banks, update, self.league.every)
        return state._replace(
            banks=banks, optimizer=optimizer, update=update, critic=critic, league=league
        ), metrics

    def shared_noise(self) -> np.ndarray | None:
        """[questions]"""
        if not self.rollout.shared_noise:
            return None
        chances = np.full(len(self.world.wording().questions), float(self.rollout.shared_noise))
        if not self.rollout.shared_message_noise:
            chances[[channel.question for channel in self.world.privileged_state().channels]] = 0
        return chances

    def entropy_coefficient(self, finished_updates: jax.Array) -> jax.Array | None:
        """None if `loss.entropy` holds throughout."""
        loss, end = self.loss.settings, self.learner.optim.decay_updates
        if loss.final_entropy is None:
            return None
        return jnp.asarray(
            optax.linear_schedule(loss.entropy, loss.final_entropy, end or 0)(finished_updates)
        )

    def _imitating(self, state: TrainState) -> jax.Array | None:
        updates = self._imitate_updates
        return state.update < updates if updates else None

    def _group_advantages(self, rollout: Rollout) -> tuple[jax.Array, jax.Array]:
        world, returns = self.world, discounted_returns(rollout.rewards, self.loss.settings.discount)
        estimator, size = self.loss.estimator, self.rollout.group_size
        advantages = mixed_advantages(returns, rollout.alive, world.individual_weights, size, estimator)
        standardised, std = standardise_by_team(advantages, rollout.alive, len(world.teams))
        return standardised if estimator.standardised else advantages, std

    def _critic_advantages(
        self, rollout: Rollout, state: CriticState
    ) -> tuple[jax.Array, jax.Array, CriticState]:
        """The values are those from before the critic is fitted to this rollout."""
        critic, discount = self.critic, self.loss.settings.discount
        assert critic is not None

        def value_and_fit(state: CriticState, rollout: Rollout) -> tuple[jax.Array, CriticState]:
            seen: Any = (rollout.decisions.facts, rollout.privileged_state)
            values = jnp.where(rollout.alive[..., None], critic.values(state.weights, *seen), 0)
            targets = value_targets(rollout.rewards, values[..., 0], discount)
            return values, critic.fit(state, seen[0], seen[1], rollout.alive, targets)

        values, state = shard_over_data(
            value_and_fit, self.mesh, (WHOLE, BY_TICK_AND_WORLD), (BY_TICK_AND_WORLD, WHOLE)
        )(state, rollout)
        advantages, std = question_advantages(
            self.world, rollout.rewards, values, rollout.alive, discount, critic.settings
        )
        if weight := self.loss.settings.signalling:
            advantages += weight * signalling_advantages(self.world, rollout, self.loss.settings.message_cost)
        return advantages, std, state


def _update_keys(state: TrainState) -> jax.Array:
    """The keys for this update's worlds and for its minibatches."""
    return jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.update))


def _step_metrics(steps: dict[str, jax.Array], imitating: jax.Array | None) -> Metrics:
    """From statistics [epochs, teams, minibatches]. Skipped steps are left out of the means."""
    taken, decisions = steps["taken"], steps["decisions"]
    acted = steps["tokens"][0].sum() * (1 if imitating is None else ~imitating)

    def mean(name: str, weights: jax.Array, where: Any = ...) -> jax.Array:
        return jnp.where(taken, steps[name], 0)[where].sum() / jnp.maximum((weights * taken)[where].sum(), 1)

    names = ["entropy", "kl", "base_kl", "clipped", *(() if imitating is None else ["off_menu"])]
    return {
        "loss": mean("loss", decisions - steps["off_menu"]),
        **{name: mean(name, decisions) for name in names},
        "grad_norm": mean("grad_norm", taken),
        # A team's first step is on-policy, so any log ratio there is numerical error.
        "sampler_drift": mean("log_ratio_size", decisions, (0, ..., 0)),
        "decisions": decisions[0].sum(),
        "tokens": acted + steps["tokens"].sum(),  # once to sample, and once in each epoch
        "steps": (decisions > 0).sum(),
        "skipped_steps": ((decisions > 0) & ~taken).sum(),
    }
