"""The `rollout`, `loss`, `filter`, `schedule`, `intrinsic`, `critic`, `optim` and `mesh` sections."""

from dataclasses import dataclass, replace
from typing import Any

from tribes_jax.errors import InputError
from tribes_jax.imports import import_path, is_import_path
from tribes_jax.rl.objectives import AGENT_DEFAULTS, ESTIMATORS, NORMALISATIONS, OBJECTIVES, find_objective
from tribes_jax.settings import MAX_UPDATES, Settings, setting

PRETRAINED_LR = 1e-4


class EmbeddedBaseRate(float):
    """A default or preset learning rate that suits only the embedded base. Others get `PRETRAINED_LR`."""


@dataclass(frozen=True)
class RolloutSettings(Settings):
    """The episodes that are collected for one update."""

    section = "rollout"
    worlds: int = setting(
        16, "Episodes in each update, over all devices: the batch size.", low=1, high=65_536
    )
    group_size: int = setting(
        2,
        "Episodes that share a task and a seed, and are each other's baseline (TRL's num_generations).",
        low=1,
        high=1024,
    )
    max_in_flight: int | None = setting(
        None,
        "Sampling batch size on each device, in decisions of the longest kind; by default sized to the "
        "base. With `write` it counts chats, by default 32.",
        low=1,
        high=65_536,
    )
    shared_noise: float = setting(
        0.0,
        "`choose`: fraction of ticks in which a world's units sample with the same noise, and so explore "
        "together. It biases the gradient toward what pays when all do it. Evaluation never shares noise.",
        low=0,
        high=1,
    )
    shared_message_noise: bool = setting(
        True, "`choose`: shared noise applies to messages too, so that units tend to say the same."
    )
    retries: int = setting(3, "`write`: retries of an episode whose world raises an error.", low=0, high=100)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.worlds % self.group_size:
            raise InputError(
                f"--rollout.worlds ({self.worlds}) must be a multiple of "
                f"--rollout.group-size ({self.group_size})."
            )


@dataclass(frozen=True)
class LossSettings(Settings):
    """The objective, its advantage, and the terms beside it."""

    section = "loss"
    objective: str | None = setting(
        None,
        f"One of {', '.join(OBJECTIVES)}, or your own as package.module:function. By default `ppo` with "
        "`choose` and `dppo` with `write`.",
    )
    advantage: str | None = setting(
        None,
        "The return less its group's mean (`group_mean`), also divided by the group's standard deviation "
        "(`group_std`) or standardised over the batch (`batch_std`); or package.module:function. By default "
        "the objective's.",
    )
    normalisation: str | None = setting(
        None,
        "Average the loss over all tokens, over each sequence and then the sequences, or over sequences "
        "times their maximum length; or sum it. By default the objective's.",
        choices=NORMALISATIONS,
    )
    clip: float | None = setting(
        None,
        "PPO's epsilon: ratios are clipped below at 1 minus this. By default 0.2, and 0.0003 for `gspo`.",
        low=0,
        high=10,
    )
    clip_high: float | None = setting(
        None,
        "Ratios are clipped above at 1 plus this. By default --loss.clip, but 0.28 for `dapo`, 4 for `cispo` "
        "and 0.0004 for `gspo`.",
        low=0,
        high=1000,
    )
    discount: float = setting(0.7, "`choose`: the discount factor gamma, per tick.", low=0, high=1)
    turn_discount: float | None = setting(
        None,
        "`write`: credit each reply with only the rewards that follow it, discounted by this per turn. By "
        "default all replies get the episode's return.",
        low=0,
        high=1,
    )
    entropy: float | None = setting(
        None, "Entropy bonus coefficient; by default 0.005 with `choose` and 0 with `write`.", low=0, high=10
    )
    final_entropy: float | None = setting(
        None,
        "`choose`: the entropy coefficient moves linearly to this until --optim.decay-updates; by default "
        "it is constant.",
        low=0,
        high=10,
    )
    signalling: float = setting(
        0.0,
        "`choose`, with a critic: positive signalling. A speaker is rewarded for what its message tells "
        "about the world's secret. This scales that reward; actions' advantages have the scale 1.",
        low=0,
        high=100,
    )
    message_cost: float = setting(
        0.0,
        "What speaking costs against that reward, as a fraction of an average message's. Silence earns 0, so "
        "units that know little keep quiet.",
        low=0,
        high=1,
    )
    base_kl: float = setting(
        0.0,
        "KL penalty coefficient (TRL's beta), to the base or to a warm start's adapter.",
        low=0,
        high=1000,
    )
    advantage_scale: float = setting(1.0, "Multiplies every advantage.", low=0, high=1000)
    custom: str | None = setting(
        None, "Your own formula in place of the objective's, whose defaults stay: package.module:function."
    )
    mask_high: float = setting(
        0.2, "`dppo` stops raising a token whose probability has risen by more than this.", low=0, high=1
    )
    mask_low: float = setting(
        0.2, "`dppo` stops lowering a token whose probability has fallen by more than this.", low=0, high=1
    )
    sampler_kl: float = setting(
        0.001, "Weight in `dppo` of the squared log ratio to the sampling policy.", low=0, high=1000
    )
    echo: float = setting(
        0.0, "`write`: weight of ECHO, the cross-entropy of the world's replies.", low=0, high=1000
    )
    echo_roles: tuple[str, ...] = setting(
        ("user",), "The roles whose messages ECHO predicts.", choices=("user", "system")
    )
    teacher: str | None = setting(
        None, "The scripted player that is imitated; with `write`, by default the world's best."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in (("objective", OBJECTIVES), ("advantage", ESTIMATORS)):
            if is_import_path(value := getattr(self, name)):
                object.__setattr__(self, name, import_path(value, self.flag(name)))
            elif value is not None:
                object.__setattr__(self, name, "_".join(value.lower().replace("-", " ").split()))
                if getattr(self, name) not in choices:
                    raise InputError(
                        f"{self.flag(name)} is {value[:100]!r}; choose from {', '.join(choices)}, or give "
                        "package.module:function."
                    )
        if self.objective == "echo" and not self.echo:
            raise InputError("--loss.objective echo is ECHO alone, which needs a weight. Give --loss.echo 1.")
        if self.custom and is_import_path(self.objective):
            raise InputError("--loss.objective and --loss.custom both name a function. Give only one.")

    def objective_for(self, kind: str) -> str:
        return self.objective or AGENT_DEFAULTS[kind][0]

    def resolved(self, kind: str, objective: str) -> "LossSettings":
        """With what is unset filled in, for an agent kind and for the objective of one phase."""
        own = find_objective(objective)
        defaults = own.defaults(self.clip) | {"entropy": AGENT_DEFAULTS[kind][1]}
        # Imitation is a plain mean, whatever the policy gradient after it is set to.
        unset: dict[str, Any] = {
            key: value for key, value in defaults.items() if getattr(self, key) is None or not own.advantage
        }
        return replace(self, **unset)


@dataclass(frozen=True)
class FilterSettings(Settings):
    """Which episodes of the `write` agent are left out of an update."""

    section = "filter"
    zero_advantage: bool = setting(True, "Drop an episode whose advantage is 0.")
    repetition: bool = setting(False, "Drop an episode with a long run of nearly certain tokens.")
    repetition_window: int = setting(3000, "Sampled tokens in such a run.", low=1, high=10_000_000)
    repetition_probability: float = setting(0.99, "Each has a probability above this.", low=0, high=1)
    gibberish: bool = setting(False, "Drop an episode that sampled a rare token at a very low probability.")
    gibberish_token_id: int = setting(100_000, "Rare tokens have ids above this.", low=0, high=2**31 - 1)
    gibberish_offset: float = setting(
        2.0, "Very low means this many nats below the uniform log-probability.", low=-100, high=100
    )
    refill: bool = setting(
        True, "Dynamic sampling: play more groups until --rollout.worlds episodes pass the filters."
    )
    max_batches: int = setting(
        10,
        "An update plays at most this many times --rollout.worlds. If none is trainable, the run stops.",
        low=1,
        high=10_000,
    )


@dataclass(frozen=True)
class ScheduleSettings(Settings):
    """The phases of training: observe, imitate, follow `loss`, switch. `choose` has only the middle two."""

    section = "schedule"
    data_settings = ("sft_data",)
    observe_updates: int = setting(
        0, "The first updates only predict the world's replies.", low=0, high=MAX_UPDATES
    )
    observe_player: str | None = setting(
        None, "The scripted player that acts in those updates; by default the model does."
    )
    imitate_updates: int = setting(
        0, "The next updates imitate --loss.teacher, or --schedule.sft-data.", low=0, high=MAX_UPDATES
    )
    sft_data: str | None = setting(
        None, "A file of chats for supervised warm-up: one epoch, unless --schedule.imitate-updates is given."
    )
    sft_data_sha256: str | None = setting(None, "That file's SHA-256. Set automatically.")
    imitation_noise: float = setting(
        0.0,
        "`choose`: the fraction of moves that the player `random` makes while imitating. The label is still "
        "the teacher's answer, so the data covers states that the teacher would not reach.",
        low=0,
        high=1,
    )
    share_imitation: bool = setting(
        False,
        "`choose`: one adapter imitates on all teams' decisions and is copied to every team, which needs "
        "fewer updates.",
    )
    switch_after: int | None = setting(
        None, "The last update before the next two settings take over.", low=0, high=MAX_UPDATES
    )
    then_objective: str | None = setting(
        None, "--loss.objective after the switch; by default the same.", choices=tuple(OBJECTIVES)
    )
    then_echo: float | None = setting(
        None, "--loss.echo after the switch; by default the same.", low=0, high=1000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        changes = self.then_objective is not None or self.then_echo is not None
        if changes and self.switch_after is None:
            raise InputError("The schedule does not say when to switch. Give --schedule.switch-after.")
        if not changes and self.switch_after is not None:
            raise InputError(
                "--schedule.switch-after would change nothing. "
                "Give --schedule.then-objective or --schedule.then-echo."
            )
        before = self.observe_updates + self.imitate_updates
        if self.switch_after is not None and self.switch_after < before:
            raise InputError(
                f"--schedule.switch-after ({self.switch_after}) lies within the {before} updates that "
                f"observe and imitate. It counts from the run's start: give {before} or more."
            )


@dataclass(frozen=True)
class IntrinsicSettings(Settings):
    """A reward for the `write` agent from its own predictions of the world's replies."""

    section = "intrinsic"
    signal: str = setting(
        "none",
        "`surprise` rewards replies that the model predicts badly, and `progress` those that one gradient "
        "step makes likelier.",
        choices=("none", "surprise", "progress"),
    )
    weight: float = setting(0.05, "Multiplies the signal, which lies between 0 and 1.", low=0, high=1e6)
    anneal_updates: int = setting(
        0,
        "RL updates over which the weight falls linearly to 0; 0 keeps it constant.",
        low=0,
        high=MAX_UPDATES,
    )


@dataclass(frozen=True)
class CriticSettings(Settings):
    """`choose`: a value function in place of the group baseline. It is never exported."""

    section = "critic"
    enabled: bool = setting(
        False, "Train a critic for each team, and give each question its own GAE advantage."
    )
    trace: float = setting(
        0.3, "GAE's lambda: 0 is the one-step TD error, and 1 the Monte Carlo return.", low=0, high=1
    )
    speech_scale: float = setting(
        0.3, "Standard deviation of the advantages of speech; that of actions is 1.", low=0, high=100
    )
    width: int = setting(64, "Hidden width of the critic.", low=1, high=4096)
    lr: float = setting(0.01, "The critic's learning rate.", low=0, high=1)


@dataclass(frozen=True)
class OptimSettings(Settings):
    """The optimizer, with a separate state for each team."""

    section = "optim"
    algorithm: str = setting(
        "adam",
        "AdamW, or Muon for the LoRA factors. Muon's steps are orthogonal, and have the size of Adam's.",
        choices=("adam", "muon"),
    )
    lr: float = setting(
        EmbeddedBaseRate(3e-3),
        "Peak learning rate. On any base but the embedded one, the default is 0.0001.",
        low=0,
        high=1,
    )
    head_lr_scale: float = setting(
        1.0, "`choose`: the pointer head's learning rate is this multiple of the adapter's.", low=0, high=1e6
    )
    whiten_head: bool = setting(
        False, "`choose`: precondition the pointer head's steps by whitening the hidden states that it reads."
    )
    warmup_updates: int = setting(0, "Updates of linear learning-rate warm-up.", low=0, high=MAX_UPDATES)
    decay_updates: int | None = setting(
        0,
        "The update at which the learning rate's cosine decay ends. `auto` is --updates, and 0 is no decay.",
        low=0,
        high=MAX_UPDATES,
    )
    decay_start: int | None = setting(
        None,
        "The update after which the decay begins; by default the end of the warm-up.",
        low=0,
        high=MAX_UPDATES,
    )
    final_lr_share: float = setting(0.1, "The final learning rate, as a fraction of the peak.", low=0, high=1)
    beta1: float = setting(0.9, "Adam's beta1, and Muon's momentum.", low=0, high=0.999999)
    beta2: float = setting(0.999, "Adam's beta2.", low=0, high=0.999999)
    eps: float = setting(1e-8, "Adam's epsilon.", low=1e-30, high=1)
    weight_decay: float = setting(0.0, "AdamW's decoupled weight decay.", low=0, high=100)
    max_grad_norm: float | None = setting(
        1.0, "Each team's gradient is clipped to this norm; `none` turns clipping off.", low=1e-6, high=1e6
    )
    minibatches: int | None = setting(
        None,
        "Optimizer steps in each epoch; by default one for each 1,024 decisions that a team "
        "could make, and at most 32. With `write` the default is one.",
        low=1,
        high=4096,
    )
    epochs: int = setting(1, "Passes over each rollout (TRL's num_iterations).", low=1, high=64)
    microbatch: int | None = setting(
        None,
        "Gradient accumulation's batch size on each device, in decisions of the longest kind (with `write`: "
        "episodes of the greatest length; shorter ones are packed); by default sized to the base.",
        low=1,
        high=65_536,
    )
    remat: bool = setting(False, "Gradient checkpointing of each layer: less memory, more time.")

    def minibatch_count(self, most_decisions: int) -> int:
        return self.minibatches or min(32, -(-most_decisions // 1024))


@dataclass(frozen=True)
class MeshSettings(Settings):
    """How the devices are arranged."""

    section = "mesh"
    data: int | None = setting(None, "Data-parallel devices; by default all that are left.", low=1, high=4096)
    model: int = setting(
        1, "Tensor-parallel devices, over which the base's weights are sharded.", low=1, high=4096
    )

    def data_among(self, devices: int) -> int:
        data = self.data or max(1, devices // self.model)
        if data * self.model != devices:
            raise InputError(
                f"--mesh.data ({data}) times --mesh.model ({self.model}) must equal the number of devices "
                f"({devices}). Change them, or choose the number of devices with --devices."
            )
        return data
