"""The `env` sections of `--env.name reasoning-gym` and `--env.name textarena`."""

from dataclasses import dataclass

from tribes_jax.envs.spec import SHARE, EnvSpec, Score
from tribes_jax.envs.text.endpoint_settings import ENDPOINT_LIMITS, EndpointSettings
from tribes_jax.envs.text.task_settings import TASK_DEFAULTS, CallsCode, TakesSteps, read_options
from tribes_jax.settings import setting

MOST_PLAYERS = 15
_REASONING_GYM = "tribes_jax.envs.external.reasoning_gym:ReasoningGymWorld"
_TEXTARENA = "tribes_jax.envs.external.textarena:TextArenaWorld"


@dataclass(frozen=True)
class ReasoningGymSettings(CallsCode):
    """A generated task of the package reasoning-gym."""

    world_spec = EnvSpec(
        "reasoning-gym",
        {"correct": SHARE},
        text_world=_REASONING_GYM,
        engine=_REASONING_GYM,
        agent="write",
        defaults=TASK_DEFAULTS,
        not_rules=("call_timeout",),
    )
    name: str = setting("reasoning-gym", "The world.", choices=("reasoning-gym",))
    task: str = setting("chain_sum", "The task's name in reasoning-gym.")
    options: str | None = setting(None, "The task's own settings, each as --env.options.NAME VALUE.")
    test_size: int = setting(
        200, "Questions to generate for the test set. None of them is trained on.", low=1, high=100_000
    )
    partial_credit: bool = setting(
        False, "Train on reasoning-gym's score, which pays for some wrong answers. By default only 1 counts."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        read_options(self.options)


@dataclass(frozen=True)
class _GameSettings(TakesSteps):
    """A base class of its own, so that the help lists these settings before the endpoint's."""

    game: str = setting("GuessTheNumber-v0", "The game's id in TextArena.")
    options: str | None = setting(None, "The game's own arguments, each as --env.options.NAME VALUE.")
    num_players: int | None = setting(
        None, "By default 2, or else the fewest that the game takes.", low=1, high=MOST_PLAYERS
    )


@dataclass(frozen=True)
class TextArenaSettings(EndpointSettings, _GameSettings):
    """A game of the package TextArena."""

    world_spec = EnvSpec(
        "TextArena",
        {"reward": Score(), "success": SHARE, "win": SHARE, "legal_moves": SHARE},
        text_world=_TEXTARENA,
        engine=_TEXTARENA,
        agent="write",
        defaults=TASK_DEFAULTS,
        not_rules=("call_timeout", *ENDPOINT_LIMITS),
    )
    name: str = setting("textarena", "The world.", choices=("textarena",))

    def __post_init__(self) -> None:
        super().__post_init__()
        read_options(self.options)
