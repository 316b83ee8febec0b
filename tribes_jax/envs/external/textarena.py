"""TextArena's games for one player or several."""

import importlib
import inspect
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tribes_jax.envs.external.settings import MOST_PLAYERS, TextArenaSettings
from tribes_jax.envs.external.steps import StepEpisode, StepWorld
from tribes_jax.envs.external.textarena_game import Game
from tribes_jax.envs.text.global_random import GlobalRandom
from tribes_jax.envs.text.task_settings import read_options
from tribes_jax.envs.text.user_code import describe
from tribes_jax.envs.text_protocol import LEARNER, Message, Outcome, Task, TurnRequest
from tribes_jax.errors import InputError, nearest
from tribes_jax.extras import require

_TRIAL_GAMES = 4


class TextArenaEpisode(StepEpisode):
    """A player whose context is full goes on with empty moves, so that costs what invalid moves do."""

    state: Game

    def __init__(self, world: "TextArenaWorld", task: Task) -> None:
        self._full, self._lists_moves = set[int](), bool(world.players)
        self._scripted_rng = random.Random(f"{task.name} scripted")
        super().__init__(world, task)

    def play(self, action: str) -> None:
        super().play(action)
        while self.requests and self.requests[0].speaker in self._full:
            super().play("")

    def scripted_reply(self, player: str, speaker: int = LEARNER) -> str:
        return self._scripted_rng.choice(self.state.menu or ("",))

    def overflow(self, speaker: int) -> None:
        self._full.add(speaker)
        self.play("")

    def outcome(self, speaker: int = LEARNER) -> Outcome:
        if self._error:
            return super().outcome(speaker)
        stop = "max_total_tokens" if speaker in self._full else self._stop
        return Outcome({"game": self.state.rewards[speaker]}, _metrics(self.state, speaker), stop)

    def _request(self, messages: tuple[Message, ...]) -> TurnRequest:
        return TurnRequest(self.state.player, messages, self.state.menu * self._lists_moves)


def _metrics(game: Game, speaker: int) -> dict[str, float]:
    own, rewards = game.rewards[speaker], game.rewards
    invalid = {"ended_by_invalid_move": float(game.forfeited[speaker])}
    if len(rewards) == 1:
        return {"success": float(own >= 1)} | invalid
    # A player that never had a turn gets the game's share, since 1 would flatter the mean.
    movers = [speaker] if game.moves[speaker] else list(game.moves)
    won = own == max(rewards) > min(rewards)
    return {
        "win": float(won),
        "legal_moves": 1 - sum(game.invalid_moves[n] for n in movers) / sum(game.moves[n] for n in movers),
        "draw": float(game.done and max(rewards) == min(rewards)),
        "unfinished": float(not game.done),
        "win_by_invalid_move": float(won and any(game.forfeited)),
    } | invalid


class TextArenaWorld(StepWorld):
    scores: tuple[str, ...] = ("reward", "success")
    measures: tuple[str, ...] = ("ended_by_invalid_move",)

    def __init__(self, settings: TextArenaSettings) -> None:
        require("textarena", "textarena", purpose="--env.name textarena")
        from textarena.envs.registration import ENV_REGISTRY

        spelt = {name.lower(): name for name in ENV_REGISTRY}
        game = spelt.get(settings.game.lower())
        if game is None:
            meant = nearest(settings.game, ENV_REGISTRY)
            raise InputError(f"TextArena has no game {settings.game!r}. The nearest is {meant}.")
        entry = ENV_REGISTRY[game].entry_point
        module = entry.partition(":")[0] if isinstance(entry, str) else entry.__module__
        try:
            source = inspect.getsource(importlib.import_module(module))
        except (ImportError, LookupError, SyntaxError) as error:  # NLTK's missing data is a LookupError
            raise InputError(f"TextArena cannot load {game}: {error}") from None
        if "OpenRouter" in source:  # a stored config could name the game, and so spend the user's key
            raise InputError(f"{game} calls a paid API with no cap on spending. Choose another game.")
        make = partial(Game, game, read_options(settings.options))
        count = _player_count(make, game, settings.num_players)
        super().__init__(settings, partial(make, count), game, [module])
        if count > 1:
            self.speakers, self.competitive = tuple(f"player_{n}" for n in range(count)), True
            self.scores = ("reward", "win", "legal_moves")
            self.measures = ("draw", "unfinished", "win_by_invalid_move", "ended_by_invalid_move")
            self.players = ("random",) * self._lists_legal_moves()

    def describe(self) -> str:
        return self.title

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        return [TextArenaEpisode(self, task) for task in tasks]

    def _lists_legal_moves(self) -> bool:
        """Whether a few games can be played through on the moves that they list, with none refused."""
        episodes = self.start([self.training_task(0, number) for number in range(_TRIAL_GAMES)])
        for episode in episodes:
            while episode.requests and episode.state.menu and not episode.state.invalid_moves.total():
                episode.play(episode.scripted_reply("random"))
            if episode.requests or episode.outcome().error or episode.state.invalid_moves.total():
                return False
        return True


def _player_count(make: Callable[[int], Game], game: str, asked: int | None) -> int:
    """TextArena tells it only by refusing to start. Some games for two or more also start with one."""
    refusals = []
    for count in [asked] if asked else [2, 1, *range(3, MOST_PLAYERS + 1)]:
        try:
            with GlobalRandom(0).active():
                make(count).reset(0)
        except (AssertionError, ValueError) as refusal:
            refusals.append(refusal)
        except Exception as error:
            raise InputError(f"{game} cannot start: {describe(error)}. Check --env.options.") from None
        else:
            return count
    players = f"--env.num-players {asked}" if asked else "any number of players"
    raise InputError(f"{game} refuses to start with {players}: {refusals[0]}")
