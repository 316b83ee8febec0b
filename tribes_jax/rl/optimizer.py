"""The optimizer step of `choose` and `write`: AdamW or Muon on one bank, after optional gradient clipping."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

from tribes_jax.agents.banks import Bank
from tribes_jax.rl.choose.whitening import Whitening
from tribes_jax.rl.settings import OptimSettings

Trained = tuple[Bank, optax.OptState]

MUON_RMS = 0.2  # about that of Adam's steps, so that one learning rate suits both (arXiv:2502.16982)


@dataclass(frozen=True)
class Optimizer:
    """The layout of its state depends on the algorithm alone, so a resume may change any other setting."""

    settings: OptimSettings

    def init(self, bank: Bank) -> optax.OptState:
        return self._direction().init(bank)

    def learning_rate(self, finished_updates: jax.Array) -> jax.Array:
        """The schedule counts updates, not optimizer steps."""
        optim = self.settings
        rate = jnp.float32(float(optim.lr))
        start = optim.warmup_updates if optim.decay_start is None else optim.decay_start
        assert optim.decay_updates is not None, "`auto` is resolved by Config.resolved_optim"
        if optim.decay_updates:
            length = max(1, optim.decay_updates - start)
            decay = optax.cosine_decay_schedule(float(optim.lr), length, optim.final_lr_share)
            rate = jnp.asarray(decay(jnp.maximum(finished_updates - start, 0)))
        if optim.warmup_updates:
            rate *= jnp.minimum(1, (finished_updates + 1) / optim.warmup_updates)
        return rate

    def step(
        self,
        own: Trained,
        gradient: Bank,
        rate: jax.Array,
        has_data: jax.Array | bool = True,
        whitening: Whitening | None = None,
    ) -> tuple[Trained, dict[str, jax.Array]]:
        """An empty minibatch or a non-finite gradient leaves bank and optimizer exactly as they were."""
        bank, state = own
        gradient = whitening.whitened_gradient(gradient) if whitening else gradient
        direction, next_state = self._direction().update(gradient, state)
        direction = whitening.plain_step(direction) if whitening else direction
        if self.settings.weight_decay:
            direction = optax.tree.add_scale(direction, self.settings.weight_decay, bank)
        if "head" in bank:
            direction = direction | {"head": optax.tree.scale(self.settings.head_lr_scale, direction["head"])}
        stepped = (jax.tree.map(lambda weight, step: weight - rate * step, bank, direction), next_state)
        norm = optax.tree.norm(gradient)
        taken = has_data & jnp.isfinite(norm)
        own = jax.tree.map(lambda new, old: jnp.where(taken, new, old), stepped, own)
        return own, {"grad_norm": norm, "taken": taken}

    def _direction(self) -> optax.GradientTransformation:
        optim = self.settings
        norm = optim.max_grad_norm
        clip = optax.identity() if norm is None else optax.clip_by_global_norm(norm)
        adam = optax.scale_by_adam(optim.beta1, optim.beta2, optim.eps)
        if optim.algorithm == "adam":
            return optax.chain(clip, adam)
        by_part = {"lora": _muon(optim.beta1), "head": adam}
        return optax.chain(clip, optax.partition(by_part, lambda bank: {part: part for part in bank}))


def _muon(momentum: float) -> optax.GradientTransformation:
    """Orthogonalises each factor's step, and gives it the root mean square `MUON_RMS`."""

    def matrix_axes(factors: Any) -> Any:
        return jax.tree.map(lambda leaf: MuonDimensionNumbers(leaf.ndim - 1, leaf.ndim - 2), factors)

    def rescale(step: jax.Array, _: Any) -> jax.Array:
        return step * MUON_RMS * max(step.shape[-2:]) ** 0.5

    orthogonal = optax.contrib.scale_by_muon(beta=momentum, weight_dimension_numbers=matrix_axes)
    return optax.chain(orthogonal, optax.stateless_with_tree_map(rescale))
