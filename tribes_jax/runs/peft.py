"""One standard PEFT adapter for each bank, with any pointer head beside it. No device is touched."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tribes_jax.agents.banks import to_tensors
from tribes_jax.errors import InputError
from tribes_jax.files import write_bytes, write_json, writing
from tribes_jax.runs import fused_experts, tensor_files
from tribes_jax.runs.checkpoints import Arrays
from tribes_jax.runs.folder import STABLE, Run, adapters_path
from tribes_jax.runs.manifest import write_manifest
from tribes_jax.runs.tensor_files import AGAIN, Origin, Tensors, read_record, read_tensors, write_tensors
from tribes_models.base import Base
from tribes_models.chat_files import DEFAULT, chat_templates
from tribes_models.checkpoint import below_prefix
from tribes_models.families import Multimodal, find_family
from tribes_models.shape import Shape
from tribes_models.targets import projections

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER = "adapter_model.safetensors"
HEAD = "pointer_head.safetensors"
ORIGIN = "origin.json"  # what the header of HEAD holds, for a bank that has no head

_ROOT = "base_model.model."
# vLLM fuses each group into one matrix, and some releases crash on an adapter that has only part of one.
_PACKED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_EXPERT = ("gate_proj", "up_proj", "down_proj")  # PEFT, too, fuses an expert's projections


def write_snapshot(run: Path, update: int, banks: Arrays, shape: Shape, teams: Sequence[str]) -> None:
    """Write `adapters/step_N/` in a run folder that has its settings. A finished snapshot stays as it is."""
    folder, stored = adapters_path(run, update), Run(run, update)
    if (folder / STABLE).exists():
        return
    origin = Origin(shape, tuple(teams), update, stored.config(), stored.provenance())
    shutil.rmtree(folder, ignore_errors=True)
    try:
        write_adapters(folder, to_tensors(shape, teams, banks), origin)
        write_manifest(folder)
        write_bytes(folder / STABLE, b"")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def write_adapters(folder: Path, tensors: Tensors, origin: Origin, *, vllm: bool = False) -> None:
    """A folder for each team. `tensors` are named as `agents.banks.to_tensors` names them."""
    for team in origin.teams:
        with writing(folder / team):
            (folder / team).mkdir(parents=True)
        adapter = adapter_tensors(tensors, team, origin, vllm=vllm)
        write_tensors(folder / team / ADAPTER, adapter)
        if origin.writes:
            tensor_files.write_origin(folder / team / ORIGIN, origin)
        else:
            write_tensors(folder / team / HEAD, _below(tensors, f"{team}.head."), origin)
        write_json(folder / team / ADAPTER_CONFIG, adapter_config(adapter, origin))


def adapter_tensors(tensors: Tensors, team: str, origin: Origin, *, vllm: bool) -> Tensors:
    """One team's factors under the names that the loader looks for."""
    own = {name: tensor for name, tensor in _below(tensors, f"{team}.").items() if ".lora_" in name}
    groups = (_EXPERT,) * bool(origin.shape.experts) + _PACKED * vllm
    own |= _packing_zeros(own, origin, groups)
    if find_family(origin.shape.family).fused_expert_adapters:
        own = fused_experts.fuse(own, origin.shape)
    multimodal = _multimodal_class(origin, vllm=vllm)
    prefix = _ROOT + (multimodal.peft_prefix if multimodal else "model.")
    return {(prefix if name.startswith("layers.") else _ROOT) + name: tensor for name, tensor in own.items()}


def adapter_config(adapter: Tensors, origin: Origin) -> dict[str, Any]:
    """One rank and the plain alpha / r scaling, since only those work in every loader."""
    base, alpha = origin.provenance["base"], origin.lora.alpha
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        # A loader would fetch whatever is named here, and the real weights are wrong for a random base.
        "base_model_name_or_path": base["id"] if origin.on_hub else None,
        "revision": base["revision"] if origin.on_hub else None,
        "r": origin.lora.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({_target(name) for name in adapter}),
        "inference_mode": True,
    }
    if multimodal := _multimodal_class(origin, vllm=False):  # its vision tower has a q_proj too
        config["exclude_modules"] = f"({'|'.join(map(re.escape, multimodal.skipped))}).*"
    if find_family(origin.shape.family).fused_expert_adapters:
        config |= fused_experts.fused_settings(config)
    return config


def _multimodal_class(origin: Origin, *, vllm: bool) -> Multimodal | None:
    """None if the loader builds the text model alone."""
    multimodal = find_family(origin.shape.family).multimodal
    if multimodal and multimodal.smallest_vision is None:  # random weights are written as a text model
        return None if origin.provenance["base"]["random_weights"] else multimodal
    return multimodal if vllm else None


def stamp_path(folder: Path) -> Path:
    """The file that says which run a bank's folder came from. A third-party adapter has none."""
    return folder / (ORIGIN if os.path.exists(folder / ORIGIN) else HEAD)  # noqa: PTH110 (Path's may raise)


def read_stamp(folder: Path) -> tuple[Tensors, Origin]:
    """The pointer head's tensors, if the bank has one, and the bank's origin."""
    path = stamp_path(folder)
    return ({}, tensor_files.read_origin(path)) if path.name == ORIGIN else tensor_files.read_stamped(path)


def read_bank(folder: Path) -> tuple[Tensors, Origin]:
    """A folder that `write_adapters` wrote, named as in `to_tensors` but with no team in front."""
    head, origin = read_stamp(folder)
    lora, config = origin.lora, read_record(folder / ADAPTER_CONFIG)
    if (config.get("r"), config.get("lora_alpha")) != (lora.rank, lora.alpha):
        raise InputError(
            f"{folder / ADAPTER_CONFIG} does not have the rank {lora.rank} and alpha {lora.alpha:g} that "
            f"the adapter was trained with. {AGAIN}"
        )
    tensors = {f"head.{name}": tensor for name, tensor in head.items()}
    stored = read_tensors(folder / ADAPTER)
    if find_family(origin.shape.family).fused_expert_adapters:
        try:
            stored = fused_experts.separate(stored, origin.shape, lora.rank)
        except (KeyError, ValueError) as error:
            raise InputError(f"The experts in {folder / ADAPTER} are damaged ({error}). {AGAIN}") from None
    for key, tensor in stored.items():
        if _target(key) in lora.targets or tensor.any():  # the others only fill a packed group
            tensors[below_prefix(key.removeprefix(_ROOT))] = tensor.astype(np.float32)
    return tensors, origin


def check_foreign(source: str, base: Base, *, writes: bool) -> list[str]:
    """Check a third-party adapter against the base, since shapes cannot tell Base from Instruct releases.

    A different chat template is rejected. A different name only gets a warning: one model has many names.
    """
    folder, notes = Path(source), []
    named = read_record(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if isinstance(named, str) and named and _last_part(named) != _last_part(base.name):
        notes.append(f"{source} was made for {named[:200]!r}, and is used on {base.name}.")
    own = chat_templates(folder).get(DEFAULT)
    if writes and own and own != (base.folder and chat_templates(base.folder).get(DEFAULT)):
        cure = "Put it in a copy of the base as chat_template.jinja, or remove it to use the base's."
        raise InputError(" ".join([f"{source} has another chat template than {base.name}.", cure, *notes]))
    return notes


def _last_part(name: str) -> str:
    return re.split(r"[/\\]", name.rstrip("/\\"))[-1].lower()


def _packing_zeros(own: Tensors, origin: Origin, groups: tuple[tuple[str, ...], ...]) -> Tensors:
    """All-zero LoRA factors, for the projections that a loader fuses with an adapted one."""
    sizes = {path: (found.outputs, found.inputs) for path, found in projections(origin.shape).items()}
    zeros, rank = {}, origin.lora.rank
    for name in own:
        parent, target = name.rsplit(".", 3)[0], _target(name)
        for sibling in next((group for group in groups if target in group), ()):
            if f"{parent}.{sibling}.lora_A.weight" not in own:
                path = ".".join(part for part in parent.split(".")[2:] if not part.isdigit())
                outputs, inputs = sizes[f"{path}.{sibling}"]
                zeros[f"{parent}.{sibling}.lora_A.weight"] = np.zeros((rank, inputs), np.float32)
                zeros[f"{parent}.{sibling}.lora_B.weight"] = np.zeros((outputs, rank), np.float32)
    return zeros


def _target(name: str) -> str:
    """`q_proj` from `layers.3.self_attn.q_proj.lora_A.weight`."""
    return name.rpartition(".lora_")[0].rpartition(".")[2]


def _below(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
