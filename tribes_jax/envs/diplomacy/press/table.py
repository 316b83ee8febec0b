"""The shared state of one game: the position, the messages, and each power's orders and diary."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tribes_jax.envs.diplomacy import position, saved_game
from tribes_jax.envs.diplomacy.board import INDEX, POWERS
from tribes_jax.envs.diplomacy.orders import WAIVE, Given, legal_orders
from tribes_jax.envs.diplomacy.settings import DiplomacySettings
from tribes_jax.envs.diplomacy.state import Report, State, count_by_power

GLOBAL = "GLOBAL"


class PressMessage(NamedTuple):
    phase: str
    sender: str
    recipient: str
    message: str


class DiaryEntry(NamedTuple):
    phase: str
    message: str


@dataclass
class Seat:
    """A power that plays through the tools."""

    power: int
    diary: list[DiaryEntry] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    messages_seen: int = 0
    # These are reset every phase.
    orders: list[Given] = field(default_factory=list)
    sent: Counter[str] = field(default_factory=Counter)
    turns: int = 0
    finished: bool = False

    @property
    def name(self) -> str:
        return POWERS[self.power]


class GameTable:
    def __init__(self, settings: DiplomacySettings, state: State, powers: list[int]) -> None:
        self.settings = settings
        self.seats = {power: Seat(power) for power in powers}
        self.messages: list[PressMessage] = []
        self._turns: list[tuple[str, dict[str, str]]] = []  # with the phase of each
        self._history: list[tuple[State, Report]] = []
        self._open(state)

    def move_on(self, state: State, report: Report) -> None:
        self._history.append((self.state, report))
        self._open(state)

    def _open(self, state: State) -> None:
        self.state, self.phase = state, position.phase_name(state)
        self.kind = "movement" if state.is_movement else "adjustment" if state.is_winter else "retreat"
        self.centers = count_by_power(state.centre)
        self.living = [
            POWERS[i] for i, count in enumerate(self.centers + count_by_power(state.owner)) if count
        ]
        self._legal: dict[int, dict[str, list[str]]] = {}
        for seat in self.seats.values():
            seat.orders, seat.sent, seat.turns, seat.finished = [], Counter(), 0, False

    def legal(self, seat: Seat) -> dict[str, list[str]]:
        if seat.power not in self._legal:
            self._legal[seat.power] = legal_orders(self.state, seat.power)
        return self._legal[seat.power]

    def adjustment(self, seat: Seat) -> int:
        """Builds allowed (above 0) or disbands due (below 0) in this phase."""
        return int(self.state.adjustments()[seat.power]) if self.kind == "adjustment" else 0

    def missing_orders(self, seat: Seat) -> list[str]:
        """What still needs an order."""
        if self.kind != "adjustment":
            ordered = {given.province for given in seat.orders}
            return [place for place in self.legal(seat) if INDEX[place[:3]] not in ordered]
        due = self.adjustment(seat)
        left = abs(due) - len(seat.orders)
        if left <= 0 or (due > 0 and any(given.text == WAIVE for given in seat.orders)):
            return []
        return [f"{left} to build or WAIVE" if due > 0 else f"{left} to disband"]

    def unmessaged(self, seat: Seat) -> list[str]:
        """The powers that this one must still message before it can finish."""
        if not (self.kind == "movement" and self.settings.must_message and self.settings.messages_per_power):
            return []
        return [name for name in self.living if name != seat.name and not seat.sent[name]]

    def messages_to(self, seat: Seat, start: int = 0) -> list[PressMessage]:
        return [
            msg
            for msg in self.messages[start:]
            if msg.recipient in (seat.name, GLOBAL) and msg.sender != seat.name
        ]

    def deliver(self, seat: Seat) -> list[PressMessage]:
        """Its messages since the last delivery."""
        start, seat.messages_seen = seat.messages_seen, len(self.messages)
        return self.messages_to(seat, start)

    def log_turn(self, seat: Seat, read: str, wrote: str) -> None:
        self._turns.append((self.phase, {"power": seat.name, "read": read, "wrote": wrote}))

    def record(self) -> dict[str, Any]:
        """The saved game, with every power's messages, diary and turns. No tool exposes it."""
        phases = [saved_game.phase_record(state, report) for state, report in self._history]
        phases.append(saved_game.phase_record(self.state))
        for phase in phases:
            phase["messages"] = [msg._asdict() for msg in self.messages if msg.phase == phase["name"]]
            phase["turns"] = [turn for name, turn in self._turns if name == phase["name"]]
            phase["diary"] = [
                {"power": seat.name, "message": entry.message}
                for seat in self.seats.values()
                for entry in seat.diary
                if entry.phase == phase["name"]
            ]
        return saved_game.game_record(phases)
