"""Qwen3 with a mixture of experts."""

from tribes_models.errors import ModelError
from tribes_models.families import Family
from tribes_models.json_files import Json, positive_int
from tribes_models.shape import MAX_EXPERTS, Shape


def _read(config: Json) -> Json:
    if config.get("use_sliding_window") and config.get("sliding_window", 4096) is not None:
        raise ModelError("sliding windows (use_sliding_window) are not supported with experts.")
    spelling = "num_local_experts" if "num_local_experts" in config else "num_experts"
    experts = positive_int(config, spelling, limit=MAX_EXPERTS)
    step, listed = positive_int(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    return {
        "experts": experts,
        "active_experts": positive_int(config, "num_experts_per_tok", limit=experts),
        "expert_width": positive_int(config, "moe_intermediate_size"),
        "renormalise_routing": bool(config.get("norm_topk_prob")),
        "dense_layers": tuple(n for n in range(config["num_hidden_layers"]) if n in listed or (n + 1) % step),
    }


def _write(shape: Shape) -> Json:
    return {
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.active_experts,
        "moe_intermediate_size": shape.expert_width,
        "norm_topk_prob": shape.renormalise_routing,
        "mlp_only_layers": list(shape.dense_layers),
    }


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults={
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    features={"qk_norm": True},
    read=_read,
    write=_write,
    tokenizer_class="Qwen2Tokenizer",
    published={
        "Qwen/Qwen3-235B-A22B-Instruct-2507": {
            "hidden_size": 4096,
            "intermediate_size": 12_288,
            "num_hidden_layers": 94,
            "num_attention_heads": 64,
            "head_dim": 128,
            "rope_theta": 5e6,
            "max_position_embeddings": 262_144,
            "moe_intermediate_size": 1536,
            "norm_topk_prob": True,
        }
    },
)
