"""The settings that a warm start inherits."""

from typing import Any

from tribes_jax.config.files import flatten
from tribes_jax.runs import weights
from tribes_jax.runs.folder import is_run, open_run


def inherited_settings(source: str, *, whole: bool) -> dict[str, Any]:
    """The settings of `source` that suit a new run from its weights. A third-party adapter has none.

    Unless `whole`, only Adam's learning rate and the `model`, `lora` and `agent` sections.
    """
    if weights.is_foreign(source):
        return {}
    config = open_run(source).config() if is_run(source) else weights.read_banks(source).config or {}
    weights.refuse_small(config, source)
    # Before anything is dropped: which values are defaults depends on the schedule's objective too.
    values = flatten(config, source, stored=True)
    # The schedule counts from the source's start, and its imitation would undo what the weights have learned.
    sections = config.keys() - {"seed", "mesh", "schedule"} if whole else ("model", "lora", "agent")
    found = {
        name: own for name, own in values.items() if name.split(".")[0] in sections or name == "optim.lr"
    }
    if not whole and values.get("optim.algorithm") == "muon":
        found.pop("optim.lr", None)  # it is too high for Adam, which the new config may use
    found.pop("model.dtype", None)  # it was chosen for the source's devices
    if found.get("loss.objective") != "imitation":
        found["loss.teacher"] = None
    if found.get("optim.decay_updates"):
        found |= {"optim.decay_updates": None, "optim.decay_start": None}
    return found
