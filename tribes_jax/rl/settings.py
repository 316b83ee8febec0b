"""The `rollout`, `loss`, `filter`, `schedule`, `intrinsic`, `critic`, `optim` and `mesh` sections."""

from dataclasses import dataclass, replace
from typing import ClassVar

from tribes_jax.errors import InputError
from tribes_jax.settings import MAX_UPDATES, Settings, setting

POLICY_GRADIENTS = ("dppo", "importance", "clipped")
OBJECTIVES = (*POLICY_GRADIENTS, "imitation", "echo")
PRETRAINED_LR = 1e-4


class EmbeddedBaseRate(float):
    """A default or preset learning rate that suits only the embedded base. Others get `PRETRAINED_LR`."""


@dataclass(frozen=True)
class RolloutSettings(Settings):
    """The experience of one update."""

    section = "rollout"
    worlds: int = setting(16, "Worlds played in each update, over all devices.", low=1, high=65_536)
    group_size: int = setting(
        2, "Worlds that share a key and serve as each other's baseline.", low=1, high=1024
    )
    max_in_flight: int | None = setting(
        None,
        "Room in the model on a device while acting, in decisions of the longest kind; by default sized to "
        "the base. With `write` it counts chats, by default 32.",
        low=1,
        high=65_536,
    )
    shared_noise: float = setting(
        0.0,
        "Share of ticks in which a world's units sample with the same noise, and so explore together. "
        "That biases learning toward what is good if all do it. Evaluation never shares noise.",
        low=0,
        high=1,
    )
    retries: int = setting(
        3, "With `write`: times that an episode is played again when its world fails.", low=0, high=100
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.worlds % self.group_size:
            raise InputError(
                f"--rollout.worlds ({self.worlds}) must be a multiple of "
                f"--rollout.group-size ({self.group_size})."
            )


@dataclass(frozen=True)
class LossSettings(Settings):
    """What is minimised. `choose` reads the first four and `teacher`; `write` all but the first two."""

    section = "loss"
    discount: float = setting(0.7, "Weight of a reward one tick later.", low=0, high=1)
    entropy: float = setting(0.005, "Weight of the entropy bonus.", low=0, high=10)
    clip: float = setting(0.2, "How far a probability ratio may leave 1 and still be pushed.", low=0, high=10)
    custom: str | None = setting(
        None, "A loss of your own in place of the policy gradient, as package.module:function."
    )
    objective: str = setting(
        "dppo",
        "The loss on what is written: Prime-RL's default, Tinker's importance sampling, the clipped ratio, "
        "imitation of a scripted player, or `echo`: no such loss, which leaves ECHO alone.",
        choices=OBJECTIVES,
    )
    mask_high: float = setting(
        0.2, "`dppo` stops raising a token whose probability has risen by more than this.", low=0, high=1
    )
    mask_low: float = setting(
        0.2, "`dppo` stops lowering a token whose probability has fallen by more than this.", low=0, high=1
    )
    advantage_scale: float = setting(1.0, "Multiplies every advantage.", low=0, high=1000)
    sampler_kl: float = setting(
        0.001, "Weight in `dppo` of the squared log ratio to the sampler.", low=0, high=1000
    )
    base_kl: float = setting(
        0.0, "Weight of the KL to the starting policy: the base, or a warm start's adapter.", low=0, high=1000
    )
    echo: float = setting(0.0, "Weight of ECHO, the cross-entropy of the world's replies.", low=0, high=1000)
    echo_roles: tuple[str, ...] = setting(
        ("user",), "The roles whose messages ECHO predicts.", choices=("user", "system")
    )
    teacher: str | None = setting(
        None, "The scripted player that is imitated; with `write`, by default the world's best."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective == "echo" and not self.echo:
            raise InputError("--loss.objective echo is ECHO alone, which needs a weight. Give --loss.echo 1.")


@dataclass(frozen=True)
class FilterSettings(Settings):
    """Which episodes of the `write` agent are left out of an update."""

    section = "filter"
    zero_advantage: bool = setting(True, "Drop an episode whose reward is exactly its group's mean.")
    repetition: bool = setting(False, "Drop an episode with a long run of nearly certain tokens.")
    repetition_window: int = setting(3000, "Sampled tokens in such a run.", low=1, high=10_000_000)
    repetition_probability: float = setting(0.99, "Each of them is likelier than this.", low=0, high=1)
    gibberish: bool = setting(False, "Drop an episode that sampled a rare token against long odds.")
    gibberish_token_id: int = setting(100_000, "Rare tokens have ids above this.", low=0, high=2**31 - 1)
    gibberish_offset: float = setting(
        2.0, "Long odds are this many nats below a uniform choice.", low=-100, high=100
    )
    refill: bool = setting(True, "Play more groups until --rollout.worlds episodes are left to train on.")
    max_batches: int = setting(
        10,
        "An update plays at most this many times --rollout.worlds. If none is trainable, the run stops.",
        low=1,
        high=10_000,
    )


@dataclass(frozen=True)
class ScheduleSettings(Settings):
    """How the loss changes on the way: observe, imitate, follow `loss`, switch. `choose` only imitates."""

    section = "schedule"
    observe_updates: int = setting(
        0, "The first updates only predict the world's replies.", low=0, high=MAX_UPDATES
    )
    observe_player: str | None = setting(
        None, "The scripted player that acts in those updates; by default the model does."
    )
    imitate_updates: int = setting(0, "The next updates imitate --loss.teacher.", low=0, high=MAX_UPDATES)
    imitation_noise: float = setting(
        0.0,
        "`choose`: the share of those updates' moves that the player `random` makes. The teacher's answer is "
        "still the one learned, also in states that its own play would not reach.",
        low=0,
        high=1,
    )
    share_imitation: bool = setting(
        False,
        "`choose`: the first team's adapter imitates on all teams' decisions, and replaces the others. It "
        "learns in a fraction of the updates.",
    )
    switch_after: int | None = setting(
        None, "The last update before the next two settings take over.", low=0, high=MAX_UPDATES
    )
    then_objective: str | None = setting(
        None, "--loss.objective after the switch; by default the same.", choices=OBJECTIVES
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
        opening = self.observe_updates + self.imitate_updates
        if self.switch_after is not None and self.switch_after < opening:
            raise InputError(
                f"--schedule.switch-after ({self.switch_after}) lies within the {opening} updates that "
                f"observe and imitate. It counts from the run's start: give {opening} or more."
            )


@dataclass(frozen=True)
class IntrinsicSettings(Settings):
    """A reward for the `write` agent from its own predictions of the world's replies."""

    section = "intrinsic"
    signal: str = setting(
        "none",
        "`surprise` pays for replies that the model did not expect, and `progress` for those that one step "
        "of learning makes likelier.",
        choices=("none", "surprise", "progress"),
    )
    weight: float = setting(0.05, "Multiplies the signal, which lies between 0 and 1.", low=0, high=1e6)
    anneal_updates: int = setting(
        0, "Updates of reinforcement over which the weight falls to 0; 0 keeps it.", low=0, high=MAX_UPDATES
    )


@dataclass(frozen=True)
class CriticSettings(Settings):
    """A learned baseline in place of the group's. It is no part of the policy, nor of an export."""

    section = "critic"
    enabled: bool = setting(False, "Train a critic for each team, and credit each question apart.")
    trace: float = setting(
        0.3, "The lambda of GAE: 0 trusts the critic after one tick, and 1 never does.", low=0, high=1
    )
    speech_scale: float = setting(
        0.3, "Spread of the advantages of what is said, beside 1 for what is done.", low=0, high=100
    )
    width: int = setting(64, "Hidden width of the critic.", low=1, high=4096)
    lr: float = setting(0.01, "The critic's learning rate.", low=0, high=1)


@dataclass(frozen=True)
class OptimSettings(Settings):
    """Adam, with a state of its own for each team."""

    section = "optim"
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
    warmup_updates: int = setting(
        0, "Updates over which the rate rises in equal steps to its peak.", low=0, high=MAX_UPDATES
    )
    decay_updates: int | None = setting(
        0,
        "The update at which a cosine decay of the rate ends. `auto` is --updates, and 0 keeps it constant.",
        low=0,
        high=MAX_UPDATES,
    )
    decay_start: int | None = setting(
        None, "The update after which it begins; by default the last of the warm-up.", low=0, high=MAX_UPDATES
    )
    final_lr_share: float = setting(0.1, "Share of the peak rate left after the decay.", low=0, high=1)
    beta1: float = setting(0.9, "Decay of Adam's mean gradient.", low=0, high=0.999999)
    beta2: float = setting(0.999, "Decay of Adam's mean squared gradient.", low=0, high=0.999999)
    eps: float = setting(1e-8, "Added to the root of that mean square.", low=1e-30, high=1)
    weight_decay: float = setting(0.0, "AdamW's decay, which the learning rate multiplies.", low=0, high=100)
    max_grad_norm: float | None = setting(
        1.0, "Each team's gradient is clipped to this norm; `none` leaves it as it is.", low=1e-6, high=1e6
    )
    minibatches: int | None = setting(
        None,
        "Optimizer steps in one pass over a rollout; by default one for each 1,024 decisions that a team "
        "could make, and at most 32. With `write` the default is one.",
        low=1,
        high=4096,
    )
    epochs: int = setting(1, "Passes over each rollout.", low=1, high=64)
    microbatch: int | None = setting(
        None,
        "Room in the model on a device while learning, in decisions of the longest kind (with `write`: "
        "episodes); by default sized to the base.",
        low=1,
        high=65_536,
    )
    remat: bool = setting(False, "Recompute each layer in the backward pass: less memory, more time.")

    _run_updates: ClassVar[int]  # no setting, and never stored: a Config puts its own here

    def for_run(self, updates: int) -> "OptimSettings":
        own = replace(self)
        object.__setattr__(own, "_run_updates", updates)
        return own

    @property
    def decay_end(self) -> int:
        return self._run_updates if self.decay_updates is None else self.decay_updates

    def minibatch_count(self, most_decisions: int) -> int:
        return self.minibatches or min(32, -(-most_decisions // 1024))


@dataclass(frozen=True)
class MeshSettings(Settings):
    """How the devices are arranged."""

    section = "mesh"
    data: int | None = setting(
        None, "Devices that share out the worlds; by default all that are left.", low=1, high=4096
    )
    model: int = setting(1, "Devices that share out the base's weights.", low=1, high=4096)

    def data_among(self, devices: int) -> int:
        data = self.data or max(1, devices // self.model)
        if data * self.model != devices:
            raise InputError(
                f"--mesh.data ({data}) times --mesh.model ({self.model}) must equal the number of devices "
                f"({devices}). Change them, or choose the number of devices with --devices."
            )
        return data
