"""The `rollout`, `loss`, `critic`, `optim` and `mesh` sections."""

from dataclasses import dataclass

from tribes_jax.errors import InputError
from tribes_jax.settings import Settings, setting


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
        "Decisions in the model at once on a device while acting; by default sized to the base.",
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.worlds % self.group_size:
            raise InputError(
                f"--rollout.worlds ({self.worlds}) must be a multiple of "
                f"--rollout.group-size ({self.group_size})."
            )


@dataclass(frozen=True)
class LossSettings(Settings):
    """The clipped policy gradient."""

    section = "loss"
    discount: float = setting(0.7, "Weight of a reward one tick later.", low=0, high=1)
    clip: float = setting(0.2, "How far a probability ratio may leave 1 and still be pushed.", low=0, high=10)
    entropy: float = setting(0.005, "Weight of the entropy bonus.", low=0, high=10)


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
    lr: float = setting(3e-3, "Peak learning rate.", low=0, high=1)
    decay_updates: int = setting(
        0, "Updates over which the rate falls by a cosine; 0 keeps it constant.", low=0, high=10_000_000
    )
    final_lr_share: float = setting(0.1, "Share of the peak rate left after the decay.", low=0, high=1)
    max_grad_norm: float = setting(1.0, "Each team's gradient is clipped to this norm.", low=1e-6, high=1e6)
    minibatches: int | None = setting(
        None,
        "Optimizer steps in one pass over a rollout; by default one for each 1,024 decisions that a team "
        "could make, and at most 32.",
        low=1,
        high=4096,
    )
    epochs: int = setting(1, "Passes over each rollout.", low=1, high=64)
    microbatch: int | None = setting(
        None,
        "Decisions in the model at once on a device while learning; by default sized to the base.",
        low=1,
        high=65_536,
    )
    remat: bool = setting(False, "Recompute each layer in the backward pass: less memory, more time.")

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
