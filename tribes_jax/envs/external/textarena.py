"""TextArena's games for one player."""

import importlib
import inspect
from functools import partial
from typing import Any

from tribes_jax.envs.external.settings import TextArenaSettings
from tribes_jax.envs.external.steps import StepWorld
from tribes_jax.envs.text.task_settings import read_options
from tribes_jax.errors import InputError, nearest
from tribes_jax.extras import require


class _Game:
    """A game with Gym's interface. It shows only new messages, since the chat holds the earlier ones."""

    def __init__(self, game: str, options: dict[str, Any]) -> None:
        import textarena

        self._name, self._wrapped = game, textarena.make(game, **options)
        self._raw = self._wrapped  # the wrappers format actions, and repeat the history in each observation
        while isinstance(self._raw, textarena.Wrapper):
            self._raw = self._raw.env
        self._own_action = textarena.ObservationType.PLAYER_ACTION
        self.reward, self.invalid = 0.0, False

    def reset(self, seed: int) -> str:
        try:
            self._wrapped.reset(num_players=1, seed=seed)
        except AssertionError as refusal:
            raise InputError(f"{self._name} refuses to start with one player: {refusal}") from None
        return self._observe()

    def step(self, action: str) -> tuple[str, float, bool]:
        done, _ = self._wrapped.step(action)
        if done:
            rewards, players = self._wrapped.close()
            self.reward, self.invalid = float(rewards[0]), bool(players[0]["invalid_move"])
        return "" if done else self._observe(), self.reward, done

    def _observe(self) -> str:
        _, messages = self._raw.get_observation()
        return "\n".join(text for _, text, kind in messages if kind != self._own_action) or "Your move."


class TextArenaWorld(StepWorld):
    scores, measures = ("reward", "success"), ("ended_by_invalid_move",)
    forfeits = True  # so a full context costs what invalid moves do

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
        except (ImportError, LookupError) as error:  # NLTK's missing data is a LookupError
            raise InputError(f"TextArena cannot load {game}: {error}") from None
        if "OpenRouter" in source:  # a stored config could name the game, and so spend the user's key
            raise InputError(f"{game} calls a paid API with no cap on spending. Choose another game.")
        super().__init__(settings, partial(_Game, game, read_options(settings.options)), game, [module])

    def describe(self) -> str:
        return self.title

    def metrics(self, environment: _Game) -> dict[str, float]:
        return {
            "success": float(environment.reward >= 1),
            "ended_by_invalid_move": float(environment.invalid),
        }
