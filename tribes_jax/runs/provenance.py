"""provenance.json: what a run was made from, and with what."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tribes_jax._version import __version__
from tribes_jax.files import now
from tribes_jax.runs.folder import RUN_VERSION

if TYPE_CHECKING:
    from tribes_models.base import Base


def new_provenance(
    base: dict[str, Any] | None, world: dict[str, Any], devices: dict[str, Any]
) -> dict[str, Any]:
    """`base` has id, revision, weight_digest and random_weights. `world` has name and version."""
    return {
        "format_version": RUN_VERSION,
        "created": now(),
        "base": base,
        "world": world,
        "devices": devices,
        **software(),
        "forked_from": None,
        "resumes": [],
    }


def with_resume(
    provenance: dict[str, Any], update: int, changed: dict[str, list[Any]], devices: dict[str, Any]
) -> dict[str, Any]:
    """`provenance` with a note of one more resume. Of the packages it keeps those that are new."""
    current = software()
    first = provenance.get("packages", {})
    current["packages"] = {name: new for name, new in current["packages"].items() if first.get(name) != new}
    entry = {"time": now(), "update": update, "changed": changed, "devices": devices, **current}
    return provenance | {"resumes": [*provenance.get("resumes", []), entry]}


def software() -> dict[str, Any]:
    packages = {"tribes-jax": __version__}  # a bare clone has no metadata
    for distribution in metadata.distributions():
        headers = distribution.metadata  # parsed anew on each use
        if "Name" in headers and "Version" in headers:
            packages[headers["Name"].lower()] = headers["Version"]
    return {"python": platform.python_version(), "git": _git(), "packages": dict(sorted(packages.items()))}


def _git() -> dict[str, Any] | None:
    """The commit of the clone that this code is in, or None for an installed wheel."""
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        return None

    def ask(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(root), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()

    try:
        return {"commit": ask("rev-parse", "HEAD"), "dirty": bool(ask("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None


def later_starts(provenance: dict[str, Any]) -> list[dict[str, Any]]:
    """The `update` and `changed` of each fork and resume behind a run, its ancestors' too. Oldest first."""
    fork = provenance["forked_from"]
    starts = [*(fork.get("earlier", []) if fork else []), *filter(None, [fork]), *provenance["resumes"]]
    return [{"update": start["update"], "changed": start["changed"]} for start in starts]


def base_facts(base: "Base", digest: str) -> dict[str, Any]:
    return {
        "id": base.name,
        "revision": base.revision,
        "weight_digest": digest,
        "random_weights": base.random_weights,
    }
