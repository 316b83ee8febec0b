"""Short runs of `babyai-smol`, beside transformers' generate + PEFT, and beside TRL.

The first two sides play the same episodes from the same weights. All take one optimizer step in each update.
`rate` leaves out the first update, where most compiling happens. Loading is not timed.
"""

import os
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.compare import ON_GPU, alone, beside
from benchmarks.measures import _one_device
from benchmarks.writing.one_turn import KEEP_FREED_MEMORY
from benchmarks.writing.task import Job
from tribes_jax.config.presets import load_config
from tribes_jax.config.schema import Config

# Both sides learn by the default loss, in one step, from the first update on.
PLAIN = {
    "loss.objective": "dppo",
    "schedule.imitate_updates": 0,
    "schedule.observe_updates": 0,
    "optim.minibatches": 1,
    "optim.epochs": 1,
}
WORKLOADS = {
    "menu": {},  # the preset: short episodes, replies from the menu, and a filter with refill
    # Free text over 10 turns. The untrained base earns nothing, so the filter would leave nothing.
    "free": {
        "agent.menu": False,
        "agent.max_episode_tokens": 832,
        "env.max_turns": 10,
        "loss.echo": 0.5,
        "filter.zero_advantage": False,
    },
}
PEER_MICROBATCHES = (2, 4, 8, 16) if ON_GPU else (2, 4, 8)


class Update(NamedTuple):
    trajectories: Sequence[Any]
    seconds: float
    acting_seconds: float
    loss: float
    grad_norm: float


def config_of(workload: str, job: Job) -> Config:
    changes = {"model.dtype": job.dtype, "updates": job.updates, "seed": job.seed}
    return load_config("babyai-smol", PLAIN | WORKLOADS[workload] | changes)


def _figures(updates: Sequence[Update]) -> dict[str, Any]:
    def rate(some: Sequence[Update]) -> float:
        return sum(len(own.trajectories) for own in some) / sum(own.seconds for own in some)

    trajectories = [one for own in updates for one in own.trajectories]
    episodes = [one.transcript for one in trajectories]
    trained = [one.transcript.ids.tobytes() for one in trajectories if not one.dropped]
    return {
        "rate": rate(updates[1:]),
        "whole_run_rate": rate(updates),
        "episodes": len(episodes),
        "trained": len(trained),
        "distinct_trained": len(set(trained)),
        "tokens_per_episode": float(np.mean([len(one.ids) for one in episodes])),
        "sampled_per_episode": float(np.mean([one.sampled.sum() for one in episodes])),
        "episodes_digest": zlib.crc32(np.concatenate([one.ids for one in episodes]).tobytes()),
        **{name: [float(getattr(own, name)) for own in updates] for name in Update._fields[1:]},
    }


def jax_run(config: Config, start: Path) -> dict[str, Any]:
    """Saves the initial weights and the run's PRNG key in `start`, for the PyTorch baselines."""
    device = _one_device()
    import jax

    from tribes_jax.methods.write.training import WriteTraining
    from tribes_models.targets import factors_to_tensors

    training = WriteTraining(config, config.env.text_world(), print)
    trainer, updates = training.load(), []
    state = trainer.init(config.seed)
    tensors = factors_to_tensors(training.base.shape, trainer.bank(state)["lora"])
    np.savez(start, key=np.asarray(state.key), **tensors)
    for _ in range(config.updates):
        began = time.perf_counter()
        state, metrics = jax.block_until_ready(trainer.update(state))
        seconds = (
            time.perf_counter() - began,
            metrics["acting/model_seconds"] + metrics["acting/world_seconds"],
        )
        updates.append(Update(trainer.trajectories, *seconds, metrics["loss"], metrics["grad_norm"]))
    return _figures(updates) | {"device": device}


def _peer_start(config: Config, start: Path) -> tuple[Any, Any, Any, list[int]]:
    """The world, the agent, the PEFT model with `jax_run`'s initial weights, and that run's PRNG key."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # only the world runs in JAX
    from benchmarks.writing.torch_writer import load_policy
    from tribes_jax.agents.write.agent import build_agent
    from tribes_models.base import find_base

    base, world = find_base(config.model.base, config.model.revision), config.env.text_world()
    tensors = dict(np.load(start))
    key, agent = (
        tensors.pop("key").tolist(),
        build_agent(base, world.shared_prefix, config.agent, config.lora),
    )
    return world, agent, load_policy(config, str(base.folder), tensors), key


def torch_run(config: Config, start: Path, microbatches: Sequence[int], compiled: bool) -> dict[str, Any]:
    """The first update tries each of `microbatches`, and is charged only for the quickest."""
    from benchmarks.writing.torch_writer import DEVICE, TorchLearner, TorchSampler, compile_for_sampling
    from tribes_jax.agents.write.sampler import DEFAULT_SLOTS
    from tribes_jax.rl.write.episodes import TRAINING
    from tribes_jax.rl.write.groups import AdvantageFilter, fill_batch
    from tribes_jax.rl.write.schedule import phase_at

    (world, agent, policy, key), size = _peer_start(config, start), config.rollout.group_size
    if compiled:
        compile_for_sampling(policy)
    sampler = TorchSampler(agent, policy, config.rollout.max_in_flight or DEFAULT_SLOTS)
    learner = TorchLearner(config, policy, compiled)
    phase = phase_at(1, config.loss, config.schedule, config.intrinsic)
    advantage_filter = AdvantageFilter(
        phase, config.loss, config.filter, policy.config.vocab_size, False, list
    )
    position, updates = 0, []

    def play(numbers: range) -> list[Any]:
        tasks = [world.training_task(key[0] >> 1, position + n) for n in numbers for _ in range(size)]
        keys = [(TRAINING, *key, position + n, member, 0) for n in numbers for member in range(size)]
        played = sampler.play(world, tasks, keys)
        return advantage_filter.trajectories(
            [played[n : n + size] for n in range(0, len(played), size)], numbers[0]
        )

    for _ in range(config.updates):
        began = time.perf_counter()
        policy.merge_adapter()
        trajectories, groups = fill_batch(play, config.rollout.worlds, size, config.filter)
        policy.unmerge_adapter()
        acting, position, tried = time.perf_counter() - began, position + groups, {}
        examples = [advantage_filter.example(own) for own in trajectories if not own.dropped]
        for microbatch in microbatches:
            began = time.perf_counter()
            loss = learner.backward(examples, microbatch)
            tried[microbatch] = time.perf_counter() - began
        microbatches, began = [min(tried, key=tried.__getitem__)], time.perf_counter()
        norm = learner.step()
        seconds = acting + min(tried.values()) + time.perf_counter() - began
        updates.append(Update(trajectories, seconds, acting, loss, norm))
    return _figures(updates) | {"microbatch": microbatches[0], "device": DEVICE}


def trl_run(config: Config, start: Path, microbatch: int) -> dict[str, Any]:
    """`GRPOTrainer`, with the PyTorch baseline's sampler as its `rollout_func`. It has no ECHO or menu."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    import trl
    from datasets import Dataset

    from benchmarks.writing.torch_writer import DEVICE, TorchSampler
    from benchmarks.writing.trl_peer import Clock, arguments
    from tribes_jax.rl.write.episodes import TRAINING

    world, agent, policy, key = _peer_start(config, start)
    count, size = config.rollout.worlds, config.rollout.group_size
    sampler, clock = TorchSampler(agent, policy, count), Clock()

    def rollout(_: Any, trainer: Any) -> dict[str, Any]:
        members = [divmod(trainer.state.global_step * count + n, size) for n in range(count)]
        tasks = [world.training_task(key[0] >> 1, group) for group, _ in members]
        policy.merge_adapter()
        played = sampler.play(world, tasks, [(TRAINING, *key, *member, 0) for member in members])
        policy.unmerge_adapter()
        replies = [slice(own.turns[0].start, own.turns[-1].stop) for own in played]
        return {
            "prompt_ids": [own.ids[: own.turns[0].start].tolist() for own in played],
            "completion_ids": [own.ids[part].tolist() for own, part in zip(played, replies, strict=True)],
            "env_mask": [
                own.sampled[part].astype(int).tolist() for own, part in zip(played, replies, strict=True)
            ],
            "logprobs": None,
            "earned": [own.reward for own in played],
        }

    job = Job(dtype=config.model.dtype, updates=config.updates, episodes=count, group_size=size)
    trl.GRPOTrainer(
        policy,
        reward_funcs=[lambda earned, **_: earned],
        args=arguments(str(start.parent), job, {"per_device_train_batch_size": microbatch}),
        train_dataset=Dataset.from_list([{"prompt": ""}] * count * config.updates),
        callbacks=[clock],
        rollout_func=rollout,
    ).train()
    seconds = np.diff(clock.times)
    rates = {"rate": count / seconds[1:].mean(), "whole_run_rate": count / seconds.mean()}
    return rates | {"seconds": seconds.tolist(), "device": DEVICE}


def compare(config: Config) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder) / "start.npz"
        ours = alone(jax_run, config, start)
        with mock.patch.dict(os.environ, KEEP_FREED_MEMORY):
            eager = alone(torch_run, config, start, PEER_MICROBATCHES, False)
            peers = {
                "torch_eager": eager,
                "torch_compiled": alone(torch_run, config, start, [eager["microbatch"]], True),
            }
            if not config.agent.menu:
                peers["trl"] = alone(trl_run, config, start, eager["microbatch"])
    digests = {own["episodes_digest"] for own in (ours, eager, peers["torch_compiled"])}
    if len(digests) > 1:
        print("  The sides played different episodes, as rounding can cause. Compare their token counts.")
    return beside(ours, **peers) | {
        "ratio": ours["rate"] / max(own["rate"] for own in peers.values()),
        "whole_run_ratio": ours["whole_run_rate"] / max(own["whole_run_rate"] for own in peers.values()),
        "same_episodes": len(digests) == 1,
    }
