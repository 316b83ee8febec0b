"""A short run of the `write` agent, beside transformers' generate + PEFT, on the same cores.

python -m benchmarks.writing [--only NAME ...] [--updates N] [--json FILE]

Each side plays the same episodes from the same weights, and takes one optimizer step in each update. `rate`
leaves out the first update, where most compiling happens. `whole_run_rate` has it too. Loading is not timed.
"""

import argparse
import json
import os
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.compare import ON_GPU, alone, beside
from benchmarks.measures import _one_device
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
    # Nearer to the 9B's recipe. The untrained base earns nothing, so the filter would leave nothing.
    "free": {
        "agent.menu": False,
        "agent.temperature": 0.7,
        "agent.max_reply_tokens": 8,
        "agent.max_episode_tokens": 640,
        "env.max_turns": 8,
        "loss.echo": 0.5,
        "filter.zero_advantage": False,
    },
    # Decoding is most of the work. At this temperature, replies run to the token limit.
    "long": {
        "agent.menu": False,
        "agent.temperature": 1.5,
        "agent.max_reply_tokens": 128,
        "agent.max_episode_tokens": 512,
        "env.max_turns": 2,
        "loss.echo": 0.5,
        "filter.zero_advantage": False,
    },
}
# It changes only padding, and the time to compile.
TUNED = {"agent.row_lengths": 4} | ({} if ON_GPU else {"optim.microbatch": 2})
PEER_MICROBATCHES = (2, 4, 8, 16) if ON_GPU else (2, 4, 8)


class Update(NamedTuple):
    trajectories: Sequence[Any]
    seconds: float
    acting_seconds: float
    loss: float
    grad_norm: float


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


def torch_run(config: Config, start: Path, microbatches: Sequence[int], compiled: bool) -> dict[str, Any]:
    """The first update tries each of `microbatches`, and is charged only for the quickest."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # only the world runs in JAX
    from benchmarks.torch_writer import DEVICE, TorchLearner, TorchSampler, compile_for_sampling, load_policy
    from tribes_jax.agents.write.agent import build_agent
    from tribes_jax.agents.write.sampler import DEFAULT_SLOTS
    from tribes_jax.rl.write.episodes import TRAINING
    from tribes_jax.rl.write.groups import AdvantageFilter, fill_batch
    from tribes_jax.rl.write.schedule import phase_at
    from tribes_models.base import find_base

    base, world = find_base(config.model.base, config.model.revision), config.env.text_world()
    tensors = dict(np.load(start))
    key, size = tensors.pop("key").tolist(), config.rollout.group_size
    agent = build_agent(base, world.shared_prefix, config.agent, config.lora)
    policy = load_policy(config, str(base.folder), tensors)
    if compiled:
        compile_for_sampling(policy)
    sampler = TorchSampler(agent, policy, config.rollout.max_in_flight or DEFAULT_SLOTS)
    learner = TorchLearner(config, policy, compiled)
    phase = phase_at(1, config.loss, config.schedule, config.intrinsic)
    advantage_filter = AdvantageFilter(phase, config.loss, config.filter, base.shape.vocabulary, False, list)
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


def compare(config: Config) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder) / "start.npz"
        ours = alone(jax_run, config, start)
        eager = alone(torch_run, config, start, PEER_MICROBATCHES, False)
        compiled = alone(torch_run, config, start, [eager["microbatch"]], True)
    return beside(ours, torch_eager=eager, torch_compiled=compiled) | {
        "times_best_whole_run": ours["whole_run_rate"]
        / max(eager["whole_run_rate"], compiled["whole_run_rate"]),
        "same_episodes": ours["episodes_digest"] == eager["episodes_digest"] == compiled["episodes_digest"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write every figure to this file.")
    parser.add_argument("--tuned", action="store_true", help="Pad our rows less than the preset does.")
    parser.add_argument("--updates", type=int, default=3, metavar="N")
    options = parser.parse_args()
    if options.updates < 2:
        parser.error("--updates must be 2 or more.")
    tuned = TUNED if options.tuned else {}
    results: dict[str, Any] = {"format_version": 1}
    dtype = {"model.dtype": "bfloat16" if ON_GPU else "float32"}
    for name in options.only:
        if options.json:  # first too, so that a bad path fails at once
            options.json.write_text(json.dumps(results, indent=2) + "\n")
        print(name, flush=True)
        changes = PLAIN | tuned | dtype | WORKLOADS[name] | {"updates": options.updates}
        found = results[name] = compare(load_config("babyai-smol", changes))
        for peer in ("torch_eager", "torch_compiled", "best_whole_run"):
            print(f"  => {peer.replace('_', ' ')}: {found[f'times_{peer}']:.2f}×", flush=True)
        if not found["same_episodes"]:
            print("  Rounding changed a token, so the episodes differ. Compare tokens_per_episode above.")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
