"""Learning curves of runs, grouped where they differ only in seed, and comparisons between groups."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tribes_jax.analysis import seeds
from tribes_jax.analysis.seeds import Estimate
from tribes_jax.terminal import random_mark

MOST_DRAWN = 10  # groups of one world, in its plots and its comparisons
SHARE_ENDING = "_share"  # of a held-out column with the share of a team's decisions that were a behaviour

Source = Literal["held_out", "training", "behaviour"]


class Metrics(NamedTuple):
    """Metrics by update. A team's are named `TEAM/NAME`, and a missing one is NaN."""

    updates: np.ndarray
    columns: dict[str, np.ndarray]

    @classmethod
    def of(cls, rows: Mapping[int, Mapping[str, float]]) -> "Metrics":
        updates, names = sorted(rows), dict.fromkeys(name for row in rows.values() for name in row)
        columns = {name: np.array([rows[n].get(name, np.nan) for n in updates], np.float64) for name in names}
        return cls(np.array(updates, np.int64), columns)

    def known(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The updates that have this metric, and its values."""
        values = self.columns.get(name, np.full(len(self.updates), np.nan))
        return self.updates[np.isfinite(values)], values[np.isfinite(values)]


class RunPath(NamedTuple):
    folder: Path
    update: int | None  # the N of FOLDER@N

    def __str__(self) -> str:
        return str(self.folder) if self.update is None else f"{self.folder}@{self.update}"


@dataclass(frozen=True, eq=False)
class ReportedRun:
    """All that a report knows of one run."""

    name: str
    folder: Path  # resolved
    settings: dict[str, Any]  # dotted, with `updates` no higher than the N of FOLDER@N
    origin: dict[str, str]  # what else sets it apart: base weights, warm start, settings changed at a resume
    variant: str | None  # in its sweep
    parent: RunPath | None  # where it was forked from
    world_version: int
    seed: int
    update: int  # reached
    target: int
    finished: bool
    random_weights: bool
    episodes: int  # in each evaluation
    held_out: Metrics
    training: Metrics
    evaluation: Mapping[str, Any]  # the last held-out one, as in its file; empty if there is none
    bounds: Metrics  # of each held-out score's interval over episodes, as `NAME/low` and `NAME/high`
    behaviour: Metrics  # as `POPULATION/NAME`; only a text policy has it
    # Of the last evaluation, by team: its first kind of message, as counts by option and then by secret.
    dictionaries: Mapping[str, Mapping[str, Mapping[str, int]]] = field(default_factory=dict)


class Curve(NamedTuple):
    runs: list[ReportedRun]
    updates: np.ndarray  # those that all of `runs` have
    values: np.ndarray  # [runs, updates]

    def estimates(self) -> list[Estimate]:
        return [seeds.iqm_interval(scores) for scores in self.values.T]

    def at(self, update: int) -> np.ndarray:
        return self.values[:, np.searchsorted(self.updates, update)]

    @property
    def finished(self) -> bool:
        return all(run.finished for run in self.runs)


@dataclass(frozen=True, eq=False)
class Group:
    label: str
    settings: dict[str, str]  # those that tell it from the other groups of its world
    runs: list[ReportedRun]  # one for each seed

    def curve(self, source: Source, name: str) -> Curve | None:
        """Over the finished runs if there are any, so that a run that just began does not cut it short."""
        known = {run: getattr(run, source).known(name) for run in self.runs}
        having = [run for run in self.runs if len(known[run][0])]
        runs = (
            [run for run in having if run.finished] or [run for run in having if known[run][0][-1]] or having
        )
        if not runs:
            return None
        updates = functools.reduce(np.intersect1d, (known[run][0] for run in runs))
        values = np.array([known[run][1][np.searchsorted(known[run][0], updates)] for run in runs])
        return Curve(runs, updates, values) if len(updates) else None


class FinalScore(NamedTuple):
    """A group's last held-out score."""

    group: Group
    curve: Curve
    update: int
    estimate: Estimate


class Comparison(NamedTuple):
    first: Group
    second: Group
    updates: tuple[int, int]
    seeds: tuple[int, int]
    difference: Estimate
    improvement: Estimate
    p_value: float | None


class ForkPoint(NamedTuple):
    """Groups that began as forks of another, and so share its weights up to an update."""

    parent: Group
    update: int
    forks: list[Group]


@dataclass
class Section:
    """The groups that played one world. Scores of different worlds are never compared."""

    title: str
    metric: str
    groups: list[Group]  # sorted on creation, best first
    teams: dict[str, str]  # name: caption
    scripted: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # player: evaluation
    notes: list[str] = field(default_factory=list)
    fork_points: list[ForkPoint] = field(default_factory=list)
    paired: list[dict[str, Any]] = field(default_factory=list)  # each fork against its parent, task by task
    objective: str = ""  # what its units train on, if that is not just their own return

    def __post_init__(self) -> None:
        def rank(group: Group) -> tuple[bool, float]:
            held_out = group.curve("held_out", self.metric)
            curve = held_out or group.curve("training", self.metric)
            return held_out is None, -float(seeds.iqm(curve.values[:, -1])) if curve else np.inf

        self.groups = sorted(self.groups, key=rank)

    @property
    def drawn(self) -> list[Group]:
        return self.groups[:MOST_DRAWN]

    @property
    def runs(self) -> list[ReportedRun]:
        return [run for group in self.groups for run in group.runs]

    @property
    def has_seeds(self) -> bool:
        """Whether any group has several runs to average."""
        return any(len(group.runs) > 1 for group in self.groups)

    @property
    def averaging(self) -> str:
        return "Interquartile means over training seeds." if self.has_seeds else "One training seed."

    def heading(self, what: str) -> str:
        return f"{what} · {self.title}{random_mark(any(run.random_weights for run in self.runs))}"

    @functools.cached_property
    def scores(self) -> list[FinalScore]:
        curves = ((group, group.curve("held_out", self.metric)) for group in self.groups)
        return [
            FinalScore(group, curve, int(curve.updates[-1]), seeds.iqm_interval(curve.values[:, -1]))
            for group, curve in curves
            if curve
        ]

    @functools.cached_property
    def counted(self) -> set[ReportedRun]:
        """The runs that count towards their group's score."""
        return {run for score in self.scores for run in score.curve.runs}

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        pairs = itertools.combinations(self.scores[:MOST_DRAWN], 2)
        return [comparison for pair in pairs if (comparison := compare(*pair))]

    def baselines(self, name: str) -> dict[str, float]:
        """Each scripted player's mean of a score, best first."""
        means = {player: flat_means(result).get(name) for player, result in self.scripted.items()}
        known = {player: value for player, value in means.items() if value is not None}
        return dict(sorted(known.items(), key=lambda item: -item[1]))


def compare(first: FinalScore, second: FinalScore) -> Comparison | None:
    """Finished groups are compared at their last updates, and others at the last that both have."""
    updates = (first.update, second.update)
    if not (first.curve.finished and second.curve.finished):
        common = int(np.intersect1d(first.curve.updates, second.curve.updates).max(initial=0))
        if not common:
            return None
        updates = (common, common)
    one, other = first.curve.at(updates[0]), second.curve.at(updates[1])
    return Comparison(
        first.group,
        second.group,
        updates,
        (len(one), len(other)),
        seeds.iqm_difference(one, other),
        seeds.probability_of_improvement(one, other),
        seeds.p_value(one, other),
    )


def flat_scores(evaluation: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """An evaluation's scores with their intervals, named as in metrics.jsonl."""
    teams = {f"{team}/": scores for team, scores in evaluation.get("teams", {}).items()}
    return {
        prefix + name: score
        for prefix, scores in {"": evaluation["metrics"], **teams}.items()
        for name, score in scores.items()
        if isinstance(score, Mapping) and isinstance(score.get("mean"), int | float)
    }


def flat_means(evaluation: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(score["mean"]) for name, score in flat_scores(evaluation).items()}
