"""Reading runs for a report. It takes no lock and no checkpoint, so a run may be training meanwhile."""

import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tribes_jax.analysis.report.curves import SHARE_ENDING, Metrics, ReportedRun, RunPath, flat_means
from tribes_jax.config.history import Period, affects_learning, comparable, periods, rules, with_decay_end
from tribes_jax.config.presets import run_config, stored_config
from tribes_jax.config.values import show
from tribes_jax.envs.spec import EnvSpec
from tribes_jax.errors import InputError
from tribes_jax.files import read_json
from tribes_jax.jobs.sweep.file import MAX_MEMBERS
from tribes_jax.jobs.sweep.folder import read_members
from tribes_jax.runs import folder as layout
from tribes_jax.runs.folder import EVALUATION_VERSION, read_metrics
from tribes_jax.runs.tables import STEP, read_rows

MAX_RUNS = MAX_MEMBERS


def find_runs(names: Sequence[str]) -> tuple[list[RunPath], list[str]]:
    """Each name is a run, or a folder of runs, with or without `@N`. Also returns notes for the reader."""
    places: dict[tuple[Path, int | None], RunPath] = {}
    notes = []
    for name in names:
        if not name.strip():
            raise InputError("A RUN is empty. Give a run's folder or a sweep's.")
        folder, cut = layout.split_name(name)  # unlike `open_run`, this needs no checkpoint of update N
        inside = [folder]
        if not _holds_run(folder):
            inside = sorted(filter(_holds_run, _entries(folder)))
            waiting = sorted(read_members(folder).keys() - {path.name for path in inside})
            if not inside:
                cause = "has no member that has started" if waiting else "is not a run and holds none"
                raise InputError(
                    f"{folder} {cause}. Give a folder that `tribes train` or `tribes sweep` wrote."
                )
            if waiting:
                notes.append(
                    f"Members of {folder} that have not started, or failed to: {first_few(waiting)}."
                )
        for path in inside:
            places.setdefault((path.resolve(), cut), RunPath(path, cut))
        if len(places) > MAX_RUNS:
            raise InputError(f"That is more than {MAX_RUNS:,} runs, the limit of one report. Give fewer.")
    return list(places.values()), notes


def read_runs(places: Sequence[RunPath]) -> list[ReportedRun]:
    folders = [place.folder.absolute() for place in places]
    sweeps = {parent: _variants(parent) for parent in {folder.parent for folder in folders}}
    try:
        return [
            _read_run(place, sweeps[folder.parent].get(folder.name))
            for place, folder in zip(places, folders, strict=True)
        ]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Leave that run out.") from None


def first_few(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _read_run(place: RunPath, variant: str | None) -> ReportedRun:
    folder, cut = place
    run = layout.Run(folder, None)
    config, provenance = run_config(run), run.provenance()
    if cut is not None and cut > config.updates:
        raise InputError(f"{folder} ends at update {config.updates}, so it has no update {cut}. Lower it.")
    target = config.updates if cut is None else cut
    logged = read_metrics(folder / layout.METRICS)
    records = {item["update"]: item for item in logged if item["update"] <= target}
    reached = max(records, default=0)
    history = [with_decay_end(period) for period in periods(run, config) if period.after < max(reached, 1)]
    learned = {name: value for name, value in history[-1].settings.items() if affects_learning(name)}
    settings = comparable(config.flat()) | learned | {"updates": target}

    # Scores from before a change of the rules belong to another world.
    game = rules(settings)
    *_, first = itertools.takewhile(lambda period: rules(period.settings) == game, reversed(history))
    training = {update: _numbers(item) for update, item in records.items() if update > first.after}
    paths = {update: path for update, path in layout.evaluations(folder).items() if update <= reached}
    held_out, bounds, last, dictionaries = {}, {}, {}, {}
    for update, path in paths.items():
        result = read_json(path, EVALUATION_VERSION)
        try:
            played = comparable({f"env.{name}": value for name, value in result["env"].items()})
            if all(played.get(name, value) == value for name, value in game.items()):
                held_out[update] = flat_means(result) | _shares(result, config.env.world_spec)
                last, dictionaries = _kept(result, update), _dictionaries(result)
                bounds[update] = _bounds(last["metrics"])
        except (KeyError, TypeError, AttributeError, ValueError):
            raise InputError(f"{path} is not an evaluation. Remove it, or restore it from a copy.") from None

    try:
        base, fork = provenance["base"], provenance["forked_from"]
        version = int(provenance["world"]["version"])
        weights = "none" if base is None else str(base["weight_digest"]).rpartition(":")[2][:8]
        parent = RunPath(Path(fork["run"]), int(fork["update"])) if fork else None
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{folder / layout.PROVENANCE} is damaged. Restore it from a copy.") from None
    awaited = bool(config.eval_episodes) and target == config.updates and target not in paths
    return ReportedRun(
        name=str(place),
        folder=folder.resolve(),
        settings=settings,
        origin={"weights": weights, "warm_start": _warm_start(folder), "earlier": _changes(history)},
        variant=variant,
        parent=parent,
        world_version=version,
        seed=settings["seed"],
        update=reached,
        target=target,
        finished=reached == target and not awaited,
        random_weights=config.model.random_weights,
        episodes=last.get("episodes") or config.eval_episodes,
        held_out=Metrics.of(held_out),
        training=Metrics.of(training),
        evaluation=last,
        bounds=Metrics.of(bounds),
        behaviour=Metrics.of({n: row for n, row in _behaviour(folder).items() if n in training}),
        dictionaries=dictionaries,
    )


def _kept(result: Mapping[str, Any], update: int) -> dict[str, Any]:
    metrics = {
        name: {end: None if score[end] is None else float(score[end]) for end in ("mean", "low", "high")}
        for name, score in result["metrics"].items()
    }
    cuts = {
        "stops": {"max_total_tokens": int(result.get("stops", {}).get("max_total_tokens", 0))},
        "cut_replies": int(result.get("cut_replies", 0)),
    }
    return {"update": update, "episodes": int(result["episodes"]), "metrics": metrics} | cuts


def _shares(result: Mapping[str, Any], spec: EnvSpec) -> dict[str, float]:
    """Each team's share of decisions for each of the world's behaviours."""
    shares = {}
    for team, own in result.get("teams", {}).items():
        for name, (question, pattern) in spec.behaviours.items():
            counts = own.get("answers", {}).get(question, {})
            if total := sum(counts.values()):
                taken = sum(count for option, count in counts.items() if re.fullmatch(pattern, option))
                shares[f"{team}/{name}{SHARE_ENDING}"] = taken / total
    return shares


def _dictionaries(result: Mapping[str, Any]) -> dict[str, Any]:
    return {
        team: {option: {secret: int(n) for secret, n in counts.items()} for option, counts in first.items()}
        for team, own in result.get("teams", {}).items()
        for first in itertools.islice(own.get("dictionary", {}).values(), 1)
    }


def _bounds(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    ends = ((f"{name}/{end}", score[end]) for name, score in metrics.items() for end in ("low", "high"))
    return {name: value for name, value in ends if value is not None}


def _behaviour(folder: Path) -> dict[int, dict[str, float]]:
    path = folder / layout.BEHAVIOUR
    rows, by_update = read_rows(path), dict[int, dict[str, float]]()
    try:
        for row in rows:
            values, population = by_update.setdefault(int(row.pop(STEP)), {}), row.pop("population")
            values |= {f"{population}/{name}": float(text) for name, text in row.items() if text}
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged. Remove it, or restore it from a copy.") from None
    return by_update


def _numbers(record: Mapping[str, Any]) -> dict[str, float]:
    numbers = (name for name, value in record.items() if type(value) in (int, float))
    return {name: record[name] for name in numbers if name not in ("update", "format_version")}


def _changes(history: Sequence[Period]) -> str:
    changes = [
        f"{name} {show(value)} to update {later.after}"
        for earlier, later in itertools.pairwise(history)
        for name, value in earlier.settings.items()
        if affects_learning(name) and value != later.settings[name]
    ]
    return "; ".join(changes) or "none"


def _warm_start(folder: Path) -> str:
    """A label that is equal for runs whose warm starts differ only in seed."""
    if not (folder / layout.WARM_START).exists():
        return "none"
    record = read_json(folder / layout.WARM_START, layout.RUN_VERSION)
    source: Any = record.get("banks_sha256")
    if record.get("config"):
        settings = comparable(stored_config(record["config"], str(folder / layout.WARM_START)).flat())
        source = [item for item in settings.items() if affects_learning(item[0]) and item[0] != "seed"]
    digest = hashlib.sha256(ascii(source).encode()).hexdigest()[:6]
    return digest if record.get("update") is None else f"{digest}@{record['update']}"


def _variants(sweep: Path) -> dict[str, str]:
    """The variant of each member of a sweep, by its folder's name."""
    try:
        members = read_members(sweep)
    except InputError:  # a run may lie beside anyone's members.json
        return {}
    return {name: item["variant"] for name, item in members.items() if isinstance(item.get("variant"), str)}


def _holds_run(folder: Path) -> bool:
    return os.path.isfile(folder / layout.CONFIG) and layout.is_run(folder)  # noqa: PTH113


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Give a run or a sweep.") from None
