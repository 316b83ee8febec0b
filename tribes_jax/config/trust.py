"""Stored settings that run code or use an API key, and whether the user has consented to them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tribes_jax import trust
from tribes_jax.config.schema import flag
from tribes_jax.imports import is_import_path, is_trusted_code, source_file, trust_code, untrusted_code
from tribes_jax.runs.folder import CONFIG, PROVENANCE, split_name
from tribes_jax.trust import Untrusted, is_untrusted

CODE = ("env.name", "loss.objective", "loss.advantage", "loss.custom")
_LISTS_OF_CODE = ("env.rewards", "env.tools")  # of the world `dataset`
_ENDPOINT, _KEY, _WANDB = "env.endpoint_url", "env.endpoint_key_variable", "log.wandb"
# A folder with any of these was written by a trainer, and may have been downloaded.
_STORED_BESIDE = (PROVENANCE, "upload-manifest.json", "adapters.safetensors", "adapter_config.json")


def is_stored(path: Path) -> bool:
    """Whether a settings file came with a run or an export, as opposed to being the user's own."""
    siblings = map(path.with_name, _STORED_BESIDE)
    return path.name.lower() == CONFIG or any(map(os.path.lexists, siblings))


def code_names(values: Mapping[str, Any]) -> list[str]:
    """Every package.module:name among the settings."""
    return [text for texts in _code(values).values() for text in texts]


def _code(values: Mapping[str, Any]) -> dict[str, list[str]]:
    # A user's world may have arguments with those names, which are not code.
    names = CODE if is_import_path(values.get("env.name")) else (*CODE, *_LISTS_OF_CODE)
    listed: dict[str, Any] = {
        name: own if isinstance(own := values.get(name), list | tuple) else [own] for name in names
    }
    return {name: found for name, texts in listed.items() if (found := list(filter(is_import_path, texts)))}


def distrusted(values: Mapping[str, Any], source: str, *, resumed: bool = False) -> dict[str, Any]:
    """Stored settings, with those marked that the user has not given.

    Calls to an endpoint cost money, so even in the user's own run only a resume makes them unasked.
    """
    found, folder = dict(values), _folder(source)
    for name, texts in _code(values).items():
        if not all(map(is_trusted_code, texts)):
            own = found[name]
            found[name] = Untrusted(own) if isinstance(own, str) else list(map(Untrusted, own))
    for name in (_ENDPOINT, _KEY):
        own = (resumed or name == _KEY) and trust.is_remembered(folder, name, str(found.get(name)))
        if found.get(name) is not None and not own:
            found[name] = Untrusted(found[name])
    if _WANDB in found and not trust.is_remembered(folder, _WANDB, str(found[_WANDB])):
        found[_WANDB] = False
    return found


def without_untrusted(tree: Mapping[str, Any]) -> dict[str, Any]:
    """For a file of settings that another process will take as the user's own."""
    kept = {name: value for name, value in tree.items() if not is_untrusted(value)}
    return {name: without_untrusted(own) if isinstance(own, Mapping) else own for name, own in kept.items()}


def trust_stored(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Take these settings of the folder `source` as the user's own. Returns those that needed it."""
    for name, texts in _code(values).items():
        for text in texts:
            if text.startswith("__main__:") or not source_file(text):
                raise untrusted_code(text, flag(name))  # there is no file that the user could have read
    return _remember(values, source)


def trust_own(values: Mapping[str, Any], folder: Path) -> None:
    """For a run that the user trains: all but what stayed unused and untrusted."""
    _remember({name: own for name, own in values.items() if not is_untrusted(own)}, str(folder))


def _remember(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    code = {name: values[name] for name in _code(values)}
    for text in code_names(values):
        trust_code(text)
    services = {name: values[name] for name in (_ENDPOINT, _KEY, _WANDB) if values.get(name)}
    for name, value in services.items():
        trust.remember(_folder(source), name, str(value))
    return code | services


def _folder(source: str) -> str:
    path = split_name(source)[0]
    return os.path.realpath(path.parent if path.name.lower() == CONFIG else path)
