"""Each experiment's variants, as overrides of the preset."""

from typing import Any

PRESET = "tribes-tiny-social"

_WEIGHTS: dict[str, dict[str, Any]] = {
    f"w = {w:g}": {"env.individual_weights": (w,)} for w in (0, 0.1, 0.3, 0.7, 0.9)
}
_WEIGHTS["mixed"] = {"env.individual_weights": (0.1, 0.3, 0.7, 0.9)}
# Speech then learns only from what kin gain by hearing it.
_UNPAID = {"loss.signalling": 0, "critic.speech_scale": 0.6}
_TAUGHT = {"loss.teacher": "talker", "schedule.imitate_updates": 15}

EXPERIMENTS: dict[str, dict[str, dict[str, Any]]] = {
    "ablation": {
        "the preset": {},
        "no shared noise": {"rollout.shared_noise": 0},
        "shared message noise": {"rollout.shared_message_noise": True},
        "no signalling": _UNPAID,
        "no message cost": {"loss.message_cost": 0},
        "credit for speech": {"critic.speech_scale": 0.3},
        "constant entropy": {"loss.entropy": 0.045, "loss.final_entropy": None},
        "discount 0.97": {"loss.discount": 0.97},
        "lambda 0.8": {"critic.trace": 0.8},
    },
    "weights": _WEIGHTS,
    # Shared noise credits a unit with what others do at the same time, which blurs the weight's effect.
    "weights-own-noise": {name: own | {"rollout.shared_noise": 0} for name, own in _WEIGHTS.items()},
    "taught": {
        "imitation alone": _TAUGHT
        | {"updates": _TAUGHT["schedule.imitate_updates"], "optim.decay_updates": 0},
        "then no signalling": _TAUGHT | _UNPAID,
        "then no signalling, low entropy": _TAUGHT | _UNPAID | {"loss.entropy": 0.01},
        "then the preset": _TAUGHT,
    },
}
