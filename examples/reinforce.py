"""A loss of your own: python train.py --loss.custom examples.reinforce:loss"""

import jax

from tribes_jax.extend import Actions


def loss(actions: Actions) -> jax.Array:
    """REINFORCE, held near the weights that acted by a penalty in place of a clip."""
    return -actions.advantage * actions.log_probability + 0.1 * actions.log_ratio**2
