"""Reading config.json, and the published shapes."""

import json
import math

import jax
import pytest
import transformers

from tests.models.reference import CONFIGS, LINEAR, LLAMA3, SLIDING, TARGETS, YARN
from tribes_models import ModelError
from tribes_models.base import PUBLISHED_SHAPES
from tribes_models.families import families
from tribes_models.hf_config import read_shape, shape_from_config
from tribes_models.targets import init_factors, targeted
from tribes_models.weights import abstract_model, checkpoint_specs

SMALL, MEDIUM, LARGE = "Qwen/Qwen3.5-0.8B-Base", "Qwen/Qwen3.5-9B", "Qwen/Qwen3-235B-A22B-Instruct-2507"


def parameters(tree):
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def lora_parameters(name, targets, share_experts=True):
    shape = PUBLISHED_SHAPES[name]
    return parameters(
        jax.eval_shape(lambda: init_factors(jax.random.key(0), shape, targets, 8, share_experts))
    )


@pytest.mark.parametrize("name", PUBLISHED_SHAPES)
def test_published_shapes_are_those_of_the_real_configs(reference_data, tmp_path, name):
    path = reference_data / "qwen" / f"{name.removeprefix('Qwen/')}.config.json"
    assert read_shape(path) == PUBLISHED_SHAPES[name]
    transformers.AutoConfig.from_pretrained(path).save_pretrained(tmp_path)  # in today's spelling
    assert read_shape(tmp_path / "config.json") == PUBLISHED_SHAPES[name]


@pytest.mark.parametrize(
    ("name", "count", "tensors"),
    [(SMALL, 752_393_024, 320), (MEDIUM, 8_953_803_264, 427), (LARGE, 235_093_634_560, 36_945)],
)
def test_published_counts(name, count, tensors):
    assert parameters(abstract_model(PUBLISHED_SHAPES[name], "bfloat16")) == count
    assert len(checkpoint_specs(PUBLISHED_SHAPES[name])) == tensors


@pytest.mark.parametrize(("name", "count", "tensors"), [(SMALL, 5_411_328, 372), (MEDIUM, 21_639_168, 496)])
def test_lora_counts(name, count, tensors):
    assert lora_parameters(name, TARGETS) == count
    assert (
        sum(2 * len(found.layers) for found in targeted(PUBLISHED_SHAPES[name], TARGETS).values()) == tensors
    )


def test_lora_counts_of_the_235b():
    experts = ["gate_proj", "up_proj", "down_proj"]
    assert lora_parameters(LARGE, ["q_proj", "k_proj", "v_proj", "o_proj"]) == 25_411_584
    assert lora_parameters(LARGE, experts) == 452_788_224
    assert lora_parameters(LARGE, experts, share_experts=False) == 1_626_341_376


@pytest.mark.parametrize("model_type", families())
def test_a_setting_that_is_left_out_has_transformers_default(model_type):
    theirs = transformers.AutoConfig.for_model(model_type).to_dict()
    assert shape_from_config({"model_type": model_type}) == shape_from_config(theirs)


def test_old_and_new_spellings_agree():
    old = {key: value for key, value in CONFIGS["qwen3_moe"].items() if key != "rope_parameters"}
    old |= {"rope_theta": 500, "rope_scaling": None, "sliding_window": None, "mlp_only_layers": None}
    new = dict(CONFIGS["qwen3_moe"])
    new["num_local_experts"] = new.pop("num_experts")
    assert shape_from_config(old) == shape_from_config(new)

    text = CONFIGS["qwen3_5"] | {"layer_types": None, "full_attention_interval": 2}
    wrapped = {"model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": True}
    assert shape_from_config(wrapped) == shape_from_config(CONFIGS["qwen3_5"] | {"tie_word_embeddings": True})


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("llama", {"model_type": "gpt2"}, "'gpt2' is not supported"),
        ("llama", {"model_type": "llama4_text"}, "'llama4_text' is not supported"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 8}}, "rope scaling of type 'dynamic'"),
        ("qwen3", {"rope_parameters": None, "rope_scaling": {"type": "longrope"}}, "of type 'longrope'"),
        (
            "llama",
            {"rope_parameters": LINEAR | {"rope_type": "llama3"}},
            "lacks the setting 'low_freq_factor'",
        ),
        ("llama", {"rope_parameters": LLAMA3 | {"low_freq_factor": 4}}, "less than high_freq_factor"),
        ("qwen3_5", {"rope_parameters": {"rope_type": "yarn"}}, "lacks the setting 'factor'"),
        ("qwen2", {"rope_parameters": YARN | {"factor": 0.5}}, "1 or more"),
        ("qwen2", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1}}, "other than 1"),
        ("qwen3", {"rope_scaling": YARN}, "rope_theta is ambiguous.* delete rope_scaling"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("mistral", {"sliding_window": None, "layer_types": [SLIDING] * 2}, SLIDING),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "'gelu'"),
        ("gemma3_text", {"attention_bias": True}, "attention_bias"),
        ("gemma3_text", {"rope_parameters": LINEAR}, "factor is ambiguous"),
        ("gemma3_text", {"rope_parameters": {SLIDING: LINEAR}}, f"scaling in layers of type {SLIDING}"),
        ("gemma3_text", {"rope_parameters": None, "rope_scaling": {"type": "linear"}}, "Write `rope_type`"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "dynamic"}}, "of type 'dynamic'"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("qwen3", {"quantization": {"bits": 4}}, "quantization"),
        ("llama", {"hidden_act": "gelu"}, "'gelu'"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3_moe", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is ambiguous"),
        ("llama", {"rope_scaling": {"rope_type": "default"}}, "rope_theta is ambiguous"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each type of layer"),
        ("llama", {"model_type": "gemma2"}, "'gemma2' is not supported"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"num_hidden_layers": 3}, "layer_types lists 4 layers"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "linear_num_value_heads"),
        ("qwen3", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("qwen3", {"head_dim": 15}, "must be even"),
        ("qwen3", {"hidden_size": None}, "lacks the setting 'hidden_size'"),
        ("qwen3", {"hidden_size": "40"}, "hidden_size is '40'"),
        ("qwen3", {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ("qwen3", {"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ("qwen3", {"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
    ],
    ids=str,
)
def test_a_config_that_we_would_get_wrong_is_refused_by_name(tmp_path, name, change, named):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | change))
    with pytest.raises(ModelError, match=rf"config\.json.*{named}"):
        read_shape(tmp_path / "config.json")


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"{}", b'{"model_type": []}'])
def test_a_broken_config_is_refused(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=r"config\.json"):
        read_shape(tmp_path / "config.json")


def test_a_config_with_a_bom_and_crlf_is_read(tmp_path):
    text = json.dumps(CONFIGS["llama"], indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert read_shape(tmp_path / "config.json") == shape_from_config(CONFIGS["llama"])
