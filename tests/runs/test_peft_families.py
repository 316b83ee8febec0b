"""Each family's export, loaded as a user would load it, gives our logits."""

import json
import re

import pytest

import tribes_models
from tests.models import reference
from tests.runs.made_up import make_run, quick_export, rewrite, same, without
from tribes_jax.errors import InputError
from tribes_jax.jobs.export import export
from tribes_jax.jobs.verify import verify
from tribes_jax.runs import torch_policy
from tribes_jax.runs.weights import read_banks
from tribes_models.base import find_base
from tribes_models.lora import Lora

TOKENS = reference.random_tokens(2, 40)
EXPERTS_APART = {
    "lora.targets": ["up_proj", "gate", "shared_expert_gate", "lm_head"],
    "lora.share_experts": False,
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "form", "settings"),
    [
        ("qwen2", "peft", {}),
        slow("llama3", "vllm", {}),
        slow("mistral", "peft", {}),
        slow("gemma3_text", "vllm", {}),
        ("gemma3", "peft", {}),
        slow("gemma3", "vllm", {"lora.targets": ["v_proj", "lm_head"]}),
        ("gemma3", "vllm", {"model.random_weights": True}),
        ("qwen3_5_moe", "peft", {}),
        slow("qwen3_5_moe", "vllm", {}),
        ("qwen3_5_moe", "vllm", EXPERTS_APART),
        slow("qwen3_5_moe", "peft", {"lora.targets": ["gate"]}),
        slow("qwen3_5_moe", "peft", {"lora.targets": ["down_proj"]}),
        slow("qwen3_5_moe", "peft", {"lora.targets": ["q_proj"]}),
    ],
    ids=str,
)
def test_peft_and_our_own_readers_get_the_adapter_that_was_trained(tmp_path, name, form, settings):
    folder = reference.save_base(reference.torch_base(name), tmp_path / "base")
    banks = make_run(tmp_path / "run", settings | {"model.base": str(folder)})
    out = quick_export(tmp_path / "run", tmp_path / "out", form, with_base=True)
    assert same(read_banks(out).banks, banks)
    if form == "vllm":
        stored = json.loads((out / "adapters/faction_0/adapter_config.json").read_text())
        allowed = re.search(r"--max-lora-rank (\d+)", (out / "README.md").read_text())[1]
        assert int(allowed) >= max([stored["r"], *stored.get("rank_pattern", {}).values()])

    model = find_base(str(folder), random_weights="model.random_weights" in settings).load("float32")
    factors = {path: {side: own[side][0] for side in "ab"} for path, own in banks["lora"].items()}
    expected, adapter = model.logits(TOKENS, lora=Lora(factors, 1.5)), out / "adapters/faction_0"
    theirs = torch_policy.load_base(out / "base", "float32", as_vllm=form == "vllm")
    assert reference.gap(reference.torch_logits(theirs, TOKENS), expected) > 1e-2
    with torch_policy.adapted(theirs, adapter) as adapted:  # which refuses missing and unexpected keys
        reference.assert_close(reference.torch_logits(adapted, TOKENS), expected)
    reference.assert_close(tribes_models.load(out / "base", adapter=adapter).logits(TOKENS), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {"target_modules": "all-linear"}),
        ("qwen3_5_moe", {"target_modules": "all-linear"}),
        slow("qwen3_5_moe", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
    ],
    ids=str,
)
def test_an_adapter_that_peft_wrote_is_imported(tmp_path, name, options):
    theirs = reference.torch_base(name)
    adapted = reference.with_lora(theirs, **options)
    adapted.save_pretrained(tmp_path / "adapter")
    ours = tribes_models.load(reference.save_base(theirs, tmp_path / "base"), adapter=tmp_path / "adapter")
    reference.assert_close(ours.logits(TOKENS), reference.torch_logits(adapted, TOKENS))


@pytest.mark.parametrize(
    "change",
    [
        without("base_layer.lora_A.weight"),
        lambda tensors: {
            name: own + name.endswith("base_layer.lora_B.weight") for name, own in tensors.items()
        },
    ],
)
def test_fused_experts_that_were_changed_are_refused(tmp_path, change):
    base = reference.save_base(reference.torch_base("qwen3_5_moe"), tmp_path / "base")
    make_run(tmp_path / "run", {"model.base": str(base)})
    out = quick_export(tmp_path / "run", tmp_path / "out", "peft")
    rewrite(out, "adapters/faction_1/adapter_model.safetensors", change)
    with pytest.raises(InputError, match=r"faction_1.* are damaged .*base_layer"):
        read_banks(out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_moe"])
def test_an_export_with_a_pointer_head_verifies(tmp_path, name):
    base = reference.save_base(reference.torch_base(name), tmp_path / "base")
    make_run(tmp_path / "run", {"model.base": str(base)})
    export(tmp_path / "run", tmp_path / "out", "vllm")
    checks = list(verify(tmp_path / "out"))
    assert [check.outcome for check in checks] == ["pass"] * 3, checks
