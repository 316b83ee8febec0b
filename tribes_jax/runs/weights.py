"""Trained weights from wherever a user keeps them: a run, an export, a snapshot or any PEFT folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tribes_jax.agents.banks import bank_shapes, from_tensors, to_tensors
from tribes_jax.agents.settings import LoraSettings
from tribes_jax.errors import InputError
from tribes_jax.runs.checkpoints import Arrays, leaves
from tribes_jax.runs.folder import STABLE, is_run, open_run
from tribes_jax.runs.manifest import MANIFEST, fault, read_manifest
from tribes_jax.runs.peft import ADAPTER, ADAPTER_CONFIG, HEAD, ORIGIN, read_bank, read_stamp, stamp_path
from tribes_jax.runs.tensor_files import (
    AGAIN,
    Origin,
    Tensors,
    agent_kind,
    lora_settings,
    not_finite,
    read_stamped,
)
from tribes_models.adapters import read_adapter
from tribes_models.pointer import init_head
from tribes_models.shape import Shape
from tribes_models.targets import HIDDEN_SIDE, shares_experts

NATIVE = "adapters.safetensors"
ADAPTERS = "adapters"
_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".ckpt")


@dataclass(frozen=True)
class StoredBanks:
    source: str
    banks: Arrays  # as `TrainState.banks`: float32, leading with [teams]
    lora: LoraSettings  # the rank, alpha and targets that `banks` are meant for
    config: dict[str, Any] | None  # as in config.json; None, like the next two, for a foreign adapter
    provenance: dict[str, Any] | None
    update: int | None
    notes: tuple[str, ...] = ()  # sentences for the user


def read_banks(
    source: str | Path,
    shape: Shape | None = None,
    teams: Sequence[str] | None = None,
    *,
    seed: int = 0,
    head: bool = True,
) -> StoredBanks:
    """All but `source` matter only where `is_foreign(source)`. With `head`, `seed` gives it fresh ones."""
    path = _path(source)
    if is_run(source):
        run = open_run(source)
        config = run.config()
        refuse_small(config, run.folder)
        stored = StoredBanks(
            str(run), run.banks(), lora_settings(config), config, run.provenance(), run.update
        )
    elif is_foreign(source):
        if shape is None or teams is None:
            raise InputError(
                f"{path} is a PEFT adapter that does not say which base and world it is for. "
                "Name them with --config or --model.base."
            )
        stored = _read_foreign(path, shape, teams, seed, head)
    else:
        tensors, origin = read_export(path)
        banks = banks_of(tensors, origin, path)
        shared = _exists(stamp_path(path)) and len(origin.teams) > 1
        notes = [f"{path} is one team's bank, so every team gets it."] * shared
        stored = StoredBanks(
            str(path), banks, origin.lora, origin.config, origin.provenance, origin.update, tuple(notes)
        )
    if bad := not_finite(dict(leaves(stored.banks))):
        raise InputError(f"{stored.source} has values that are not finite in {bad[0]}. Use other weights.")
    return stored


def refuse_small(config: dict[str, Any], source: str | Path) -> None:
    if agent_kind(config) == "small":
        raise InputError(
            f"{source} trained small learners, which have no language model and so no adapters. "
            "Go on with it by `tribes train --resume`, or read its results with `tribes report`."
        )


def is_foreign(source: str | Path) -> bool:
    """Whether `source` is a PEFT folder with none of our settings and no pointer head."""
    path = _path(source)
    return _exists(path / ADAPTER_CONFIG) and not _exists(stamp_path(path)) and not _listing_export(path)


def read_export(path: Path) -> tuple[Tensors, Origin]:
    """An export, a snapshot or one bank's folder, named as `agents.banks.to_tensors` names them."""
    if path.suffix.lower() in _PICKLES and not path.is_dir():
        raise InputError(f"{path} is a pickle, which could run code when read. Give safetensors instead.")
    if not _exists(path):
        raise InputError(f"{path} does not exist. Give a run folder, FOLDER@N, an export or a PEFT folder.")
    native = path if path.is_file() else path / NATIVE
    if native.exists():
        _check_listed(native)
        return read_stamped(native)
    if (path / ADAPTER_CONFIG).exists() or stamp_path(path).exists():
        bank, origin = _read_listed_bank(path)
        return {f"{team}.{name}": tensor for team in origin.teams for name, tensor in bank.items()}, origin

    parent = path / ADAPTERS if (path / ADAPTERS).is_dir() else path
    if path.parent.name == ADAPTERS and is_run(path.parents[1]) and not (path / STABLE).exists():
        raise InputError(f"{path} has no {STABLE} file, so it is not finished. Use an earlier snapshot.")
    stamped = sorted(path.parent for name in (HEAD, ORIGIN) for path in parent.glob(f"*/{name}"))
    if not stamped:
        for name in read_manifest(path) if (path / MANIFEST).exists() else ():
            _check_listed(path / name)
        raise InputError(f"{path} holds no weights. Give a run folder, FOLDER@N, an export or a PEFT folder.")
    origin = read_stamp(stamped[0])[1]
    tensors: Tensors = {}
    for team in origin.teams:
        bank, own = _read_listed_bank(parent / team)
        if (own.shape, own.lora) != (origin.shape, origin.lora):
            raise InputError(f"{parent / team} is for another base or rank than {stamped[0]}. {AGAIN}")
        tensors |= {f"{team}.{name}": tensor for name, tensor in bank.items()}
    return tensors, origin


def banks_of(tensors: Tensors, origin: Origin, path: Path) -> Arrays:
    """What `read_export(path)` returned as banks, if every tensor is there and has its shape."""
    zeros = _zero_banks(origin.shape, origin.teams, origin.lora, head=not origin.writes)
    expected = to_tensors(origin.shape, origin.teams, zeros)
    for name in sorted(expected.keys() | tensors.keys(), key=lambda name: (name not in expected, name)):
        if name not in tensors:
            raise InputError(f"{path} lacks the tensor {name}, or has it under a wrong prefix. {AGAIN}")
        if name not in expected or tensors[name].shape != expected[name].shape:
            raise InputError(f"The tensor {name} in {path} does not fit its base and rank. {AGAIN}")
    return from_tensors(origin.shape, origin.teams, tensors, origin.lora.share_experts)


def fit_banks(
    stored: StoredBanks,
    shape: Shape,
    teams: Sequence[str],
    lora: LoraSettings,
    *,
    seed: int = 0,
    head: bool = True,
) -> Arrays:
    """Banks with the rank, alpha and targets of `lora` that act just as the stored ones do.

    Ranks and targets that the stored banks lack start fresh, with no effect yet. So does a `head`.
    """
    old, factors = stored.banks, _zero_banks(shape, teams, lora, head=False)["lora"]
    count, source = len(jax.tree.leaves(old)[0]), stored.source
    other_base = f"{source} was trained on a base of another shape. Give its base as --model.base."
    if "head" in old and old["head"]["key"]["weight"].shape[-1] != shape.hidden:
        raise InputError(other_base)
    if count != len(teams):
        raise InputError(f"{source} has {count} banks, and this world has {len(teams)} teams.")
    if stored.lora.rank > lora.rank:
        raise InputError(
            f"{source} has rank {stored.lora.rank}. Give --lora.rank {stored.lora.rank} or more."
        )
    if lora.share_experts and not shares_experts(old["lora"]):
        raise InputError(f"In {source} each expert has factors of its own. Give --lora.share-experts false.")
    rescale = stored.lora.alpha / stored.lora.rank / (lora.alpha / lora.rank)
    for path, factor in old["lora"].items():
        if (target := path.rpartition(".")[2]) not in lora.targets:
            raise InputError(f"{source} adapts {target}. Add it to --lora.targets.")
        padded = _padded(factor, lora.rank)
        if path in HIDDEN_SIDE and not lora.share_experts and padded[HIDDEN_SIDE[path]].shape[-3] == 1:
            padded[HIDDEN_SIDE[path]] = padded[HIDDEN_SIDE[path]].repeat(shape.experts, axis=-3)
        if path not in factors or any(padded[side].shape != factors[path][side].shape for side in "ab"):
            raise InputError(other_base)
        factors[path] = padded
    generator = np.random.default_rng(seed)
    for path, factor in factors.items():
        a, b = factor["a"], factor["b"]
        # A rank that is zero on both sides would never get a gradient, so its `a` starts as in a new run.
        unused = ~a.any(axis=-1, keepdims=True) & _unread(b, a)
        fresh = (2 * generator.random(a.shape, np.float32) - 1) * a.shape[-1] ** -0.5
        factors[path] = {"a": np.where(unused, fresh, a), "b": b * np.float32(rescale)}
    return {"lora": factors} | ({"head": old.get("head") or _fresh_heads(shape, teams, seed)} if head else {})


def _read_foreign(folder: Path, shape: Shape, teams: Sequence[str], seed: int, head: bool) -> StoredBanks:
    adapter = read_adapter(folder, shape)
    rank = max(factor["a"].shape[-2] for factor in adapter.factors.values())
    targets = tuple(dict.fromkeys(path.rpartition(".")[2] for path in adapter.factors))
    try:
        lora = LoraSettings(
            rank=rank,
            alpha=adapter.scale * rank,
            targets=targets,
            share_experts=shares_experts(adapter.factors),
        )
    except InputError as error:
        raise InputError(f"The adapter in {folder} cannot be a bank: its {error}") from None
    factors = {path: _padded(factor, rank) for path, factor in adapter.factors.items()}
    banks = {"lora": jax.tree.map(lambda factor: np.stack([factor] * len(teams)), factors)}
    if not head:
        return StoredBanks(str(folder), banks, lora, None, None, None)
    banks["head"] = _fresh_heads(shape, teams, seed)
    note = (
        f"{folder} has no pointer head. Every team gets its adapter (rank {rank}) and a fresh head, "
        "so it plays almost at random until it is trained."
    )
    return StoredBanks(str(folder), banks, lora, None, None, None, (note,))


def _fresh_heads(shape: Shape, teams: Sequence[str], seed: int) -> Arrays:
    keys = jax.random.split(jax.random.key(seed), len(teams))
    return jax.device_get(jax.vmap(lambda key: init_head(key, shape.hidden))(keys))


def _zero_banks(shape: Shape, teams: Sequence[str], lora: LoraSettings, head: bool) -> Arrays:
    """Read-only, and taking no memory."""
    like = bank_shapes(shape, lora, head)
    return jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), (len(teams), *leaf.shape)), like)


def _padded(factor: dict[str, Any], rank: int) -> dict[str, np.ndarray]:
    a, b = (np.asarray(factor[side], np.float32) for side in "ab")
    whole, more = [(0, 0)] * (a.ndim - 2), (0, rank - a.shape[-2])
    return {"a": np.pad(a, [*whole, more, (0, 0)]), "b": np.pad(b, [*whole, (0, 0), more])}


def _unread(b: np.ndarray, a: np.ndarray) -> np.ndarray:
    """For each row of `a`, whether all of `b` that reads it is zero."""
    unread = np.all(b.mT == 0, axis=-1, keepdims=True)
    shared = tuple(n for n in range(a.ndim - 2) if a.shape[n] == 1)
    return np.asarray(unread.all(axis=shared, keepdims=True))


def _read_listed_bank(folder: Path) -> tuple[Tensors, Origin]:
    if _listing_export(folder / ORIGIN):
        _check_listed(folder / ORIGIN)
    for path in (folder / ADAPTER, stamp_path(folder)):
        _check_listed(path)
    return read_bank(folder)


def _check_listed(path: Path) -> None:
    """Compare a file with the manifest of its export, if it still lies in one."""
    if listing := _listing_export(path):
        folder, name = listing
        if problem := fault(folder, name, read_manifest(folder)):
            raise InputError(f"{problem}. {AGAIN}")


def _listing_export(path: Path) -> tuple[Path, str] | None:
    """The export whose manifest lists this file or something in this folder, and its name there."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (resolve would follow the hub cache's links)
    for folder in path.parents[:3]:
        if (folder / MANIFEST).is_file():
            name = path.relative_to(folder).as_posix()
            listed = any(f"{entry}/".startswith(f"{name}/") for entry in read_manifest(folder))
            return (folder, name) if listed else None
    return None


def _path(source: str | Path) -> Path:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    return path.parent if path.name in (ADAPTER, ADAPTER_CONFIG, HEAD, ORIGIN) else path


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path's raises for a name that is too long)
