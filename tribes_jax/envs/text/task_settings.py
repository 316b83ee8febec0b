"""What the `env` sections of data sets and of other libraries' environments have in common."""

import json
from dataclasses import dataclass
from typing import Any

from tribes_jax.envs.settings import WorldSettings
from tribes_jax.errors import InputError
from tribes_jax.settings import setting

# TRL's batch: a fixed number of groups in each update, and each test prompt scored once.
TASK_DEFAULTS = {
    "updates": 100,
    "agent.max_reply_tokens": 256,
    "rollout.worlds": 64,
    "rollout.group_size": 8,
    "filter.refill": False,
    "eval.every": 20,
    "eval.rollouts_per_task": 1,
}


@dataclass(frozen=True)
class CallsCode(WorldSettings):
    call_timeout: float = setting(
        300.0,
        "Seconds that one call of a reward function, a tool or an environment may take. Then the run stops.",
        low=0.01,
        high=1e6,
    )


@dataclass(frozen=True)
class TakesSteps(CallsCode):
    max_episode_steps: int = setting(
        100, "An episode that the environment has not ended is truncated here.", low=1, high=100_000
    )


def read_options(text: str | None) -> dict[str, Any]:
    """The keyword arguments in the setting `env.options`."""
    try:
        options = json.loads(text or "{}")
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise InputError(f"--env.options is {str(text)[:100]!r}; give each as --env.options.NAME VALUE.")
    return options
