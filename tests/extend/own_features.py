"""What a user would write: worlds with all their options, and a Tribes with another rule."""

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.extend import Channel, ChooseWorld, Observation, Question, Tribes, Wording, WriteWorld


class Walk(ChooseWorld):
    """Two walkers on a line. The far end pays, and one place, which they are not told, is muddy."""

    ticks, team_size, privileged_sizes = 6, 2, (4,)

    def __init__(self, picture: bool = False, top: float = 3.0, sizes: int = 4):
        self.picture, self.score_ranges, self.privileged_sizes = picture, {"distance": (0, top)}, (sizes,)

    def wording(self):
        return Wording(
            ("Walk.",), (("zero", "one", "two", "three"),), (Question("act", "?", ("wait", "east")),)
        )

    def start(self, key):
        return {"place": jnp.zeros(2, int), "mud": jnp.int32(3), "key": key}

    def observe(self, state):
        return Observation(True, state["place"][:, None])

    def advance(self, key, state, action):
        place = jnp.minimum(state["place"] + action[:, 0], 3)
        return state | {"place": place}, place == 3, (place == 3).all()

    def scores(self, state):
        return {"distance": state["place"]}

    def measures(self, state, action, next_state):
        return {"moves": action[:, 0], "ticks_played": 1}

    def privileged_state(self, state):
        return jnp.full((2, 1), state["mud"])

    def scripted(self):
        return {"runner": lambda key, obs: jnp.ones((2, 1), int)}

    def render(self, state):
        if not self.picture:
            return "\n".join("." * int(place) + "<b>" for place in state["place"])
        pixels = np.zeros((2, 4, 3), np.uint8)
        pixels[[0, 1], state["place"], 0] = 255
        return pixels


class Count(WriteWorld):
    """Its state is a list that changes in place."""

    turns, instructions, score_ranges = 3, "Count up.", {"right": (0, 1)}

    def start(self, rng):
        return []

    def observe(self, state):
        return f"After {len(state)}?"

    def advance(self, rng, state, reply):
        state.append(reply)
        return state, float(reply == str(len(state))), False

    def scores(self, state):
        return {"right": np.mean([reply == str(n + 1) for n, reply in enumerate(state)])}

    def measures(self, state):
        return {"letters": len("".join(state))}

    def scripted(self):
        return {"counter": lambda rng, state: str(len(state) + 1)}

    def render(self, state):
        return "[" + " ".join(state) + "]"


class Taxed(Tribes):
    """Every unit also pays a tax each tick."""

    def __init__(self, settings, tax: int = 1):
        self.tax = tax
        super().__init__(settings)

    def advance(self, key, state, action):
        after = super().advance(key, state, action)
        return after._replace(energy=after.energy.astype(int) - self.tax)

    def scripted(self):
        return super().scripted() | {
            "eastward": lambda key, obs: jnp.zeros((len(obs.alive), 3), int).at[:, 0].set(2)
        }

    def measures(self, state, action, next_state):
        return {"tax_due": self.tax * (state.energy > 0)}


def first_state(world):
    return world.reset(jax.random.key(0))[0]


class Lookout(ChooseWorld):
    """Only unit 0 sees which way is safe. It may call out, and then both choose a way."""

    ticks, team_size, individual_weight = 2, 2, 0.0
    secret_names = ("left is safe", "right is safe")
    message_channels = (Channel(question=1, facts=(1,), to_others=True),)

    def wording(self):
        phrases = (("Dark", "Left is safe", "Right is safe"), ("", " You hear A", " You hear B"))
        questions = (
            Question("act", "?", ("west", "east")),
            Question("say", "?", ("silence", "say A", "say B")),
        )
        return Wording(("Go.",), phrases, questions)

    def start(self, key):
        return {"safe": jax.random.randint(key, (), 0, 2), "said": jnp.zeros(2, int), "right": jnp.zeros(2)}

    def observe(self, state):
        return Observation(True, jnp.stack([jnp.array([1 + state["safe"], 0]), state["said"][::-1]], axis=1))

    def advance(self, key, state, action):
        right = 1.0 * (action[:, 0] == state["safe"])
        return state | {"said": action[:, 1], "right": right}, right, False

    def scores(self, state):
        return {"success": state["right"][1]}

    def secret_index(self, state):
        return state["safe"]
