"""Which settings a run reads, by its agent kind and its objectives. config.json holds no others.

All functions take settings under their dotted names.
"""

from collections.abc import Mapping
from typing import Any

from tribes_jax.agents.settings import KINDS, TRUNCATIONS, AgentSettings
from tribes_jax.imports import is_import_path
from tribes_jax.rl.objectives import AGENT_DEFAULTS, OBJECTIVES, find_objective

_BOTH = ("choose", "write")
_OF_TRUNCATION = [f"agent.{name}" for name in TRUNCATIONS]
# The agent kinds that read a setting, or else its section. All kinds read what is not listed.
READERS = {
    **dict.fromkeys(("model", "lora", "agent", "rollout", "loss", "optim"), _BOTH),
    **dict.fromkeys(("league", "eval.opponent"), _BOTH),
    **dict.fromkeys(("critic", "agent.layout", "agent.punctuation", "agent.packed"), ("choose",)),
    **dict.fromkeys(("rollout.shared_noise", "rollout.shared_message_noise", "loss.discount"), ("choose",)),
    **dict.fromkeys(("loss.final_entropy", "loss.signalling", "loss.message_cost"), ("choose",)),
    **dict.fromkeys(("optim.head_lr_scale", "optim.whiten_head"), ("choose",)),
    **dict.fromkeys(("schedule.imitation_noise", "schedule.share_imitation"), ("choose",)),
    **dict.fromkeys(("teams", "filter", "schedule", "intrinsic", "rollout.retries"), ("write",)),
    **dict.fromkeys(("agent.thinking", "agent.menu", "loss.echo", "loss.echo_roles"), ("write",)),
    "loss.turn_discount": ("write",),
    **dict.fromkeys(("agent.max_reply_tokens", "agent.max_episode_tokens", *_OF_TRUNCATION), ("write",)),
    **dict.fromkeys(("log.update_kl", "log.base_kl", "log.traces_every"), ("write",)),
    "schedule.imitate_updates": _BOTH,
    "learner": ("small",),
    "agent.kind": (*_BOTH, "small"),
}
_IN_A_FORMULA = {f"loss.{name}" for objective in OBJECTIVES.values() for name in objective.reads}
_OF_A_POLICY_GRADIENT = {
    f"loss.{name}"
    for name in ("custom", "advantage", "advantage_scale", "normalisation", "entropy", "base_kl")
} | {"loss.turn_discount", "loss.final_entropy", "loss.signalling", "loss.message_cost"}
_OF_ADAM = {"optim.beta2", "optim.eps"}  # which still steps a head under Muon
_OF_A_CRITIC = {"loss.signalling", "loss.message_cost"}
# Each of these is read only if the other setting is not 0.
_NEEDS = {
    "loss.message_cost": "loss.signalling",
    **dict.fromkeys(("league.every", "league.share"), "league.size"),
    "loss.final_entropy": "optim.decay_updates",
    "rollout.shared_message_noise": "rollout.shared_noise",
    **dict.fromkeys(_OF_TRUNCATION, "agent.temperature"),
}
_OF_IMITATION = {"loss.teacher", "schedule.imitation_noise", "schedule.share_imitation"}
# By agent kind, the settings that it does not inherit from a config that was tuned for another kind.
_OF_AN_OBJECTIVE = {f"loss.{name}" for name in ("objective", "advantage", "normalisation", "clip_high")}
_NOT_INHERITED = {
    "choose": _OF_AN_OBJECTIVE
    | {"loss.entropy", "loss.base_kl", "loss.advantage_scale", "loss.teacher", "schedule.imitate_updates"},
    "write": _OF_AN_OBJECTIVE | {"loss.entropy", "loss.discount"},
}


def not_inherited(old_kind: str | None, kind: str | None) -> set[str]:
    """The settings that a change of agent kind resets. `None` is a kind that no layer has stated."""
    names = set() if kind == (old_kind or AgentSettings.kind) else _NOT_INHERITED.get(str(kind), set())
    return names if old_kind else names - _OF_AN_OBJECTIVE  # an objective stated for no kind suits both


def unread(values: Mapping[str, Any]) -> dict[str, str]:
    """For each setting that the run never reads, the reason, to follow "has no effect"."""
    kind, names = values["agent.kind"], _objective_names(values)
    objectives = list(map(find_objective, names))
    in_formulas = {f"loss.{name}" for objective in objectives for name in objective.reads}
    reinforces = any(objective.advantage for objective in objectives)

    def reason(name: str) -> str | None:
        if not _kind_reads(kind, name):
            return f"with --agent.kind {kind}"
        if name in _IN_A_FORMULA - in_formulas or (name in _OF_A_POLICY_GRADIENT and not reinforces):
            return f"with --loss.objective {' or '.join(names)}"
        if name in _OF_IMITATION and not (values["schedule.imitate_updates"] or "imitation" in names):
            return "in a run that does not imitate"
        if name == "loss.advantage" and _kind_reads(kind, "critic") and values["critic.enabled"]:
            return "with --critic.enabled"
        if name in _OF_ADAM and values["optim.algorithm"] == "muon" and not KINDS[kind].has_head:
            return "with --optim.algorithm muon"
        if name in _OF_A_CRITIC and not values["critic.enabled"]:
            return "without --critic.enabled"
        if name in _NEEDS and values[_NEEDS[name]] == 0:
            return f"with --{_NEEDS[name].replace('_', '-')} 0"
        return None

    return {name: why for name in values if (why := reason(name))}


def automatic(values: Mapping[str, Any]) -> dict[str, Any]:
    """The value that each unset `loss` setting takes, unless that differs after the schedule's switch.

    `values` may be a file's, unchecked.
    """
    if (defaults := AGENT_DEFAULTS.get(str(values.get("agent.kind")))) is None:
        return {}
    found: dict[str, Any] = {"loss.objective": defaults[0], "loss.entropy": defaults[1]}
    names = [name for name in _objective_names(values) if name in OBJECTIVES or is_import_path(name)]
    objectives = [own for own in map(find_objective, names) if own.advantage]
    for name in ("advantage", "normalisation", "clip", "clip_high"):
        readers = [own for own in objectives if name in own.reads or f"loss.{name}" not in _IN_A_FORMULA]
        meanings = [own.defaults(values.get("loss.clip"))[name] for own in readers or objectives]
        if meanings and meanings[0] == meanings[-1]:
            found[f"loss.{name}"] = meanings[0]
    return found


def used(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the run reads, with the loss's unset ones filled in."""
    filled = {name: value for name, value in automatic(values).items() if values[name] is None}
    skipped = unread(values)
    return {name: filled.get(name, value) for name, value in values.items() if name not in skipped}


def _kind_reads(kind: str, name: str) -> bool:
    return kind in READERS.get(name, READERS.get(name.partition(".")[0], (kind,)))


def _objective_names(values: Mapping[str, Any]) -> list[str]:
    """The run's objective, and the one that its schedule switches to."""
    kind, switch = str(values.get("agent.kind")), "schedule.then_objective"
    if kind not in AGENT_DEFAULTS:
        return []
    names = [
        values.get("loss.objective") or AGENT_DEFAULTS[kind][0],
        _kind_reads(kind, switch) and values.get(switch),
    ]
    return list(dict.fromkeys(str(name) for name in names if name))
