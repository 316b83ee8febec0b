"""prompt.json and probes.json: how to rebuild the prompts of training, and JAX's probabilities for some.

With them another program can load an export, and check that it gets the same policy.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.choose.agent import ChooseAgent
from tribes_jax.agents.write.agent import WriteAgent
from tribes_jax.agents.write.template import template_source
from tribes_jax.envs.protocol import World
from tribes_jax.envs.text_protocol import Message, TextWorld
from tribes_jax.runs.tensor_files import EXPORT_VERSION
from tribes_models.base import Base
from tribes_models.decoder import LanguageModel
from tribes_models.hub import EMBEDDED_FOLDER
from tribes_models.vocabulary import score_tokens

PROMPT = "prompt.json"

PROBES = "probes.json"
ROWS = 4  # for each team
_TICKS = 8  # enough for units to have moved, eaten, spoken and written notes
_CHAT_TOKENS = 160  # more than two chunks of the delta rule, and no multiple of one


def describe_prompt(world: World, agent: ChooseAgent) -> dict[str, Any]:
    """One form for both layouts: a row is `opening`, a phrase for each fact, and the row's `tail`.

    Places are token positions, and negative ones count from the row's end. A question
    with a `menu` has no fixed options: each entry is read where the phrase of that fact ends.
    """
    prompt, wording = agent.prompt, agent.prompt.wording
    *facts, tails = prompt.rows.slots
    opening = prompt.prefix or facts.pop(0)[0]
    questions = [
        {
            "name": question.name,
            "text": question.text,
            "options": list(question.options),
            "option_places": prompt.option_places[n, : len(question.options)].tolist(),
            "decision_place": int(prompt.decision_places[n]),
        }
        | ({"menu": list(question.menu)} if question.menu else {})
        for n, question in enumerate(wording.questions)
    ]
    asked = [questions] if prompt.prefix else [[question] for question in questions]
    return {
        "format_version": EXPORT_VERSION,
        "world": {"name": world.name, "version": world.version},
        "layout": "shared" if prompt.prefix else "kev",
        "temperature": agent.temperature,
        "rules": "".join(wording.rules),
        "opening": list(opening),
        "facts": [
            [{"text": text, "tokens": list(tokens)} for text, tokens in zip(texts, phrases, strict=True)]
            for texts, phrases in zip(wording.phrases, facts, strict=True)
        ],
        "rows": [{"tail": list(tail), "questions": own} for tail, own in zip(tails, asked, strict=True)],
    }


def describe_chat(world: TextWorld, agent: WriteAgent, base: Base) -> dict[str, Any]:
    """For a text policy. The rest of a chat comes from the world, turn by turn."""
    chat, settings, folder = agent.chat, agent.settings, base.folder or EMBEDDED_FOLDER
    names = ("temperature", "thinking", "menu", "max_reply_tokens", "max_episode_tokens")
    return {
        "format_version": EXPORT_VERSION,
        "world": {"name": world.name, "version": world.version},
        **{name: getattr(settings, name) for name in names},
        "chat_template": template_source(folder, bool(chat.tools)),
        "template_variables": {
            **chat.template.variables,
            **({"tools": list(chat.tools)} if chat.tools else {}),
        },
        "messages": list(chat.shared_entries),
        "opening": list(chat.shared_prefix.ids),
        "stop_tokens": sorted(chat.stop),
        "end_token": chat.end,
    }


def probe_facts(world: World) -> np.ndarray:
    """[teams, rows, facts]: observations of living units, from the first ticks of random play."""

    def tick(carry: tuple[Any, Any], key: jax.Array) -> tuple[Any, Any]:
        (state, timestep), (action_key, step_key) = carry, jax.random.split(key)
        after = world.step(step_key, state, world.random_action(action_key, state))
        return after, (timestep.obs.alive, world.facts(timestep.obs))

    def play() -> Any:
        keys = jax.random.split(jax.random.key(0), 1 + min(world.ticks, _TICKS))
        return jax.lax.scan(tick, world.reset(keys[0]), keys[1:])[1]

    alive, facts = jax.device_get(jax.jit(play)())  # [ticks, units, ...]
    teams = len(world.teams)
    seen = map(np.ndarray.__getitem__, np.split(facts, teams, axis=1), np.split(alive, teams, axis=1))
    return np.stack([own[np.linspace(0, len(own) - 1, ROWS).astype(int)] for own in seen])


def probabilities(agent: ChooseAgent, model: LanguageModel, banks: Bank, facts: np.ndarray) -> np.ndarray:
    """[teams, rows, facts] -> [teams, rows, questions, most options]"""

    @jax.jit
    def score(model: LanguageModel, bank: Bank, facts: jax.Array) -> jax.Array:
        return agent.log_probabilities(model, bank, agent.prefix(model, bank), facts)

    own_banks = (jax.tree.map(lambda leaf, n=n: leaf[n], banks) for n in range(len(facts)))
    return np.exp([score(model, bank, own) for bank, own in zip(own_banks, facts, strict=True)])


def describe_probes(
    world: World, agent: ChooseAgent, model: LanguageModel, banks: Bank, dtype: str
) -> dict[str, Any]:
    wording, facts = agent.prompt.wording, probe_facts(world)

    def describe(row: np.ndarray, answers: np.ndarray) -> dict[str, Any]:
        return {
            "facts": row.tolist(),
            "text": "".join(phrases[value] for phrases, value in zip(wording.phrases, row, strict=True)),
            "probabilities": {
                question.name: own[: question.size].tolist()
                for question, own in zip(wording.questions, answers, strict=True)
            },
        }

    found = probabilities(agent, model, banks, facts)
    teams = {team: list(map(describe, facts[n], found[n])) for n, team in enumerate(world.teams)}
    return {"format_version": EXPORT_VERSION, "dtype": dtype, "teams": teams}


def probe_chat(agent: WriteAgent) -> list[int]:
    """The start of the world's shared prefix, then two turns in the base's template. No world is played."""
    chat = agent.chat
    turns = [*chat.first_turn([Message("user", "What do you do first?")]).ids, *chat.reply_ids("turn left")]
    turns += chat.next_turn([Message("user", "And then?")], turns[-1]).ids
    return [*chat.shared_prefix.ids[: max(0, _CHAT_TOKENS - len(turns))], *turns]


def describe_chat_probes(
    teams: Sequence[str], agent: WriteAgent, model: LanguageModel, banks: Bank, dtype: str
) -> dict[str, Any]:
    """Each token's log-probability after those before it, at temperature 1."""

    @jax.jit
    def score(model: LanguageModel, banks: Bank, team: int, tokens: jax.Array) -> jax.Array:
        lora = agent.adapter(jax.tree.map(lambda leaf: leaf[team], banks))
        hidden, following = model.hidden(tokens[:, :-1], lora=lora)[0], tokens[:, 1:]
        return score_tokens(model, lora, hidden, following, following >= 0, 1.0).logprobs[0]

    tokens = probe_chat(agent)
    rows = {
        team: [{"tokens": tokens, "log_probabilities": score(model, banks, n, np.array([tokens])).tolist()}]
        for n, team in enumerate(teams)
    }
    return {"format_version": EXPORT_VERSION, "dtype": dtype, "teams": rows}
