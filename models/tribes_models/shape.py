"""A base's architecture, read from its Hugging Face `config.json`."""

import json
import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tribes_models.errors import ModelError

ATTENTION = "full_attention"
DELTANET = "linear_attention"
FAMILIES = {name: name for name in ("llama", "qwen3", "qwen3_moe", "qwen3_5")} | {"qwen3_5_text": "qwen3_5"}
MOST_LAYERS = 1024
MOST_EXPERTS = 1024


@dataclass(frozen=True)
class Shape:
    family: str  # llama, qwen3, qwen3_moe or qwen3_5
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
    experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    renormalise_routing: bool = False
    dense_layers: tuple[int, ...] = ()  # those with a plain MLP, in a model that has experts
    # Each layer has arrays and code of its own, in place of a scan. Random weights' digest is of the repr.
    unrolled: bool = field(default=False, repr=False)

    def is_sparse(self, layer: int) -> bool:
        return self.experts > 0 and layer not in self.dense_layers

    @property
    def period(self) -> int:
        """The length of the shortest run of layers that, repeated, gives the whole stack."""
        if self.unrolled:
            return len(self.layer_types)
        kinds = [(kind, self.is_sparse(layer)) for layer, kind in enumerate(self.layer_types)]
        return next(n for n in range(1, len(kinds) + 1) if kinds == kinds[:n] * (len(kinds) // n))

    @property
    def repeats(self) -> int:
        return len(self.layer_types) // self.period


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM is understood
    except (OSError, ValueError, RecursionError) as error:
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
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{path}: {error}") from error


def shape_from_config(outer: dict[str, Any]) -> Shape:
    """Understands both the old and the new spellings, and refuses what would change the numbers."""
    family = FAMILIES.get(outer["model_type"])
    if family is None:
        raise ModelError(
            f"the architecture {outer['model_type']!r} is not supported; use one of {', '.join(FAMILIES)}."
        )
    config = {**outer, **(outer.get("text_config") or {})}
    rope = {**config, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    _refuse_unsupported(config, rope)
    hybrid = family == "qwen3_5"
    count = partial(_count, config)
    hidden, heads = count("hidden_size"), count("num_attention_heads")
    head_dim = count("head_dim", {"qwen3": 128, "qwen3_5": 256}.get(family, hidden // heads))
    shape = Shape(
        family=family,
        vocabulary=count("vocab_size"),
        hidden=hidden,
        mlp_width=count("intermediate_size"),
        layer_types=_layer_types(config, hybrid),
        heads=heads,
        kv_heads=count("num_key_value_heads", heads),
        head_dim=head_dim,
        rotary_dim=int(head_dim * _positive(rope, "partial_rotary_factor", 0.25 if hybrid else 1)),
        rope_theta=_positive(rope, "rope_theta", 10_000),
        norm_eps=_positive(config, "rms_norm_eps", 1e-6),
        tied_head=outer.get("tie_word_embeddings", config.get("tie_word_embeddings", False)),
        context=count("max_position_embeddings"),
        delta_key_heads=count("linear_num_key_heads") if hybrid else 0,
        delta_value_heads=count("linear_num_value_heads") if hybrid else 0,
        delta_key_dim=count("linear_key_head_dim") if hybrid else 0,
        delta_value_dim=count("linear_value_head_dim") if hybrid else 0,
        conv_width=count("linear_conv_kernel_dim") if hybrid else 0,
        **(_experts(config) if family == "qwen3_moe" else {}),
    )
    _check_proportions(shape)
    return shape


def _count(config: dict[str, Any], key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise KeyError(key)
    if type(value) is not int or not 1 <= value <= most:
        raise ModelError(f"{key} is {value!r}; it must be a whole number from 1 to {most:,}.")
    return value


def _positive(config: dict[str, Any], key: str, default: float) -> float:
    value = default if config.get(key) is None else config[key]
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ModelError(f"{key} is {value!r}; it must be a number above 0.")
    return float(value)


def _experts(config: dict[str, Any]) -> dict[str, Any]:
    spelling = "num_local_experts" if "num_local_experts" in config else "num_experts"
    experts = _count(config, spelling, most=MOST_EXPERTS)
    step, listed = _count(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    return {
        "experts": experts,
        "active_experts": _count(config, "num_experts_per_tok", most=experts),
        "expert_width": _count(config, "moe_intermediate_size"),
        "renormalise_routing": bool(config.get("norm_topk_prob")),
        "dense_layers": tuple(n for n in range(config["num_hidden_layers"]) if n in listed or (n + 1) % step),
    }


def _check_proportions(shape: Shape) -> None:
    if shape.heads % shape.kv_heads:
        raise ModelError("num_attention_heads must be a multiple of num_key_value_heads.")
    if shape.delta_key_heads and shape.delta_value_heads % shape.delta_key_heads:
        raise ModelError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    if shape.family != "qwen3_5" and shape.rotary_dim != shape.head_dim:
        raise ModelError(f"partial_rotary_factor is not supported for {shape.family}.")
    if shape.rotary_dim % 2 or shape.rotary_dim > shape.head_dim:
        raise ModelError("head_dim times partial_rotary_factor must be even, and at most head_dim.")


def _layer_types(config: dict[str, Any], hybrid: bool) -> tuple[str, ...]:
    depth = _count(config, "num_hidden_layers", most=MOST_LAYERS)
    interval = _count(config, "full_attention_interval", 4) if hybrid else 1
    types = config.get("layer_types") or [DELTANET if (n + 1) % interval else ATTENTION for n in range(depth)]
    if unknown := set(types) - ({ATTENTION, DELTANET} if hybrid else {ATTENTION}):
        raise ModelError(f"layers of type {', '.join(sorted(unknown))} are not supported.")
    if len(types) != depth:
        raise ModelError(f"layer_types lists {len(types)} layers, but num_hidden_layers is {depth}.")
    return tuple(types)


def _refuse_unsupported(config: dict[str, Any], rope: dict[str, Any]) -> None:
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise ModelError(f"quantised weights ({key}) are not supported; use the bf16 release.")
    for key in ("rope_type", "type"):
        if rope.get(key, "default") != "default":
            raise ModelError(f"rope scaling of type {rope[key]!r} is not supported.")
    if config.get("hidden_act", "silu") != "silu":
        raise ModelError(f"the activation {config['hidden_act']!r} is not supported, only silu.")
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"):
        if config.get(key):
            raise ModelError(f"{key} is not supported.")
    if config.get("attn_output_gate") is False:
        raise ModelError("attn_output_gate = false is not supported.")
