"""Qwen3.5's text model: Gated DeltaNet layers, with gated attention in every fourth."""

from tribes_models.errors import ModelError
from tribes_models.families import Family, Multimodal
from tribes_models.json_files import Json, positive_int
from tribes_models.rope import rope_parameters
from tribes_models.shape import ATTENTION, DELTANET, Shape

_DELTANET_SIZES = {  # `Shape` field -> its key in config.json, and transformers' default
    "delta_key_heads": ("linear_num_key_heads", 16),
    "delta_value_heads": ("linear_num_value_heads", 32),
    "delta_key_dim": ("linear_key_head_dim", 128),
    "delta_value_dim": ("linear_value_head_dim", 128),
    "conv_width": ("linear_conv_kernel_dim", 4),
}
_9B = {"rope_theta": 1e7, "max_position_embeddings": 262_144}
_08B = _9B | {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def _read(config: Json) -> Json:
    if config.get("attn_output_gate") is False:
        raise ModelError("attn_output_gate = false is not supported.")
    sizes = {name: positive_int(config, key) for name, (key, _) in _DELTANET_SIZES.items()}
    if sizes["delta_value_heads"] % sizes["delta_key_heads"]:
        raise ModelError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    interval = positive_int(config, "full_attention_interval", 4)
    types = [DELTANET if (n + 1) % interval else ATTENTION for n in range(config["num_hidden_layers"])]
    return sizes | {"layer_types": types}


def _write(shape: Shape) -> Json:
    rope = rope_parameters(shape) | {
        "partial_rotary_factor": shape.rotary_dim / shape.head_dim,
        "mrope_section": [len(range(axis, shape.rotary_dim // 2, 3)) for axis in range(3)],
        "mrope_interleaved": True,
    }
    sizes = {key: getattr(shape, name) for name, (key, _) in _DELTANET_SIZES.items()}
    return sizes | {"layer_types": list(shape.layer_types), "rope_parameters": rope}


MULTIMODAL = Multimodal(
    text_model_type="qwen3_5_text",
    peft_prefix="model.language_model.",
    skipped=("model.visual.", "visual.", "mtp."),
    smallest_vision={"depth": 0, "hidden_size": 8, "num_heads": 1, "out_hidden_size": 8},
)
FAMILY = Family(
    "qwen3_5",
    "Qwen3_5ForCausalLM",
    defaults={
        "vocab_size": 248_320,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        **dict(_DELTANET_SIZES.values()),
    },
    features={"qk_norm": True, "gated_attention": True, "norm_offset": True},
    read=_read,
    write=_write,
    tokenizer_class="Qwen3_5Tokenizer",
    tokenizer_forced_for=("qwen3_5",),
    multimodal=MULTIMODAL,
    published={"Qwen/Qwen3.5-0.8B-Base": _08B, "Qwen/Qwen3.5-9B": _9B},
)
