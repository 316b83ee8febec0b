"""The export job: from a run's checkpoint to a folder that can be published."""

from functools import partial
from pathlib import Path
from typing import Any

import jax

from tribes_jax.agents.banks import init_bank
from tribes_jax.agents.write import agent as writer
from tribes_jax.errors import InputError
from tribes_jax.jobs.build import build_agent
from tribes_jax.jobs.footprint import weight_bytes
from tribes_jax.jobs.hardware import GIB, local_device
from tribes_jax.jobs.presets import stored_config
from tribes_jax.jobs.worlds import offline_world
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.rl.settings import MeshSettings
from tribes_jax.runs.export import staged, write_export
from tribes_jax.runs.files import read_json
from tribes_jax.runs.folder import WARM_START, evaluation_path, is_run, open_run
from tribes_jax.runs.probes import PROBES, describe_chat_probes, describe_probes
from tribes_jax.runs.prompt_file import PROMPT, describe_chat, describe_prompt
from tribes_jax.runs.tensor_files import Origin
from tribes_jax.runs.weights import StoredBanks, is_foreign, read_banks
from tribes_models.base import Base, find_base
from tribes_models.decoder import LanguageModel
from tribes_models.errors import ModelError
from tribes_models.hub import locate
from tribes_models.shape import read_shape

EVALUATION = "evaluation.json"
_ROOM_FOR_WEIGHTS = 0.65  # of a device's memory, when only a few rows pass through the model


def export(
    source: str | Path,
    out: Path,
    form: str = "native",
    *,
    with_base: bool = False,
    probes: bool = True,
    base_folder: str | None = None,
    loaded: LanguageModel | None = None,
) -> dict[str, Any]:
    """Returns what export-verification.json says. `loaded` is the run's base, if the caller has it."""
    if is_foreign(source):
        raise InputError(
            f"{source} is a PEFT adapter that tribes-jax did not write. Give a run or an export."
        )
    stored = read_banks(source)
    assert stored.config is not None and stored.provenance is not None and stored.update is not None
    config = stored_config(stored.config, stored.source)
    world, trained_in = offline_world(config), stored.provenance["world"]["version"]
    if world.version != trained_in:
        raise InputError(
            f"{stored.source} was trained in version {trained_in} of its world, and this release has version "
            f"{world.version}, whose prompt may differ. Export it with the release that trained it."
        )
    with staged(out) as folder:
        base = original_base(stored.provenance["base"], base_folder, weights=probes or with_base)
        _check_fit(stored, base)
        if config.agent.kind == "write":
            chatter = writer.build_agent(base, world.opening, config.agent, config.lora)
            prompt, probe = (
                describe_chat(world, chatter, base),
                partial(describe_chat_probes, world.teams[0], chatter),
            )
        else:
            chooser = build_agent(config, base)
            prompt, probe = describe_prompt(world, chooser), partial(describe_probes, world, chooser)
        records = {PROMPT: prompt} | _history(source, stored.update)
        if probes:
            model, dtype = (loaded, config.model.dtype) if loaded else load_for_scoring(base)
            records[PROBES] = probe(model, stored.banks, dtype)
        origin = Origin(base.shape, world.teams, stored.update, stored.config, stored.provenance)
        return write_export(folder, stored.banks, origin, form, records, base if with_base else None)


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
        raise ModelError(
            f"{error}{'' if folder else ' If it has moved, give its folder as --base.'}"
        ) from None
    if base.digest() != facts["weight_digest"]:
        raise InputError(
            f"The weights of {name} are not those that the adapters were trained on. "
            f"Give a folder with the original {facts['id']} as --base."
        )
    return base


def _check_fit(stored: StoredBanks, base: Base) -> None:
    expected = jax.eval_shape(
        lambda: init_bank(jax.random.key(0), base.shape, stored.lora, "head" in stored.banks)
    )
    if jax.tree.map(lambda leaf: leaf.shape, expected) != jax.tree.map(lambda x: x.shape[1:], stored.banks):
        raise InputError(f"{stored.source} does not fit the shape of {base.name}. Give its base as --base.")


def load_for_scoring(base: Base) -> tuple[LanguageModel, str]:
    """In float32 if that fits, since only then can another loader be held to a tight tolerance."""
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


def _history(source: str | Path, update: int) -> dict[str, Any]:
    folder = open_run(source).folder if is_run(source) else Path(source)
    evaluation = evaluation_path(folder, update) if is_run(source) else folder / EVALUATION
    paths = {EVALUATION: evaluation, WARM_START: folder / WARM_START}
    return {name: read_json(path) for name, path in paths.items() if path.is_file()}
