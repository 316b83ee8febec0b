"""RoPE's frequencies under each kind of scaling, and its settings in a config.json."""

import math
from typing import Any

import numpy as np

from tribes_models.errors import ModelError
from tribes_models.json_files import Json, positive_float, positive_int
from tribes_models.shape import Shape

UNSCALED, LINEAR, LLAMA3, YARN = "default", "linear", "llama3", "yarn"
_ORIGINAL = "original_max_position_embeddings"
# The keys of `Shape.rope_rotations`, with their defaults.
_ROTATIONS: dict[str, Json] = {
    LLAMA3: {"low_freq_factor": None, "high_freq_factor": None},
    YARN: {"beta_slow": 1, "beta_fast": 32},
}


def frequencies(shape: Shape, sliding: bool = False) -> tuple[np.ndarray, float]:
    """Radians a token, [rotary dim / 2] float32, and the factor on the sines and cosines."""
    half = shape.rotary_dim // 2
    own_theta = sliding and shape.sliding_rope_theta
    plain = (own_theta or shape.rope_theta) ** (-np.arange(half) / half)
    if own_theta or shape.rope_scaling == UNSCALED:
        return plain.astype(np.float32), 1.0
    share = _interpolated_share(shape, plain)
    return (plain * (1 - share + share / shape.rope_factor)).astype(np.float32), shape.rope_attention_factor


def _interpolated_share(shape: Shape, plain: np.ndarray) -> np.ndarray:
    """1 for a frequency with few rotations in the original context, 0 for many, and a ramp between."""
    if shape.rope_scaling == LINEAR:
        return np.ones_like(plain)
    few, many = shape.rope_rotations
    rotations = plain * shape.original_context / (2 * math.pi)
    if shape.rope_scaling == LLAMA3:
        return np.clip((many - rotations) / (many - few), 0, 1)
    # YaRN's ramp is linear in a frequency's index, and starts and ends at whole ones.
    first, last = (len(plain) * math.log(rotations[0] / n, shape.rope_theta) for n in (many, few))
    first, last = max(math.floor(first), 0), min(math.ceil(last), shape.rotary_dim - 1)
    return np.clip((np.arange(len(plain)) - first) / ((last - first) or 1), 0, 1)


def rope_type(rope: Json) -> str:
    found: Any = rope.get("rope_type", rope.get("type", UNSCALED))
    return found


def read_scaling(rope: Json, config: Json) -> Json:
    """`Shape` fields, from one set of RoPE settings in either spelling."""
    if (kind := rope_type(rope)) == UNSCALED:
        return {}
    if kind not in (LINEAR, LLAMA3, YARN):
        raise ModelError(f"rope scaling of type {kind!r} is not supported, only linear, llama3 and yarn.")
    if (factor := positive_float(rope, "factor")) < 1:
        raise ModelError(f"the factor of rope scaling is {factor:g}; it must be 1 or more.")
    fields: Json = {"rope_scaling": kind, "rope_factor": factor}
    if kind == LINEAR:
        return fields
    context = positive_int(config, "max_position_embeddings")
    original = positive_int(config, _ORIGINAL, positive_int(rope, _ORIGINAL, context))  # transformers' order
    few, many = (positive_float(rope, key, default) for key, default in _ROTATIONS[kind].items())
    if few >= many:
        raise ModelError("{} must be less than {}.".format(*_ROTATIONS[kind]))
    fields |= {"original_context": original, "rope_rotations": (few, many)}
    if kind == LLAMA3:
        return fields
    if not rope.get("truncate", True):
        raise ModelError("yarn with truncate = false is not supported.")
    if rope.get("rope_theta") == 1:
        raise ModelError("yarn needs a rope_theta other than 1.")
    return fields | {
        "rope_attention_factor": positive_float(rope, "attention_factor", _yarn_default(rope, factor)),
        # Qwen's model cards lengthen the context by adding YaRN, and leave max_position_embeddings alone.
        "context": max(context, min(int(original * factor), 2**31 - 1)),
    }


def _yarn_default(rope: Json, factor: float) -> float:
    growth, keys = 0.1 * math.log(factor), ("mscale", "mscale_all_dim")
    above, below = (positive_float(rope, key) for key in keys) if all(map(rope.get, keys)) else (1, 0)
    return (1 + growth * above) / (1 + growth * below)


def rope_parameters(shape: Shape) -> Json:
    """As a config.json spells them today."""
    kind = shape.rope_scaling
    rope: Json = {"rope_type": kind, "rope_theta": shape.rope_theta}
    if kind != UNSCALED:
        rope["factor"] = shape.rope_factor
    if kind in _ROTATIONS:
        rope[_ORIGINAL] = shape.original_context
        rope |= zip(_ROTATIONS[kind], shape.rope_rotations, strict=True)
    return rope | ({"attention_factor": shape.rope_attention_factor} if kind == YARN else {})
