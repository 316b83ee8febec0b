"""What may change when a run is resumed, and what may not."""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tribes_jax.config.schema import Config, effective, flag
from tribes_jax.config.values import show
from tribes_jax.envs.text_protocol import POLICY
from tribes_jax.errors import InputError
from tribes_jax.runs.folder import LATEST, STABLE, WARM_START, Run, adapter_snapshots
from tribes_jax.terminal import shell_path

# These determine the shape or the meaning of the saved weights.
LOCKED = (
    *("env.name", "env.factions", "model.random_weights"),
    *("lora.rank", "lora.alpha", "lora.targets", "lora.share_experts"),
    *("agent.kind", "agent.layout", "agent.punctuation"),
    *("critic.enabled", "critic.width", "optim.algorithm", "optim.whiten_head", "league.size"),
)


def changes(old: Config, new: Config) -> dict[str, list[Any]]:
    """[old, new] for each setting that differs."""
    before, after = effective(old.flat()), effective(new.flat())
    return {name: [before.get(name), value] for name, value in after.items() if before.get(name) != value}


def check_checkpoints(run: Run) -> None:
    """A run with no checkpoint starts again, unless it once had one."""
    if run.update is not None:
        return
    snapshots = [path for path in adapter_snapshots(run.folder).values() if (path / STABLE).exists()]
    if snapshots or any((run.folder / name).exists() for name in (LATEST, WARM_START)):
        weights = f", or begin a new run with `--warm-start {shell_path(snapshots[-1])}`" if snapshots else ""
        raise InputError(
            f"Cannot resume {run}: its checkpoints are gone. Restore its checkpoints/ from a copy{weights}."
        )


def check_settings(run: Run, old: Config, new: Config, *, fork: bool) -> None:
    """Refuse what can be told from the settings alone, before anything is fetched."""
    changed = changes(old, new)
    if set(old.lora.targets) == set(new.lora.targets):
        changed.pop("lora.targets", None)
    locked = list(LOCKED)
    if not Path(new.model.base).expanduser().is_dir():  # a folder may have moved; its digest will tell
        locked.append("model.base")
    revision = (new.model.revision or "").lower()
    if re.fullmatch(r"[0-9a-f]+", revision) and not (old.model.revision or "").startswith(revision):
        locked.append("model.revision")
    for name in locked:
        if name in changed:
            was, now = map(show, changed[name])
            raise _refusal(run, flag(name), was, now, "Leave that setting out, or start a new run.")
    if not new.agent.traits.has_base:
        check_learners(run, old, new)
    if new.critic.enabled and _fact_sizes(old) != _fact_sizes(new):
        names = ", ".join(flag(name) for name in changed if name.startswith("env."))
        raise InputError(
            f"Cannot resume {run}: its critic cannot read what units observe after this change of {names}. "
            f"Keep its adapters with `--warm-start {shell_path(str(run))}`."
        )
    if "seed" in changed and not fork:
        raise _refusal(run, "--seed", old.seed, new.seed, "Add --out to fork the run with the new seed.")
    if new.updates < (run.update or 0):
        raise InputError(
            f"{run} is past --updates {new.updates}, which is the total to reach. Give {run.update} or more."
        )


def check_learners(run: object, old: Config, new: Config) -> None:
    """The small learners' state is sized for the whole run, so only `learner.transfer` may change."""
    before, after = old.flat(), new.flat()
    free = ("learner.transfer",) if all(c.learner == "tabular" for c in old.learner.read_conditions()) else ()
    for name, value in after.items():
        if name.startswith(("learner.", "env.")) and name not in free and before.get(name) != value:
            raise InputError(
                f"Cannot use {run} with {flag(name)} changed from {show(before.get(name))} to {show(value)}. "
                "Leave that setting out, or start a new run."
            )
    planned = old.learner.planned_episodes(old.updates)
    if new.learner.planned_episodes(new.updates) != planned:
        raise InputError(
            f"{run} was planned for {planned} episodes, in {-(-planned // old.learner.block)} updates, and "
            f"its tables are made for those. Start a new run with --updates {new.updates}."
        )


def check_provenance(run: Run, base: dict[str, Any] | None, world: dict[str, Any]) -> None:
    """Refuse a base or a world that is not the one that the run was trained with."""
    stored = run.provenance()
    if base and base["id"] == stored["base"]["id"] and base["revision"] != stored["base"]["revision"]:
        advice = "Leave --model.revision out, or start a new run."
        raise _refusal(run, "the base's revision", stored["base"]["revision"], base["revision"], advice)
    if base and base["weight_digest"] != stored["base"]["weight_digest"]:
        raise InputError(
            f"Cannot resume {run}: the weights of {base['id']} are not those that it was trained on "
            f"({stored['base']['id']}). Give the original as --model.base, or start a new run."
        )
    if world != stored["world"]:
        old, new = (f"{item['name']} version {item['version']}" for item in (stored["world"], world))
        advice = f"Keep its weights with `--warm-start {shell_path(str(run))}`, or install the older release."
        raise _refusal(run, "the world", old, new, advice)


def check_teams(run: Run, team_of_seat: Mapping[str, str]) -> None:
    """Banks are stored by position, and found by their seats. A lone team may move to other seats."""
    stored = run.provenance().get("seats", {})
    old, new = (", ".join(dict.fromkeys(own.values())) or POLICY for own in (stored, team_of_seat))
    if old == new and len(set(stored.values())) > 1:
        old, new = (" ".join(map("=".join, own.items())) for own in (stored, team_of_seat))
    if old != new:
        advice = f"Begin a new run from their weights with `--warm-start {shell_path(str(run))}`."
        raise _refusal(run, "the trained teams", old, new, advice)


def fit_mesh(old: Config, new: Config, devices: int) -> Config:
    """Adapt a stored mesh to the present devices. What the user changed stays as given."""
    model, data = new.mesh.model, new.mesh.data
    if model == old.mesh.model:
        chosen_data = data if data is not None and data != old.mesh.data else None
        model = max(1, devices // chosen_data) if chosen_data else math.gcd(model, devices)
    if data == old.mesh.data and data is not None and data * model != devices:
        data = None
    return dataclasses.replace(new, mesh=dataclasses.replace(new.mesh, model=model, data=data))


def _fact_sizes(config: Config) -> list[int]:
    return [len(phrases) for phrases in config.env.world().wording().phrases]


def _refusal(run: Run, what: str, old: Any, new: Any, advice: str) -> InputError:
    return InputError(f"Cannot resume {run}: {what} would change from {old} to {new}. {advice}")
