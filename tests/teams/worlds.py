"""Worlds with several speakers, and a sampler on a small random base to play them."""

import itertools
from types import SimpleNamespace

import jax

from examples.kuhn_poker import KuhnPoker
from tests.agents.write.bases import chat_base, random_bank
from tribes_jax.agents.settings import AgentSettings, LoraSettings
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.sampler import Sampler
from tribes_jax.envs.text_protocol import Message, Player
from tribes_jax.extend import WriteWorld
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import MeshSettings

KUHN = {
    "env": {"name": "examples.kuhn_poker:KuhnPoker"},
    "lora": {"rank": 2, "targets": ["up_proj"]},
    "agent": {"menu": True, "temperature": 16, "max_reply_tokens": 8, "max_episode_tokens": 128},
    "rollout": {"worlds": 8, "group_size": 4, "max_in_flight": 8},
    "optim": {"decay_updates": 0},
    "eval": {"episodes": 8, "every": 0},
}


class Whispers(WriteWorld):
    """All write at once. North hears south's last reply, and west hears nothing. Long replies cost."""

    teams = ("north", "south", "west")
    turns = 3
    instructions = "Guess the word."

    def start(self, rng):
        return {"secret": {team: f"{team}{rng.randrange(10**6)}" for team in self.teams}, "said": []}

    def observe(self, state, team):
        heard = state["said"][-1]["south"] if team == "north" and state["said"] else ""
        return f"{state['secret'][team]} {heard}"

    def advance(self, rng, state, replies):
        state["said"].append(replies)
        return state, {team: 1 - len(reply) / 4 for team, reply in replies.items()}, False

    def scores(self, state):
        return {"rounds": len(state["said"]), "loud": {"south": 1}}

    def scripted(self):
        return {"teller": lambda rng, state, team: state["secret"][team]}


class OneSided(KuhnPoker):
    """The first team's reward is always 0."""

    def advance(self, rng, state, replies):
        state, rewards, over = super().advance(rng, state, replies)
        return state, {"second": rewards["second"]} if over else 0, over


def small_sampler(folder, family="llama", slots=6, **settings):
    base, mesh = chat_base(folder, family), make_mesh(MeshSettings(1), jax.devices()[:1])
    settings = AgentSettings(**{"kind": "write", "max_reply_tokens": 7, "max_episode_tokens": 256} | settings)
    agent = build_agent(base, [Message("system", Whispers.instructions)], settings, LoraSettings())
    agent.chat.stop |= set(range(460, 520))  # so that replies differ in length
    model, seeds = base.load("float32", mesh), itertools.count()
    banks = {
        team: random_bank(base.shape, ("q_proj", "up_proj"), seed=next(seeds)) for team in Whispers.teams
    }
    adapters = {Player("team", team=team): agent.adapter(bank) for team, bank in banks.items()}
    return SimpleNamespace(
        agent=agent, model=model, adapters=adapters, sampler=Sampler(agent, model, mesh, slots)
    )
