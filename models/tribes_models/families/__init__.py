"""Model families. Each module in this package defines one `FAMILY`, and is found automatically."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from tribes_models.errors import ModelError
from tribes_models.json_files import Json
from tribes_models.shape import Shape


class Multimodal(NamedTuple):
    """For a family that is published inside a vision-language model, which is the class that vLLM serves."""

    text_model_type: str  # of `text_config`, and of a text-only checkpoint
    peft_prefix: str  # the decoder's path in that class, and so in an adapter for vLLM
    skipped: tuple[str, ...]  # prefixes of the modules that text never passes through
    # A `vision_config` for building that class to check an adapter. None if AutoModelForCausalLM builds it
    # too, so that an adapter for PEFT needs the prefix as well.
    smallest_vision: Json | None


@dataclass(frozen=True)
class Family:
    """How an architecture differs from Llama's, which `hf_config` reads and writes."""

    name: str  # its `model_type`
    architecture: str  # transformers' class for causal language modelling
    defaults: Json = field(default_factory=dict)  # transformers' defaults, where they are not Llama's
    features: Json = field(default_factory=dict)  # `Shape` fields that are the same in all its models
    # config.json -> further `Shape` fields, or a ModelError for a setting that is not supported
    read: Callable[[Json], Json] = lambda config: {}
    write: Callable[[Shape], Json] = lambda shape: {}  # the inverse: further settings of config.json
    # Where RoPE differs by type of layer: config.json -> the global layers' settings, under Llama's keys
    global_rope: Callable[[Json], Json] = lambda config: {}
    weight_names: dict[str, str] = field(default_factory=dict)  # part of our name -> the checkpoints' name
    tokenizer_class: str | None = None  # for a folder that states none
    tokenizer_forced_for: tuple[str, ...] = ()  # model types for which AutoTokenizer ignores a stated class
    multimodal: Multimodal | None = None
    fused_expert_adapters: bool = False  # PEFT and vLLM take its experts' factors only as `target_parameters`
    published: dict[str, Json] = field(default_factory=dict)  # hub id -> its settings, for random weights


@cache
def families() -> dict[str, Family]:
    """By `model_type`."""
    found = [importlib.import_module(f"{__name__}.{m.name}").FAMILY for m in pkgutil.iter_modules(__path__)]
    by_text_type = {family.multimodal.text_model_type: family for family in found if family.multimodal}
    return dict(sorted((by_text_type | {family.name: family for family in found}).items()))


def find_family(model_type: str) -> Family:
    if model_type not in (known := families()):
        raise ModelError(f"the architecture {model_type!r} is not supported; use one of {', '.join(known)}.")
    return known[model_type]
