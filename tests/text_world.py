"""A small world that is played by writing, for the tests of the agent and of its trainer."""

import random

from tribes_jax.envs.spec import SHARE, EnvSpec
from tribes_jax.envs.text_protocol import LEARNER, Message, Outcome, Task, TextWorld, TurnRequest

WORDS = ("red", "blue", "red one", "red two", "North")


class GuessingEpisode:
    state = None

    def __init__(self, task, world):
        self.task, self.world = task, world
        self.turns, self.found, self.stop = 0, False, None
        self.heard = []  # every reply of every speaker
        self._request(f"Task {task.data['number']}. Guess.")

    def _request(self, text):
        self.requests = [TurnRequest(LEARNER, (Message("user", text),), WORDS)]
        for speaker in range(1, len(self.world.opponent_adapters) + 1):
            self.requests.append(TurnRequest(speaker, (Message("user", text),), WORDS, fresh=self.turns == 2))

    def play(self, replies):
        assert [reply.speaker for reply in replies] == [request.speaker for request in self.requests]
        self.heard += replies
        self.turns += 1
        guess = replies[0].text.strip()
        self.found = guess == self.task.data["word"]
        if self.found or self.turns == self.world.turns:
            self.requests, self.stop = [], "game_done" if self.found else "max_turns"
        else:
            self._request(f"It is not {guess}." + " Guess again." * (self.task.data["number"] % 4))

    def scripted_reply(self, player, speaker=LEARNER):
        return self.task.data["word"] if player == "oracle" else WORDS[self.turns % len(WORDS)]

    def overflow(self, speaker):
        self.requests = [request for request in self.requests if LEARNER != speaker != request.speaker]
        self.stop = "max_total_tokens" if speaker == LEARNER else None

    def outcome(self, speaker=LEARNER):
        metrics = {"success": float(self.found), "turns": float(self.turns)}
        return Outcome({"found": self.found / max(1, self.turns)}, metrics, self.stop)


class Guessing(TextWorld):
    """Name the hidden word; the sooner, the higher the reward. Each reply is quoted back."""

    name = "guessing"
    spec = EnvSpec("Guessing", {"success": SHARE})
    version = 1
    scores = ("reward", "success")
    players = ("oracle", "in_order")
    shared_prefix = (Message("system", "Guess the word."),)
    benchmark_tasks = None

    def __init__(self, turns=3, opponent_adapters=(), words=WORDS):
        """The hidden word is one of `words`. Each of `opponent_adapters` guesses too, to no effect."""
        self.turns, self.opponent_adapters, self.words = turns, tuple(opponent_adapters), words
        self.started = []

    def training_task(self, seed, position):
        return self._task(seed, 2 * position)

    def held_out_task(self, seed, number):
        return self._task(seed, 2 * number + 1)

    def _task(self, seed, number):
        word = random.Random(f"{seed} {number}").choice(self.words)
        return Task(f"guess-{number}", {"number": number, "word": word})

    def start(self, tasks):
        episodes = [GuessingEpisode(task, self) for task in tasks]
        self.started += episodes
        return episodes

    def advance(self, episodes, replies):
        for episode, own in zip(episodes, replies, strict=True):
            episode.play(own)
