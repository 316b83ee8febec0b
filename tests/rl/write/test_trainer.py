"""The whole update on the embedded base. The tests share one sampler and one learner, to compile once."""

from dataclasses import replace

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.compilations import count_compilations
from tests.rl.write.guessing import SETTINGS, GuessingSettings
from tests.small import assert_trees_close, first_gradients, lively_state
from tests.text_world import Guessing
from tribes_jax import envs
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.config.presets import load_config
from tribes_jax.envs.text_protocol import Outcome
from tribes_jax.errors import RunError
from tribes_jax.methods.base_model import pin_base
from tribes_jax.methods.write.build import build_worker
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import IntrinsicSettings, ScheduleSettings
from tribes_jax.rl.write.batches import Example
from tribes_jax.rl.write.intrinsic import intrinsic_signal
from tribes_jax.rl.write.learner import WriteLearner
from tribes_jax.rl.write.trainer import WriteTrainer
from tribes_jax.runs.checkpoints import arrays_to_state, digest, state_to_arrays

ECHO, BASE_KL, TEMPERATURE = 0.5, 0.25, SETTINGS["agent.temperature"]


def build(devices=1, **overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(envs.SETTINGS, "guessing", GuessingSettings)
        values = SETTINGS | {"loss.echo": ECHO, "loss.base_kl": BASE_KL, "optim.lr": 0.01} | overrides
        config, base = pin_base(load_config(None, values))
    world, mesh = config.env.text_world(), make_mesh(config.mesh, jax.devices()[:devices])
    agent, model = (
        build_agent(base, world.shared_prefix, config.agent, config.lora),
        base.load("float32", mesh),
    )
    learner = WriteLearner(agent, model, mesh, config.loss, config.resolved_optim, config.rollout.worlds)
    worker = build_worker(config, world, agent, model, mesh, {})
    return WriteTrainer(
        worker, learner, config.rollout, config.filter, config.schedule, config.intrinsic, True
    )


@pytest.fixture(scope="module")
def trainer():
    return build()


@pytest.fixture(scope="module")
def start(trainer):
    return lively_state(trainer)


@pytest.fixture(scope="module")
def first_update(trainer, start):
    return *trainer.update(start), trainer.trajectories


def run(trainer, state, updates):
    history = []
    for _ in range(updates):
        state, metrics = trainer.update(state)
        tasks = [one.transcript.task.name for one in trainer.trajectories]
        history.append(
            {name: value for name, value in metrics.items() if "seconds" not in name} | {"": tasks}
        )
    return state, history


def in_world(trainer, world, **changes):
    return replace(trainer, worker=replace(trainer.worker, world=world), **changes)


def held_out_reward(trainer, state):
    tasks = [trainer.worker.world.held_out_task(0, number) for number in range(32)]
    played = trainer.worker.play_held_out(tasks, 0, trainer.adapters(state), trainer.worker.world.lineup)
    return np.mean([tries[-1][0].reward for tries in played])


@pytest.mark.slow
@pytest.mark.parametrize("own_functions", [False, True])
def test_the_gradient_is_that_of_the_plain_formula_on_whole_sequences(request, own_functions):
    """No shared prefix, no microbatches, no mesh, no merged episodes, and all the logits."""
    if own_functions:
        settings = {"objective": "examples.own_algorithm:sequence_ppo", "normalisation": "sequence"}
        settings |= {"advantage": "examples.own_algorithm:rloo", "entropy": 0.3}
        trainer = build(2, **{f"loss.{name}": value for name, value in settings.items()})
    else:
        trainer = request.getfixturevalue("trainer")
    start = lively_state(trainer)
    (after, metrics), trajectories = trainer.update(start), trainer.trajectories
    kept = [one for one in trajectories if one.dropped is None]
    episodes, width = [one.transcript for one in kept], SETTINGS["agent.max_episode_tokens"]
    assert len({episode.ids.tobytes() for episode in episodes}) < len(kept) == 8
    ids, sampled, body, sampler = (
        np.stack([np.pad(getattr(one, name), (0, width - len(one.ids))) for one in episodes])[:, 1:]
        for name in ("ids", "sampled", "body", "logprobs")
    )
    inputs = np.stack([np.pad(one.ids, (0, width - len(one.ids)))[:-1] for one in episodes])
    barred = np.zeros((*ids.shape, trainer.model.shape.vocabulary), bool)
    for row, episode in enumerate(episodes):
        for place, allowed in episode.allowed.items():
            barred[row, place - 1] = ~np.isin(np.arange(barred.shape[-1]), allowed)
    means = [np.mean([x.transcript.reward for x in trajectories if x.group == one.group]) for one in kept]
    advantages = np.float32([[one.transcript.reward - mean] for one, mean in zip(kept, means, strict=True)])

    def loss(bank, model, barred, base):
        logits = model.logits(inputs, lora=trainer.learner.agent.adapter(bank)) / TEMPERATURE
        every = distrax.Categorical(jnp.where(barred, -1e9, logits))
        own, entropy = every.log_prob(ids), every.entropy().mean(where=sampled)
        to_base = jnp.exp(base - own) - (base - own) - 1
        if own_functions:  # in a group of 4, RLOO's advantage is 4/3 of the difference from the mean
            ratio = jnp.exp((own - sampler).mean(axis=1, keepdims=True, where=sampled))
            policy = -4 / 3 * advantages * ratio + BASE_KL * to_base
            total = policy.mean(axis=1, where=sampled).mean() - 0.3 * entropy
        else:
            policy = -advantages * jnp.exp(own - sampler) + 0.001 * (own - sampler) ** 2
            total = (policy + BASE_KL * to_base).mean(where=sampled)
        return total - ECHO * own.mean(where=body), (own, entropy, to_base.mean(where=sampled))

    plain, bank = jax.jit(jax.value_and_grad(loss, has_aux=True)), jax.device_get(trainer.bank(start))
    base = np.asarray(plain(jax.tree.map(np.zeros_like, bank), trainer.model, barred, sampler)[0][1][0])
    (expected, (_, entropy, to_base)), gradient = plain(bank, trainer.model, barred, base)
    assert_trees_close(jax.tree.map(lambda leaf: leaf[0], first_gradients(after)), gradient, 1e-3)
    moved = (
        np.asarray(plain(jax.device_get(trainer.bank(after)), trainer.model, barred, base)[0][1][0]) - sampler
    )
    assert metrics["update_kl"] == pytest.approx((np.expm1(moved) - moved)[sampled].mean(), rel=1e-2)
    found = [metrics[name] for name in ("loss", "entropy", "base_kl")]
    assert found == pytest.approx([float(expected), float(entropy), float(to_base)], rel=1e-3)


def test_with_unchanged_weights_every_ratio_is_1(first_update):
    metrics = first_update[1]
    assert metrics["sampler_drift"] < 1e-4 and metrics["sampled_kl"] < 1e-8 < metrics["update_kl"]


@pytest.mark.parametrize("epochs", [1, 2])
def test_the_samplers_drift_is_reported_and_moves_only_the_ratios_that_correct_for_it(
    trainer, start, monkeypatch, epochs
):
    def drifting(*given, play=trainer.worker.play):
        return [
            [[replace(one, logprobs=one.logprobs - 0.01 * one.sampled)] for (one,) in tries]
            for tries in play(*given)
        ]

    def metrics_of(objective):
        schedule = ScheduleSettings(switch_after=0, then_objective=objective)
        return replace(trainer, schedule=schedule).update(start)[1]

    monkeypatch.setattr(trainer.learner, "optim", replace(trainer.learner.optim, epochs=epochs))
    monkeypatch.setattr(
        trainer.learner, "step", lambda own, *given, step=trainer.learner.step: (own, step(own, *given)[1])
    )
    exact = {objective: metrics_of(objective)["grad_norm"] for objective in ("gspo", "importance")}
    monkeypatch.setattr(type(trainer.worker), "play", lambda _, *given: drifting(*given))
    gspo = metrics_of("gspo")
    assert (gspo["steps"], gspo["clipped"], gspo["grad_norm"]) == (epochs, 0, exact["gspo"])
    assert gspo["sampler_drift"] == pytest.approx(0.01, abs=1e-4)
    assert metrics_of("importance")["grad_norm"] == pytest.approx(1.01 * exact["importance"], rel=3e-3)


def test_two_updates_a_restart_and_two_more_equal_four_across_a_switch(trainer, start):
    schedule = ScheduleSettings(switch_after=3, then_objective="importance", then_echo=0.0)
    whole, history = run(replace(trainer, schedule=schedule), start, 4)
    half, early = run(trainer, start, 2)  # the unswitched twin
    restored = arrays_to_state(state_to_arrays(half), start)
    resumed, late = run(replace(trainer, schedule=schedule), restored, 2)
    assert digest(state_to_arrays(resumed)) == digest(state_to_arrays(whole))
    assert early + late == history
    assert [record["echo"] for record in history] == [ECHO, ECHO, ECHO, 0]
    assert [record["echo_loss"] > 0 for record in history] == [True, True, True, False]
    tasks = [name for record in history for name in dict.fromkeys(record[""])]
    assert tasks == [f"guess-{2 * position}" for position in range(int(whole.position))]
    assert int(whole.position) > 4 * 2  # so some groups were refills


def test_ppo_standardises_the_advantages_of_the_episodes_that_it_trains_on(trainer, start):
    ppo = replace(trainer, schedule=ScheduleSettings(switch_after=0, then_objective="ppo"))
    ppo.update(start)
    advantages = [one.advantage for one in ppo.trajectories if not one.dropped]
    assert (np.mean(advantages), np.std(advantages)) == pytest.approx((0, 1))


def test_a_row_length_is_compiled_once_for_all_objectives(trainer, start, monkeypatch):
    add = count_compilations(monkeypatch, trainer.learner, "_add")
    schedule = ScheduleSettings(
        observe_updates=1, imitate_updates=1, switch_after=3, then_objective="clipped"
    )
    run(replace(trainer, schedule=schedule), start, 4)
    assert add.compilations == len(trainer.learner.lengths) == 1


def test_reinforcement_raises_the_held_out_reward(trainer, start):
    schedule = ScheduleSettings(switch_after=0, then_objective="importance", then_echo=0.0)
    filters = replace(trainer.filters, zero_advantage=False)
    learner = in_world(trainer, Guessing(words=("blue",)), schedule=schedule, filters=filters)
    assert held_out_reward(learner, run(learner, start, 8)[0]) > held_out_reward(learner, start) + 0.15


def test_imitation_follows_the_teacher_on_different_tasks(trainer, start):
    pupil = in_world(trainer, Guessing(words=("North",)), schedule=ScheduleSettings(imitate_updates=8))
    after, history = run(pupil, start, 8)
    assert history[0]["success"] == 1 and len(set(history[0][""])) == 8
    assert history[0]["acting/tokens_computed"] == 0 and "sampled_kl" not in history[0]
    assert held_out_reward(pupil, after) > 0.9 > 0.6 > held_out_reward(pupil, start)


def test_observing_learns_the_worlds_replies_alone(trainer, start):
    schedule = ScheduleSettings(observe_updates=6, observe_player="in_order")
    _, history = run(in_world(trainer, Guessing(words=("North",)), schedule=schedule), start, 6)
    assert {record["policy_loss"] for record in history} == {0}
    assert history[-1]["echo_loss"] < 0.8 * history[0]["echo_loss"]


def test_surprise_and_progress_follow_their_definitions(trainer, start, first_update):
    learner, bank = trainer.learner, trainer.bank(start)
    episodes = [one.transcript for one in first_update[2]]
    examples = [Example(one, np.zeros_like(one.body), one.body) for one in episodes]
    expected = []
    for episode, own in zip(episodes, learner.log_probabilities(bank, examples), strict=True):
        replies = [own[a:b][episode.body[a:b]] for a, b in episode.spans if episode.body[a:b].any()]
        expected.append(np.mean([1 - np.exp(reply.mean()) for reply in replies]) if replies else None)
    rate = trainer._open(start)[1]
    assert intrinsic_signal("surprise", learner, bank, rate, episodes) == pytest.approx(expected, abs=1e-6)
    progress = intrinsic_signal("progress", learner, bank, rate, episodes)
    assert [own and own > 0 for own in progress] == [bool(one.body.any()) or None for one in episodes]
    assert not any(intrinsic_signal("progress", learner, bank, 0 * rate, episodes))


@pytest.mark.parametrize("signal", ["surprise", "progress"])
def test_an_intrinsic_reward_trains_where_the_world_pays_nothing(trainer, start, signal):
    barren = in_world(
        trainer, Guessing(words=("on no menu",)), filters=replace(trainer.filters, max_batches=1)
    )
    with pytest.raises(RunError, match="zero_advantage 8"):
        barren.update(start)
    later, metrics = barren.update(start._replace(update=start.update + 1))
    assert (metrics["steps"], int(later.update)) == (0, 2) and "entropy" not in metrics
    assert jax.tree.all(jax.tree.map(np.array_equal, later[:2], start[:2]))
    _, metrics = replace(barren, intrinsic=IntrinsicSettings(signal=signal)).update(start)
    assert metrics["reward"] == 0 < metrics["intrinsic_reward"] <= 0.05 and metrics["trained_episodes"] > 0


class Failing(Guessing):
    """The first `failures` episodes of the first task end in an error."""

    def __init__(self, failures):
        super().__init__(words=("red", "blue"))
        self.failures = failures

    def start(self, tasks):
        episodes = super().start(tasks)
        for episode in episodes:
            if episode.task.name == "guess-0" and self.failures:
                self.failures -= 1
                episode.outcome = lambda speaker: Outcome(
                    {"found": 1000.0}, {}, "error", "the opponent is down"
                )
        return episodes

    def usage(self):
        return {"endpoint_calls": len(self.started)}


@pytest.mark.parametrize(("failures", "errors", "sound"), [(6, 6, 4), (1000, 4 * (1 + 3), 0)])
def test_failed_episodes_are_counted_dropped_and_played_again_up_to_a_bound(
    trainer, start, failures, errors, sound
):
    unlucky = in_world(trainer, Failing(failures))
    _, metrics = unlucky.update(start)
    assert sum(one.group == 0 and one.dropped != "error" for one in unlucky.trajectories) == sound
    assert (metrics["dropped/error"], metrics["trained_episodes"]) == (errors, 8)
    assert metrics["reward"] <= 1 and metrics["endpoint_calls"] == metrics["episodes"]


def test_minibatches_and_epochs_take_more_steps_and_move_the_ratio(trainer, start, monkeypatch):
    monkeypatch.setattr(trainer.learner, "optim", replace(trainer.learner.optim, minibatches=2, epochs=2))
    after, metrics = trainer.update(start)
    assert metrics["steps"] == np.asarray(after.optimizer[1].count)[0] == 4
    assert metrics["sampler_drift"] < 1e-4 < metrics["sampled_kl"]


@pytest.mark.slow
@pytest.mark.parametrize(("data", "model"), [(4, 1), (2, 2)])
def test_a_mesh_changes_only_rounding(first_update, data, model):
    other = build(data * model, **{"mesh.model": model, "optim.microbatch": 1})
    after, metrics = other.update(lively_state(other))
    expected, expected_metrics, trajectories = first_update
    for found, wanted in zip(other.trajectories, trajectories, strict=True):
        assert found.transcript.ids.tolist() == wanted.transcript.ids.tolist() and found[1:] == wanted[1:]
    assert_trees_close(first_gradients(after), first_gradients(expected), 1e-3)
    for name in ("loss", "entropy", "base_kl", "grad_norm", "reward"):
        assert metrics[name] == pytest.approx(expected_metrics[name], rel=1e-3)
    if model == 1:  # a microbatch sends nothing between devices
        assert "all-reduce" not in other.learner.traced_gradient().lower().compile().as_text()
