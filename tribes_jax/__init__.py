"""Reinforcement learning for language-model agents, compiled end to end in JAX."""

from tribes_jax.envs import make

__all__ = ["__version__", "make"]
__version__: str


def __getattr__(name: str) -> str:
    # Reading package metadata takes tens of milliseconds, so only those who ask pay for it.
    if name == "__version__":
        from importlib.metadata import version

        return version("tribes-jax")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
