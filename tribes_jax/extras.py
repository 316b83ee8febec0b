"""How to add an optional extra. The project is not on PyPI, so the command names where it came from."""

import importlib.metadata
import importlib.util
import json
import shlex
from urllib.parse import urlparse
from urllib.request import url2pathname

from tribes_jax.errors import InputError

DISTRIBUTION = "tribes-jax"


def install_command(extra: str) -> str:
    """For the path, wheel or git URL that pip recorded, or else for a clone."""
    try:
        origin = json.loads(importlib.metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "")
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return f'pip install ".[{extra}]" (in a clone of {DISTRIBUTION})'
    url, vcs = origin["url"], origin.get("vcs_info")
    if vcs or not url.startswith("file:"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
        return f"pip install {shlex.quote(f'{DISTRIBUTION}[{extra}] @ {url}')}"
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return f"pip install {editable}{shlex.quote(f'{url2pathname(urlparse(url).path)}[{extra}]')}"


def require(extra: str, *modules: str, purpose: str) -> None:
    """`purpose` begins the sentence, as in "An endpoint opponent"."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise InputError(f"{purpose} needs {', '.join(missing)}. Install with: {install_command(extra)}")
