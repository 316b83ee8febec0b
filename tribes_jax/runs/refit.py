"""Stored banks, and fitting them to other seats, or another LoRA rank, alpha or set of target modules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from tribes_jax.agents.banks import bank_shapes
from tribes_jax.agents.pointer import init_head
from tribes_jax.agents.settings import LoraSettings
from tribes_jax.envs.text_protocol import POLICY
from tribes_jax.errors import InputError
from tribes_jax.runs.checkpoints import Arrays
from tribes_models.shape import Shape
from tribes_models.targets import HIDDEN_SIDE, shares_experts


@dataclass(frozen=True)
class StoredBanks:
    source: str
    banks: Arrays  # as `TrainState.banks`: float32, leading with [teams]
    lora: LoraSettings  # the rank, alpha and targets that `banks` are meant for
    config: dict[str, Any] | None  # as in config.json; None, like the next two, for a third-party adapter
    provenance: dict[str, Any] | None
    update: int | None
    notes: tuple[str, ...] = ()  # warnings for the user

    @property
    def team_of_seat(self) -> dict[str, str]:
        """Empty for a world whose seats are always the same."""
        return dict((self.provenance or {}).get("seats", {}))

    @property
    def teams(self) -> list[str]:
        """Their names, in a text world or one that has `team_of_seat`."""
        return list(dict.fromkeys(self.team_of_seat.values())) or [POLICY]


def stored_team(stored: StoredBanks, seat: str) -> str:
    """The team that trained in this seat. If there is only one adapter, it plays any seat."""
    if seat in stored.team_of_seat:
        return stored.team_of_seat[seat]
    if not _all_alike(stored, stored.teams):
        raise InputError(
            f"{stored.source} has no adapter for the seat {seat}, only for {', '.join(stored.team_of_seat)}. "
            f"To use one, give its folder in a snapshot or a PEFT export, such as {stored.teams[0]}/."
        )
    return stored.teams[0]


def with_teams(stored: StoredBanks, teams: Sequence[str]) -> StoredBanks:
    """With only the banks of these stored teams, in this order."""
    places = np.array([stored.teams.index(team) for team in teams])
    return replace(stored, banks=jax.tree.map(lambda leaf: leaf[places], stored.banks))


def for_seats(stored: StoredBanks, team_of_seat: Mapping[str, str]) -> StoredBanks:
    """With a bank for each team of a world, from the stored team that had its seats."""
    if not team_of_seat or len(jax.tree.leaves(stored.banks)[0]) != len(stored.teams):
        return stored  # its banks are matched by position
    sources: dict[str, list[str]] = {}
    for seat, team in team_of_seat.items():
        sources.setdefault(team, []).append(stored_team(stored, seat))
    for team, own in sources.items():
        if not _all_alike(stored, own):
            raise InputError(
                f"{stored.source} has separate adapters for the seats of the team {team}. Give the folder of "
                f"one in a snapshot or a PEFT export, such as {own[0]}/."
            )
    return with_teams(stored, [own[0] for own in sources.values()])


def _all_alike(stored: StoredBanks, teams: Sequence[str]) -> bool:
    """One team's folder is read as a copy for every team."""
    first, *others = {stored.teams.index(team) for team in teams}
    return all(np.array_equal(leaf[first], leaf[n]) for n in others for leaf in jax.tree.leaves(stored.banks))


def fit_banks(
    stored: StoredBanks,
    shape: Shape,
    teams: Sequence[str],
    lora: LoraSettings,
    *,
    seed: int = 0,
    head: bool = True,
) -> Arrays:
    """Banks with the rank, alpha and targets of `lora` that give the same policy as the stored ones.

    Ranks and targets that the stored banks lack are newly initialised, with B = 0. So is a missing `head`.
    """
    old, factors = stored.banks, zero_banks(shape, teams, lora, head=False)["lora"]
    count, source = len(jax.tree.leaves(old)[0]), stored.source
    other_base = f"{source} was trained on a base of another shape. Give its base as --model.base."
    if "head" in old and old["head"]["key"]["weight"].shape[-1] != shape.hidden:
        raise InputError(other_base)
    if count != len(teams):
        raise InputError(f"{source} has {count} banks, and this world has {len(teams)} teams.")
    if stored.lora.rank > lora.rank:
        rank = stored.lora.rank
        raise InputError(f"{source} has rank {rank}. Give --lora.rank {rank} or more.")
    if lora.share_experts and not shares_experts(old["lora"]):
        raise InputError(f"In {source} each expert has factors of its own. Give --lora.share-experts false.")
    rescale = stored.lora.alpha / stored.lora.rank / (lora.alpha / lora.rank)
    for path, factor in old["lora"].items():
        if (target := path.rpartition(".")[2]) not in lora.targets:
            raise InputError(f"{source} adapts {target}. Add it to --lora.targets.")
        padded = padded_to_rank(factor, lora.rank)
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
    return {"lora": factors} | ({"head": old.get("head") or fresh_heads(shape, teams, seed)} if head else {})


def fresh_heads(shape: Shape, teams: Sequence[str], seed: int) -> Arrays:
    keys = jax.random.split(jax.random.key(seed), len(teams))
    return jax.device_get(jax.vmap(lambda key: init_head(key, shape.hidden))(keys))


def zero_banks(shape: Shape, teams: Sequence[str], lora: LoraSettings, head: bool) -> Arrays:
    """Read-only, and taking no memory."""
    like = bank_shapes(shape, lora, head)
    return jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), (len(teams), *leaf.shape)), like)


def padded_to_rank(factor: dict[str, Any], rank: int) -> dict[str, np.ndarray]:
    a, b = (np.asarray(factor[side], np.float32) for side in "ab")
    whole, more = [(0, 0)] * (a.ndim - 2), (0, rank - a.shape[-2])
    return {"a": np.pad(a, [*whole, more, (0, 0)]), "b": np.pad(b, [*whole, (0, 0), more])}


def _unread(b: np.ndarray, a: np.ndarray) -> np.ndarray:
    """For each row of `a`, whether all of `b` that reads it is zero."""
    unread = np.all(b.mT == 0, axis=-1, keepdims=True)
    shared = tuple(n for n in range(a.ndim - 2) if a.shape[n] == 1)
    return np.asarray(unread.all(axis=shared, keepdims=True))
