"""Which projections of a base an adapter covers, and its tensors under PEFT's names."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_models.decoder import LanguageModel
from tribes_models.errors import ModelError
from tribes_models.lora import Factors
from tribes_models.shape import Shape


class Projection(NamedTuple):
    layers: tuple[int, ...]  # the layers that have it
    outputs: int
    inputs: int


def projections(shape: Shape) -> dict[str, Projection]:
    """Every projection that LoRA can adapt, by its path within a layer."""
    found: dict[str, Projection] = {}
    for layer in LanguageModel(shape).layers:
        for path, linear in layer.projections().items():
            slot = linear.weight.get_value()
            earlier = found[path].layers if path in found else ()
            found[path] = Projection(tuple(sorted(earlier + slot.layers)), *slot.published_shape)
    return dict(sorted(found.items()))


def targeted(shape: Shape, targets: Iterable[str]) -> dict[str, Projection]:
    """The projections whose last name is among `targets`."""
    available = projections(shape)
    chosen = {path: found for path, found in available.items() if path.rpartition(".")[2] in set(targets)}
    if not chosen:
        names = ", ".join(path.rpartition(".")[2] for path in available)
        raise ModelError(f"This base has none of the LoRA targets that were asked for; it has {names}.")
    return chosen


def init_factors(key: jax.Array, shape: Shape, targets: Iterable[str], rank: int) -> Factors:
    """As PEFT starts them: `a` uniform within 1 / sqrt(inputs), `b` zero."""
    factors = {}
    for n, (path, (layers, outputs, inputs)) in enumerate(targeted(shape, targets).items()):
        a = jax.random.uniform(jax.random.fold_in(key, n), (len(layers), rank, inputs), minval=-1)
        factors[path] = {"a": a * inputs**-0.5, "b": jnp.zeros((len(layers), outputs, rank))}
    return factors


def factors_to_tensors(shape: Shape, factors: Factors) -> dict[str, np.ndarray]:
    """One tensor for each layer and factor, named like `layers.3.mlp.up_proj.lora_A.weight`."""
    available = projections(shape)
    return {
        _tensor_name(layer, path, side): tensor
        for path, factor in factors.items()
        for side in "ab"
        for layer, tensor in zip(available[path].layers, np.asarray(factor[side]), strict=True)
    }


def factors_from_tensors(shape: Shape, tensors: Mapping[str, np.ndarray]) -> Factors:
    """The inverse of `factors_to_tensors`. A projection must be there for all its layers, or for none."""
    factors: dict[str, dict] = {}
    unused = set(tensors)
    for path, (layers, _, _) in projections(shape).items():
        names = {side: [_tensor_name(layer, path, side) for layer in layers] for side in "ab"}
        wanted = {*names["a"], *names["b"]}
        if wanted & unused:
            if missing := wanted - unused:
                raise ModelError(f"The adapter lacks the tensor {min(missing)}.")
            factors[path] = {side: np.stack([tensors[name] for name in names[side]]) for side in "ab"}
            unused -= wanted
    if unused:
        raise ModelError(f"The adapter's tensor {min(unused)} has no place in this base.")
    return factors


def _tensor_name(layer: int, path: str, side: str) -> str:
    return f"layers.{layer}.{path}.lora_{side.upper()}.weight"
