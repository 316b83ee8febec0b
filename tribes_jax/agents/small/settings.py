"""The `learner` section."""

from dataclasses import dataclass

from tribes_jax.settings import Settings


@dataclass(frozen=True)
class LearnerSettings(Settings):
    """The small learners, for `agent.kind` small."""

    section = "learner"
