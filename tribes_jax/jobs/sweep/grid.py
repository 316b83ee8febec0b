"""From a sweep file and flags to the members of a sweep: a checked Config and a folder name for each."""

import hashlib
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tribes_jax.config.history import comparable
from tribes_jax.config.option_names import correction
from tribes_jax.config.presets import has_defaults, load_config
from tribes_jax.config.schema import Config, flag
from tribes_jax.config.values import build, layer, options, show
from tribes_jax.errors import InputError
from tribes_jax.jobs.sweep.file import MAX_MEMBERS, SweepFile, add_axis, too_many
from tribes_jax.settings_files import normal_name

_LONGEST_NAME = 120  # bytes


@dataclass(frozen=True)
class Member:
    name: str  # of its folder
    config: Config
    variant: str | None
    parent: "Member | None" = None  # it begins as a fork of this member
    fork_after: int = 0  # at this update
    ascii_name: str = ""  # its folder's name in older releases


def grid_from_flags(axes: Sequence[Sequence[str]], seeds: Sequence[str] | None) -> dict[str, Any]:
    """Each of `axes` is what followed one `--grid`: a setting and its values."""
    grid: dict[str, Any] = {} if seeds is None else {"seed": list(seeds)}
    for first, *rest in axes:
        name, _, attached = first.partition("=")
        words = [word for word in (attached, *rest) if word.strip(", ")]
        add_axis(grid, normal_name(name), words[0] if len(words) == 1 else words, "The command line")
    return grid


def plan_members(
    sweep: SweepFile, preset: str | None, overrides: Mapping[str, Any], flag_grid: Mapping[str, Any]
) -> list[Member]:
    """Ordered by seed, so that an interrupted sweep has covered its grid. Flags override the file."""
    if both := sorted(overrides.keys() & flag_grid.keys()):
        raise InputError(f"{flag(both[0])} is both set and varied. Give it once.")
    if sweep.parents and sweep.fork_after is None:
        raise InputError(f"{sweep.source} does not say when its variants fork. Add, say, fork_after = 50.")
    if sweep.fork_after is not None and not sweep.parents:
        raise InputError('No variant forks, so fork_after has no use. Give one a line such as fork = "NAME".')
    below = preset or sweep.extends
    # As with --config, a file that extends nothing starts from the plain defaults.
    start = Config() if sweep.source and below is None else load_config(below)
    world = overrides.get("env.name", sweep.settings.get("env.name"))
    if below is None and isinstance(world, str) and has_defaults(world):
        start = load_config(None, {"env.name": world})
    for name, value in sweep.settings.items():
        known = options(start.env.name).get(name)
        if known and not known.many and isinstance(value, list):
            raise InputError(f"{sweep.source}: {name} has several values. To try each, move it to [grid].")
    # What the sweep states for no agent kind in particular holds for the members of every kind.
    keep = {*overrides, *(() if "agent.kind" in sweep.settings else sweep.settings)}
    shared = layer(layer(start.flat(), sweep.settings, sweep.source), overrides, keep=keep)

    # A flag narrows an axis to one value, so its members keep their folders.
    narrowed = {name: [overrides[name]] for name in sweep.grid if name in overrides} | dict(flag_grid)
    given = {name: (values, sweep.source) for name, values in sweep.grid.items()}
    given |= {name: (values, None) for name, values in narrowed.items()}
    if not given and not sweep.variants:
        raise InputError(
            "There is nothing to vary. Give --seeds or --grid, or a sweep file with seeds, [grid] or "
            "[[variants]]. For one run, use `tribes train`."
        )
    given.setdefault("seed", ([shared["seed"]], None))
    words = {name: _listed(name, values, shared) for name, (values, _) in sorted(given.items())}
    if (count := math.prod(map(len, words.values())) * max(1, len(sweep.variants))) > MAX_MEMBERS:
        raise too_many(count)
    axes = {name: _converted(name, values, shared, given[name][1]) for name, values in words.items()}
    seeds = axes.pop("seed")

    starts: dict[str | None, dict[str, Any]] = {} if sweep.variants else {None: shared}
    for variant, settings in sweep.variants.items():
        source = f"{sweep.source}, variant {variant}"
        if varied := sorted(settings.keys() & given.keys()):
            raise InputError(f"{source} sets {varied[0]}, which the sweep also varies. Keep one of the two.")
        inherited = starts[sweep.parents[variant]] if variant in sweep.parents else shared
        starts[variant] = layer(layer(inherited, settings, source, keep), overrides, keep=keep)
    members: list[Member] = []
    by_name: dict[str, Member] = {}
    for seed, variant, *values in itertools.product(seeds, starts, *axes.values()):
        point = dict(zip(axes, values, strict=True)) | {"seed": seed}
        name = member_name(variant, point)
        try:
            stated = {*keep, *sweep.variants.get(variant or "", ())}
            settings, after = layer(starts[variant], point, keep=stated), sweep.fork_after or 0
            if variant in sweep.parents:
                parent = by_name[member_name(sweep.parents[variant], point)]
                member = _fork(name, variant, settings, parent, after)
            else:
                if variant in sweep.parents.values():
                    settings["checkpoint.pinned"] = tuple(sorted({*settings["checkpoint.pinned"], after}))
                member = Member(name, build(settings), variant)
        except InputError as error:
            raise InputError(f"Member {name}: {error}") from None
        member = replace(member, ascii_name=member_name(variant, point, _ascii_letters))
        members.append(member)
        by_name[name] = member
    _refuse_repeats(members)
    return members


def shard_of(members: Sequence[Member], index: int, shards: int) -> list[Member]:
    """Every Nth of the members that are not forks, with their forks, so that no shard waits for another."""
    roots = {member.name for member in [item for item in members if item.parent is None][index - 1 :: shards]}
    return [member for member in members if (member.parent or member).name in roots]


def _fork(name: str, variant: str | None, settings: dict[str, Any], parent: Member, after: int) -> Member:
    """Its schedule, if it has one, switches where it forks. Its config.json then gives the whole run."""
    if after >= min(settings["updates"], parent.config.updates + 1):
        last = min(settings["updates"], parent.config.updates)
        raise InputError(f"it forks after update {after}, and training ends at {last}. Lower --fork-after.")
    switch = settings["schedule.switch_after"]
    switches = any(settings[f"schedule.then_{what}"] is not None for what in ("objective", "echo"))
    if switches and switch is None:
        settings = settings | {"schedule.switch_after": after}
    elif switch is not None and switch < after and switch != parent.config.schedule.switch_after:
        raise InputError(f"it switches after update {switch}, before it forks. Remove schedule.switch_after.")
    config = build(settings)
    if replace(config, checkpoint=parent.config.checkpoint) == parent.config:
        raise InputError(f"it changes nothing of {parent.name}. Give it a setting of its own, or remove it.")
    return Member(name, config, variant, parent, after)


def _letters(text: str) -> str:
    """Letters and digits of any script, with the marks on them."""
    text = unicodedata.normalize("NFC", text.lower())
    kept = (char if char in ".+_" or unicodedata.category(char)[0] in "LMN" else " " for char in text)
    return re.sub(" +", "-", "".join(kept))


def _ascii_letters(text: str) -> str:
    plain = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    return re.sub(r"[^a-z0-9.+_]+", "-", plain.lower())


def member_name(
    variant: str | None, point: Mapping[str, Any], letters: Callable[[str], str] = _letters
) -> str:
    """`greedy_optim.lr=0.001_seed=0`. It needs no quoting, and stays the same when the grid grows."""

    def safe(text: str) -> str:
        """If anything is lost, even letter case, a hash keeps different texts distinct."""
        kept = letters(text)[-40:].strip("-.")
        return kept if kept == text else f"{kept}-{_digest(text)}".lstrip("-")

    parts = [] if variant is None else [safe(re.sub(r"[\s_]+", "-", variant.lower()))]
    parts += [f"{flag(name)[2:]}={safe(show(value).replace(' ', '+'))}" for name, value in point.items()]
    name = "_".join(parts)
    if len(name.encode()) > _LONGEST_NAME:
        start = name.encode()[: _LONGEST_NAME - len(parts[-1]) - 10].decode(errors="ignore")
        name = f"{start}-{_digest(name)}_{parts[-1]}"
    return name


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def _listed(name: str, values: Any, shared: Mapping[str, Any]) -> list[Any]:
    known = options(shared["env.name"])
    if name not in known:
        raise InputError(f"There is no setting {name[:100]!r} to vary. {correction(name, known, repr)}")
    if name == "seed":
        values = _seeds(values)
    elif isinstance(values, str) and not known[name].many:
        values = [word for word in re.split("[,;]", values) if word.strip()]
    values = values if isinstance(values, list) else [values]
    if not values:
        raise InputError(f"The sweep varies {name} over no values. Give at least one.")
    return [value.rstrip(", ") if isinstance(value, str) else value for value in values]


def _seeds(values: Any) -> list[Any]:
    """Numbers, and ranges such as `0-4`."""
    seeds: list[Any] = []
    for value in values if isinstance(values, list) else [values]:
        for word in re.findall(r"[^\s,;]+", value) if isinstance(value, str) else [value]:
            ends = re.fullmatch(r"(\d{1,18})(?:[-\N{EN DASH}]|\.\.)(\d{1,18})", str(word))
            if ends and int(ends[1]) > int(ends[2]):
                raise InputError(f"The seeds {word} run backwards. Write {ends[2]}-{ends[1]}.")
            more = range(int(ends[1]), int(ends[2]) + 1) if ends else [word]
            if len(seeds) + len(more) > MAX_MEMBERS:
                raise too_many(len(seeds) + len(more))
            seeds += more
    return seeds


def _converted(name: str, values: list[Any], shared: Mapping[str, Any], source: str | None) -> list[Any]:
    found = [layer(shared, {name: value}, source)[name] for value in values]
    for number, value in enumerate(found):
        if value in found[:number]:
            raise InputError(f"The sweep gives {name} the value {show(value)} twice. Keep one.")
    return found


def _refuse_repeats(members: Sequence[Member]) -> None:
    names: dict[str, Member] = {}
    settings: dict[tuple, Member] = {}
    for member in members:
        if (other := names.setdefault(member.name.casefold(), member)) is not member:
            raise InputError(
                f"The variants {other.variant!r} and {member.variant!r} would share a folder. Rename one."
            )
        key = (member.parent and member.parent.name, *comparable(member.config.flat()).items())
        if (other := settings.setdefault(key, member)) is not member:
            raise InputError(
                f"{other.name} and {member.name} have the same settings, but for any that they never read. "
                f"Change or remove one."
            )
