"""Finding a base's files: in the package, in a folder, or on the Hugging Face Hub."""

import os
from pathlib import Path, PureWindowsPath

from tribes_models.errors import ModelError
from tribes_models.shape import read_json, read_shape

EMBEDDED_NAME = "tiny"
EMBEDDED_REVISION = "v1"  # the default
EMBEDDED_REVISIONS = ("v1", "v2")
EMBEDDED_FOLDER = Path(__file__).parent / "embedded" / f"{EMBEDDED_NAME}-{EMBEDDED_REVISION}"
INDEX = "model.safetensors.index.json"
CHAT_FILES = ("chat_template.jinja", "generation_config.json", "special_tokens_map.json")


def locate(base: str, revision: str | None = None, *, weights: bool = True) -> tuple[Path, str | None]:
    """The folder that holds `base`, downloaded if need be, and the exact revision that it is."""
    if base == EMBEDDED_NAME:
        revision = EMBEDDED_REVISION if revision is None else revision
        if revision not in EMBEDDED_REVISIONS:
            known = " and ".join(map(repr, EMBEDDED_REVISIONS))
            raise ModelError(f"The embedded base has no revision {revision!r}, only {known}.")
        return EMBEDDED_FOLDER.with_name(f"{EMBEDDED_NAME}-{revision}"), revision
    folder = Path(os.path.expanduser(base))  # noqa: PTH111 (Path's raises for an unknown user)
    if base and os.path.isdir(folder):  # noqa: PTH112 (Path's raises for a name that is too long)
        if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
            raise ModelError(f"{folder} holds an adapter, not a base. Name the base that it was trained on.")
        if not (folder / "config.json").is_file():
            raise ModelError(f"{folder} holds no config.json, so it is not a model's folder.")
        return folder.resolve(), None
    if not base or base.startswith((".", "/", "~")) or os.path.lexists(folder):
        raise ModelError(f"The base {base!r} is not a folder. Give `{EMBEDDED_NAME}`, a folder or a hub id.")

    # The config comes first, so that an unsupported base is refused before gigabytes are fetched.
    folder = _download(base, revision, ["config.json", INDEX, "tokenizer*.json", "LICENSE*", *CHAT_FILES])
    read_shape(folder / "config.json")
    if weights:
        _download(base, folder.name, [path.relative_to(folder).as_posix() for path in weight_files(folder)])
    return folder, folder.name


def weight_files(folder: Path) -> list[Path]:
    """Shards are found through the index, since their names follow no one pattern."""
    if not (folder / INDEX).is_file():
        return [folder / "model.safetensors"]
    names = read_json(folder / INDEX).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ModelError(f"{folder / INDEX} has no weight_map from tensors to file names.")
    for name in set(names.values()):
        # By name alone, for the hub's cache is all links. Windows' rules know both kinds of slash.
        if (path := PureWindowsPath(name)).anchor or ".." in path.parts:
            raise ModelError(f"{folder / INDEX} names {name!r}, which is outside the model's folder.")
    return [folder / name for name in sorted(set(names.values()))]


def _download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot fetch the base {hub_id}{f' at revision {revision}' if revision else ''} ({reason}) "
            "Check its name, the network and your token (`hf auth login`), or give a folder that holds it."
        ) from error
