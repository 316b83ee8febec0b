"""Playing a text world through the real sampler, with replies from a function in place of a model."""

import functools

from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.sampler import Sampler
from tribes_jax.config.presets import load_config
from tribes_jax.methods.base_model import pin_base
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.write.episodes import RolloutWorker


@functools.cache
def _base():
    return pin_base(load_config())[1]


def play(config, reply, tasks=None, count=4, retries=0):
    """`reply(episode)` writes. Returns each task's last transcript."""
    world = config.env.text_world()
    world.players, start = ("script",), world.start

    def scripted(own_tasks):
        episodes = start(own_tasks)
        for episode in episodes:
            episode.scripted_reply = lambda player, speaker, episode=episode: reply(episode)
        return episodes

    world.start = scripted
    agent = build_agent(_base(), world.shared_prefix, config.agent, config.lora, world.tools)
    worker = RolloutWorker(world, Sampler(agent, None, make_mesh(config.mesh)), retries)
    tasks = tasks(world) if tasks else [world.training_task(0, n) for n in range(count)]
    keys, adapters = [(n,) for n in range(len(tasks))], dict.fromkeys(world.lineup)
    return [tries[-1][0] for tries in worker.play(tasks, keys, adapters, teacher="script")]


def shown(episode):
    return episode.requests[0].messages[-1].content
