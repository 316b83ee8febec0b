"""One game of TextArena behind Gym's interface, for any number of players."""

import re
from collections import Counter
from typing import Any

# Many games list the legal moves on one line, each in square brackets.
_MOVE_LIST = re.compile(
    r"(?:available|valid|legal|possible) (?:moves|actions)[^\n:]*:\s*([^\n]*)", re.IGNORECASE
)
_MOVE = re.compile(r"\[[^\[\]]+\]")
# Some games ask again for ever, so a losing player could stall them into a draw.
MOST_INVALID_IN_A_ROW = 5


class Game:
    """It shows only new messages, since a player's chat holds the earlier ones."""

    def __init__(self, game: str, options: dict[str, Any], count: int) -> None:
        import textarena

        self._wrapped, self._count = textarena.make(game, **options), count
        self._kinds, self._game_id = textarena.ObservationType, textarena.GAME_ID
        self._raw, wrappers = self._wrapped, []
        while isinstance(self._raw, textarena.Wrapper):  # they format actions, and repeat the whole history
            wrappers.append(type(self._raw).__name__)
            self._raw = self._raw.env
        # The `-train` versions of board games show the newest board alone, and none of the others' replies.
        self._shows_board_only = any(name.startswith(("GameMessages", "GameBoard")) for name in wrappers)
        self.player, self.menu = 0, tuple[str, ...]()  # whose turn it is, and the moves listed for it
        self.rewards, self.forfeited = [0.0] * count, [False] * count
        self.moves, self.invalid_moves = Counter[int](), Counter[int]()
        self.done, self._in_a_row = False, Counter[int]()
        self._repeats = False  # the last move was invalid

    def reset(self, seed: int) -> str:
        self._wrapped.reset(num_players=self._count, seed=seed)
        if self._raw.state.num_players != self._count:
            raise ValueError(f"it has {self._raw.state.num_players}")
        refuse = self._raw.state.set_invalid_move

        def counted(*arguments: Any, **keywords: Any) -> Any:
            self._repeats = True
            return refuse(*arguments, **keywords)

        self._raw.state.set_invalid_move = counted
        return self._observe()

    def step(self, action: str) -> tuple[str, float, bool]:
        """The reward is that of player 0. All are in `rewards`."""
        self._repeats = False
        done, _ = self._wrapped.step(action)
        self.moves[self.player] += 1
        self.invalid_moves[self.player] += self._repeats
        self._in_a_row[self.player] = (self._in_a_row[self.player] + 1) * self._repeats
        if done:
            rewards, players = self._wrapped.close()
            self.rewards = [float(rewards[n]) for n in range(self._count)]
            self.forfeited = [bool(players[n]["invalid_move"]) for n in range(self._count)]
        elif self._count > 1 and self._in_a_row[self.player] >= MOST_INVALID_IN_A_ROW:
            done, self.forfeited = True, [n == self.player for n in range(self._count)]
            self.rewards = [-1.0 if lost else 1.0 for lost in self.forfeited]
        self.done = done
        return "" if done else self._observe(), self.rewards[0], done

    def _observe(self) -> str:
        player, messages = self._raw.get_observation()
        boards = [n for n, (*_, kind) in enumerate(messages) if kind == self._kinds.GAME_BOARD]
        lines, menu = [], self.menu if self._repeats and player == self.player else ()
        for number, (sender, text, kind) in enumerate(messages):
            is_reply = kind == self._kinds.PLAYER_ACTION
            own = is_reply and (sender == player or self._count == 1)
            if own or (self._shows_board_only and (is_reply or number in boards[:-1])):
                continue
            if sender != self._game_id and self._count > 1:
                lines.append(f"[{self._raw.state.role_mapping.get(sender, f'Player {sender}')}] {text}")
                continue  # a player must not be able to write another's menu
            lines.append(text)
            if lists := _MOVE_LIST.findall(text):
                menu = tuple(dict.fromkeys(_MOVE.findall(lists[-1])))
        self.player, self.menu = player, menu
        return "\n".join(lines) or "Your move."
