"""Dense Qwen3: Llama with q/k norms."""

from tribes_models.families import Family
from tribes_models.families.qwen2 import read_window, write_window

FAMILY = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults={
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_position_embeddings": 32_768,
    },
    features={"qk_norm": True},
    read=read_window,
    write=write_window,
    tokenizer_class="Qwen2Tokenizer",
)
