"""The same episodes under one shared adapter and under an adapter for each of four teams."""

import resource
import time
from typing import Any

import jax
import numpy as np

from tribes_jax.config.presets import load_config
from tribes_jax.extend import WriteWorld
from tribes_jax.methods.write.training import prepare

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "env.name": f"{__name__}:Roundtable",
    "agent.max_reply_tokens": 16,
    "agent.max_episode_tokens": 192,
    "filter.zero_advantage": False,
    "optim.lr": 0,  # new adapters change nothing, so both sides sample the same tokens throughout
    "eval.episodes": 0,
}


class Roundtable(WriteWorld):
    teams = ("north", "east", "south", "west")
    turns = 2
    instructions = "Four players talk at a table. Each names a city and says why."

    def start(self, rng: Any) -> int:
        return rng.randrange(10**6)

    def observe(self, state: int, team: str) -> str:  # type: ignore[override]
        return f"You are {team}, and this is game {state}. Which city?"

    def advance(self, rng: Any, state: int, replies: Any) -> Any:
        return state + 1, {team: -rng.random() for team in replies}, False


def measure(base: str, shared: bool, worlds: int, repeats: int) -> dict[str, Any]:
    """Run it in a process of its own, for the peak memory. The first update compiles, and is not counted."""
    settings = {"model.base": base, "teams.shared": shared, "rollout.worlds": worlds, "rollout.group_size": 4}
    trainer = prepare(load_config(None, SETTINGS | settings), print).load()
    state, seconds = trainer.init(0), []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        metrics = jax.block_until_ready(trainer.update(state))[1]
        seconds.append(time.perf_counter() - began)
    return {
        "teams": len(trainer.teams),
        "seconds": float(np.median(seconds[1:])),
        "tokens": int(sum(len(own.transcript.ids) for own in trainer.trajectories)),
        "sampling_seconds": metrics["acting/model_seconds"],
        "state_mb": sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e6,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
    }
