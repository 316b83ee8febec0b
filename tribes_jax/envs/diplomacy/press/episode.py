"""One game with press: whose turn it is, and when it ends."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tribes_jax.envs.diplomacy import orders
from tribes_jax.envs.diplomacy.board import NOBODY, POWERS
from tribes_jax.envs.diplomacy.press import adjudicate, scripted
from tribes_jax.envs.diplomacy.press.account import Account
from tribes_jax.envs.diplomacy.press.chats import EndpointChat, LocalChat
from tribes_jax.envs.diplomacy.press.table import GameTable
from tribes_jax.envs.diplomacy.settings import BOTS, DEFAULT_OPPONENT, DiplomacySettings
from tribes_jax.envs.diplomacy.state import Report, State, all_hold, count_by_power
from tribes_jax.envs.text.completions import Completion, Failure
from tribes_jax.envs.text_protocol import LEARNER, Outcome, Reply, TaggedText, Task, TurnRequest


class PressEpisode:
    state = None  # a replay takes the whole `record` at the end

    def __init__(self, settings: DiplomacySettings, task: Task, state: State, advance: Callable) -> None:
        """`advance` is the world's, for a turn in which an overflow leaves nobody to reply."""
        self.settings, self.task, self._advance = settings, task, advance
        self.seed = np.array(task.data["luck"], np.uint32)
        self.requests: Sequence[TurnRequest] = ()
        self.stop: str | None = None
        self._error: str | None = None
        self._seating = settings.seating()
        self._bots = {power: who.kind for power, who in self._seating.items() if who.kind in BOTS}
        writing = {power: who for power, who in self._seating.items() if who.kind not in BOTS}
        self.table = table = GameTable(settings, state, [*settings.learners, *writing])
        self._accounts = [Account(table, table.seats[power]) for power in settings.learners]
        local = [table.seats[power] for power, who in writing.items() if who.kind != "endpoint"]
        seats = [*(own.seat for own in self._accounts), *local]
        self._speakers = [
            LocalChat(table, seat, n, keeps=n < len(self._accounts)) for n, seat in enumerate(seats)
        ]
        self._remote = [
            EndpointChat(table, table.seats[power], who.source)
            for power, who in writing.items()
            if who.kind == "endpoint"
        ]
        self._begin_phase()
        self.request_turns()

    def scripted_reply(self, player: str, speaker: int = LEARNER) -> str:
        state, seat = self.table.state, self._speakers[speaker].seat
        [action] = adjudicate.bot_actions(scripted.BOT_OF[player], [self.seed], [state])
        return TaggedText(
            scripted.write(player, self.table, seat, orders.order_texts(state, action, seat.power))
        )

    def overflow(self, speaker: int) -> None:
        chat = self._speakers[speaker]
        if self.stop is not None:
            return
        if speaker < len(self._accounts):
            self._accounts[speaker].overflow()
            self.requests = tuple(request for request in self.requests if request.speaker != speaker)
            if all(own.overflowed for own in self._accounts):
                self._play_out()
            elif not self.requests:
                self._advance([self], [[]])
        elif chat.fresh:
            cure = "Raise --agent.max-episode-tokens."
            self._end("error", f"{chat.seat.name} has no room for one reply. {cure}")
        else:  # an opponent starts its chat again, and keeps its orders, diary and count of turns
            chat.begin_phase()
            self.requests = tuple(
                chat.turn_request() if request.speaker == speaker else request for request in self.requests
            )

    def outcome(self, speaker: int = LEARNER) -> Outcome:
        own = self._accounts[speaker]
        stop = "max_total_tokens" if own.overflowed and not self._error else self.stop or "max_turns"
        return Outcome(own.rewards(), own.metrics(), stop, self._error, earned=tuple(own.earned))

    def record(self) -> dict[str, Any]:
        """The game so far as a saved game, with who played each power and what each text player read."""
        players = {POWERS[power]: ":".join(filter(None, who)) for power, who in self._seating.items()}
        return self.table.record() | {
            "players": {own.seat.name: "learner" for own in self._accounts} | players
        }

    # The methods below are for the world, which batches adjudication and API calls over many episodes.

    def receive(self, replies: Sequence[Reply]) -> bool:
        """Run the replies. Returns whether endpoint opponents get a turn, as they do after a tool call."""
        if sorted(reply.speaker for reply in replies) != [request.speaker for request in self.requests]:
            raise ValueError("An episode needs one reply for each of its requests.")
        read = {request.speaker: request.messages[0].content for request in self.requests}
        called = False
        for speaker, text, cut, *_ in sorted(replies):
            chat, learns = self._speakers[speaker], speaker < len(self._accounts)
            if learns:
                self._accounts[speaker].before_reply()
            self.table.log_turn(chat.seat, read[speaker], text)
            called |= chat.receive(text, cut) and learns
        return called or all(own.seat.finished for own in self._accounts)

    def remote_chats(self) -> list[EndpointChat]:
        return [chat for chat in self._remote if self.stop is None and not chat.seat.finished]

    def receive_remote(self, chat: EndpointChat, reply: Completion | Failure) -> None:
        if self.stop is not None:
            return
        if isinstance(reply, Failure):
            self._end("error", f"The endpoint failed for {chat.seat.name} ({reply}).")
            return
        self.table.log_turn(
            chat.seat, chat.last_read(), reply.text + "".join(map(json.dumps, reply.tool_calls))
        )
        chat.receive(reply)
        flag = self.settings.flag
        room = f"If the model reasons first, raise {flag('endpoint_max_tokens')}."
        if chat.silent:
            self._end("error", f"The endpoint's replies for {chat.seat.name} are empty. {room}")
        elif chat.gave_no_orders and not self.settings.endpoint_may_hold:
            tools = f" If the server ignores tools, give {flag('endpoint_native_tools')} false."
            self._end(
                "error",
                f"The endpoint used up {flag('turns')} with no orders for {chat.seat.name} in "
                f"{self.table.phase}. {room}{tools * chat.native} To play on, give "
                f"{flag('endpoint_may_hold')} true.",
            )

    @property
    def local_finished(self) -> bool:
        return all(chat.seat.finished for chat in self._speakers)

    def action(self, by_bot: dict[str, np.ndarray]) -> np.ndarray:
        """All powers' orders, given what each bot at the table would order for everybody."""
        state = self.table.state
        written = {power: [given.text for given in seat.orders] for power, seat in self.table.seats.items()}
        action, refused = orders.to_action(state, written)
        assert not refused, refused  # submit_all_orders has validated them
        return _with_bots(state, action, self._bots, by_bot)

    def move_on(self, state: State, report: Report) -> None:
        self.table.move_on(state, report)
        for own in self._accounts:
            own.end_phase(self.table.centers)
        if state.winner != NOBODY or state.played >= self.settings.phases:
            self._end("game_done")
        else:
            self._begin_phase()

    def request_turns(self) -> None:
        if self.stop is None:
            self.requests = tuple(chat.turn_request() for chat in self._speakers if not chat.seat.finished)

    def _play_out(self) -> None:
        """Every learner's context is full: their units hold to the end, and bots play all the opponents."""
        state, bots = self.table.state, dict.fromkeys(self._seating, DEFAULT_OPPONENT) | self._bots
        while state.winner == NOBODY and state.played < self.settings.phases:
            by_bot = {bot: adjudicate.bot_actions(bot, [self.seed], [state])[0] for bot in {*bots.values()}}
            [(state, _)] = adjudicate.advance([state], [_with_bots(state, all_hold(), bots, by_bot)])
            for own in self._accounts:
                own.end_phase(count_by_power(state.centre))
        self._end("max_total_tokens")

    def _begin_phase(self) -> None:
        full = {own.seat.power: own.overflowed for own in self._accounts}
        chats: list[LocalChat | EndpointChat] = [*self._speakers, *self._remote]
        for chat in chats:
            # An opponent with nothing to order is not asked.
            asked = not full[chat.seat.power] if chat.seat.power in full else self.table.legal(chat.seat)
            if asked:
                chat.begin_phase()
            else:
                chat.seat.finished = True

    def _end(self, stop: str, error: str | None = None) -> None:
        self.stop, self._error, self.requests = stop, error, ()


def _with_bots(state: State, action: Any, bots: dict[int, str], by_bot: dict[str, np.ndarray]) -> np.ndarray:
    """`action`, with each power in `bots` ordered by its bot."""
    powers = state.orderers()
    for power, bot in bots.items():
        action = np.where((powers == power)[:, None], by_bot[bot], action)
    return action
