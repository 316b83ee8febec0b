"""The exact exploitability of a text policy in examples/kuhn_poker.py."""

from collections.abc import Mapping
from itertools import permutations, product
from pathlib import Path
from typing import Any

import jax
import numpy as np

import tribes_jax
from examples.kuhn_poker import CARDS, KuhnPoker
from tribes_jax.agents.write.speaker import Speaker
from tribes_jax.envs.text_protocol import Message, Outcome, Task, TurnRequest

HISTORIES = ((), ("pass",), ("bet",), ("pass", "bet"))
Strategy = Mapping[tuple[str, tuple[str, ...]], float]  # (card, moves so far) -> the chance of "bet"
UNIFORM = dict.fromkeys(product(CARDS, HISTORIES), 0.5)


def exploitability(strategy: Strategy) -> float:
    """What a best response wins in a hand, as the mean over the two seats. It is 0 at an equilibrium."""
    best = []
    for seat in range(2):
        own = [key for key in strategy if len(key[1]) % 2 == seat]
        responses = (
            {**strategy, **dict(zip(own, bets, strict=True))} for bets in product((0, 1), repeat=len(own))
        )
        best.append(max((1, -1)[seat] * value(response) for response in responses))
    return sum(best) / 2


def value(strategy: Strategy) -> float:
    """The first player's expected reward, by the example's own rules."""
    rules: Any = KuhnPoker()

    def expected(cards: dict[str, str], moves: tuple[str, ...]) -> float:
        team, total = rules.teams[len(moves) % 2], 0.0
        bets = strategy[cards[team], moves]
        for move, chance in (("bet", bets), ("pass", 1 - bets)):
            _, rewards, over = rules.advance(None, {"cards": cards, "moves": list(moves)}, {team: move})
            total += chance * (rewards["first"] if over else expected(cards, (*moves, move)))
        return total

    return float(
        np.mean([expected(dict(zip(rules.teams, deal, strict=True)), ()) for deal in permutations(CARDS, 2)])
    )


def strategy_of(source: str | Path) -> Strategy:
    """The probabilities with which the sampler would play, from the chats that it would have."""
    table, rules = tribes_jax.load_policy(source)._table, KuhnPoker()  # type: ignore[attr-defined]
    agent, model, adapters = (
        table.worker.sampler.agent,
        table.worker.sampler.model,
        table.adapters(table.matches),
    )
    score = jax.jit(
        lambda bank, rows: agent.score(model, bank, agent.prefix(model, bank), rows, rows.sampled)
    )
    found = {}
    for card, moves in UNIFORM:
        seat = len(moves) % 2
        team, speaker = rules.teams[seat], Speaker(agent, (), seat, 0, 0)
        for turn in range(seat, len(moves) + 1, 2):
            text = rules.observe({"cards": {team: card}, "moves": moves[:turn]}, team)
            request = TurnRequest(seat, (Message("user", text),), rules.menu(None, team))
            speaker.begin_reply(request, (*moves, "bet")[turn])
        chat = speaker.transcript(Task("", {}), Outcome({}, {}, ""))
        rows = agent.rows([chat], 1, agent.settings.max_episode_tokens, agent.menu_width([chat]))
        logprobs = score({"lora": adapters[table.matches[0].lineup[seat]].factors}, rows).logprobs[0]
        found[card, moves] = float(np.exp(logprobs[chat.turns[-1].start - chat.prefix_length :].sum()))
    return found
