"""An episode during sampling: it hands the world's requests to its speakers, and collects their replies."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tribes_jax.agents.write.speaker import Speaker
from tribes_jax.agents.write.text_speaker import TextSpeaker
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import Episode, Outcome, Reply, Task, TurnRequest


@dataclass(eq=False)
class LiveEpisode:
    number: int
    slot: int  # its first
    speakers: list[Speaker | TextSpeaker]
    scripts: Mapping[int, str]  # by speaker: the scripted player that replies for it
    episode: Episode = field(init=False)  # once the world has started it
    requested: set[int] = field(default_factory=set)  # the speakers whose current turn has begun

    @property
    def sampling(self) -> list[Speaker]:
        return [own for own in self.speakers if isinstance(own, Speaker) and own.writing]

    @property
    def waiting(self) -> list[TextSpeaker]:
        """For their endpoint."""
        return [own for own in self.speakers if isinstance(own, TextSpeaker) and own.writing]

    @property
    def error(self) -> str | None:
        return next((own.error for own in self.speakers if isinstance(own, TextSpeaker) and own.error), None)

    @property
    def over(self) -> bool:
        return bool(self.error or not self.episode.requests) and not self.waiting

    def resume(self, started: Episode | None) -> None:
        """The world has `started` the episode, or answered its replies."""
        if started is not None:
            self.episode = started
        self.requested.clear()

    def take_requests(self) -> None:
        """Start each reply that is due, and tell the world of each chat that is full."""
        refused: list[TurnRequest] = []
        while request := next((own for own in self.episode.requests if self._is_due(own.speaker)), None):
            number, speaker = request.speaker, self.speakers[request.speaker]
            if number not in self.requested:
                script = self.scripts.get(number)
                speaker.begin_reply(request, script and self.episode.scripted_reply(script, number))
                self.requested.add(number)
            if speaker.overflowed:
                if request in refused:
                    raise RuntimeError(f"The world repeated a turn that does not fit chat {number}.")
                refused.append(request)
                self.requested.remove(number)
                self.episode.overflow(number)

    def replies(self) -> list[Reply]:
        """One for each request, or none while any is unfinished."""
        speakers = [self.speakers[request.speaker] for request in self.episode.requests]
        unfinished = self.error or any(own.writing or self._is_due(own.number) for own in speakers)
        return [] if unfinished else [own.take_reply() for own in speakers]

    def transcripts(self, task: Task, count: int) -> list[Transcript]:
        """Of the first `count` speakers."""
        for own in self.sampling:
            own.close()
        failed = Outcome({}, {}, "error", self.error) if self.error else None
        return [
            own.transcript(task, failed or self.episode.outcome(own.number)) for own in self.speakers[:count]
        ]

    def _is_due(self, speaker: int) -> bool:
        return speaker not in self.requested or self.speakers[speaker].overflowed
