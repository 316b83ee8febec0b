"""The memory that training takes on one device, from shapes alone: nothing is loaded or compiled.

Weights, optimizer, caches and the rollout are counted. What a layer holds while it works is up to the
compiler, so the numbers of copies below were fitted to XLA's memory analysis on a CPU.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from tribes_jax import envs
from tribes_jax.agents.banks import init_bank
from tribes_jax.agents.choose import ChooseAgent
from tribes_jax.agents.settings import LoraSettings
from tribes_jax.jobs.config import Config
from tribes_jax.jobs.hardware import GIB
from tribes_jax.rl.mesh import DATA_AXIS
from tribes_jax.rl.trainer import Trainer
from tribes_models.decoder import LanguageModel
from tribes_models.delta_rule import CHUNK, LONGEST_SINGLE_CHUNK
from tribes_models.shape import ATTENTION, DELTANET, Shape
from tribes_models.weights import MODEL_AXIS, abstract_model

_STATE_COPIES = 6  # banks and Adam's two moments, before and after an update
_GRADIENT_COPIES = 8  # of one team's bank: its own state in flight, and the sums of gradients
_CACHE_COPIES = 4  # of one prefix while learning: itself, its cotangent, their sum, and the pull-back
_WORLD_COPIES = 4
_LEARNING_BYTES = 28  # for each decision: returns, advantages and the order of minibatches
_CRITIC_BYTES = 70  # for each decision: hindsight, a copy of the facts by team, values and advantages
_ACTING_COPIES, _LEARNING_COPIES = 1.5, 4.0  # of a layer's float32 intermediates
_RUNTIME = {"cpu": 1.0 * GIB, "gpu": 0.5 * GIB}  # Python, JAX and the compiler; or the kernels' work space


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


@dataclass(frozen=True)
class Workload:
    """A configuration whose dtype and mesh are settled, on a platform."""

    config: Config
    shape: Shape
    agent: ChooseAgent
    platform: str

    @functools.cached_property
    def trainer(self) -> Trainer:
        """With no weights and no devices. Its programs can be lowered, but not run."""
        config = self.config
        mesh: Any = AbstractMesh((config.mesh.data or 1, config.mesh.model), (DATA_AXIS, MODEL_AXIS))
        model = _abstract(self.shape, config.model.dtype, mesh)
        settings = (config.rollout, config.loss, config.optim, config.critic)
        return Trainer(envs.build(config.env), self.agent, model, mesh, *settings, platform=self.platform)

    @property
    def own_worlds(self) -> int:
        return self.config.rollout.worlds // self.trainer.mesh.shape[DATA_AXIS]

    @property
    def in_flight(self) -> int:
        """Decisions in the model at once while acting."""
        return min(self.trainer.max_in_flight, self.own_worlds * self.trainer.world.team_size)

    @property
    def layer_bytes(self) -> int:
        """One device's share of the layers' weights, without the experts."""
        return _bytes(self.trainer.model.layers)

    def read_bytes(self, tokens: int) -> float:
        """The weights that one device reads to pass `tokens` through the model."""
        busy = min(1, tokens * self.shape.active_experts / (self.shape.experts or 1))
        return self.layer_bytes + busy * _bytes(self.trainer.model.experts)

    def working_bytes(self, kind: str, length: int, cached: int = 0) -> float:
        """The float32 intermediates of one token in one layer, in a row of `length` after `cached` tokens."""
        shape = self.shape
        chunk = length if cached and length <= LONGEST_SINGLE_CHUNK else min(length, CHUNK)
        delta = shape.delta_value_heads * (2 * chunk + 2 * shape.delta_key_dim + 2 * shape.delta_value_dim)
        scores = shape.heads * (cached + length) if kind == ATTENTION else delta
        return 4 * (2 * shape.hidden + (self._projected(kind) + scores) / self.config.mesh.model)

    def footprint(self, local_devices: int = 1) -> Footprint:
        trainer, prompt = self.trainer, self.agent.prompt
        world, teams = trainer.world, len(trainer.world.teams)
        bank = _bank_bytes(self.shape, self.config.lora)
        state, facts = _world_bytes(self.config.env)
        decisions = self.own_worlds * teams * world.team_size * world.ticks
        # Beside the facts: each answer and its log-probability, then alive and the reward.
        stored = decisions * (facts + 5 * len(prompt.option_counts) + 5)
        stored += decisions * _CRITIC_BYTES * self.config.critic.enabled
        weights, cache = _bytes(trainer.model), self._cache_bytes()
        if self._value_bytes > jnp.dtype(self.config.model.dtype).itemsize:
            weights *= 3
        acting = (
            weights,
            3 * teams * bank,
            stored + _WORLD_COPIES * self.own_worlds * state,
            (teams + 1) * cache,
            self._activations(self.in_flight, learning=False),
        )
        learning: tuple[float, ...] = (
            weights,
            (_STATE_COPIES * teams + _GRADIENT_COPIES) * bank,
            stored + _LEARNING_BYTES * decisions,
            _CACHE_COPIES * cache,
            self._activations(trainer.learner.microbatch, learning=True),
        )
        learning = tuple(map(sum, zip(learning, self._critic_bytes(facts), strict=True)))
        on_cpu = self.platform == "cpu"
        parts = [round(part * (local_devices if on_cpu else 1)) for part in max(acting, learning, key=sum)]
        return Footprint._make([*parts, round(_RUNTIME["cpu" if on_cpu else "gpu"])])

    def _critic_bytes(self, facts: int) -> tuple[int, ...]:
        """What a critic adds to each part while learning. It works on one team and one tick at a time."""
        critic = self.trainer.critic
        if critic is None:
            return (0,) * 5
        weights = _bytes(jax.eval_shape(critic.init, jax.eval_shape(jax.random.key, 0)).weights)
        work = 4 * critic.settings.width * facts * self.own_worlds * critic.world.team_size
        return 0, _STATE_COPIES * weights, work, 0, 0

    @property
    def _value_bytes(self) -> int:
        """A CPU works in float32 whatever the dtype, on a widened copy of all the weights."""
        return 4 if self.platform == "cpu" else jnp.dtype(self.config.model.dtype).itemsize

    def _activations(self, decisions: int, *, learning: bool) -> float:
        shape, prompt = self.shape, self.agent.prompt
        prefix, tokens = len(prompt.prefix), decisions * self.agent.tokens_per_decision
        working = max(
            max(
                tokens * self.working_bytes(kind, prompt.rows.longest_row, prefix),
                prefix * self.working_bytes(kind, prefix),
            )
            for kind in set(shape.layer_types)
        )
        # Each step of the scan over the layers takes a copy of its own weights out of their stack.
        sliced = self.layer_bytes / shape.repeats if shape.repeats > 1 else 0
        if not learning:
            return _ACTING_COPIES * working + sliced
        kept = sum(map(self._kept_values, shape.layer_types)) * self._value_bytes
        return (prefix + tokens) * kept + _LEARNING_COPIES * working + sliced

    def _kept_values(self, kind: str) -> float:
        """What one token leaves in one layer for the backward pass."""
        if self.config.optim.remat:
            return self.shape.hidden
        return 2 * self.shape.hidden + self._projected(kind) / self.config.mesh.model

    def _projected(self, kind: str) -> int:
        """The widths of a layer's projections out of the hidden state."""
        shape = self.shape
        if kind == ATTENTION:
            mixer = (shape.heads * (1 + (shape.family == "qwen3_5")) + 2 * shape.kv_heads) * shape.head_dim
        else:
            mixer = _conv_channels(shape) + shape.delta_value_heads * (shape.delta_value_dim + 2)
        # Experts keep nothing, and work on a block of tokens at a time; what is left is their summed output.
        return mixer + (shape.experts + shape.hidden if shape.experts else 2 * shape.mlp_width)

    def _cache_bytes(self) -> float:
        """One bank's prefix."""
        shape, prefix, split = self.shape, len(self.agent.prompt.prefix), self.config.mesh.model
        size = self._value_bytes
        keys_values = 2 * prefix * shape.kv_heads * shape.head_dim * size
        state = 4 * shape.delta_value_heads * shape.delta_key_dim * shape.delta_value_dim
        history = (shape.conv_width - 1) * _conv_channels(shape) * size
        layer = {
            ATTENTION: keys_values / (1 if shape.kv_heads % split else split),
            DELTANET: (state + history) / (1 if shape.delta_value_heads % split else split),
        }
        return sum(layer[kind] for kind in shape.layer_types) if prefix else 0


def weight_bytes(shape: Shape, dtype: str, mesh: Any = None) -> int:
    """What one device holds of the base."""
    return _bytes(abstract_model(shape, dtype, mesh))


@functools.lru_cache(maxsize=64)
def _abstract(shape: Shape, dtype: str, mesh: AbstractMesh) -> LanguageModel:
    return abstract_model(shape, dtype, mesh)


@functools.lru_cache(maxsize=16)
def _bank_bytes(shape: Shape, lora: LoraSettings) -> int:
    return _bytes(jax.eval_shape(lambda: init_bank(jax.random.key(0), shape, lora)))


@functools.lru_cache(maxsize=16)
def _world_bytes(settings: Any) -> tuple[int, int]:
    """Of one world with its observations, and of one unit's facts."""
    world = envs.build(settings)
    start = jax.eval_shape(lambda: world.reset(jax.random.key(0)))
    return _bytes(start), len(world.wording().phrases)


def _conv_channels(shape: Shape) -> int:
    return 2 * shape.delta_key_heads * shape.delta_key_dim + shape.delta_value_heads * shape.delta_value_dim


def _bytes(tree: Any) -> int:
    def own_shape(leaf: Any) -> tuple[int, ...]:
        return leaf.shape if leaf.sharding is None else leaf.sharding.shard_shape(leaf.shape)

    return sum(math.prod(own_shape(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
