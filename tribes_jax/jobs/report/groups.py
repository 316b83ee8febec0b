"""Sorting runs into worlds and seed groups, labelling those, pairing forks, and writing the caveats."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tribes_jax import envs
from tribes_jax.agents.settings import KINDS
from tribes_jax.analysis.report.curves import MOST_DRAWN, ForkPoint, Group, ReportedRun, Section
from tribes_jax.config import reads
from tribes_jax.config.history import affects_learning, rules
from tribes_jax.config.values import show
from tribes_jax.envs.spec import EnvSpec
from tribes_jax.errors import InputError, nearest
from tribes_jax.files import read_json
from tribes_jax.jobs.report.runs import first_few
from tribes_jax.runs.folder import evaluation_path
from tribes_jax.runs.objective import departures
from tribes_jax.settings_files import normal_name
from tribes_jax.terminal import RANDOM_MARK, cut_note

MAX_WORLDS = 32
ENOUGH_SEEDS = 10
_BASE = ("model.base", "model.revision", "model.random_weights")


def by_world(runs: Sequence[ReportedRun]) -> dict[str, list[ReportedRun]]:
    """Each world's runs, under a title that names what tells it from the other worlds."""

    def world(run: ReportedRun) -> dict[str, Any]:
        return rules(run.settings) | {"agent.kind": run.settings["agent.kind"], "version": run.world_version}

    parts = _partition(runs, lambda run: tuple(world(run).items()))
    if len(parts) > MAX_WORLDS:
        raise InputError(
            f"These runs played {len(parts)} different worlds, and a report takes {MAX_WORLDS}. Give fewer."
        )
    titled = {}
    for kind in _partition(parts, lambda part: part[0].settings["env.name"]):
        worlds = [world(part[0]) for part in kind]
        for part, own in zip(kind, worlds, strict=True):
            details = [f"{name}={show(own[name])}" for name in _differing(worlds)]
            titled[", ".join([_spec(part[0]).title or own["env.name"], *details])] = part
    return titled


def make_section(title: str, runs: Sequence[ReportedRun], metric: str | None) -> Section:
    metric = _metric(runs, metric)
    parts, notes = _seeds_of_one_experiment(runs)
    groups = [Group(*labels, part) for labels, part in zip(_labels(parts), parts, strict=True)]
    columns = (name for run in runs for name in (*run.held_out.columns, *run.training.columns))
    teams = dict.fromkeys(name.removesuffix(f"/{metric}") for name in columns if name.endswith(f"/{metric}"))
    scored = {name.partition("/")[0] for run in runs for name in run.held_out.columns}
    captions = _captions([team for team in teams if team in scored or _has_teams(runs)], runs)
    section = Section(title, metric, groups, captions)
    section.objective = _objective(runs)
    section.fork_points, section.paired = fork_points(section), paired_rows(section)
    section.notes = [*_notes_on_runs(section), *notes, *_notes_on_scores(section)]
    return section


def _objective(runs: Sequence[ReportedRun]) -> str:
    counts = Counter(sentence for run in runs for sentence in departures(reads.used(run.settings)))
    added = (text if n == len(runs) else f"In {n} of the runs: {text}" for text, n in counts.items())
    weight = "A unit trains on w × its own return + (1 − w) × its faction's mean return."
    return " ".join([weight, *added] if "env.individual_weights" in runs[0].settings else added)


def _has_teams(runs: Sequence[ReportedRun]) -> bool:
    """Only with `choose` is every training metric with a slash a TEAM/NAME."""
    return KINDS[runs[0].settings["agent.kind"]].has_head


def _spec(run: ReportedRun) -> EnvSpec:
    return envs.settings_class(run.settings["env.name"]).world_spec


def _captions(teams: Sequence[str], runs: Sequence[ReportedRun]) -> dict[str, str]:
    """Each team's name, with its weight w on individual reward if all runs agree on that."""
    captions = {team: team.replace("_", " ") for team in teams}
    weights = {run.settings.get("env.individual_weights", ()) for run in runs}
    if len(weights) == 1 and isinstance(shared := weights.pop(), tuple) and len(shared) == len(teams):
        return {team: f"{captions[team]}, w = {w:g}" for team, w in zip(teams, shared, strict=True)}
    return captions


def _metric(runs: Sequence[ReportedRun], asked: str | None) -> str:
    names = [name for run in runs for name in run.evaluation.get("metrics", {})]
    if not names:  # the world's scores are among what training records for each team
        columns = dict.fromkeys(name for run in runs for name in run.training.columns)
        names = [name for name in columns if any(other.endswith(f"/{name}") for other in columns)]
        names = [name for name in names if name != "advantage_spread" and _has_teams(runs)] or list(columns)
    if not names:
        raise InputError(f"{runs[0].name} has no update or evaluation yet. Try again when it has.")
    scores = dict.fromkeys(names)
    if asked is None:
        return _spec(runs[0]).headline(scores)
    for name in scores:
        if normal_name(name) == normal_name(asked):
            return name
    raise InputError(
        f"--metric is {asked[:100]!r}, which {runs[0].name} does not have. Did you mean "
        f"{nearest(asked.lower(), scores)}? Its scores are: {', '.join(scores)}."
    )


def _experiment(run: ReportedRun, *, in_full: bool) -> dict[str, Any]:
    kept = (name for name in run.settings if in_full or affects_learning(name) or name == "updates")
    return {name: run.settings[name] for name in kept if name != "seed"} | run.origin


def _seeds_of_one_experiment(runs: Sequence[ReportedRun]) -> tuple[list[list[ReportedRun]], list[str]]:
    """Settings that do not affect learning split a group only where it would hold a seed twice."""
    groups, notes = [], []
    for part in _partition(runs, lambda run: tuple(_experiment(run, in_full=False).items())):
        finer = [part]
        if len({run.seed for run in part}) < len(part):
            finer = _partition(part, lambda run: tuple(_experiment(run, in_full=True).items()))
        for members in finer:
            group = []
            for copies in _partition(members, lambda run: run.seed):
                kept = max(copies, key=lambda run: (run.finished, run.update))
                group.append(kept)
                if others := [run.name for run in copies if run is not kept]:
                    notes.append(
                        f"Left out, with the same settings and seed as {kept.name}: {first_few(others)}."
                    )
            groups.append(sorted(group, key=lambda run: run.seed))
    return groups, notes


def _labels(parts: Sequence[Sequence[ReportedRun]]) -> list[tuple[str, dict[str, str]]]:
    """For each group, its label and all the settings that tell it from the others."""
    plain = [_experiment(part[0], in_full=False) for part in parts]
    names = _differing(plain)
    if "weights" in names and any(name in names for name in _BASE):
        names.remove("weights")
    if "optim.decay_updates" in names and all(own["optim.decay_updates"] == own["updates"] for own in plain):
        names.remove("optim.decay_updates")  # `updates` says it
    full = [_experiment(part[0], in_full=True) for part in parts]
    for twins in _partition(range(len(parts)), lambda n: tuple(plain[n].items())):
        names += [name for name in _differing([full[n] for n in twins]) if name not in names]
    settings = [{name: show(values[name]) for name in names} for values in full]

    def label(values: Mapping[str, str], shown: Sequence[str], variant: str | None = None) -> str:
        words = [*filter(None, [variant]), *(f"{name}={values[name]}" for name in shown)]
        return ", ".join(words) or "trained agents"

    labels = [label(values, names) for values in settings]
    # A sweep's variant stands for its settings, beside those that also differ within a variant.
    variants = [part[0].variant for part in parts]
    if all(variants):
        kinds = _partition(range(len(parts)), variants.__getitem__)
        within = {name for kind in kinds for name in _differing([settings[n] for n in kind])}
        shown = [name for name in names if name in within]
        labels = [label(values, shown, variant) for values, variant in zip(settings, variants, strict=True)]
    return list(zip(labels, settings, strict=True))


def _notes_on_runs(section: Section) -> list[str]:
    notes = []

    def note(text: str, names: list[str]) -> None:
        if names:
            notes.append(text.format(first_few(names)))

    runs = section.runs
    group_of = {run: group for group in section.groups for run in group.runs}
    drawn_as_forks = [group for point in section.fork_points for group in point.forks]
    note(
        f"{RANDOM_MARK} These scores say nothing about the real model: {{}}.",
        [run.name for run in runs if run.random_weights],
    )
    note(
        "Unfinished (still running, paused or failed): {}. Where a group has finished seeds, they alone make "
        "its score, which biases it upwards if the others diverged.",
        [f"{run.name} ({run.update} of {run.target})" for run in runs if not run.finished],
    )
    note(
        "No held-out score, so in no comparison: {}. If evaluation was off, "
        "`tribes train --resume RUN --eval.episodes 64` scores the last update.",
        [run.name for run in runs if not len(run.held_out.known(section.metric)[0])],
    )
    note(
        "The last evaluation hit a token limit: {}.",
        [f"{run.name} {cuts.strip()}" for run in runs if (cuts := cut_note(run.evaluation))],
    )
    note(
        "Settings changed during training, and any scores under other rules are left out: {}.",
        [
            f"{run.name} ({run.origin['earlier']})"
            for run in runs
            if run.origin["earlier"] != "none" and group_of[run] not in drawn_as_forks
        ],
    )
    parents = Counter((group_of[run], run.parent.folder) for run in runs if run.parent)
    siblings = [run for run in runs if run.parent and parents[group_of[run], run.parent.folder] > 1]
    note(
        "Forked or warm-started: {}. Seeds that share a parent are not independent, and intervals over them "
        "are too narrow.",
        [run.name for run in runs if run in siblings or run.origin["warm_start"] != "none"],
    )
    if len(episodes := sorted({run.evaluation["episodes"] for run in runs if run.evaluation})) > 1:
        notes.append(f"Runs were scored on different numbers of episodes: {episodes[0]} to {episodes[-1]}.")
    return notes


def _notes_on_scores(section: Section) -> list[str]:
    notes, counts = [], sorted({len(score.curve.runs) for score in section.scores})
    if 1 in counts:
        notes.append("One seed gives no interval, and no way to tell a real difference from chance.")
    if few := [count for count in counts if 1 < count < ENOUGH_SEEDS]:
        number = f"{few[0]} to {few[-1]}" if few[1:] else few[0]
        least = " With 3 or fewer, they are just the mean and the range of the seeds." if few[0] <= 3 else ""
        notes.append(
            f"{number} seeds are few: interquartile means are rough, and their intervals too narrow.{least}"
        )
    if len({score.update for score in section.scores}) > 1:
        notes.append("The groups were scored after different numbers of updates, which the tables give.")
    if len(section.groups) > MOST_DRAWN:
        notes.append(
            f"Plots and comparisons show the best {MOST_DRAWN} of {len(section.groups)} groups. "
            "The best of many is biased upwards by selection, so confirm it on new seeds."
        )
    return notes


def _differing(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return [name for name in rows[0] if any(row[name] != rows[0][name] for row in rows)]


def _partition(items: Sequence[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    parts: dict[Hashable, list[Any]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


class _Fork(NamedTuple):
    run: ReportedRun
    group: Group
    parent: ReportedRun
    parent_group: Group
    update: int


def fork_points(section: Section) -> list[ForkPoint]:
    by_origin: dict[tuple[Group, int], ForkPoint] = {}
    for fork in _forks(section):
        origin = (fork.parent_group, fork.update)
        siblings = by_origin.setdefault(origin, ForkPoint(*origin, [])).forks
        if fork.group not in siblings:
            siblings.append(fork.group)
    return list(by_origin.values())


def paired_rows(section: Section) -> list[dict[str, Any]]:
    """Each fork minus its parent at their last common evaluation, where the files keep every episode."""
    rows = []
    for fork, group, parent, parent_group, after in _forks(section):
        update = int(max({*fork.held_out.updates} & {*parent.held_out.updates}, default=0))
        if update <= after:
            continue
        results = [read_json(evaluation_path(run.folder, update)) for run in (parent, fork)]
        if not results[0].get("task_digest") or results[0]["task_digest"] != results[1].get("task_digest"):
            continue
        from tribes_jax.analysis.write_evaluation import compare

        if (gain := compare(*results).get(section.metric)) and gain["tasks"]:
            start = {"fork": group.label, "parent": parent_group.label, "seed": fork.seed, "forked_at": after}
            rows.append(start | {"update": update, "metric": section.metric} | gain)
    return rows


def _forks(section: Section) -> Iterator[_Fork]:
    groups = {run: group for group in section.groups for run in group.runs}
    counted = {run.folder: run for run in groups}
    for run in counted.values():
        if run.parent is not None:
            # A sweep's folder may have moved since, with the parent still beside its fork.
            parent = counted.get(run.parent.folder) or counted.get(run.folder.parent / run.parent.folder.name)
            if parent and groups[parent] is not groups[run]:
                yield _Fork(run, groups[run], parent, groups[parent], run.parent.update or 0)
