"""Qwen3.5 with a mixture of experts, and in each layer a shared expert that every token passes through."""

from dataclasses import replace

from tribes_models.families import qwen3_5
from tribes_models.json_files import Json, positive_int
from tribes_models.shape import MAX_EXPERTS, Shape

_DENSE = qwen3_5.FAMILY


def _read(config: Json) -> Json:
    experts = positive_int(config, "num_experts", limit=MAX_EXPERTS)
    return _DENSE.read(config) | {
        "experts": experts,
        "active_experts": positive_int(config, "num_experts_per_tok", limit=experts),
        "expert_width": positive_int(config, "moe_intermediate_size"),
        "mlp_width": positive_int(config, "shared_expert_intermediate_size"),
    }


def _write(shape: Shape) -> Json:
    return _DENSE.write(shape) | {
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.active_experts,
        "moe_intermediate_size": shape.expert_width,
        "shared_expert_intermediate_size": shape.mlp_width,
    }


FAMILY = replace(
    _DENSE,
    name="qwen3_5_moe",
    architecture="Qwen3_5MoeForCausalLM",
    defaults=_DENSE.defaults
    | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    features=_DENSE.features | {"renormalise_routing": True, "shared_expert": True},
    read=_read,
    write=_write,
    tokenizer_forced_for=("qwen3_5_moe", "qwen3_5_moe_text"),
    multimodal=qwen3_5.MULTIMODAL._replace(text_model_type="qwen3_5_moe_text"),
    fused_expert_adapters=True,
    published={},
)
