"""One whole update of the `write` agent, beside transformers' generate + PEFT, on the same cores.

python -m benchmarks.writing [--only menu|free] [--json FILE]

Each side plays the same episodes from the same weights, then takes one optimizer step. One peer reads the
whole chat again at each turn, and the other keeps its cache. Loading and compiling are not timed.
"""

import argparse
import json
import os
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.compare import ON_GPU, alone, beside
from benchmarks.measures import _one_device
from tribes_jax.jobs.config import Config
from tribes_jax.jobs.presets import load_config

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
}
# It changes only padding, and the time to compile.
TUNED = {"agent.row_lengths": 4} | ({} if ON_GPU else {"optim.microbatch": 2})
PEER_MICROBATCHES = (2, 4, 8, 16) if ON_GPU else (2, 4, 8)


def _figures(candidates: Sequence[Any], seconds: float, metrics: dict[str, float]) -> dict[str, Any]:
    ids = [own.transcript.ids for own in candidates]
    trained = [own.transcript.ids.tobytes() for own in candidates if not own.dropped]
    return {
        "rate": len(ids) / seconds,
        "seconds": seconds,
        "episodes": len(ids),
        "trained": len(trained),
        "distinct_trained": len(set(trained)),
        "tokens_per_episode": float(np.mean([len(own) for own in ids])),
        "episodes_digest": zlib.crc32(np.concatenate(ids).tobytes()),
        **{name: float(metrics[name]) for name in ("loss", "grad_norm", "acting_seconds")},
    }


def jax_update(config: Config, start: Path) -> dict[str, Any]:
    """Leaves the first weights and the run's key in `start`, for the peers."""
    device = _one_device()
    import jax

    from tribes_jax.jobs.kinds.write import WriteTraining
    from tribes_models.targets import factors_to_tensors

    training = WriteTraining(config, config.env.text_world(), print)
    trainer = training.load()
    state = trainer.init(config.seed)
    tensors = factors_to_tensors(training.base.shape, trainer.bank(state)["lora"])
    np.savez(start, key=np.asarray(state.key), **tensors)
    for _ in range(2):  # the same update twice: the first compiles
        began = time.perf_counter()
        _, metrics = jax.block_until_ready(trainer.update(state))
        seconds = time.perf_counter() - began
    metrics["acting_seconds"] = metrics["acting/model_seconds"] + metrics["acting/world_seconds"]
    return _figures(trainer.candidates, seconds, metrics) | {"device": device}


def torch_update(config: Config, start: Path, keep_cache: bool) -> dict[str, Any]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # only the world runs in JAX
    from benchmarks.torch_writer import DEVICE, TorchLearner, TorchSampler, load_policy
    from tribes_jax.agents.write.agent import build_agent
    from tribes_jax.agents.write.sampler import DEFAULT_SLOTS
    from tribes_jax.rl.write.episodes import TRAINING
    from tribes_jax.rl.write.groups import Judge, fill_batch
    from tribes_jax.rl.write.schedule import phase_at
    from tribes_models.base import find_base

    base, world = find_base(config.model.base, config.model.revision), config.env.text_world()
    tensors = dict(np.load(start))
    key, size = tensors.pop("key").tolist(), config.rollout.group_size
    agent = build_agent(base, world.opening, config.agent, config.lora)
    policy = load_policy(config, str(base.folder), tensors)
    sampler = TorchSampler(agent, policy, config.rollout.max_in_flight or DEFAULT_SLOTS, keep_cache)
    phase = phase_at(1, config.loss, config.schedule, config.intrinsic)
    judge = Judge(phase, config.loss, config.filter, base.shape.vocabulary, False, list)

    def play(numbers: range) -> list[Any]:
        tasks = [world.training_task(key[0] >> 1, n) for n in numbers for _ in range(size)]
        keys = [(TRAINING, *key, n, member, 0) for n in numbers for member in range(size)]
        played = sampler.play(world, tasks, keys)
        return judge.candidates([played[n : n + size] for n in range(0, len(played), size)], numbers[0])

    sampler.play(world, [world.training_task(0, 0)], [(0,)])  # compiles the world
    began = time.perf_counter()
    policy.merge_adapter()
    candidates, _ = fill_batch(play, config.rollout.worlds, size, config.filter)
    policy.unmerge_adapter()
    acting = time.perf_counter() - began
    examples = [judge.example(own.transcript, own.advantage) for own in candidates if not own.dropped]
    learner, trials = TorchLearner(config, policy), []
    # The learner is the same for both peers, so one tries the sizes and both get the best time.
    for microbatch in PEER_MICROBATCHES if keep_cache else PEER_MICROBATCHES[:1]:
        began = time.perf_counter()
        trials.append((learner.step(examples, microbatch), time.perf_counter() - began))
    seconds = acting + min(seconds for _, seconds in trials)
    return _figures(candidates, seconds, trials[0][0] | {"acting_seconds": acting}) | {"device": DEVICE}


def compare(config: Config) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder) / "start.npz"
        ours = alone(jax_update, config, start)
        cached, plain = (alone(torch_update, config, start, keep_cache) for keep_cache in (True, False))
    learning = min(own["seconds"] - own["acting_seconds"] for own in (cached, plain))
    for own in (cached, plain):
        own["seconds"] = own["acting_seconds"] + learning
        own["rate"] = own["episodes"] / own["seconds"]
    same = ours["episodes_digest"] == cached["episodes_digest"] == plain["episodes_digest"]
    return beside(ours, generate=plain, generate_with_cache=cached) | {"same_episodes": same}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write every figure to this file.")
    parser.add_argument("--tuned", action="store_true", help="Pad our rows less than the preset does.")
    options = parser.parse_args()
    tuned = TUNED if options.tuned else {}
    results: dict[str, Any] = {"format_version": 1}
    dtype = {"model.dtype": "bfloat16" if ON_GPU else "float32"}
    for name in options.only:
        if options.json:  # first too, so that a bad path fails at once
            options.json.write_text(json.dumps(results, indent=2) + "\n")
        print(name, flush=True)
        found = results[name] = compare(load_config("babyai-smol", PLAIN | tuned | dtype | WORKLOADS[name]))
        for peer in ("generate", "generate_with_cache"):
            print(f"  => {peer.replace('_', ' ')}: {found[f'times_{peer}']:.2f}×", flush=True)
        if not found["same_episodes"]:
            print("  Rounding tipped a draw, so the episodes differ. Compare tokens_per_episode above.")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
