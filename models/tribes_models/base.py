"""A base model that has been found and checked, but not yet loaded."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from jax.sharding import Mesh
from tokenizers import Tokenizer

from tribes_models.decoder import LanguageModel
from tribes_models.errors import ModelError
from tribes_models.hub import locate, weight_files
from tribes_models.published import PUBLISHED_SHAPES
from tribes_models.shape import Shape, read_shape
from tribes_models.tokenizer import read_tokenizer, stand_in_tokenizer
from tribes_models.weights import locate_tensors, random_model, read_model

DTYPES = ("float32", "bfloat16")


@dataclass(frozen=True)
class Base:
    name: str
    revision: str | None
    shape: Shape
    folder: Path | None  # None for a published shape with random weights, which needs no files
    random_weights: bool

    def load(self, dtype: str, mesh: Mesh | None = None) -> LanguageModel:
        """With a mesh, the weights are split over its `model` axis."""
        if dtype not in DTYPES:
            raise ModelError(f"The dtype {dtype!r} is not supported; choose from {', '.join(DTYPES)}.")
        if self.folder is None or self.random_weights:
            return random_model(self.shape, dtype, mesh)
        return read_model(self.folder, self.shape, dtype, mesh)

    def tokenizer(self) -> Tokenizer:
        return stand_in_tokenizer() if self.folder is None else read_tokenizer(self.folder)

    def digest(self) -> str:
        """SHA-256 over the SHA-256 of each weight file, or over the shape that random weights follow from."""
        if self.folder is None or self.random_weights:
            return "random:" + hashlib.sha256(repr(self.shape).encode()).hexdigest()
        whole = hashlib.sha256()
        for path in weight_files(self.folder):
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return "sha256:" + whole.hexdigest()


def find_base(name: str, revision: str | None = None, *, random_weights: bool = False) -> Base:
    """`name` is `tiny`, a folder or a hub id."""
    if random_weights and name in PUBLISHED_SHAPES:
        return Base(name, revision, PUBLISHED_SHAPES[name], None, True)
    folder, pinned = locate(name, revision, weights=not random_weights)
    shape = read_shape(folder / "config.json")
    if not random_weights:
        locate_tensors(folder, shape)
    return Base(name if pinned else str(folder), pinned, shape, folder, random_weights)
