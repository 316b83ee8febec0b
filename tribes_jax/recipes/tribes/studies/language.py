"""The study of speech and memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tribes_jax.jobs.study import Rows
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.recipes.tribes import language as measures
from tribes_jax.recipes.tribes.studies.plots import draw_language
from tribes_jax.recipes.tribes.studies.study import Study
from tribes_jax.terminal import cell

RARE = 0.01  # a symbol said less often than this is in the files but is not printed


def language(request: EvalRequest, out: Path | None, devices: int | None) -> dict[str, Any]:
    tables = ["interventions", "dictionaries", "information", "influence", "symbols"]
    study = Study("language", tables, request, out, devices)
    (player,) = study.players.values()
    found = measures.study(study.world, player, study.mesh, study.episodes, request.seed)
    _show(study, found)
    return study.finish(found, draw_language)


def _show(study: Study, found: Mapping[str, Rows]) -> None:
    lines: dict[str, list[Any]] = {}
    for row in found["interventions"]:
        if row["faction"] == "all":
            lines[row["intervention"]] = [row["intervention"], row["lifetime"], row["change"]]
        else:
            lines[row["intervention"]].append(row["change"]["mean"])
    study.show(
        "Lifetime under each intervention, and its change from the same episodes without it:",
        ["intervention", "lifetime", "change", *study.world.teams],
        lines.values(),
    )
    study.show(
        "How often the row's dictionary reads the toxic colour from the column's symbols (0.5 is chance):",
        ["dictionary", *study.world.teams],
        (
            [team, *(row["accuracy"] for row in found["dictionaries"] if row["dictionary"] == team)]
            for team in study.world.teams
        ),
    )
    keys = ["faction", "channel", "nats", "shuffled", "excess", "p_value"]
    study.show(
        "Mutual information with the toxic colour (0.693 nats at most):",
        keys,
        ([row[key] for key in keys] for row in found["information"]),
    )
    keys = ["faction", "speakers", *measures.PRIORS]
    study.show(
        "Causal influence of a message on the listener's act, in nats:",
        keys,
        ([row[key] for key in keys] for row in found["influence"] if row["question"] == "act"),
    )
    study.show(
        f"The symbols that make up {RARE:.0%} or more of what a faction says:",
        ["faction", "symbol", "share", "red safe", "meaning (if said, otherwise)", "effect on kin"],
        (_symbol_line(row) for row in found["symbols"] if row["share"]["mean"] >= RARE),
    )


def _symbol_line(row: Mapping[str, Any]) -> list[Any]:
    shares = f"({cell(row['meaning_if_said'])}, {cell(row['meaning_otherwise'])})"
    meaning = row["meaning"] and f"{row['meaning']} {shares}"
    effect = row["effect"] and f"{row['effect']} +{cell(row['effect_size']['mean'])}"
    return [row["faction"], row["symbol"], row["share"]["mean"], row["red_safe"]["mean"], meaning, effect]
