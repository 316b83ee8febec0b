"""All that a world or a loss of your own needs. docs/extending.md is the manual."""

from tribes_jax.envs import contract
from tribes_jax.envs.own.rules import ChooseWorld, Observation, WriteWorld
from tribes_jax.envs.own.settings import shell
from tribes_jax.envs.protocol import Question, Wording
from tribes_jax.rl.losses import Actions

__all__ = ["Actions", "ChooseWorld", "Observation", "Question", "Wording", "WriteWorld", "check_world"]


def check_world(rules: ChooseWorld | WriteWorld) -> None:
    """The contract test that the built-in worlds pass. It raises an error that names the first fault."""
    world = shell(rules, "check_world's argument")
    (contract.check_choose_world if isinstance(rules, ChooseWorld) else contract.check_text_world)(world)
