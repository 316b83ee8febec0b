"""The lines that training prints and logs."""

from collections.abc import Mapping
from typing import Any

from tribes_jax.envs.spec import EnvSpec, reward_functions
from tribes_jax.runs.log import RunLog
from tribes_jax.terminal import against, cell, cut_note, duration, random_mark, say
from tribes_models.progress import postpone

# Shown on an update's line where they are not 0, since they change what the scores mean.
_WARNINGS = {
    "overflowed_episodes": "cut episodes",
    "cut_replies": "cut replies",
    "dropped/error": "failed",
    "dropped/unscored": "unscored",
}
_MOST_SEATS = 3


class Display:
    """A closed pipe or a lost terminal never stops training. Only rank 0 prints."""

    def __init__(self, log: RunLog, spec: EnvSpec, *, random_weights: bool) -> None:
        self.log, self.spec = log, spec
        self.silent = False
        self.seats: list[str] = []  # that compete, so that their mean score says little
        self._mark = random_mark(random_weights)
        self._pace: float | None = None  # moving average of the seconds per update

    def say(self, text: str) -> None:
        self.log.write(text)
        if not self.silent:
            postpone()
            say(text)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def update(self, record: Mapping[str, Any], total: int) -> None:
        seconds = record["seconds"]
        self._pace = seconds if self._pace is None else 0.8 * self._pace + 0.2 * seconds
        left = duration(self._pace * (total - record["update"]))
        rate = record["decisions_per_s"]
        speed = f"{rate:{',.0f' if rate >= 10 else '.2g'}} decisions/s  {left} left"
        names = (*self.spec.shown(record), "league_reward", "entropy")
        scores = "".join(f"  {name} {self._score(record, name)}" for name in names if name in record)
        for name, label in (
            _WARNINGS | {name: name.replace("_", " ") for name in self.spec.warnings}
        ).items():
            scores += f"  {label} {record[name]:,.6g}" if record.get(name) else ""
        scores += "" if record["steps"] else "  no step: all groups tied"
        self.say(
            f"update {record['update']}/{total}  loss {record['loss']:+.4f}{scores}  "
            f"{duration(seconds)}  {speed}{self._mark}"
        )

    def _score(self, record: Mapping[str, Any], name: str) -> str:
        """The headline is shown for each of a few seats, or with its range over many."""
        by_seat = {seat: record[f"{seat}/{name}"] for seat in self.seats if f"{seat}/{name}" in record}
        if len(by_seat) < 2 or name != self.spec.headline(record):
            return f"{record[name]:.3f}"
        if len(by_seat) <= _MOST_SEATS:
            return ", ".join(f"{seat} {score:+.3f}" for seat, score in by_seat.items())
        return f"{record[name]:.3f} ({min(by_seat.values()):.2f} to {max(by_seat.values()):.2f} by seat)"

    def evaluation(self, update: int, result: Mapping[str, Any], seconds: float) -> None:
        name = self.spec.headline(result["metrics"])
        names = [name, *reward_functions(result["metrics"])]
        scores = "  ".join(f"{own} {cell(result['metrics'][own])}" for own in names) + cut_note(result)
        self.say(f"held out at update {update}{against(result)}: {scores}  {duration(seconds)}{self._mark}")

    def summary(self, episodes: int, agents: Mapping[str, Any], scripted: Mapping[str, Any]) -> None:
        """One table of the agents' and the scripted players' evaluations, best first."""
        name = self.spec.headline(next(iter(agents.values()))["metrics"])
        scores = {label: result["metrics"][name] for label, result in {**scripted, **agents}.items()}
        width = max(map(len, scores))
        among = against(next(iter(agents.values())))
        self.say(f"Held-out {name}{among} over {episodes} episodes, with its 95% interval:{self._mark}")
        for label, score in sorted(scores.items(), key=lambda item: -item[1]["mean"]):
            mark, cuts = ("*", cut_note(agents[label])) if label in agents else (" ", "")
            self.say(f"  {mark} {label:<{width}}  {cell(score)}{cuts}")
