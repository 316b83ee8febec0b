"""The memory and the FLOPs of an update on one device, from shapes alone: nothing is compiled.

Weights, optimizer, caches and the rollout are counted exactly. Activations are up to the compiler,
so the numbers of copies below were fitted to XLA's memory analysis.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from tribes_jax.agents.banks import bank_shapes
from tribes_jax.agents.settings import LoraSettings
from tribes_jax.analysis.timing import layer_parameters
from tribes_jax.config.schema import Config
from tribes_jax.hardware import GIB
from tribes_jax.rl.mesh import DATA_AXIS
from tribes_models.decoder import LanguageModel
from tribes_models.kernels import plain_kernels
from tribes_models.kernels.delta_rule import CHUNK, LONGEST_SINGLE_CHUNK
from tribes_models.shape import ATTENTION, DELTANET, Shape
from tribes_models.weights import MODEL_AXIS, abstract_model

CACHE_COPIES = 4  # of the prefix's KV cache in training: itself, its gradient, their sum, and the VJP
ACTING_COPIES, LEARNING_COPIES = 1.5, 4.0  # of a layer's float32 intermediates
# For the backward pass, a scan saves only the projections' outputs. Unrolled layers save more.
_UNROLLED_COPIES = {"cpu": {ATTENTION: 2.5, DELTANET: 6.5}, "gpu": {ATTENTION: 1.4, DELTANET: 1.4}}
_RUNTIME = {"cpu": 1.0 * GIB, "gpu": 0.5 * GIB}  # Python, JAX and the compiler; or the kernels' work space
_COMPILING_UNROLLED = 1.0 * GIB  # more, on the host

# How often each output of a layer's projections is written or read, in XLA's programs for an H100.
FORWARD_COPIES, BACKWARD_COPIES = 7, 15
UNFUSED = 2.5  # the DeltaNet in plain XLA, and the scan over layers, multiply those by about this


class Work(NamedTuple):
    """On one device."""

    flops: float
    traffic: float  # bytes


Seconds = Callable[[dict[str, Work]], float]


class Footprint(NamedTuple):
    """Bytes at the peak of an update. Simulated CPU devices share the host, so theirs are summed."""

    weights: int
    optimizer: int  # with the banks and their gradients
    rollout: int
    caches: int
    activations: int
    runtime: int

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def counted(self) -> int:
        """The part that follows from shapes, whatever the compiler does."""
        return self.weights + self.optimizer + self.rollout + self.caches


@dataclass(frozen=True)
class Workload(ABC):
    """The cost model of one configuration on one platform. Each agent kind has a subclass."""

    parts: ClassVar[dict[str, str]] = {
        "weights": "the frozen base",
        "optimizer": "banks, Adam's moments and gradients",
        "rollout": "worlds and stored decisions",
        "caches": "the shared prefix",
        "activations": "one microbatch",
        "runtime": "JAX itself",
    }
    config: Config
    shape: Shape
    platform: str

    @abstractmethod
    def footprint(self, local_devices: int = 1) -> Footprint: ...

    @abstractmethod
    def savings(self, fewest: float) -> Iterator[dict[str, Any]]:
        """Cumulative changes that save memory and leave the gradient alone, down to `fewest` sequences."""

    @abstractmethod
    def smaller_rollout(self) -> dict[str, Any]:
        """The change that halves an update's rollout. Empty if it cannot be halved."""

    @abstractmethod
    def sizes(self) -> str:
        """Its microbatch sizes, in words."""

    @abstractmethod
    def update(self, seconds: Seconds) -> tuple[str, dict[str, Work], str]:
        """A typical update in words, its work by stage, and a remark on other updates."""

    def stage_totals(self) -> dict[str, float]:
        """Bytes by stage, if the stages reuse the same memory."""
        return {}

    def growing_bytes(self, footprint: Footprint) -> int:
        """What shrinks with the rollout."""
        return footprint.rollout

    def passes(self, count: float, tokens: float, learning: bool) -> Work:
        """`count` passes of `tokens` tokens each: forward, and if `learning` also backward."""
        forward, backward = 1 + (learning and self.config.optim.remat), int(learning)
        copies: float = forward * FORWARD_COPIES + backward * BACKWARD_COPIES
        copies *= 1 if self.shape.unrolled else UNFUSED
        flops = 2 * layer_parameters(self.shape) * tokens * (forward + backward) / self.config.mesh.model
        # The scan over layers copies their weights out of a stack before it reads them.
        weights = self.read_bytes(math.ceil(tokens)) + 2 * self.layer_bytes * (self.shape.repeats > 1)
        traffic = (forward + backward) * weights + copies * tokens * self.projected_bytes
        return Work(count * flops, count * traffic)

    @property
    def mesh(self) -> Any:
        return AbstractMesh((self.config.mesh.data or 1, self.config.mesh.model), (DATA_AXIS, MODEL_AXIS))

    @property
    def model(self) -> LanguageModel:
        return _abstract(self.shape, self.config.model.dtype, self.mesh, self.platform)

    @property
    def weight_bytes(self) -> int:
        """A CPU keeps a float32 copy of an unrolled model's bfloat16 weights, but for the layers'.

        A scan converts a layer at a time: see `CPU_BFLOAT16_OPTIONS`.
        """
        whole, converts = tree_bytes(self.model), self._value_bytes != self.model.dtype.itemsize
        return whole + 2 * (whole - self.layer_bytes) if converts and self.shape.repeats == 1 else whole

    @property
    def layer_bytes(self) -> int:
        """One device's share of the layers' weights, without the experts."""
        return tree_bytes(self.model.layers)

    @property
    def sliced_bytes(self) -> float:
        """Each step of the scan over the layers takes a copy of its own weights out of their stack."""
        return self.layer_bytes / self.shape.repeats if self.shape.repeats > 1 else 0

    @property
    def kept_bytes(self) -> float:
        """The activations that all layers save for the backward pass, per token."""
        return sum(map(self._kept_values, self.shape.layer_types)) * self._value_bytes

    @property
    def projected_bytes(self) -> float:
        """The outputs of all layers' projections, per token and device."""
        return sum(map(self._projected, self.shape.layer_types)) * self._value_bytes / self.config.mesh.model

    def peak(self, stages: Sequence[Sequence[float]], local_devices: int) -> Footprint:
        """The largest of `stages`. Each lists the fields of `Footprint`, without the runtime."""
        on_cpu = self.platform == "cpu"
        parts = [round(part * (local_devices if on_cpu else 1)) for part in max(stages, key=sum)]
        runtime = _RUNTIME["cpu"] + _COMPILING_UNROLLED * self.shape.unrolled if on_cpu else _RUNTIME["gpu"]
        return Footprint._make([*parts, round(runtime)])

    def read_bytes(self, tokens: int) -> float:
        """The weights that one device reads to pass `tokens` through the model."""
        busy = min(1, tokens * self.shape.active_experts / (self.shape.experts or 1))
        return self.layer_bytes + busy * tree_bytes(self.model.experts)

    def working_bytes(self, kind: str, length: int, cached: int = 0) -> float:
        """The float32 intermediates of one token in one layer, in a row of `length` after `cached` tokens."""
        shape = self.shape
        chunk = length if cached and length <= LONGEST_SINGLE_CHUNK else min(length, CHUNK)
        delta = shape.delta_value_heads * (2 * chunk + 2 * shape.delta_key_dim + 2 * shape.delta_value_dim)
        scores = shape.heads * (cached + length) if kind == ATTENTION else delta
        return 4 * (2 * shape.hidden + (self._projected(kind) + scores) / self.config.mesh.model)

    @property
    def _value_bytes(self) -> int:
        """Between its products, a CPU works in float32 whatever the dtype."""
        return 4 if self.platform == "cpu" else jnp.dtype(self.config.model.dtype).itemsize

    def _kept_values(self, kind: str) -> float:
        """The activations that one layer saves for the backward pass, per token."""
        if self.config.optim.remat and not (self.platform == "cpu" and self.shape.unrolled):
            return self.shape.hidden
        # See `saved_as_bfloat16`.
        share = self.model.dtype.itemsize / jnp.dtype(self.model.activation_dtype).itemsize
        projected = share * self._projected(kind) / self.config.mesh.model
        kept = (
            2 + self.shape.post_norms
        ) * self.shape.hidden + projected  # a norm after the MLP needs its output
        return kept * (_UNROLLED_COPIES[self.platform][kind] if self.shape.unrolled else 1)

    def _projected(self, kind: str) -> int:
        """The widths of a layer's projections out of the hidden state."""
        shape = self.shape
        if kind == ATTENTION:
            mixer = (shape.heads * (1 + shape.gated_attention) + 2 * shape.kv_heads) * shape.head_dim
        else:
            mixer = _conv_channels(shape) + shape.delta_value_heads * (shape.delta_value_dim + 2)
        # Experts keep nothing, and work on a block of tokens at a time; what is left is their summed output.
        routed = shape.experts + shape.hidden if shape.experts else 0
        dense = 2 * shape.mlp_width if shape.shared_expert or not shape.experts else 0
        # A shared expert's gate needs that expert's output.
        return mixer + routed + dense + shape.hidden * shape.shared_expert

    def prefix_bytes(self, prefix: int, value_bytes: int | None = None) -> float:
        """The KV cache and recurrent state of `prefix` tokens, for one adapter."""
        shape, split = self.shape, self.config.mesh.model
        size = value_bytes or self._value_bytes
        keys_values = 2 * prefix * shape.kv_heads * shape.head_dim * size
        state = 4 * shape.delta_value_heads * shape.delta_key_dim * shape.delta_value_dim
        history = (shape.conv_width - 1) * _conv_channels(shape) * size
        layer = {
            ATTENTION: keys_values / (1 if shape.kv_heads % split else split),
            DELTANET: (state + history) / (1 if shape.delta_value_heads % split else split),
        }
        return sum(layer[kind] for kind in shape.layer_types) if prefix else 0


def weight_bytes(shape: Shape, dtype: str, mesh: Any = None) -> int:
    """One device's share of the base's weights."""
    return tree_bytes(abstract_model(shape, dtype, mesh))


@functools.lru_cache(maxsize=64)
def _abstract(shape: Shape, dtype: str, mesh: AbstractMesh, platform: str) -> LanguageModel:
    return abstract_model(shape, dtype, mesh, plain_kernels(platform))


@functools.lru_cache(maxsize=16)
def bank_bytes(shape: Shape, lora: LoraSettings, head: bool) -> int:
    return tree_bytes(bank_shapes(shape, lora, head))


def _conv_channels(shape: Shape) -> int:
    return 2 * shape.delta_key_heads * shape.delta_key_dim + shape.delta_value_heads * shape.delta_value_dim


def tree_bytes(tree: Any) -> int:
    def own_shape(leaf: Any) -> tuple[int, ...]:
        return leaf.shape if leaf.sharding is None else leaf.sharding.shard_shape(leaf.shape)

    return sum(math.prod(own_shape(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
