"""Mistral: Llama, in some releases with a sliding window."""

from tribes_models.families import Family
from tribes_models.json_files import Json, positive_int
from tribes_models.shape import SLIDING, Shape


def _read(config: Json) -> Json:
    if config["sliding_window"] is None:
        return {}
    types = [SLIDING] * config["num_hidden_layers"]
    return {"window": positive_int(config, "sliding_window"), "layer_types": types}


def _write(shape: Shape) -> Json:
    """Layer types make transformers switch to its Ministral class, so they are written only if mixed."""
    mixed = len(set(shape.stated_layer_types)) > 1
    return {"sliding_window": shape.window or None} | (
        {"layer_types": shape.stated_layer_types} if mixed else {}
    )


FAMILY = Family(
    "mistral",
    "MistralForCausalLM",
    defaults={
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    read=_read,
    write=_write,
    tokenizer_class="TokenizersBackend",
    tokenizer_forced_for=("mistral",),
)
