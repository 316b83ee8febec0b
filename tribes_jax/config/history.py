"""The settings that a run was really trained with. config.json has only those since its last resume."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tribes_jax import envs
from tribes_jax.config.schema import Config, effective
from tribes_jax.envs.text.endpoint_settings import ENDPOINT_LIMITS
from tribes_jax.errors import InputError
from tribes_jax.runs.folder import PROVENANCE, Run
from tribes_jax.runs.provenance import later_starts

# These say what is saved and how the work is laid out. They change a result by rounding at most.
_MECHANICS = (
    *("checkpoint.", "log.", "mesh."),
    *("rollout.max_in_flight", "optim.microbatch", "optim.remat"),
    *("agent.row_lengths", "agent.packed", "model.unroll"),
    *(f"env.{name}" for name in ENDPOINT_LIMITS),
)


class Period(NamedTuple):
    """Consecutive updates that were trained with the same settings."""

    after: int  # it begins with the next update, and lasts until the next period
    settings: dict[str, Any]


def affects_learning(name: str) -> bool:
    """Whether the weights after a given update depend on this setting."""
    return name != "updates" and not name.startswith(("eval.", *_MECHANICS))


def comparable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted settings in a form that is equal whenever their meaning is."""
    values = effective(values) if "agent.kind" in values else values  # and not only a part of them
    found = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    if "lora.targets" in found:
        found["lora.targets"] = tuple(sorted(set(found["lora.targets"])))
    return found


def with_decay_end(period: Period) -> Period:
    """A decay that follows `updates` is another schedule for each number of them."""
    own = period.settings
    end = own["updates"] if own["optim.decay_updates"] is None else own["optim.decay_updates"]
    return period._replace(settings=own | {"optim.decay_updates": end})


def periods(run: Run, config: Config) -> list[Period]:
    """Oldest first. `config` is the run's stored one. Periods that a later resume rewound are left out."""
    provenance, settings = run.provenance(), comparable(config.flat())
    found: list[Period] = []
    try:
        for start in reversed(later_starts(provenance)):
            if not found or start["update"] < found[-1].after:
                found.append(Period(int(start["update"]), settings))
            # A resume may find the base in another folder, but never with other weights.
            undone = {name: old for name, (old, _) in start["changed"].items() if name != "model.base"}
            settings = settings | comparable({name: undone[name] for name in undone if name in settings})
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{run.folder / PROVENANCE} is damaged. Restore it from a copy.") from None
    if not found or found[-1].after > 0:
        found.append(Period(0, settings))
    return found[::-1]


def rules(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The world's settings that must be equal for scores to be comparable."""
    others = [f"env.{name}" for name in envs.settings_class(settings["env.name"]).world_spec.not_rules]
    found = {
        name: value for name, value in settings.items() if name.startswith("env.") and name not in others
    }
    # Scores also depend on the fixed opponents, but not on how the trained seats share adapters.
    fixed = tuple(own for own in settings.get("teams.seats", ()) if not re.search(r"(?i)(^|=)team:", own))
    return found | {"teams.seats": fixed, "eval.opponent": settings.get("eval.opponent")}
