"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from tribes_models.families import Family
from tribes_models.json_files import Json, positive_int
from tribes_models.shape import ATTENTION, SLIDING, Shape


def read_window(config: Json) -> Json:
    """Published configs state a window, but switch it off."""
    if not config.get("use_sliding_window") or config.get("sliding_window", 4096) is None:
        return {}
    first, layers = config.get("max_window_layers", 28), range(config["num_hidden_layers"])
    # Stated layer types take precedence over max_window_layers.
    types = config.get("layer_types") or [SLIDING if n >= first else ATTENTION for n in layers]
    return (
        {"window": positive_int(config, "sliding_window", 4096), "layer_types": types}
        if SLIDING in types
        else {}
    )


def write_window(shape: Shape) -> Json:
    on = {"use_sliding_window": True, "sliding_window": shape.window, "layer_types": shape.stated_layer_types}
    return on if shape.window else {}


FAMILY = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    defaults={
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
    },
    features={"qkv_bias": True},
    read=read_window,
    write=write_window,
    tokenizer_class="Qwen2Tokenizer",
    tokenizer_forced_for=("qwen2",),
)
