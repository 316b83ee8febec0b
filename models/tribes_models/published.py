"""The shapes of the presets' bases, so that they can be built with random weights and no download."""

from dataclasses import replace

from tribes_models.shape import ATTENTION, DELTANET, Shape

_QWEN3_5_PERIOD = (DELTANET, DELTANET, DELTANET, ATTENTION)
_QWEN3_5_08B = Shape(
    family="qwen3_5",
    vocabulary=248_320,
    hidden=1024,
    mlp_width=3584,
    layer_types=_QWEN3_5_PERIOD * 6,
    heads=8,
    kv_heads=2,
    head_dim=256,
    rotary_dim=64,
    rope_theta=1e7,
    norm_eps=1e-6,
    tied_head=True,
    context=262_144,
    delta_key_heads=16,
    delta_value_heads=16,
    delta_key_dim=128,
    delta_value_dim=128,
    conv_width=4,
)

PUBLISHED_SHAPES = {
    "Qwen/Qwen3.5-0.8B-Base": _QWEN3_5_08B,
    "Qwen/Qwen3.5-9B": replace(
        _QWEN3_5_08B,
        hidden=4096,
        mlp_width=12_288,
        layer_types=_QWEN3_5_PERIOD * 8,
        heads=16,
        kv_heads=4,
        tied_head=False,
        delta_value_heads=32,
    ),
    "Qwen/Qwen3-235B-A22B-Instruct-2507": Shape(
        family="qwen3_moe",
        vocabulary=151_936,
        hidden=4096,
        mlp_width=12_288,
        layer_types=(ATTENTION,) * 94,
        heads=64,
        kv_heads=4,
        head_dim=128,
        rotary_dim=128,
        rope_theta=5e6,
        norm_eps=1e-6,
        tied_head=False,
        context=262_144,
        experts=128,
        active_experts=8,
        expert_width=1536,
        renormalise_routing=True,
    ),
}
