"""All that a world or a loss of your own needs. docs/extending.md is the manual."""

from tribes_jax.envs import contract
from tribes_jax.envs.own.rules import ChooseWorld, Observation, WriteWorld
from tribes_jax.envs.own.settings import wrap_rules
from tribes_jax.envs.protocol import Channel, Question, Wording
from tribes_jax.envs.text_protocol import LEARNER, Reply, TextWorld
from tribes_jax.envs.tribes.world import Tribes
from tribes_jax.rl.policy_loss import Actions

__all__ = [
    "LEARNER",
    "Actions",
    "Channel",
    "ChooseWorld",
    "Observation",
    "Question",
    "Reply",
    "TextWorld",
    "Tribes",
    "Wording",
    "WriteWorld",
    "check_world",
]


def check_world(rules: ChooseWorld | WriteWorld | Tribes) -> None:
    """The contract test that the built-in worlds pass. It raises an error that names the first fault."""
    world = wrap_rules(rules, "check_world's argument")
    (contract.check_text_world if isinstance(world, TextWorld) else contract.check_choose_world)(world)
