"""The `env` section for BabyAI. This module does not import JAX."""

from dataclasses import dataclass

from tribes_jax.envs.settings import WorldSettings
from tribes_jax.settings import setting


@dataclass(frozen=True)
class BabyAISettings(WorldSettings):
    """BabyAI."""

    name: str = setting("babyai", "The world.", choices=("babyai",))
