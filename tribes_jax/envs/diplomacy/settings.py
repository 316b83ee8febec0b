"""The `env` section for Diplomacy. This module does not import JAX."""

from dataclasses import dataclass

from tribes_jax.envs.settings import WorldSettings
from tribes_jax.settings import setting


@dataclass(frozen=True)
class DiplomacySettings(WorldSettings):
    """Diplomacy."""

    name: str = setting("diplomacy", "The world.", choices=("diplomacy",))
