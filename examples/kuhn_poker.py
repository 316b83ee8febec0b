"""Kuhn poker for two writers: python train.py --config examples/kuhn_poker.toml

Each antes 1 and is dealt one of three cards. A bet is 1 more, and a pass after a bet folds.
"""

from tribes_jax.extend import WriteWorld

CARDS = ("one", "two", "three")


class KuhnPoker(WriteWorld):
    teams = ("first", "second")
    turns = 3
    instructions = "Kuhn poker. The higher card wins. Say pass or bet."

    def start(self, rng):
        return {"cards": dict(zip(self.teams, rng.sample(CARDS, 2), strict=True)), "moves": []}

    def active_teams(self, state):
        return self.teams[len(state["moves"]) % 2]

    def observe(self, state, team):
        """Only what this team may know."""
        return " ".join(["Moves:", *state["moves"]]) + f". Card: {state['cards'][team]}"

    def menu(self, state, team):
        return ("pass", "bet")

    def advance(self, rng, state, replies):
        ((team, reply),) = replies.items()
        moves = state["moves"] = [*state["moves"], "bet" if reply == "bet" else "pass"]
        if len(moves) == 1 or moves == ["pass", "bet"]:
            return state, 0, False
        other = self.teams[1 - self.teams.index(team)]
        folded = moves[-2:] == ["bet", "pass"]
        wins = not folded and CARDS.index(state["cards"][team]) > CARDS.index(state["cards"][other])
        stake = (2 if moves[-1] == "bet" else 1) * (1 if wins else -1)
        return state, {team: stake, other: -stake}, True
