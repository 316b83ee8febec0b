"""A world's metadata, so that the trainer, the evaluator and the jobs need not know its name."""

import math
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Score(NamedTuple):
    """The range of a score over a whole episode. Confidence intervals are clipped to it."""

    low: float = -math.inf
    high: float = math.inf


SHARE = Score(0, 1)
# Begins the name of a reward function's own score. An episode to which the function does not apply lacks it.
REWARD_FUNCTION = "rewards/"


@dataclass(frozen=True)
class EnvSpec:
    """Code is given as "module:name", which `load` imports on use. Reading a spec needs no JAX."""

    title: str
    scores: Mapping[str, Score] = field(default_factory=dict)  # the headline first; others are unbounded
    # Each builds the game from its settings: for `choose`, for `write`, and for `tribes_jax.make`.
    world: str | None = None
    text_world: str | None = None
    engine: str | None = None
    agent: str | None = None  # the only agent kind that can play it, which choosing the world then chooses
    defaults: Mapping[str, Any] = field(default_factory=dict)  # settings, in place of the default preset's
    curriculum: str | None = None  # a `Curriculum`, for the small learners
    viewer: Any = "tribes_jax.envs.viewer:Viewer"
    measures: str | None = None  # a `Measures`, which `tribes eval` adds to the scores
    studies: Mapping[str, str] = field(default_factory=dict)  # by the name that `tribes study` takes
    importers: Mapping[str, str] = field(default_factory=dict)  # of other programs' config files, by program
    has_punctuation: bool = False  # `--agent.punctuation` changes its prompts
    not_rules: tuple[str, ...] = ()  # settings in which runs may differ and still be compared
    # By config version: the settings that it added, with the values that say how earlier runs played.
    added_settings: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    trial: Mapping[str, int] = field(default_factory=dict)  # upper limits on settings in `tribes doctor`
    # What a report draws the share of: a question's name, and a pattern for the options that count.
    behaviours: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # metrics that an update's line shows whenever they are not 0

    def shown(self, names: Iterable[str]) -> list[str]:
        """The main scores among `names`, the headline first."""
        names = list(names)
        main = [name for name in dict.fromkeys([*self.scores, "success", "reward"]) if name in names]
        return main + reward_functions(names)

    def headline(self, names: Iterable[str]) -> str:
        return [*self.shown(names), *names][0]


def reward_functions(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.startswith(REWARD_FUNCTION))


def load(code: Any) -> Any:
    return pkgutil.resolve_name(code) if isinstance(code, str) else code
