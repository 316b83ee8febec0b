"""A speaker that needs no tokens and no KV cache slot: a scripted player, or a model behind an endpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text.completions import Completion, Failure
from tribes_jax.envs.text_protocol import Message, Outcome, Reply, Task, TurnRequest, without_thought


class TextSpeaker:
    """It has the methods of `Speaker` that an episode calls."""

    overflowed = False

    def __init__(self, number: int, shared_prefix: Sequence[Message], model: str) -> None:
        self.number, self._messages, self._model = number, list(shared_prefix), model
        self.writing = False  # it waits for its endpoint
        self.error: str | None = None

    def begin_reply(self, request: TurnRequest, script: str | None = None) -> None:
        self._messages += request.messages
        self.writing = script is None
        if script is not None:
            self._messages.append(Message("assistant", script))

    def api_request(self) -> dict[str, Any]:
        return {"model": self._model, "messages": [message._asdict() for message in self._messages]}

    def resume(self, reply: Completion | Failure) -> None:
        """An empty or truncated reply is an error: playing it would hand the opponents unearned wins."""
        self.writing = False
        if isinstance(reply, Failure):
            self.error = f"The endpoint failed ({reply})."
        elif reply.cut or not without_thought(reply.text):
            self.error = "The endpoint's reply is empty or truncated. Raise --env.endpoint-max-tokens."
        else:
            self._messages.append(Message("assistant", reply.text))

    def take_reply(self) -> Reply:
        return Reply(self.number, self._messages[-1].content)

    def transcript(self, task: Task, outcome: Outcome) -> Transcript:
        """With messages, but no tokens."""
        ids, mask, logprobs = (np.zeros(0, kind) for kind in (np.int32, bool, np.float32))
        messages = tuple(self._messages)
        return Transcript(
            task, messages, (), 0, ids, mask, mask, logprobs, {}, (), False, outcome, 0.0, speaker=self.number
        )
