"""Who plays which episode of a run, and how."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tribes_jax.agents.small.agent import AgentMaker, SmallAgent
from tribes_jax.agents.small.conditions import Condition
from tribes_jax.agents.small.settings import LearnerSettings
from tribes_jax.envs.small_protocol import Lane
from tribes_jax.errors import InputError, suggest
from tribes_jax.rl.small.episodes import Schedule


class Span(NamedTuple):
    """A stage's part of the run."""

    name: str
    lane: Lane
    episodes: range


@dataclass(frozen=True)
class Course:
    """One condition's way through the run. It counts its own episodes, and so its delay, from 0."""

    condition: Condition
    agent: SmallAgent
    episodes: tuple[int, ...]  # those of the run that it plays
    lane: Lane  # that of its last stage, where it is tested

    def played(self, before: int) -> int:
        """How many of its episodes come before that one of the run."""
        return int(np.searchsorted(self.episodes, before))


class Plan:
    def __init__(
        self, settings: LearnerSettings, lanes: Mapping[str, Lane], transfer: Lane | None, episodes: int
    ) -> None:
        """`lanes` are by stage. The last stage takes whatever the others leave of `episodes`."""
        self.settings, self.transfer, self.episodes = settings, transfer, episodes
        stages = settings.read_stages()
        edges = np.cumsum([0, *(stage.episodes for stage in stages[:-1])]).tolist()
        self.spans = [
            Span(stage.name, lanes[stage.name], range(first, stop))
            for stage, first, stop in zip(stages, edges, [*edges[1:], episodes], strict=True)
        ]
        others = [transfer] if transfer else []
        self.steps = max(lane.steps for lane in (*lanes.values(), *others))
        make = AgentMaker(settings, [(span.lane, len(span.episodes)) for span in self.spans], others)
        self.courses = {item.name: self._course(item, make) for item in settings.read_conditions()}

    def last_window(self, course: Course) -> int:
        """The first of its own episodes in its last window."""
        return max(0, len(course.episodes) - self.settings.window)

    def schedule(self, course: Course, lane: Lane, first: int, offset: int, length: int) -> Schedule:
        condition, numbers = course.condition, range(offset, offset + length)
        learns = np.array(numbers) >= condition.delay
        return Schedule(
            np.int32(first),
            np.int32(offset),
            np.int32(lane.steps),
            np.where(learns, self.settings.epsilon, 1).astype(np.float32),
            learns,
            np.array([condition.beta_at(number, len(course.episodes)) for number in numbers], np.float32),
            np.array([condition.predictor_at(number) for number in numbers], np.float32),
            np.float32(self.settings.discount),
            np.bool(condition.signal == "progress"),
            np.bool(condition.gate),
        )

    def _course(self, condition: Condition, make: AgentMaker) -> Course:
        encoders = self.spans[0].lane.rules.encoders
        if condition.encoder not in encoders:
            raise InputError(
                f"The condition {condition.name} has encoder={condition.encoder[:40]}, which this world "
                f"lacks. {suggest(condition.encoder, encoders)}"
            )
        spans = [span for span in self.spans if not condition.stages or span.name in condition.stages]
        episodes = tuple(episode for span in spans for episode in span.episodes)[: condition.episodes]
        lane = next(span.lane for span in spans if episodes[-1] in span.episodes)
        return Course(condition, make(condition), episodes, lane)
