"""Games against holding bots, driven by hand."""

import json

from tribes_jax.envs.diplomacy import position
from tribes_jax.envs.diplomacy.press.episode import PressEpisode
from tribes_jax.envs.diplomacy.settings import DiplomacySettings
from tribes_jax.envs.text_protocol import Reply


def call(name, **args):
    return f"<tool_call>{json.dumps({'name': name, 'args': args})}</tool_call>"


def results(text):
    return [json.loads(line.split("] ", 1)[1]) for line in text.split("\n") if line.startswith("[")]


class Game:
    def __init__(self, phase=None, board=None, **settings):
        self.world = DiplomacySettings(**{"opponents": ("hold",), **settings}).text_world()
        task = self.world.training_task(0, 0)
        if phase is None:
            [self.episode] = self.world.start([task])
        else:
            self.episode = PressEpisode(
                self.world.settings, task, position.from_description(phase, board), self.world.advance
            )

    def told(self, speaker=0):
        return next(
            (request.messages[0].content for request in self.episode.requests if request.speaker == speaker),
            "",
        )

    def say(self, *texts, others=None):
        """The learner writes `texts`, and other speakers what `others` has for them."""
        said = {0: "".join(texts), **(others or {})}
        self.world.advance(
            [self.episode],
            [[Reply(request.speaker, said.get(request.speaker, "")) for request in self.episode.requests]],
        )
        return self.told()

    def use(self, name, **args):
        [result] = results(self.say(call(name, **args)))
        return result

    def order(self, *orders):
        return self.say(call("submit_all_orders", orders=list(orders)), call("finish_phase"))

    @property
    def phase(self):
        return self.episode.table.phase

    @property
    def rewards(self):
        return {name: round(value, 9) for name, value in self.episode.outcome().rewards.items() if value}

    @property
    def metrics(self):
        return self.episode.outcome().metrics


def play_out(world, episodes, player):
    while going := [episode for episode in episodes if episode.requests]:
        world.advance(going, [[Reply(0, episode.scripted_reply(player))] for episode in going])
    return episodes
