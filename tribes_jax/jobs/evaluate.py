"""The evaluation job."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tribes_jax.envs.spec import EnvSpec, load
from tribes_jax.jobs.devices import start_devices
from tribes_jax.methods import method_of
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.outputs import check_evaluation_path, write_json_output
from tribes_jax.terminal import against, aligned, cell, cut_note, random_mark
from tribes_models.progress import progress


def evaluate(request: EvalRequest, out: Path | None = None, devices: int | None = None) -> dict[str, Any]:
    config, method = request.config, method_of(request.config)
    check_evaluation_path(out)
    print(start_devices(devices, mesh=request.config.mesh))
    with progress("Evaluating"):
        result = method.evaluate(request)
    random_weights = any(seat.get("random_weights") for seat in result["seats"])
    result |= {"seed": request.seed, "random_weights": random_weights, "env": config.stored_env()}
    if out is not None:
        write_json_output(out, result)
        print(f"Written to {out}")
    # The scores come last, where a terminal leaves them in view.
    print(*(method.summary(result) or _measures(result, config.env.world_spec) + _scores(result)), sep="\n")
    return result


def evaluate_snapshots(request: EvalRequest, out: Path | None, devices: int | None) -> dict[Any, Any]:
    print(start_devices(devices, mesh=request.config.mesh))
    return method_of(request.config).evaluate_snapshots(request, out)


def _scores(result: Mapping[str, Any]) -> list[str]:
    mark = random_mark(result["random_weights"])
    lines = [
        f"Held-out scores{against(result)} over {result['episodes']} episodes, with 95% intervals:{mark}"
    ]
    lines += filter(None, [cut_note(result)])
    rows = {"all": result["metrics"]}
    if result["seats"][1:]:
        teams = zip(result["teams"].items(), result["seats"], strict=True)
        rows |= {f"{team} ({seat.get('player') or seat['source']})": own for (team, own), seat in teams}
    rows |= tasks if len(tasks := result.get("tasks", {})) > 1 else {}
    cells = (
        [label, *(f"{name} {cell(row[name])}" for name in result["metrics"])] for label, row in rows.items()
    )
    return lines + aligned(cells, "  ")


def _measures(result: Mapping[str, Any], spec: EnvSpec) -> list[str]:
    """Only the means are printed. The file has their intervals."""
    teams, lines = result.get("teams", {}), []
    tables = list(load(spec.measures).tables(result)) if spec.measures else []
    if "measures" in result:
        tables.append(("Measures", [own["measures"] for own in (result, *teams.values())]))
    for title, parts in tables:
        rows = ([f"  {name}", *(part[name]["mean"] for part in parts)] for name in parts[0])
        lines += [*aligned([[title, "all", *teams], *rows]), ""]
    return lines
