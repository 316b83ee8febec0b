"""Gemma 3's text model: five layers with a sliding window to each global one, and norms on both sides."""

from tribes_models.errors import ModelError
from tribes_models.families import Family
from tribes_models.json_files import Json, positive_float, positive_int
from tribes_models.rope import UNSCALED, rope_parameters, rope_type
from tribes_models.shape import ATTENTION, GELU, SLIDING, Shape


def _global_rope(config: Json) -> Json:
    """In the old spelling, rope_theta and rope_scaling are theirs. The new has a set for each layer type."""
    by_type = config.get("rope_parameters") or {}
    if stray := by_type.keys() - {ATTENTION, SLIDING}:
        raise ModelError(
            f"rope_parameters.{min(stray)} is ambiguous: transformers ignores it for this architecture. "
            f"Put it under {ATTENTION} or {SLIDING}."
        )
    rope = (by_type.get(ATTENTION) or {"rope_type": UNSCALED}) | (config.get("rope_scaling") or {})
    if rope.get("type", rope_type(rope)) != rope_type(rope):
        raise ModelError(
            f"the rope scaling {rope['type']!r} is ambiguous: for this architecture transformers ignores "
            "`type`. Write `rope_type` instead."
        )
    return {"rope_parameters": rope, "rope_scaling": None, "original_max_position_embeddings": None}


def _read(config: Json) -> Json:
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        if config.get(key):
            raise ModelError(f"{key} is not supported.")
    local = (config.get("rope_parameters") or {}).get(SLIDING) or {}
    if rope_type(local) != UNSCALED:
        raise ModelError(f"rope scaling in layers of type {SLIDING} is not supported.")
    theta = positive_float(local, "rope_theta", positive_float(config, "rope_local_base_freq", 10_000))
    interval, depth = positive_int(config, "sliding_window_pattern", 6), config["num_hidden_layers"]
    return {
        "layer_types": [SLIDING if (n + 1) % interval else ATTENTION for n in range(depth)],
        "window": positive_int(config, "sliding_window"),
        "sliding_rope_theta": theta,
        "query_scalar": positive_float(config, "query_pre_attn_scalar"),
    }


def _write(shape: Shape) -> Json:
    local = {"rope_type": UNSCALED, "rope_theta": shape.sliding_rope_theta}
    scalar = shape.query_scalar
    return {
        "layer_types": shape.stated_layer_types,
        "rope_parameters": {ATTENTION: rope_parameters(shape), SLIDING: local},
        "query_pre_attn_scalar": int(scalar) if scalar == int(scalar) else scalar,
    } | ({"sliding_window": shape.window} if shape.window else {})


FAMILY = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    defaults={
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": GELU,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    },
    features={
        "qk_norm": True,
        "norm_offset": True,
        "post_norms": True,
        "scaled_embedding": True,
        "activation": GELU,
    },
    read=_read,
    write=_write,
    global_rope=_global_rope,
    tokenizer_class="GemmaTokenizer",
)
