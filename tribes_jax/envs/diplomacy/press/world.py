"""Diplomacy as a `TextWorld`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tribes_jax.envs.diplomacy import rules
from tribes_jax.envs.diplomacy.press import adjudicate, prompts
from tribes_jax.envs.diplomacy.press.episode import PressEpisode
from tribes_jax.envs.diplomacy.press.scripted import BOT_OF
from tribes_jax.envs.diplomacy.settings import BOTS, POWER_NAMES, DiplomacySettings
from tribes_jax.envs.text.endpoint import Endpoint
from tribes_jax.envs.text_protocol import Message, Player, Reply, Task, TextWorld


class DiplomacyPress(TextWorld):
    name, spec = "diplomacy", DiplomacySettings.world_spec
    version = 1
    players: tuple[str, ...] = tuple(BOT_OF)

    def __init__(self, settings: DiplomacySettings) -> None:
        """If an opponent is an endpoint, this makes a trial call for each of its models."""
        self.settings = settings
        opponents = list(settings.seating().values())
        self._bots = sorted({who.kind for who in opponents if who.kind in BOTS})
        self.shared_prefix: tuple[Message, ...] = (Message("system", prompts.system(settings)),)
        local = {
            POWER_NAMES[n]: who for n, who in settings.seating().items() if who.kind in ("base", "adapter")
        }
        self.opponent_seats, self.opponent_adapters = (
            tuple(local),
            tuple(who.source for who in local.values()),
        )
        self.speakers, self.competitive = tuple(settings.team_of_seat), len(settings.learners) > 1
        self.lineup = tuple(Player("team", team=team) for team in settings.team_of_seat.values())
        # A model opponent can fail to give orders, which inflates the learner's score, so report that too.
        any_model = self.competitive or any(who.kind not in BOTS for who in opponents)
        self.scores = ("reward", "centers", *["opponent_holds"] * any_model)
        if any(who.kind == "endpoint" for who in opponents):
            # Each game then waits for its calls in a thread of its own, while the others decode.
            self.endpoint, self.concurrent = Endpoint(settings), True
            [episode] = self.start([self.training_task(0, 0)])
            for chat in {chat.model: chat for chat in episode.remote_chats()}.values():
                self.endpoint.trial(chat.request())

    def training_task(self, seed: int, position: int) -> Task:
        return self._task(seed, position, held_out=False)

    def held_out_task(self, seed: int, number: int) -> Task:
        return self._task(seed, number, held_out=True)

    def start(self, tasks: Sequence[Task]) -> list[Any]:
        return [PressEpisode(self.settings, task, rules.start(), self.advance) for task in tasks]

    def advance(self, episodes: Sequence[Any], replies: Sequence[Sequence[Reply]]) -> None:
        playing = [pair for pair in zip(episodes, replies, strict=True) if pair[0].stop is None]
        self._ask_endpoint([episode for episode, said in playing if episode.receive(said)])
        self._adjudicate(
            [episode for episode, _ in playing if episode.stop is None and episode.local_finished]
        )
        for episode, _ in playing:
            episode.request_turns()

    def _task(self, seed: int, number: int, held_out: bool) -> Task:
        """All games start alike, so a task is just the bots' seed. Its last bit marks held-out tasks."""
        first, second = map(int, np.random.SeedSequence([seed, number, held_out]).generate_state(2))
        return Task("+".join(self.speakers), {"luck": [first, second & ~1 | held_out]})

    def _ask_endpoint(self, episodes: list[PressEpisode]) -> None:
        """One turn for each endpoint opponent, or all that they need once the local players finish."""
        while turns := [(episode, chat) for episode in episodes for chat in episode.remote_chats()]:
            assert self.endpoint is not None
            replies = self.endpoint.ask([chat.request() for _, chat in turns])
            for (episode, chat), reply in zip(turns, replies, strict=True):
                episode.receive_remote(chat, reply)
            episodes = [episode for episode in episodes if episode.local_finished]

    def _adjudicate(self, episodes: list[PressEpisode]) -> None:
        states, seeds = [episode.table.state for episode in episodes], [episode.seed for episode in episodes]
        by_bot = {name: adjudicate.bot_actions(name, seeds, states) for name in self._bots}
        actions = [
            episode.action({name: games[number] for name, games in by_bot.items()})
            for number, episode in enumerate(episodes)
        ]
        for episode, (state, report) in zip(episodes, adjudicate.advance(states, actions), strict=True):
            episode.move_on(state, report)
