"""The training state of every agent kind, which is what a checkpoint holds."""

from typing import NamedTuple

import jax
import optax

from tribes_jax.agents.banks import Bank
from tribes_jax.rl.choose.critic import CriticState
from tribes_jax.rl.choose.whitening import Whitening
from tribes_jax.rl.league import League


class TrainState(NamedTuple):
    """Replicated on every device. The frozen base is not part of it."""

    banks: Bank  # leaves lead with [teams]
    optimizer: optax.OptState  # likewise
    key: jax.Array  # key data; never changes
    update: jax.Array  # finished updates. With `key` it seeds the next rollout
    critic: CriticState | None = None
    position: jax.Array | None = None  # training tasks used so far, where updates differ in how many they use
    whitening: Whitening | None = None  # never changes
    reference: Bank | None = None  # the KL's reference policy after a warm start; None is the base
    league: League | None = None
