"""`tribes_jax/BabyGrid-v0`."""

from typing import Any

import numpy as np
from gymnasium import spaces

from tribes_jax.envs.babygrid.sketch import sketch
from tribes_jax.envs.babygrid.world import AGENT_ON_GOAL, BabyGrid
from tribes_jax.envs.protocol import TimeStep
from tribes_jax.interop.single import SingleAgentEnv


class BabyGridEnv(SingleAgentEnv):
    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        super().__init__("babygrid", BabyGrid.actions, render_mode, settings)
        size = self.episode.world.settings.size
        self.observation_space = spaces.Box(0, AGENT_ON_GOAL, (size, size), np.int32)

    def _observation(self, timestep: TimeStep) -> np.ndarray:
        return np.array(timestep.obs, np.int32)

    def _picture(self, state: Any) -> str:
        return sketch(np.asarray(self.episode.world.observe(state))) + "\n"
