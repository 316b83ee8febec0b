"""Finding a user's own code by a name such as `package.module:function`."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tribes_jax import trust
from tribes_jax.errors import InputError

_MAIN = "__main__:"
_IN_MEMORY = "in_memory_"  # begins the module's name for an object that has no name of its own
_unnamed: dict[str, Callable[..., Any]] = {}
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
    return type(text)(f"{module}:{name}")  # which keeps `Untrusted`


def name_of(value: Callable[..., Any]) -> str:
    """The name that `import_callable` takes. For a lambda, a closure, a partial or an instance it holds only
    in this process, and is the same for the same code and values, so that runs stay comparable."""
    own = getattr(value, "__qualname__", "")
    if own.isidentifier() and getattr(sys.modules.get(value.__module__), own, None) is value:
        return f"{value.__module__}:{own}"
    inner = getattr(value, "func", value)
    label = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))
    digest = hashlib.sha256(_fingerprint(value).encode(errors="replace")).hexdigest()[:12]
    name = f"{_IN_MEMORY}{digest}:{label if label.isidentifier() else 'function'}"
    _unnamed[name] = value
    return name


def _fingerprint(value: Any) -> str:
    if isinstance(value, functools.partial):
        return f"{_fingerprint(value.func)} {value.args!r} {value.keywords!r}"
    if not inspect.isfunction(value):
        owner = getattr(value, "__self__", value)
        state = vars(owner) if hasattr(owner, "__dict__") else id(owner)
        return f"{type(owner)!r} {getattr(value, '__name__', '')} {state!r}"
    code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
    return repr(
        (code.co_code, code.co_consts, code.co_names, cells, value.__defaults__, value.__kwdefaults__)
    )


def trust_code(text: str) -> None:
    if source_file(text) or text.startswith(_MAIN):  # a notebook has no file
        trust.remember(*_code(text))


def is_trusted_code(text: str) -> bool:
    """Whether the user has named this before, when it led to the same file."""
    return text in _unnamed or trust.is_remembered(*_code(text))


def untrusted_code(text: str, label: str) -> InputError:
    if text.startswith((_MAIN, _IN_MEMORY)):
        return InputError(
            f"A stored config names {text}, which was defined in a script or notebook. Open the run from "
            f"there, and give {label} again."
        )
    if not (file := source_file(text)):
        return _no_module(text, label)
    return InputError(
        f"A stored config names the Python code {text}, in {file}. If you trust that, run `tribes trust` on "
        f"the run or export once, or give {label} {text} to a command that takes it."
    )


def import_callable(text: str, label: str) -> Callable[..., Any]:
    """The working folder is searched last, so that its files never hide an installed package."""
    text = import_path(text, label)
    if isinstance(text, trust.Untrusted):
        raise untrusted_code(text, label)
    if text in _unnamed:
        return _unnamed[text]
    module, _, name = text.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        if module not in sys.modules:
            importlib.invalidate_caches()  # a notebook may have written the file a moment ago
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise InputError(f"{label} {text} cannot be imported: {error}. Install that.") from None
        raise _no_module(text, label) from None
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
    trust_code(text)
    return getattr(found, name)


def source_file(text: str) -> str:
    """The file that `import_callable` reads for `text`, or "". Nothing is imported, not even a package."""
    module = import_path(text, "A stored name").partition(":")[0]
    if module in sys.modules:
        file = getattr(sys.modules[module], "__file__", None)
    else:
        first, *rest = module.split(".")
        importlib.invalidate_caches()
        spec = PathFinder.find_spec(first, [*sys.path, str(Path.cwd())])
        if spec is None and first not in sys.modules:
            spec = importlib.util.find_spec(first)  # an editable install may have a finder of its own
        folders = list(spec.submodule_search_locations or ()) if spec else []
        for part in rest:
            spec = PathFinder.find_spec(part, folders)
            folders = list(spec.submodule_search_locations or ()) if spec else []
        file = spec and spec.origin
    return os.path.realpath(file) if file else ""


def _code(text: str) -> tuple[str, str]:
    return str(import_path(text, "A stored name")), source_file(text)


def _no_module(text: str, label: str) -> InputError:
    return InputError(
        f"{label} is {text}, but there is no module {text.partition(':')[0]}. Work in the folder that holds "
        "it, install it, or add its folder to PYTHONPATH."
    )
