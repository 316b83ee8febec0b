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

# What transformers takes for a setting that config.json leaves out, as some of its releases do when saving.
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_DEFAULT_SIZES = {
    "llama": (32_000, 4096, 11_008, 32, 32),
    "qwen3": (151_936, 4096, 22_016, 32, 32),
    "qwen3_moe": (151_936, 2048, 6144, 24, 32),
    "qwen3_5": (248_320, 4096, 12_288, 32, 16),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"max_position_embeddings": 32_768, "head_dim": 128},
    "qwen3_moe": {
        "max_position_embeddings": 32_768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "qwen3_5": {
        "max_position_embeddings": 32_768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
}
_DEFAULT_KV_HEADS = {"qwen3": 32, "qwen3_moe": 4, "qwen3_5": 4}
_OLD_LAYER_TYPES = {"attention": ATTENTION, "mamba": DELTANET}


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


def read_optional(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).is_file() else {}


def read_shape(path: Path) -> Shape:
    config = read_json(path)
    try:
        return shape_from_config(config)
    except KeyError as error:
        raise ModelError(f"{path} lacks the setting {error}.") from error
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{path}: {error}") from error


def text_settings(outer: dict[str, Any]) -> dict[str, Any]:
    """Where a config wraps a text model and a vision tower, the settings of the former."""
    inner = outer.get("text_config")
    return inner if outer.get("model_type") == "qwen3_5" and isinstance(inner, dict) else outer


def shape_from_config(outer: dict[str, Any]) -> Shape:
    """Understands both the old and the new spellings, and refuses what would change the numbers."""
    family = FAMILIES.get(outer["model_type"])
    if family is None:
        raise ModelError(
            f"the architecture {outer['model_type']!r} is not supported; use one of {', '.join(FAMILIES)}."
        )
    config = dict(zip(_SIZES, _DEFAULT_SIZES[family], strict=True)) | _DEFAULTS[family] | text_settings(outer)
    _refuse_unsupported(outer | config)
    _refuse_windows(family, config)
    rope = _rope(config)
    hybrid = family == "qwen3_5"
    count = partial(_count, config)
    hidden, heads = count("hidden_size"), count("num_attention_heads")
    head_dim = count("head_dim", hidden // heads)
    config.setdefault("num_key_value_heads", min(heads, _DEFAULT_KV_HEADS.get(family, heads)))
    shape = Shape(
        family=family,
        vocabulary=count("vocab_size"),
        hidden=hidden,
        mlp_width=count("intermediate_size"),
        layer_types=_layer_types(config, hybrid),
        heads=heads,
        kv_heads=count("num_key_value_heads", heads),
        head_dim=head_dim,
        rotary_dim=int(head_dim * _positive(rope, "partial_rotary_factor", 1)),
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
        raise ModelError(
            f"partial_rotary_factor is ambiguous for {shape.family}: transformers ignores it, though "
            "the weights may have been trained with it. Delete it to get transformers' logits."
        )
    if shape.rotary_dim % 2 or shape.rotary_dim > shape.head_dim:
        raise ModelError("head_dim times partial_rotary_factor must be even, and at most head_dim.")


def _layer_types(config: dict[str, Any], hybrid: bool) -> tuple[str, ...]:
    depth = _count(config, "num_hidden_layers", most=MOST_LAYERS)
    interval = _count(config, "full_attention_interval", 4) if hybrid else 1
    types = config.get("layer_types") or [DELTANET if (n + 1) % interval else ATTENTION for n in range(depth)]
    types = [_OLD_LAYER_TYPES.get(kind, kind) for kind in types]
    if unknown := set(types) - ({ATTENTION, DELTANET} if hybrid else {ATTENTION}):
        raise ModelError(f"layers of type {', '.join(sorted(unknown))} are not supported.")
    if len(types) != depth:
        raise ModelError(f"layer_types lists {len(types)} layers, but num_hidden_layers is {depth}.")
    return tuple(types)


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    shared = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    new, old = (config.get(key) or {} for key in ("rope_parameters", "rope_scaling"))
    rope = shared | (old or new)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise ModelError(f"rope scaling of type {kind!r} is not supported.")
    if any(isinstance(value, dict) for value in rope.values()):
        raise ModelError("rope_parameters for each type of layer are not supported.")
    if lost := [key for key in shared if key in new and new[key] != rope[key]]:
        raise ModelError(
            f"{lost[0]} is ambiguous: transformers drops the one in rope_parameters, because rope_scaling "
            "is there too. Keep only one of those two."
        )
    return rope


def _refuse_windows(family: str, config: dict[str, Any]) -> None:
    """The switch is often on with no window, or with no layer that uses it."""
    if not config.get("use_sliding_window") or config.get("sliding_window", 4096) is None:
        return
    if family == "qwen3_moe" or (
        family == "qwen3"
        and not config.get("layer_types")
        and config.get("max_window_layers", 28) < config["num_hidden_layers"]
    ):
        raise ModelError("sliding windows (use_sliding_window) are not supported.")


def _refuse_unsupported(config: dict[str, Any]) -> None:
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise ModelError(f"quantised weights ({key}) are not supported; use the bf16 release.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ModelError(f"the activation {config['hidden_act']!r} is not supported, only silu.")
    for key in ("attention_bias", "mlp_bias", "per_layer_config", "configuration_files"):
        if config.get(key):
            raise ModelError(f"{key} is not supported.")
    for key in ("attn_output_gate", "is_causal"):
        if config.get(key) is False:
            raise ModelError(f"{key} = false is not supported.")
    if config.get("rope_interleaved"):
        raise ModelError(
            "rope_interleaved is ambiguous: transformers ignores it, though the weights may have been "
            "trained with it. Delete it to get transformers' logits."
        )
