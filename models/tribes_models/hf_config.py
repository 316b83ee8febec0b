"""A Hugging Face config.json to a `Shape` and back: the part that all families share."""

from pathlib import Path

from tribes_models.errors import ModelError
from tribes_models.families import Family, families, find_family
from tribes_models.json_files import Json, positive_float, positive_int, read_json
from tribes_models.rope import read_scaling, rope_parameters
from tribes_models.shape import ATTENTION, DELTANET, MAX_LAYERS, SILU, SLIDING, Shape

# `Shape` field -> its key in config.json, and LlamaConfig's default. Some releases of transformers leave
# defaults out when they save.
_SIZES = {
    "vocabulary": ("vocab_size", 32_000),
    "hidden": ("hidden_size", 4096),
    "mlp_width": ("intermediate_size", 11_008),
    "heads": ("num_attention_heads", 32),
    "context": ("max_position_embeddings", 2048),
}
_DEFAULTS = dict(_SIZES.values()) | {"num_hidden_layers": 32}
_OLD_LAYER_TYPES = {"attention": ATTENTION, "mamba": DELTANET}
_IGNORED = (
    "{} is ambiguous: transformers ignores it for this architecture, though the weights may have been "
    "trained with it. Delete it to get transformers' logits."
)


def read_shape(path: Path) -> Shape:
    config = read_json(path)
    try:
        return shape_from_config(config)
    except KeyError as error:
        raise ModelError(f"{path} lacks the setting {error}.") from error
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{path}: {error}") from error


def text_settings(outer: Json) -> Json:
    """The `text_config` of a multimodal config, or else the config itself."""
    family, inner = families().get(outer.get("model_type", "")), outer.get("text_config")
    wraps = family and family.multimodal and family.name == outer["model_type"]
    return inner if wraps and isinstance(inner, dict) else outer


def shape_from_config(outer: Json) -> Shape:
    """Accepts old and new key names, and refuses any setting that would make our logits wrong."""
    family, stated = find_family(outer["model_type"]), text_settings(outer)
    config = _DEFAULTS | family.defaults | stated
    _refuse_unsupported(outer | config, family)
    depth = positive_int(config, "num_hidden_layers", limit=MAX_LAYERS)
    fields: Json = {name: positive_int(config, key) for name, (key, _) in _SIZES.items()}
    heads, kv_heads = fields["heads"], positive_int(config, "num_key_value_heads", fields["heads"])
    kv_heads = kv_heads if "num_key_value_heads" in stated else min(heads, kv_heads)
    if heads % kv_heads:
        raise ModelError("num_attention_heads must be a multiple of num_key_value_heads.")
    head_dim = positive_int(config, "head_dim", fields["hidden"] // heads)
    fields |= _rope(config | family.global_rope(config), family, head_dim) | {
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "norm_eps": positive_float(config, "rms_norm_eps", 1e-6),
        "tied_head": outer.get("tie_word_embeddings", config.get("tie_word_embeddings", False)),
    }
    fields |= family.features | family.read(config)
    return Shape(family.name, **fields | _layers(config, fields, depth))


def transformers_config(shape: Shape) -> Json:
    """The config.json of a text-only model of this shape."""
    family = find_family(shape.family)
    return {
        "architectures": [family.architecture],
        "model_type": family.multimodal.text_model_type if family.multimodal else family.name,
        "dtype": "float32",
        **{key: getattr(shape, name) for name, (key, _) in _SIZES.items()},
        "num_hidden_layers": len(shape.layer_types),
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "rms_norm_eps": shape.norm_eps,
        "tie_word_embeddings": shape.tied_head,
        "rope_parameters": rope_parameters(shape),
    } | family.write(shape)


def shape_from_fields(fields: Json) -> Shape:
    """The inverse of `dataclasses.asdict`. An older export lacks the features that were added since."""
    return Shape(**find_family(fields["family"]).features | fields)


def _layers(config: Json, fields: Json, depth: int) -> Json:
    stated = config.get("layer_types") or fields.get("layer_types") or [ATTENTION] * depth
    types = [_OLD_LAYER_TYPES.get(kind, kind) for kind in stated]
    known = {kind for kind, size in ((DELTANET, "delta_key_heads"), (SLIDING, "window")) if size in fields}
    if unknown := set(types) - known - {ATTENTION}:
        raise ModelError(
            f"layers of type {', '.join(sorted(unknown))} are not supported with these settings."
        )
    if len(types) != depth:
        raise ModelError(f"layer_types lists {len(types)} layers, but num_hidden_layers is {depth}.")
    sliding = tuple(n for n, kind in enumerate(types) if kind == SLIDING)
    return {
        "layer_types": tuple(ATTENTION if kind == SLIDING else kind for kind in types),
        "sliding_layers": sliding,
        "window": fields["window"] if sliding else 0,
    }


def _rope(config: Json, family: Family, head_dim: int) -> Json:
    shared = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    new, old = (config.get(key) or {} for key in ("rope_parameters", "rope_scaling"))
    rope = shared | (old or new)
    scaling = read_scaling(rope, config)
    if any(isinstance(value, dict) for value in rope.values()):
        raise ModelError("rope_parameters for each type of layer are not supported.")
    if lost := [key for key in shared if key in new and new[key] != rope[key]]:
        raise ModelError(
            f"{lost[0]} is ambiguous: transformers drops the one in rope_parameters, because rope_scaling "
            "is there too. Put all RoPE settings in rope_parameters, and delete rope_scaling."
        )
    rotary_dim = int(head_dim * positive_float(rope, "partial_rotary_factor", 1))
    if rotary_dim != head_dim and "partial_rotary_factor" not in family.defaults:
        raise ModelError(_IGNORED.format("partial_rotary_factor"))
    if rotary_dim % 2 or rotary_dim > head_dim:
        raise ModelError("head_dim times partial_rotary_factor must be even, and at most head_dim.")
    return scaling | {"rotary_dim": rotary_dim, "rope_theta": positive_float(rope, "rope_theta", 10_000)}


def _refuse_unsupported(config: Json, family: Family) -> None:
    """What the layers cannot compute."""
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise ModelError(f"quantised weights ({key}) are not supported; use the bf16 release.")
    usual = family.features.get("activation", SILU)
    stated = config.get(
        "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act", usual
    )
    if (SILU if stated == "swish" else stated) != usual:
        raise ModelError(f"the activation {stated!r} is not supported for this architecture, only {usual}.")
    # Where the biases are part of the architecture, transformers does not read attention_bias.
    biases = ("mlp_bias",) if family.features.get("qkv_bias") else ("attention_bias", "mlp_bias")
    for key in (*biases, "per_layer_config", "configuration_files"):
        if config.get(key):
            raise ModelError(f"{key} is not supported.")
    if config.get("is_causal") is False:
        raise ModelError("is_causal = false is not supported.")
    if config.get("rope_interleaved"):
        raise ModelError(_IGNORED.format("rope_interleaved"))
