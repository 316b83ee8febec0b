"""An export's policy in transformers and PEFT, to check it against JAX. It needs the torch extra."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file

from tribes_jax.errors import InputError
from tribes_jax.runs.peft import HEAD
from tribes_models.families import find_family


def load_base(folder: Path, dtype: str, *, as_vllm: bool = False) -> Any:
    """On the CPU, which leaves the GPUs to JAX. `as_vllm` gives the multimodal class, if there is one."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would recommend GPU kernels
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), use_safetensors=True, trust_remote_code=False
    )
    family = find_family(model.config.model_type)
    if not (as_vllm and family.multimodal and family.multimodal.smallest_vision):
        return model.eval()
    # Text never reaches the vision tower, so the smallest one serves, and a text-only base has none.
    text, vision = model.config.to_dict(), dict(family.multimodal.smallest_vision)
    config = transformers.AutoConfig.for_model(family.name, text_config=text, vision_config=vision)
    with torch.device("meta"):
        wrapper: Any = transformers.AutoModelForImageTextToText.from_config(config)
    wrapper.model.language_model = wrapper.lm_head = None
    wrapper.to_empty(device="cpu")
    wrapper.model.language_model, wrapper.lm_head = model.model, model.lm_head
    return wrapper.eval()


@contextlib.contextmanager
def adapted(base: Any, folder: Path) -> Iterator[Any]:
    """`base` under the adapter in `folder`. Missing or unexpected keys are errors, not warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
        except (ValueError, RuntimeError, TypeError, KeyError) as error:
            raise InputError(f"PEFT cannot load {folder}: {' '.join(str(error).split())[:300]}") from error
        keys = model.load_adapter(folder, "default", torch_device="cpu")
    try:
        if keys.missing_keys:
            raise InputError(f"PEFT finds no {keys.missing_keys[0].replace('.default', '')} in {folder}.")
        if keys.unexpected_keys:
            raise InputError(f"PEFT has no place for {keys.unexpected_keys[0]} of {folder}.")
        yield model.eval()
    finally:
        model.unload()
        vars(base).pop("peft_config", None)


@torch.no_grad()
def probabilities(
    model: Any, folder: Path, prompt: dict[str, Any], facts: list[int]
) -> dict[str, np.ndarray]:
    """Action probabilities for each question, from the pointer head in `folder` and prompt.json."""
    head, found = load_file(folder / HEAD), {}
    phrases = [own[value]["tokens"] for own, value in zip(prompt["facts"], facts, strict=True)]
    state = [token for phrase in phrases for token in phrase]
    ends = len(prompt["opening"]) - 1 + np.cumsum([len(phrase) for phrase in phrases])
    for row in prompt["rows"]:
        tokens = torch.tensor([prompt["opening"] + state + row["tail"]])
        hidden = model.get_base_model().model(tokens, use_cache=False).last_hidden_state[0].float()
        for question in row["questions"]:
            menu = question.get("menu", [])
            options = hidden[question["option_places"] or ends[menu].tolist()]
            keys = options @ head["key.weight"].T + head["key.bias"]
            query = hidden[question["decision_place"]] @ head["query.weight"].T + head["query.bias"]
            logits = keys @ query / len(query) ** 0.5 / prompt["temperature"]
            logits[[n for n, fact in enumerate(menu) if not facts[fact]]] = -torch.inf
            found[question["name"]] = logits.softmax(-1).numpy()
    return found


@torch.no_grad()
def log_probabilities(model: Any, tokens: list[int]) -> np.ndarray:
    """Of each token but the first."""
    row = torch.tensor([tokens])
    scores = model(input_ids=row, use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return scores.gather(1, row[0, 1:, None])[:, 0].numpy()


@torch.no_grad()
def logits(base: Any, tokens: np.ndarray) -> np.ndarray:
    """[batch, length] -> [batch, length, vocabulary]"""
    return base(torch.tensor(tokens).long(), use_cache=False).logits.float().numpy()
