"""One power's conversation: parses its replies, runs their tool calls, and builds its next message."""

import json
from itertools import takewhile
from typing import Any

from tribes_jax.envs.diplomacy.press import prompts, schema, tools
from tribes_jax.envs.diplomacy.press.table import GameTable, Seat
from tribes_jax.envs.text import calls
from tribes_jax.envs.text.calls import Call
from tribes_jax.envs.text.completions import Completion
from tribes_jax.envs.text_protocol import Message, TurnRequest

MAX_EMPTY_REPLIES = 3


def take_turn(table: GameTable, seat: Seat, made: list[Call]) -> list[str]:
    """Run a reply's calls. Every reply uses up a turn, and the last turn's calls still count."""
    results = [tools.run(table, seat, call) for call in made]
    seat.turns += 1
    seat.counts["turns"] += 1
    if not seat.finished and seat.turns >= table.settings.turns:
        seat.finished = True
        seat.counts["phases_timed_out"] += 1
        seat.counts["phases_unordered"] += bool(table.missing_orders(seat))
    return results


class LocalChat:
    """A power on the base model. The sampler holds its chat, which it `keeps` from phase to phase or not."""

    def __init__(self, table: GameTable, seat: Seat, speaker: int, keeps: bool) -> None:
        self.table, self.seat, self.speaker, self._keeps = table, seat, speaker, keeps
        self.fresh = False
        self._pending = self._late = ""

    def begin_phase(self) -> None:
        self._pending, self._late = self._late + prompts.phase(self.table, self.seat), ""
        self.fresh = not self._keeps

    def turn_request(self) -> TurnRequest:
        text = self._pending + prompts.news(self.table.deliver(self.seat))
        return TurnRequest(self.speaker, (Message("user", text),), fresh=self.fresh)

    def receive(self, text: str, cut: bool) -> bool:
        """Whether any call could be read."""
        made, malformed = calls.parse(text, schema.TOOLS, cut)
        self.seat.counts["malformed_replies"] += malformed
        too_late = self.seat.counts["calls_after_finish"]
        results = take_turn(self.table, self.seat, made)
        self._pending = prompts.results([call.name for call in made], results) or prompts.REMINDER
        if self._keeps and self.seat.counts["calls_after_finish"] > too_late:
            self._late = "Your calls after finish_phase were not run.\n"
        self.fresh = False
        return any(call.error is None for call in made)


class EndpointChat:
    """An opponent behind an API. It starts each phase with a fresh chat and its diary."""

    def __init__(self, table: GameTable, seat: Seat, model: str) -> None:
        self.table, self.seat, self.model = table, seat, model
        self.native = table.settings.endpoint_native_tools
        self._messages: list[dict[str, Any]] = []
        self._empty = 0

    @property
    def silent(self) -> bool:
        """Its replies are empty, as when a model spends all its tokens on reasoning."""
        return self._empty >= min(MAX_EMPTY_REPLIES, self.table.settings.turns)

    @property
    def gave_no_orders(self) -> bool:
        """It ran out of turns without submitting any of the orders that were due."""
        return self.seat.finished and not self.seat.orders and bool(self.table.missing_orders(self.seat))

    def begin_phase(self) -> None:
        self._empty = 0
        self._messages = [
            {"role": "system", "content": prompts.system(self.table.settings, self.native)},
            {"role": "user", "content": prompts.phase(self.table, self.seat)},
        ]

    def request(self) -> dict[str, Any]:
        # Some chat templates reject a user message after a user or tool message, so append to the last.
        self._messages[-1]["content"] += prompts.news(self.table.deliver(self.seat))
        offered = {"tools": schema.functions()} if self.native else {}
        return {"model": self.model, "messages": self._messages, **offered}

    def last_read(self) -> str:
        """The messages since its last reply."""
        new = takewhile(lambda message: message["role"] in ("user", "tool"), reversed(self._messages))
        return "\n".join(message["content"] for message in reversed(list(new)))

    def receive(self, reply: Completion) -> None:
        self._empty = 0 if reply.tool_calls or reply.text.strip() else self._empty + 1
        if reply.tool_calls:
            self._receive_native(reply)
            return
        made = calls.parse(reply.text, schema.TOOLS, reply.cut).calls
        results = prompts.results([call.name for call in made], take_turn(self.table, self.seat, made))
        if not self._empty:
            reminder = prompts.NATIVE_REMINDER if self.native else prompts.REMINDER
            self._messages += [_echo(reply), {"role": "user", "content": results or reminder}]

    def _receive_native(self, reply: Completion) -> None:
        sent = reply.tool_calls[: calls.MAX_CALLS + 1]
        made = calls.capped([calls.from_native(item, schema.TOOLS, reply.cut) for item in sent])
        results = take_turn(self.table, self.seat, made)
        if calls.parse(reply.text, schema.TOOLS).calls:
            results[-1] += prompts.TEXT_NOT_RUN
        # Providers validate the history, so it holds the calls as they were parsed.
        echoed = [
            item
            | {
                "id": str(item.get("id") or f"call_{self.seat.turns}_{number}"),
                "type": "function",
                "function": {"name": call.name or "unreadable", "arguments": json.dumps(call.args)},
            }
            for number, (item, call) in enumerate(zip(sent, made, strict=True))
        ]
        self._messages.append(_echo(reply) | {"tool_calls": echoed})
        self._messages += [
            {"role": "tool", "tool_call_id": item["id"], "content": result}
            for item, result in zip(echoed, results, strict=True)
        ]


def _echo(reply: Completion) -> dict[str, Any]:
    return {"role": "assistant", "content": reply.text, **(reply.reasoning or {})}
