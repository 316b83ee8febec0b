"""Initialising a run from another's weights, and warm-start.json, which records the source."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tribes_jax.agents.settings import AgentKind, LoraSettings
from tribes_jax.files import now
from tribes_jax.runs import weights
from tribes_jax.runs.checkpoints import Arrays, digest
from tribes_jax.runs.folder import RUN_VERSION
from tribes_jax.runs.peft import check_foreign
from tribes_jax.runs.provenance import changed_parts
from tribes_jax.runs.refit import fit_banks, for_seats
from tribes_models.base import Base
from tribes_models.shape import Shape


class WarmStart(NamedTuple):
    banks: Arrays
    record: dict[str, Any]  # warm-start.json


def read_warm_start(
    source: str,
    shape: Shape,
    teams: Sequence[str],
    lora: LoraSettings,
    seed: int,
    base_digest: str,
    *,
    head: bool = True,
    team_of_seat: Mapping[str, str] | None = None,
) -> WarmStart:
    stored = weights.read_banks(source, shape, teams, seed=seed, head=head)
    banks = fit_banks(for_seats(stored, team_of_seat or {}), shape, teams, lora, seed=seed, head=head)
    notes = list(stored.notes)
    if head != ("head" in stored.banks):
        did, fate = ("wrote text", "starts fresh") if head else ("chose among options", "is left out")
        notes.append(f"{stored.source} {did}. Its adapters are kept, and the pointer head {fate}.")
    if stored.provenance and stored.provenance["base"]["weight_digest"] != base_digest:
        notes.append(
            f"{stored.source} was trained on other base weights ({stored.provenance['base']['id']}), "
            "so it will not play as it did."
        )
    record = {
        "format_version": RUN_VERSION,
        "time": now(),
        "source": str(Path(stored.source).absolute()),
        "update": stored.update,
        "banks_sha256": digest(stored.banks),
        "kept": ["banks"],
        "reset": ["optimizer", "critic", "key", "update"],
        "notes": notes,
        "config": stored.config,
        "provenance": stored.provenance,
    }
    return WarmStart(banks, record)


def differences(start: WarmStart, base: Base, kind: AgentKind) -> list[str]:
    """Warnings about how `base` differs from the source's, weights aside."""
    source, provenance = start.record["source"], start.record["provenance"]
    if not provenance:
        return check_foreign(source, base, writes=kind.generates)
    parts = changed_parts(provenance["base"], base, kind)
    return [f"{source} was trained with another {parts}, so it will not play as it did."] * bool(parts)
