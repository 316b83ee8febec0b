"""Finding a user's own code by a name such as `package.module:function`."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tribes_jax.errors import InputError

_NAME = r"[^\W\d]\w*"


def is_import_path(text: Any) -> bool:
    return isinstance(text, str) and (":" in text or text.strip().endswith(".py"))


def import_path(text: str, label: str) -> str:
    """`text` as `package.module:name`. A relative file name serves as the module."""
    module, _, name = (part.strip() for part in text.partition(":"))
    module = re.sub(r"[/\\]", ".", module.removeprefix("./").removesuffix(".py"))
    if not re.fullmatch(rf"{_NAME}(\.{_NAME})*:{_NAME}", f"{module}:{name}"):
        raise InputError(
            f"{label} is {text[:200]!r}; give package.module:name, of a module that is installed or lies "
            "under the working folder."
        )
    return f"{module}:{name}"


def import_callable(text: str, label: str) -> Callable[..., Any]:
    """The working folder is searched last, so that its files never hide an installed package."""
    module, _, name = import_path(text, label).partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        if module not in sys.modules:
            importlib.invalidate_caches()  # a notebook may have written the file a moment ago
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise InputError(f"{label} {text} cannot be imported: {error}. Install that.") from None
        raise InputError(
            f"{label} is {text}, but there is no module {module}. Work in the folder that holds it, "
            "install it, or add its folder to PYTHONPATH."
        ) from None
    if module == "__main__" and not hasattr(found, name):
        raise InputError(
            f"{label} is {text}, which was defined in a script or notebook. Open the run from there, or move "
            f"{name} to a module and name that in the run's config.json."
        )
    if not callable(getattr(found, name, None)):
        own = [key for key, value in vars(found).items() if getattr(value, "__module__", None) == module]
        raise InputError(
            f"{label} is {text}, but {module} has no class or function {name}. "
            f"It defines: {', '.join(own) or 'none'}."
        )
    return getattr(found, name)
