"""Finding a run's base, and checking it against the one that stored adapters were trained on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from tribes_jax.agents.settings import AgentKind
from tribes_jax.config.schema import Config
from tribes_jax.errors import InputError
from tribes_jax.hardware import GIB, local_device
from tribes_jax.methods.workload import weight_bytes
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import MeshSettings
from tribes_jax.runs.peft import check_foreign
from tribes_jax.runs.provenance import changed_parts
from tribes_jax.runs.refit import StoredBanks
from tribes_jax.runs.tensor_files import agent_kind
from tribes_jax.terminal import RANDOM_MARK, say
from tribes_models.base import Base, find_base
from tribes_models.decoder import LanguageModel
from tribes_models.errors import ModelError
from tribes_models.hf_config import read_shape
from tribes_models.hub import locate
from tribes_models.kernels.choice import target_device
from tribes_models.shape import Shape

_ROOM_FOR_WEIGHTS = 0.65  # share of a device's memory, when only a few sequences are scored
WIDE_BASE = 256  # from this hidden size on, the base's matrix products dominate the cost
DEEPEST_UNROLLED, DEEPEST_UNROLLED_WRITER = 32, 64
# Of an episode: tokens x layers x hidden size. XLA allocates the buffers of all unrolled layers' loops at
# once: about 7 bytes for each of these, even with remat.
MOST_UNROLLED_ACTIVATIONS = 2**30


def pin_base(config: Config) -> tuple[Config, Base]:
    """Find the base, and fix its revision and the dtype. Loads no weights."""
    model = config.model
    base = find_base(model.base, model.revision, random_weights=model.random_weights)
    dtype = model.dtype_on(target_device().platform)
    return replace(config, model=replace(model, base=base.name, revision=base.revision, dtype=dtype)), base


def describe_base(base: Base, dtype: str) -> str:
    """The line that a job prints before it loads a model."""
    revision = f" at {base.revision[:12]}" if base.revision else ""
    mark = f"  {RANDOM_MARK} Scores say nothing about the real model." if base.random_weights else ""
    return f"Base: {base.name}{revision}, {dtype}{mark}"


def load_model(config: Config, base: Base, mesh: Mesh, *, announce: bool = False) -> LanguageModel:
    if announce:
        say(describe_base(base, config.model.dtype))
    return base.load(config.model.dtype, mesh, unroll=unrolls(config, base.shape))


def unrolls(config: Config, shape: Shape, platform: str | None = None) -> bool:
    """Whether to unroll the layers. MoE gains little.

    A scan copies each layer's weights out of their stack. On a GPU that doubles a decoding step. On a CPU
    the copy only fills the cache, so a text policy's many programs are not worth compiling for longer.
    """
    if config.model.unroll is not None:
        return config.model.unroll
    on_cpu, generates = (platform or target_device().platform) == "cpu", config.agent.traits.generates
    if on_cpu and (generates or config.optim.remat):
        return False  # with remat, XLA would recompute all unrolled layers at once, which saves no memory
    activations = config.agent.max_episode_tokens * len(shape.layer_types) * shape.hidden
    if generates and activations > MOST_UNROLLED_ACTIVATIONS:
        return False
    deepest = DEEPEST_UNROLLED_WRITER if generates else DEEPEST_UNROLLED
    return shape.hidden >= WIDE_BASE and len(shape.layer_types) <= deepest and not shape.experts


def original_base(facts: dict[str, Any], folder: str | None = None, *, weights: bool = True) -> Base:
    """The base that provenance.json describes, or its copy in `folder`. Other weights are refused."""
    name, revision = (facts["id"], facts["revision"]) if folder is None else (folder, None)
    try:
        if facts["random_weights"]:
            return find_base(name, revision, random_weights=True)
        if not weights:
            files, pinned = locate(name, revision, weights=False)
            return Base(name, pinned, read_shape(files / "config.json"), files, False)
        base = find_base(name, revision)
    except ModelError as error:
        hint = "" if folder else " If it has moved, give its folder as --base."
        raise ModelError(f"{error}{hint}") from None
    if base.digest() != facts["weight_digest"]:
        raise InputError(
            f"The weights of {name} are not those that the adapters were trained on. "
            f"Give a folder with the original {facts['id']} as --base."
        )
    return base


def load_for_scoring(base: Base) -> tuple[LanguageModel, str]:
    """In float32 if that fits, which allows a tight tolerance in comparisons with PyTorch."""
    device, devices = local_device(), jax.local_devices()
    counts = [1] if device.platform == "cpu" else sorted({1, len(devices)})
    for dtype in ("float32", "bfloat16"):
        for mesh in (make_mesh(MeshSettings(model=count), devices[:count]) for count in counts):
            needed = weight_bytes(base.shape, dtype, mesh)
            if device.memory is None or needed <= _ROOM_FOR_WEIGHTS * device.memory:
                return base.load(dtype, mesh), dtype
    raise InputError(
        f"The base's {needed / GIB:.0f} GiB are too much for a device here, so no row can be scored. "
        "Export where it was trained, or add --no-probes."
    )


def check_definition(facts: dict[str, Any], base: Base, kind: AgentKind, source: str) -> None:
    if parts := changed_parts(facts, base, kind):
        raise InputError(
            f"{source} was trained with another {parts} than {base.name} has now. Restore the base as it "
            "was, or keep only the adapters with `tribes train --warm-start`."
        )


def check_origin(stored: StoredBanks, base: Base, digest: Callable[[], str], world: Any) -> list[str]:
    """Reject adapters that were trained on other base weights. Returns warnings about playing `world`."""
    if not stored.provenance:
        return [*stored.notes, *check_foreign(stored.source, base, writes="head" not in stored.banks)]
    trained_on, learned_in = stored.provenance["base"], stored.provenance["world"]
    if trained_on["weight_digest"] != digest():
        raise InputError(
            f"{stored.source} was trained on other weights than those of {base.name}. "
            f"Give its own base ({trained_on['id']}) as --model.base."
        )
    check_definition(trained_on, base, agent_kind(stored.config or {}), stored.source)
    elsewhere = (learned_in["name"], learned_in["version"]) != (world.name, world.version)
    note = (
        f"{stored.source} learned in version {learned_in['version']} of {learned_in['name']}, "
        f"not in version {world.version} of {world.name}."
    )
    return [*stored.notes, *[note] * elsewhere]
