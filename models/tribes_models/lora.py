"""LoRA adapters, which are plain arrays kept apart from the frozen base."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from tribes_models.errors import ModelError

# Path within a layer, such as "mlp.up_proj" -> {"a": [layers, rank, in], "b": [layers, out, rank]},
# where [layers] counts only the layers that have this projection, and is 1 for the output head. Experts'
# factors have an [experts] axis after it, of size 1 where they all share the factor.
Factors = dict[str, dict[str, Any]]

HEAD = "lm_head"  # the output head's path


@struct.dataclass
class Lora:
    """Each adapted weight acts as `weight + scale * b @ a`."""

    factors: Factors
    scale: float = struct.field(pytree_node=False)

    def for_rows(self, banks: np.ndarray | list[int]) -> "Lora":
        """From factors stacked on a leading [banks] axis, an adapter in which row n uses bank `banks[n]`."""
        ids = np.asarray(banks)  # on the host, since JAX would clamp a wrong id without a word
        count = len(jax.tree.leaves(self.factors)[0])
        if ids.min() < 0 or ids.max() >= count:
            raise ModelError(f"Bank ids must be from 0 to {count - 1}, not {sorted(set(ids.tolist()))}.")
        return Lora(jax.tree.map(lambda factor: jnp.moveaxis(factor[ids], 0, 1), self.factors), self.scale)
