"""The errors that the command line turns into one message, with no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause and the cure. The exit status is 2."""


class RunError(RuntimeError):
    """A job had good input and still had to stop, as at a full disk or a cap on spending. The status is 1."""


def suggest(wrong: str, names: Iterable[str]) -> str:
    """The sentence that follows "There is no ..."."""
    spelled = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(wrong.lower()[:100], list(spelled), n=1)
    return (
        f"Did you mean {spelled[nearest[0]]}?" if nearest else f"Choose from {', '.join(spelled.values())}."
    )
