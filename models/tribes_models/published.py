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
}
