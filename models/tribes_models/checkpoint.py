"""A base's safetensors files: which tensor is where, and whether they are what the config implies."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from safetensors import SafetensorError, safe_open

from tribes_models.errors import ModelError
from tribes_models.hub import INDEX, weight_files
from tribes_models.shape import Shape
from tribes_models.slots import Slot

PREFIXES = ("model.language_model.", "language_model.", "model.")
SKIPPED = ("model.visual.", "visual.", "mtp.")  # Qwen3.5's vision tower and multi-token head
FLOATS = ("BF16", "F16", "F32", "F64")
EMBEDDING, OUTPUT_HEAD = "embed_tokens.weight", "lm_head.weight"


class Stored(NamedTuple):
    path: Path
    key: str

    def read(self) -> np.ndarray:
        with opened(self.path) as file:  # for one tensor only, so that the file's pages do not pile up
            return file.get_tensor(self.key)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read {path} ({error}). Fetch or copy it again.") from error


def below_prefix(key: str) -> str:
    return next((key.removeprefix(prefix) for prefix in PREFIXES if key.startswith(prefix)), key)


def locate_tensors(folder: Path, shape: Shape, slots: Mapping[str, Slot]) -> dict[str, Stored]:
    """The file and key of each of `slots`, from the headers alone."""
    if shape.tied_head:  # some tied checkpoints store the table twice
        slots = {**slots, OUTPUT_HEAD: slots[EMBEDDING]}
    located: dict[str, Stored] = {}
    for path, key, dtype, size in _headers(folder):
        name = below_prefix(key)
        if key.startswith(SKIPPED) or key.endswith(".rotary_emb.inv_freq"):  # the latter follows from theta
            continue
        if dtype not in FLOATS:
            raise ModelError(
                f"The tensor {key} in {path} is {dtype}. Quantised weights are not supported; "
                "use the bf16 release."
            )
        if name not in slots:
            raise ModelError(f"{path} holds the tensor {key}, which has no place in this architecture.")
        if name in located:
            raise ModelError(
                f"The tensor {key} in {path} repeats {located[name].key} in {located[name].path}."
            )
        if size != slots[name].published_shape:
            raise ModelError(
                f"The tensor {key} in {path} has shape {size}, "
                f"but config.json implies {slots[name].published_shape}."
            )
        located[name] = Stored(path, key)
    if missing := sorted(slots.keys() - located.keys() - ({OUTPUT_HEAD} if shape.tied_head else set())):
        raise ModelError(f"{folder} lacks the tensor {missing[0]} ({len(missing)} missing in all).")
    return located


def check_tied_copy(located: Mapping[str, Stored]) -> None:
    if OUTPUT_HEAD in located and not np.array_equal(located[OUTPUT_HEAD].read(), located[EMBEDDING].read()):
        raise ModelError(
            f"{OUTPUT_HEAD} in {located[OUTPUT_HEAD].path} differs from {EMBEDDING}, but config.json ties "
            "them. Set tie_word_embeddings to false there."
        )


def _headers(folder: Path) -> Iterator[tuple[Path, str, str, tuple[int, ...]]]:
    paths = weight_files(folder)
    if not (folder / INDEX).is_file() and not paths[0].is_file():
        raise ModelError(
            f"{folder} has neither {paths[0].name} nor {INDEX}. Only safetensors are read, never pickles "
            "such as pytorch_model.bin; transformers' save_pretrained converts them."
        )
    for path in paths:
        if not path.is_file():
            raise ModelError(f"{path} is listed in {INDEX}, but is not there. Fetch or copy it again.")
        with opened(path) as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                part = file.get_slice(key)
                yield path, key, part.get_dtype(), tuple(part.get_shape())
