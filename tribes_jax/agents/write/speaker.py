"""The state of one sequence during sampling: a speaker's chat, kept on the host."""

import time
from array import array
from collections.abc import Sequence

import numpy as np

from tribes_jax.agents.write.agent import WriteAgent
from tribes_jax.agents.write.transcript import Transcript, Turn
from tribes_jax.envs.text_protocol import RAW, Message, Outcome, Reply, Task, TurnRequest


class Speaker:
    def __init__(
        self, agent: WriteAgent, key: tuple[int, ...], number: int, adapter_id: int, slot: int
    ) -> None:
        self.chat, self.settings = agent.chat, agent.settings
        self.key, self.number, self.adapter_id, self.slot = key, number, adapter_id, slot
        self._began = time.perf_counter()
        self.writing = False
        self.overflowed = False  # its last request or reply exceeded the episode's token limit
        self.allowed: tuple[int, ...] = ()  # the ids that constrained decoding allows next
        self._requests = 0
        self._restart()

    def _restart(self) -> None:
        self.ids = array("i", self.chat.shared_prefix.ids)
        self.fed = len(self.ids)  # tokens that are in the KV cache
        self._messages, self._spans = list(self.chat.messages), list(self.chat.shared_prefix.spans)
        self._turns: list[Turn] = []
        self._logprobs: list[float] = []
        self._kept: list[int] = []
        self._offers: dict[int, tuple[int, ...]] = {}

    @property
    def written(self) -> int:
        """Tokens in the current reply."""
        return len(self.ids) - self._start

    @property
    def room(self) -> int:
        """How many more tokens the current reply may take."""
        return len(self._uniforms) - self.written

    @property
    def _raw(self) -> bool:
        return bool(self._messages) and self._messages[0].role == RAW

    def uniforms(self, count: int) -> np.ndarray:
        """[count or fewer, 2]: the random numbers that sample the next tokens."""
        return self._uniforms[self.written : self.written + count]

    def begin_reply(self, request: TurnRequest, script: str | None = None) -> None:
        """Start a reply, unless there is no room for it. With a `script`, that is the reply."""
        if request.fresh:
            self._restart()
        chat, settings = self.chat, self.settings
        new = request.messages
        if self._turns:
            piece = chat.next_turn(new, self.ids[-1], self._messages[-1].content)
        else:
            piece = chat.first_turn(new)
        room = min(settings.max_reply_tokens, settings.max_episode_tokens - len(self.ids) - len(piece.ids))
        self.overflowed = room < 1
        if self.overflowed:
            return
        self._messages += request.messages
        self._spans += [(len(self.ids) + start, len(self.ids) + stop) for start, stop in piece.spans]
        self.ids.extend(piece.ids)
        self._start, self.writing = len(self.ids), True
        # Seeded by episode, speaker and turn alone, so that batching cannot change what is sampled.
        generator = np.random.default_rng([len(self.key), *self.key, self.number, self._requests])
        self._uniforms = generator.random((room, 2), np.float32)
        self._requests += 1

        self._menu = [chat.reply_ids(entry, self._raw) for entry in request.menu] if settings.menu else []
        forced = () if script is None else chat.reply_ids(script, self._raw)
        if forced and forced not in self._menu:
            self._menu = []
        self._offer()
        for token in forced[:room]:
            self._append(token, 0.0)
        self._skip_certain()

    def write(self, token: int, logprob: float, kept: int = 0) -> None:
        """`kept` is how many ids truncation left to sample from, or 0 without it."""
        self._append(token, logprob, kept)
        self._skip_certain()

    def take_reply(self) -> Reply:
        """The last reply, for the world to play."""
        self._turns[-1] = self._turns[-1]._replace(played=True)
        text = self._messages[-1].content
        beside, calls = self.chat.read_calls(text)
        return Reply(self.number, text, self._turns[-1].cut, calls, beside if calls else "")

    def transcript(self, task: Task, outcome: Outcome) -> Transcript:
        sampled, body = np.zeros((2, len(self.ids)), bool)
        for turn in self._turns:
            sampled[turn.start : turn.stop] = True
        after_reply = self._turns[0].message if self._turns else len(self._messages)
        for start, stop in self._spans[after_reply:]:
            body[start:stop] = ~sampled[start:stop]
        logprobs, kept = np.zeros(len(self.ids), np.float32), np.zeros(len(self.ids), np.int32)
        logprobs[sampled], kept[sampled] = self._logprobs, self._kept
        return Transcript(
            task=task,
            messages=tuple(self._messages),
            spans=tuple(self._spans),
            prefix_length=len(self.chat.shared_prefix.ids),
            ids=np.array(self.ids, np.int32),
            sampled=sampled,
            body=body,
            logprobs=logprobs,
            allowed=self._offers,
            turns=tuple(self._turns),
            overflowed=self.overflowed,
            outcome=outcome,
            seconds=time.perf_counter() - self._began,
            kept=kept if kept.any() else None,
            speaker=self.number,
        )

    def close(self) -> None:
        """End the current reply where it is."""
        ids: Sequence[int] = self.ids[self._start :]
        cut = not ids or ids[-1] not in self.chat.stop
        self._turns.append(Turn(len(self._messages), self._start, len(self.ids), cut))
        self._messages.append(Message("assistant", self.chat.text(ids, self._raw)))
        self._spans.append((self._start, len(self.ids) - (not cut)))
        self.writing, self.allowed = False, ()
        self.overflowed = cut and not self.room and len(ids) < self.settings.max_reply_tokens

    def _append(self, token: int, logprob: float, kept: int = 0) -> None:
        if self.allowed:
            self._offers[len(self.ids)] = self.allowed
            self._menu = [entry for entry in self._menu if entry[self.written] == token]
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._kept.append(kept)
        if token in self.chat.stop or not self.room:
            self.close()
        else:
            self._offer()

    def _offer(self) -> None:
        self.allowed = tuple(sorted({entry[self.written] for entry in self._menu}))

    def _skip_certain(self) -> None:
        """Append forced tokens without sampling. A later prefill feeds them to the model."""
        while len(self.allowed) == 1:
            self._append(self.allowed[0], 0.0)
