"""The export job: from a run's checkpoint to a folder that can be published."""

from pathlib import Path
from typing import Any

import jax

from tribes_jax.agents.banks import bank_shapes
from tribes_jax.config.presets import stored_config
from tribes_jax.errors import InputError
from tribes_jax.files import read_json
from tribes_jax.methods import language_method
from tribes_jax.methods.base_model import check_definition, describe_base, load_for_scoring, original_base
from tribes_jax.runs.export import staged, write_export
from tribes_jax.runs.folder import WARM_START, evaluation_path, is_run, open_run
from tribes_jax.runs.learners import learners_config, write_learners
from tribes_jax.runs.probes import PROBES, PROMPT
from tribes_jax.runs.refit import StoredBanks
from tribes_jax.runs.tensor_files import Origin
from tribes_jax.runs.weights import is_foreign, read_banks
from tribes_jax.terminal import say
from tribes_models.base import Base
from tribes_models.decoder import LanguageModel
from tribes_models.progress import progress

EVALUATION = "evaluation.json"


@progress("Exporting")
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
        raise InputError(f"{source} is a PEFT adapter that tribes-jax did not write. Give a run or export.")
    if learners_config(source) is not None:
        if form != "native" or with_base or not is_run(source):
            raise InputError(
                f"{source} holds small learners, which have no adapters and no base. Export their run, "
                "with no --format and no --with-base."
            )
        run = open_run(source)
        with staged(out) as folder:
            return write_learners(folder, run, _history(source, run.update or 0))
    stored = read_banks(source)
    assert stored.config is not None and stored.provenance is not None and stored.update is not None
    config = stored_config(stored.config, stored.source)
    method = language_method(config)
    world, trained_in = method.world(config), stored.provenance["world"]["version"]
    if world.version != trained_in:
        raise InputError(
            f"{stored.source} was trained in version {trained_in} of its world, and this release has version "
            f"{world.version}, whose prompt may differ. Export it with the release that trained it."
        )
    with staged(out) as folder:
        base = original_base(stored.provenance["base"], base_folder, weights=probes or with_base)
        check_definition(stored.provenance["base"], base, config.agent.traits, stored.source)
        _check_fit(stored, base)
        prompt, probe = method.export_records(config, base)
        records = {PROMPT: prompt} | _history(source, stored.update)
        if probes:
            model, dtype = (loaded, config.model.dtype) if loaded else load_for_scoring(base)
            if not loaded:
                say(describe_base(base, dtype))
            records[PROBES] = probe(model, stored.banks, dtype)
        config.env.keep_files(folder)
        digests = {name: own for name, own in config.stored_env().items() if name.endswith("_sha256")}
        settings = stored.config | {"env": stored.config["env"] | digests}  # a run of version 1 has none
        origin = Origin(base.shape, world.teams, stored.update, settings, stored.provenance)
        return write_export(folder, stored.banks, origin, form, records, base if with_base else None)


def _check_fit(stored: StoredBanks, base: Base) -> None:
    expected = bank_shapes(base.shape, stored.lora, "head" in stored.banks)
    if jax.tree.map(lambda leaf: leaf.shape, expected) != jax.tree.map(lambda x: x.shape[1:], stored.banks):
        raise InputError(f"{stored.source} does not fit the shape of {base.name}. Give its base as --base.")


def _history(source: str | Path, update: int) -> dict[str, Any]:
    folder = open_run(source).folder if is_run(source) else Path(source)
    evaluation = evaluation_path(folder, update) if is_run(source) else folder / EVALUATION
    paths = {EVALUATION: evaluation, WARM_START: folder / WARM_START}
    found = {name: read_json(path) for name, path in paths.items() if path.is_file()}
    found.get(EVALUATION, {}).pop("replies", None)  # they hold the user's test prompts
    return found
