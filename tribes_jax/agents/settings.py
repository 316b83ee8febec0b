"""The `model`, `lora` and `agent` sections."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tribes_jax.errors import InputError
from tribes_jax.settings import Settings, setting

LORA_TARGETS = (
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "in_proj_qkv",
    "in_proj_z",
    "in_proj_a",
    "in_proj_b",
    "out_proj",
)
# The output head, and in a mixture of experts the router and the shared expert's gate.
OTHER_TARGETS = ("lm_head", "gate", "shared_expert_gate")
LOWEST_TEMPERATURE = 0.01
TRUNCATIONS = ("top_k", "top_p", "min_p")  # in the order in which they apply


class AgentKind(NamedTuple):
    """What the layers below `methods/` may know of an agent kind."""

    name: str
    has_base: bool  # it trains LoRA adapters on a language model
    has_head: bool  # and a pointer head
    generates: bool  # it samples text, through the base's chat template


CHOOSE = AgentKind("choose", has_base=True, has_head=True, generates=False)
WRITE = AgentKind("write", has_base=True, has_head=False, generates=True)
SMALL = AgentKind("small", has_base=False, has_head=False, generates=False)
KINDS = {kind.name: kind for kind in (CHOOSE, WRITE, SMALL)}


@dataclass(frozen=True)
class ModelSettings(Settings):
    """The frozen base model."""

    section = "model"
    base: str = setting(
        "tiny", "A Hugging Face model id, a folder, or `tiny`: the embedded base, a toy model."
    )
    revision: str | None = setting(None, "Hub branch, tag or commit. A run pins the commit that it resolves.")
    dtype: str = setting(
        "auto", "`auto` is bfloat16 on a GPU and float32 on a CPU.", choices=("auto", "float32", "bfloat16")
    )
    random_weights: bool = setting(False, "Use the base's architecture with random weights; no download.")
    unroll: bool | None = setting(
        None,
        "Unroll the layers in place of a scan over them: faster updates, slower compilation. By default "
        "`choose` does for a dense base of hidden size 256 or more and at most 32 layers, except with "
        "--optim.remat on a CPU. `write` does on a GPU, for up to 64 layers, unless episodes are long.",
    )

    def dtype_on(self, platform: str) -> str:
        # Only some CPUs have bfloat16 instructions, and a seed should give the same run on all of them.
        quicker = "float32" if platform == "cpu" else "bfloat16"
        return quicker if self.dtype == "auto" else self.dtype


@dataclass(frozen=True)
class LoraSettings(Settings):
    """The LoRA adapter that each team trains."""

    section = "lora"
    rank: int = setting(8, "LoRA's rank r.", low=1, high=512)
    alpha: float = setting(16.0, "LoRA's alpha: the update is scaled by alpha / rank.", low=0.001, high=4096)
    targets: tuple[str, ...] = setting(
        LORA_TARGETS,
        "Target modules, where the base has them. gate_proj, up_proj and down_proj include those of MoE "
        "experts, and gate is the router. lm_head matters only to `write`.",
        choices=LORA_TARGETS + OTHER_TARGETS,
    )
    share_experts: bool = setting(True, "An MoE layer's experts share the LoRA factor on the hidden side.")


@dataclass(frozen=True)
class AgentSettings(Settings):
    """How observations become actions."""

    section = "agent"
    kind: str = setting(
        "choose",
        "`choose` picks among listed options, `write` generates text, `small` is a Q-table or small network.",
        choices=tuple(KINDS),
    )
    layout: str = setting(
        "shared",
        "`choose`: `shared` caches rules and options as a prefix; `kev` has a full prompt per question.",
        choices=("shared", "kev"),
    )
    temperature: float = setting(
        1.0,
        "Sampling temperature, also applied in the loss. At least 0.01, or 0 to evaluate `write` greedily.",
        low=0,
        high=100,
    )
    top_k: int = setting(
        0, "`write`: sample among this many likeliest tokens, also in the loss. 0 is off.", low=0, high=2**24
    )
    top_p: float = setting(
        1.0,
        "`write`: sample among the fewest tokens with this much probability, also in the loss. 1 is off.",
        low=0,
        high=1,
    )
    min_p: float = setting(
        0.0,
        "`write`: sample among the tokens with at least this share of the highest probability, also in the "
        "loss. 0 is off.",
        low=0,
        high=1,
    )
    punctuation: bool | None = setting(
        None,
        "`choose`: punctuate observations, if the world can; by default for all but the embedded base.",
    )
    packed: bool | None = setting(
        None,
        "`choose`: pack sequences, and compute their common prefixes once. By default for a hidden size of "
        "256 or more, if a decision takes at most 256 tokens.",
    )
    row_lengths: int = setting(
        1,
        "Length buckets for padded sequences. More of them mean less padding and more compilation.",
        low=1,
        high=8,
    )
    thinking: bool = setting(False, "`write`: the chat template's enable_thinking, if it has one.")
    menu: bool = setting(False, "`write`: constrain decoding to the legal replies, if the world lists them.")
    max_reply_tokens: int = setting(
        64, "`write`: truncate a reply at this many tokens, with its stop token.", low=1, high=1_048_576
    )
    max_episode_tokens: int = setting(
        2048,
        "`write`: the context length. An episode ends when its whole chat would exceed it.",
        low=16,
        high=1_048_576,
    )

    @property
    def traits(self) -> AgentKind:
        return KINDS[self.kind]

    @property
    def truncation(self) -> dict[str, Any]:
        """Those of top-k, top-p and min-p that are on, by name. Greedy decoding uses none."""
        changed = (name for name in TRUNCATIONS if getattr(self, name) != getattr(AgentSettings, name))
        return {name: getattr(self, name) for name in changed} if self.temperature else {}

    @property
    def greedy_flag(self) -> str | None:
        """The flag, with its value, that leaves only the likeliest token to sample, if one does."""
        greedy = {"temperature": 0, "top_k": 1, "top_p": 0, "min_p": 1}
        flags = (
            f"{self.flag(name)} {value}" for name, value in greedy.items() if getattr(self, name) == value
        )
        return next(flags, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature < LOWEST_TEMPERATURE and (self.temperature > 0 or not self.traits.generates):
            raise InputError(
                f"--agent.temperature is {self.temperature}; it must be from {LOWEST_TEMPERATURE} to 100, "
                "or 0 with --agent.kind write."
            )
        if self.menu and self.thinking:
            raise InputError("--agent.menu leaves no room for --agent.thinking. Turn one of them off.")
