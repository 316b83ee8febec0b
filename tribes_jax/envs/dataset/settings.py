"""The `env` section of `--env.name dataset`."""

from dataclasses import dataclass
from typing import ClassVar

from tribes_jax.envs.spec import EnvSpec, Score
from tribes_jax.envs.text.task_settings import TASK_DEFAULTS, CallsCode
from tribes_jax.errors import InputError
from tribes_jax.imports import import_path
from tribes_jax.settings import setting


@dataclass(frozen=True)
class DatasetSettings(CallsCode):
    """A file of prompts, scored by your reward functions."""

    world_spec = EnvSpec(
        "Data set",
        {"reward": Score()},
        text_world="tribes_jax.envs.dataset.world:DatasetWorld",
        engine="tribes_jax.envs.dataset.world:DatasetWorld",
        agent="write",
        defaults=TASK_DEFAULTS,
        not_rules=("train", "test", "call_timeout"),  # the files' digests say what is in them
    )
    data_settings: ClassVar = ("train", "test")
    name: str = setting("dataset", "The world.", choices=("dataset",))
    train: str | None = setting(None, "JSONL, JSON, CSV or Parquet, with a `prompt`: a string or a chat.")
    train_sha256: str | None = setting(None, "That file's SHA-256. Set automatically.")
    test: str | None = setting(None, "The held-out rows; by default a share of --env.train.")
    test_sha256: str | None = setting(None, "That file's SHA-256. Set automatically.")
    test_share: float = setting(
        0.1, "Without --env.test: the share of rows to hold out, up to 1,000 rows.", low=1e-6, high=0.9
    )
    rewards: tuple[str, ...] = setting(
        (), "Reward functions as TRL's GRPOTrainer takes them, each as package.module:function."
    )
    reward_weights: tuple[float, ...] = setting(
        (), "One weight for each reward function; by default all are 1.", low=-1e6, high=1e6
    )
    tools: tuple[str, ...] = setting((), "Functions that the model may call, as package.module:function.")
    max_tool_rounds: int = setting(
        10, "Replies whose tool calls are answered. The next ends the episode.", low=1, high=10_000
    )
    raw_prompts: bool = setting(
        False, "The model continues a string prompt as it is, as in TRL. By default it is a user's message."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("rewards", "tools"):
            paths = tuple(import_path(text, self.flag(key)) for text in getattr(self, key))
            object.__setattr__(self, key, paths)
            if twice := next((path for path in paths if paths.count(path) > 1), None):
                raise InputError(f"{self.flag(key)} names {twice} twice. Give it once.")
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise InputError(
                f"{self.flag('reward_weights')} has {len(self.reward_weights)} weights for "
                f"{len(self.rewards)} reward functions. Give one for each."
            )
        if self.tools and self.raw_prompts:
            raise InputError(f"Tools need the chat template. Leave {self.flag('raw_prompts')} out.")
