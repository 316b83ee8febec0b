"""A small network in place of the language model, under the real trainer."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.choose.agent import NO_SUCH_OPTION, ChooseAgent
from tribes_jax.rl.choose.critic import sum_of_rows
from tribes_models.shape import Shape

WIDTH = 64
# What it takes in place of the preset's values, which suit LoRA on the embedded base.
SETTINGS = {
    "optim.algorithm": "adam",
    "optim.lr": 3e-3,
    "optim.minibatches": 16,
    "optim.microbatch": 512,
    "rollout.max_in_flight": 320,
}


@dataclass(frozen=True, eq=False)
class NetworkAgent(ChooseAgent):
    """The sum of an embedding for each fact, a residual layer, and a logit for each option."""

    def init_bank(self, key: jax.Array, shape: Shape) -> Bank:
        table_key, hidden_key = jax.random.split(key)
        options = len(self.prompt.option_counts) * max(self.prompt.option_counts)
        return {
            "table": 0.05 * jax.random.normal(table_key, (self._starts[-1], WIDTH)),
            "hidden": jax.random.normal(hidden_key, (WIDTH, WIDTH)) / WIDTH**0.5,
            "hidden_bias": jnp.zeros(WIDTH),
            "logits": jnp.zeros((WIDTH, options)),
            "logits_bias": jnp.zeros(options),
        }

    def prefix(self, model: Any, bank: Bank) -> None:
        return None

    def log_probabilities(
        self, model: Any, bank: Bank, prefix: Any, facts: jax.Array, length: int | None = None
    ) -> jax.Array:
        hidden = jax.nn.relu(sum_of_rows(bank["table"], facts + self._starts[:-1]))
        hidden += jax.nn.relu(hidden @ bank["hidden"] + bank["hidden_bias"])
        logits = hidden @ bank["logits"] + bank["logits_bias"]
        logits = logits.reshape(len(facts), len(self.prompt.option_counts), -1)
        return jax.nn.log_softmax(jnp.where(self.on_offer(facts), logits, NO_SUCH_OPTION))

    @property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.prompt.wording.phrases)])
