"""A base's architecture, read from its Hugging Face `config.json`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tribes_models.errors import ModelError

ATTENTION = "full_attention"
DELTANET = "linear_attention"
FAMILIES = {"llama": "llama", "qwen3": "qwen3", "qwen3_5": "qwen3_5", "qwen3_5_text": "qwen3_5"}


@dataclass(frozen=True)
class Shape:
    family: str  # llama, qwen3 or qwen3_5
    vocabulary: int
    hidden: int
    mlp_width: int
    layer_types: tuple[str, ...]
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    norm_eps: float
    tied_head: bool
    context: int
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_dim: int = 0
    delta_value_dim: int = 0
    conv_width: int = 0

    @property
    def period(self) -> int:
        """The length of the shortest run of layers that, repeated, gives the whole stack."""
        types, depth = self.layer_types, len(self.layer_types)
        return next(n for n in range(1, depth + 1) if types == types[:n] * (depth // n))

    @property
    def repeats(self) -> int:
        return len(self.layer_types) // self.period


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM is understood
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object.")
    return content


def read_shape(path: Path) -> Shape:
    config = read_json(path)
    try:
        return shape_from_config(config)
    except KeyError as error:
        raise ModelError(f"{path} lacks the setting {error}.") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"{path}: {error}") from error


def shape_from_config(outer: dict[str, Any]) -> Shape:
    """Understands both the old and the new spellings, and refuses what would change the numbers."""
    family = FAMILIES.get(outer["model_type"])
    if family is None:
        raise ModelError(
            f"the architecture {outer['model_type']!r} is not supported; use one of {', '.join(FAMILIES)}."
        )
    config = {**outer, **outer.get("text_config", {})}
    rope = {**config, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    _refuse_unsupported(config, rope)
    hybrid = family == "qwen3_5"
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or {"qwen3": 128, "qwen3_5": 256}.get(
        family, config["hidden_size"] // heads
    )
    return Shape(
        family=family,
        vocabulary=config["vocab_size"],
        hidden=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        layer_types=_layer_types(config, hybrid),
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        rotary_dim=int(head_dim * rope.get("partial_rotary_factor", 0.25 if hybrid else 1)),
        rope_theta=float(rope.get("rope_theta", 10_000)),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied_head=outer.get("tie_word_embeddings", config.get("tie_word_embeddings", False)),
        context=config["max_position_embeddings"],
        delta_key_heads=config["linear_num_key_heads"] if hybrid else 0,
        delta_value_heads=config["linear_num_value_heads"] if hybrid else 0,
        delta_key_dim=config["linear_key_head_dim"] if hybrid else 0,
        delta_value_dim=config["linear_value_head_dim"] if hybrid else 0,
        conv_width=config["linear_conv_kernel_dim"] if hybrid else 0,
    )


def _layer_types(config: dict[str, Any], hybrid: bool) -> tuple[str, ...]:
    depth = config["num_hidden_layers"]
    interval = config.get("full_attention_interval", 4) if hybrid else 1
    types = config.get("layer_types") or [DELTANET if (n + 1) % interval else ATTENTION for n in range(depth)]
    if unknown := set(types) - ({ATTENTION, DELTANET} if hybrid else {ATTENTION}):
        raise ModelError(f"layers of type {', '.join(sorted(unknown))} are not supported.")
    if len(types) != depth:
        raise ModelError(f"layer_types lists {len(types)} layers, but num_hidden_layers is {depth}.")
    return tuple(types)


def _refuse_unsupported(config: dict[str, Any], rope: dict[str, Any]) -> None:
    if config.get("quantization_config"):
        raise ModelError("quantised weights (quantization_config) are not supported; use the bf16 release.")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type != "default":
        raise ModelError(f"rope scaling of type {rope_type!r} is not supported.")
    if config.get("hidden_act", "silu") != "silu":
        raise ModelError(f"the activation {config['hidden_act']!r} is not supported, only silu.")
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"):
        if config.get(key):
            raise ModelError(f"{key} is not supported.")
    if config.get("attn_output_gate") is False:
        raise ModelError("attn_output_gate = false is not supported.")
