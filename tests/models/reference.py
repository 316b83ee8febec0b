"""Small transformers and PEFT models to compare with.

Default initialisation hides mistakes: norms are constant, the recurrent state is forgotten at once,
and LoRA's B is zero. Here all of them are random, and no two widths are equal.
"""

import copy
import shutil

import jax
import numpy as np
import peft
import torch
import transformers

from tribes_models.hf_config import read_shape
from tribes_models.hub import EMBEDDED_FOLDER
from tribes_models.targets import init_factors

torch.set_num_threads(1)

# That of the embedded base, whose tokenizer `save_base` puts beside the weights.
VOCABULARY = read_shape(EMBEDDED_FOLDER / "config.json").vocabulary
TARGETS = [
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"),
]
DELTANET, ATTENTION, SLIDING = "linear_attention", "full_attention", "sliding_attention"
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
}
_HYBRID = _COMMON | {
    "model_type": "qwen3_5_text",
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": _COMMON["rope_parameters"]
    | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
CONFIGS = {
    # Two periods, which are scanned.
    "qwen3_5": _HYBRID | {"num_hidden_layers": 4, "layer_types": [DELTANET, ATTENTION] * 2},
    # One period, which is not. Its last layer computes only the tokens that are read.
    "qwen3_5_unrolled": _HYBRID | {"layer_types": [ATTENTION, DELTANET], "tie_word_embeddings": True},
    "qwen3": _COMMON | {"model_type": "qwen3"},
    "llama": _COMMON | {"model_type": "llama", "tie_word_embeddings": True},
    "qwen3_moe": _COMMON
    | {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 12,
        "norm_topk_prob": True,
    },
    # In those below, windows and original contexts are shorter than the tests' rows.
    "qwen2": _COMMON | {"model_type": "qwen2", "rope_parameters": YARN | {"rope_theta": 500.0}},
    "llama3": _COMMON | {"model_type": "llama", "rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "mistral": _COMMON | {"model_type": "mistral", "sliding_window": 7},
    "gemma3_text": _COMMON
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "sliding_window_pattern": 3,  # which does not divide the layers, as in most published sizes
        "sliding_window": 6,
        "query_pre_attn_scalar": 27,
        "rope_parameters": {
            ATTENTION: LINEAR | {"rope_theta": 500.0},
            SLIDING: {"rope_type": "default", "rope_theta": 30.0},
        },
    },
    "qwen3_5_moe": _HYBRID
    | {
        "model_type": "qwen3_5_moe_text",
        "layer_types": [DELTANET, ATTENTION],
        "rope_parameters": _HYBRID["rope_parameters"] | YARN,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 28,
    },
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
CONFIGS["gemma3"] = {
    "model_type": "gemma3",
    "text_config": CONFIGS["gemma3_text"],
    "vision_config": _VISION | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
    "mm_tokens_per_image": 1,
}


def torch_base(name, seed=0, **changes):
    """A float32 causal language model of `CONFIGS[name]`, with `changes` to its config."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[name] | changes))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("A_log"):
                weight.normal_(-2, 0.5)
            elif key.endswith("dt_bias"):
                weight.normal_(-1, 0.5)
            elif weight.ndim == 1:
                weight.add_(0.2 * torch.randn_like(weight))
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
    return model


def save_base(model, folder, **options):
    """A folder that `--model.base` accepts."""
    model.save_pretrained(folder, **options)
    for path in EMBEDDED_FOLDER.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return folder


def load_torch(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def with_lora(model, seed=0, **options):
    """A copy of `model` under PEFT, with B not zero. `options` are those of `peft.LoraConfig`."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": TARGETS} | options)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    with torch.no_grad():
        for key, weight in adapted.named_parameters():
            if "lora_B" in key:
                weight.normal_(0, 0.1)
    return adapted


def lora_tensors(adapted, gradients=False):
    """PEFT's factors or their gradients, under the names of `targets.factors_to_tensors`."""
    return {
        key.removeprefix("base_model.model.").removeprefix("model.").replace(".default", ""): (
            (weight.grad if gradients else weight).detach().numpy().copy()
        )
        for key, weight in adapted.named_parameters()
        if "lora_" in key
    }


def random_factors(shape, targets, share_experts=True, seed=0, rank=2):
    like = jax.eval_shape(lambda: init_factors(jax.random.key(0), shape, targets, rank, share_experts))
    generator = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: 0.2 * generator.standard_normal(leaf.shape, np.float32), like)


def random_tokens(*shape, seed=0, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).integers(0, vocabulary, shape, dtype=np.int32)


def torch_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens)).long(), use_cache=False).logits.float().numpy()


@jax.jit
def jax_logits(model, tokens, lora=None):
    return model.logits(tokens, lora=lora)


def gap(found, expected):
    """The largest difference, relative to the largest expected value."""
    found, expected = np.asarray(found, np.float32), np.asarray(expected, np.float32)
    assert found.shape == expected.shape
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def assert_close(found, expected, tolerance=1e-4):
    """For two arrays, or for each pair in two dicts of arrays."""
    if not isinstance(expected, dict):
        found, expected = {"values": found}, {"values": expected}
    assert found.keys() == expected.keys()
    gaps = {name: gap(found[name], expected[name]) for name in expected}
    apart = {name: size for name, size in gaps.items() if not size <= tolerance}
    assert not apart, apart
