"""Experts' LoRA factors in the layout of PEFT's `target_parameters`, and back.

Gate and up are one matrix there, so their two updates become one of twice the rank, with a block-diagonal B.
A's rows are expert-major, and B's columns rank-major.
"""

import re
from typing import Any

import numpy as np

from tribes_jax.runs.tensor_files import Tensors
from tribes_models.shape import Shape

_SEPARATE = re.compile(r"(.*\.experts)\.\d+\.\w+\.lora_[AB]\.weight")
_FUSED = re.compile(r"(.*\.experts)(?:\.base_layer)?\.lora_[AB]\.weight")
# The end of PEFT's name for each parameter, and the projections that are in it.
_PARTS = {".base_layer": ("gate_proj", "up_proj"), "": ("down_proj",)}


def fuse(tensors: Tensors, shape: Shape) -> Tensors:
    """A layer that has one of its experts' three projections must have all."""
    result, layers = _without(_SEPARATE, tensors)
    for layer in layers:
        for end, parts in _PARTS.items():
            a, b = (  # [experts, parts, rank, in] and [experts, parts, out, rank]
                np.array(
                    [[tensors[_name(layer, n, part, side)] for part in parts] for n in range(shape.experts)]
                )
                for side in "AB"
            )
            diagonal = np.einsum("epor,pq->poqre", b, np.eye(len(parts), dtype=b.dtype))
            result[f"{layer}{end}.lora_A.weight"] = a.reshape(-1, a.shape[-1])
            result[f"{layer}{end}.lora_B.weight"] = diagonal.reshape(len(parts) * b.shape[2], -1)
    return result


def separate(tensors: Tensors, shape: Shape, rank: int) -> Tensors:
    """The inverse of `fuse`. Raises KeyError or ValueError for tensors that it cannot have written."""
    result, layers = _without(_FUSED, tensors)
    for layer in layers:
        for end, parts in _PARTS.items():
            a = tensors[f"{layer}{end}.lora_A.weight"].reshape(shape.experts, len(parts), rank, -1)
            b = tensors[f"{layer}{end}.lora_B.weight"].reshape(
                len(parts), -1, len(parts), rank, shape.experts
            )
            if len(parts) > 1 and (b[0, :, 1].any() or b[1, :, 0].any()):
                raise ValueError(f"{layer}{end} mixes the ranks of gate_proj and up_proj")
            for n, p in np.ndindex(a.shape[:2]):
                result[_name(layer, n, parts[p], "A")] = a[n, p]
                result[_name(layer, n, parts[p], "B")] = b[p, :, p, :, n]
    return result


def fused_settings(config: dict[str, Any]) -> dict[str, Any]:
    """What changes in an adapter_config.json. To PEFT, the router is a parameter too."""
    modules, changes = config["target_modules"], {}
    parameters = ["mlp.gate.weight"] * ("gate" in modules)
    if "experts" in modules:
        parameters += ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        changes["rank_pattern"] = {"gate_up_proj": 2 * config["r"]}
        changes["alpha_pattern"] = {"gate_up_proj": 2 * config["lora_alpha"]}
    linears = [module for module in modules if module not in ("gate", "experts", "base_layer")]
    return changes | {"target_modules": linears, "target_parameters": parameters or None}


def _without(pattern: re.Pattern[str], tensors: Tensors) -> tuple[Tensors, set[str]]:
    """The tensors that do not match, and the paths of the experts that do."""
    matches = {name: pattern.fullmatch(name) for name in tensors}
    others = {name: tensors[name] for name, match in matches.items() if not match}
    return others, {match[1] for match in matches.values() if match}


def _name(layer: str, expert: int, part: str, side: str) -> str:
    return f"{layer}.{expert}.{part}.lora_{side}.weight"
