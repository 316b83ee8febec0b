"""The `env` section for BabyGrid. This module does not import JAX."""

from dataclasses import dataclass

from tribes_jax.envs.settings import WorldSettings
from tribes_jax.settings import setting


@dataclass(frozen=True)
class BabyGridSettings(WorldSettings):
    """BabyGrid."""

    name: str = setting("babygrid", "The world.", choices=("babygrid",))
