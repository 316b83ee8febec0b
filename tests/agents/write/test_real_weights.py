"""SmolLM2-135M-Instruct, against transformers."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import transformers

from tests.agents.write.alone import play_alone
from tests.agents.write.bases import random_bank
from tests.text_world import Guessing, GuessingEpisode
from tribes_jax.agents.settings import LORA_TARGETS, AgentSettings, LoraSettings
from tribes_jax.agents.write.agent import build_agent
from tribes_jax.agents.write.sampler import Sampler
from tribes_jax.envs.text_protocol import LEARNER, Message, TurnRequest
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import MeshSettings
from tribes_models.base import find_base

pytestmark = pytest.mark.slow
torch.set_num_threads(1)

QUESTIONS = (
    "What is the capital of France?",
    "And of Japan? ",
    "Describe both cities, for a café's menu.",
    "Name a colour.",
)


class Question(GuessingEpisode):
    def _request(self, text):
        question = QUESTIONS[(self.task.data["number"] + self.turns) % len(QUESTIONS)]
        self.requests = [TurnRequest(LEARNER, (Message("user", question),))]


class Interview(Guessing):
    shared_prefix = (Message("system", "Answer briefly."),)

    def start(self, tasks):
        return [Question(task, self) for task in tasks]


@pytest.fixture(scope="module")
def smol():
    base = find_base("HuggingFaceTB/SmolLM2-135M-Instruct")
    settings = AgentSettings(kind="write", temperature=0.7, max_reply_tokens=14, max_episode_tokens=160)
    mesh = make_mesh(MeshSettings(), jax.devices()[:1])
    agent = build_agent(base, Interview.shared_prefix, settings, LoraSettings())
    return base, Sampler(agent, base.load("float32", mesh), mesh, slots=2)


def play(sampler, bank, **options):
    world = Interview()
    return play_alone(
        sampler, world, [world.training_task(0, n) for n in (0, 1)], [(0,), (1,)], bank, **options
    )


def test_greedy_decoding_equals_that_of_transformers_over_three_turns(smol):
    base, sampler = smol
    episodes = play(sampler, random_bank(base.shape, LORA_TARGETS, spread=0), temperature=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(base.folder, dtype=torch.float32)
    assert {turn.cut for episode in episodes for turn in episode.turns} == {False, True}
    for episode in episodes:
        assert len(episode.turns) == 3
        for turn in episode.turns:
            history = [message._asdict() for message in episode.messages[: turn.message]]
            prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt")
            written = model.generate(**prompt, do_sample=False, max_new_tokens=14)[0]
            assert written.tolist() == episode.ids[: turn.stop].tolist()
            text = tokenizer.decode(written[turn.start :], skip_special_tokens=True)
            assert episode.messages[turn.message].content == text


@pytest.mark.parametrize("truncation", [{}, {"top_k": 50, "top_p": 0.95, "min_p": 0.01}])
def test_with_unchanged_weights_every_ratio_is_one(smol, truncation):
    base, plain = smol
    agent = replace(plain.agent, settings=replace(plain.agent.settings, **truncation))
    sampler = Sampler(agent, plain.model, plain.mesh, slots=2) if truncation else plain
    bank = random_bank(base.shape, LORA_TARGETS, spread=0.02)
    rows = agent.rows(play(sampler, bank), 2, 160, 0)

    @jax.jit
    def score(model, bank, rows):
        return agent.score(model, bank, agent.prefix(model, bank), rows, rows.sampled).logprobs

    gaps = np.abs(np.exp(np.asarray(score(sampler.model, bank, rows)) - rows.logprobs) - 1)
    print(f"{rows.sampled.sum()} tokens; the ratio furthest from 1 is off by {gaps.max():.1e}")
    assert gaps.max() < 1e-4
