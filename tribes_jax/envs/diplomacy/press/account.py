"""The rewards and metrics of one power that may be trained."""

from collections.abc import Sequence

from tribes_jax.envs.diplomacy.press.schema import REPAIRS, TOOLS
from tribes_jax.envs.diplomacy.press.table import GameTable, Seat
from tribes_jax.envs.diplomacy.settings import START_CENTERS

COUNTS = (
    "turns",
    "calls",
    "refused_calls",
    "unreadable_calls",
    "malformed_replies",
    "refused_orders",
    "messages",
    "late_messages",
    "phases_timed_out",
    "phases_unordered",
    *(f"calls_{name}" for name in TOOLS),
    *(f"repair_{name}" for name in REPAIRS),
)


class Account:
    """Once its context is full, its units hold and only its losses count: it cannot escape a bad game."""

    def __init__(self, table: GameTable, seat: Seat) -> None:
        self.table, self.seat, self.settings = table, seat, table.settings
        self.earned: list[float] = []  # the return so far, at each reply
        self.overflowed = False
        self._centers = self._counted_centers = int(table.centers[seat.power])
        self._by_centers = dict.fromkeys(self.settings.phase_reward(0, 0, 0), 0.0)
        # From the overflow on: the rewards for centres, the phases, and the pace of the penalties.
        self._forfeited, self._phases_forfeited, self._turns_left, self._turns_per_phase = 0.0, 0, 0.0, 0.0

    def before_reply(self) -> None:
        self.earned.append(sum(self.rewards().values()))

    def overflow(self) -> None:
        seat, played = self.seat, int(self.table.state.played)
        self._turns_per_phase = (
            (seat.counts["turns"] - seat.turns) / played if played else self.settings.turns
        )
        self._turns_left = max(self._turns_per_phase - seat.turns, 0)
        self.overflowed, seat.finished, seat.orders = True, True, []

    def end_phase(self, centers: Sequence[int]) -> None:
        """`centers` is by power."""
        before, self._centers = self._centers, int(centers[self.seat.power])
        parts = self.settings.phase_reward(START_CENTERS[self.seat.power], before, self._centers)
        if self.overflowed:
            self._forfeited += sum(parts.values())
            self._phases_forfeited += 1
        else:
            self._by_centers = {name: own + parts[name] for name, own in self._by_centers.items()}
            self._counted_centers = self._centers

    def rewards(self) -> dict[str, float]:
        settings, counts = self.settings, self.seat.counts
        penalties = {
            "late_messages": settings.late_message_reward * counts["late_messages"],
            "malformed": settings.malformed_reward * counts["malformed_replies"],
        }
        # The penalties go on at their rate so far.
        turns = self._turns_left + self._turns_per_phase * max(self._phases_forfeited - 1, 0)
        to_come = min(sum(penalties.values()), 0.0) / max(counts["turns"], 1) * turns
        overflow = settings.overflow_reward * self.overflowed + (min(self._forfeited, 0.0) + to_come)
        messages = {"messages": settings.message_reward * counts["messages"]}
        rewards = self._by_centers | messages | penalties | {"overflow": overflow}
        return {name: float(value) + 0.0 for name, value in rewards.items()}  # no -0.0

    def metrics(self) -> dict[str, float]:
        counts, state = self.seat.counts, self.table.state
        others = [seat.counts for seat in self.table.seats.values() if seat is not self.seat]
        metrics = {
            "centers": min(self._centers, self._counted_centers),
            "won": state.winner == self.seat.power,
            "phases": state.played,
            "opponent_turns": sum(other["turns"] for other in others),
            "opponent_holds": sum(other["phases_unordered"] for other in others),
            "repairs": sum(counts[f"repair_{name}"] for name in REPAIRS),
            **{name: counts[name] for name in COUNTS},
        }
        return {name: float(value) for name, value in metrics.items()}
