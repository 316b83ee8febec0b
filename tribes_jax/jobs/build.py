"""From a configuration to a trainer."""

from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from tribes_jax import envs
from tribes_jax.agents.choose import ChooseAgent
from tribes_jax.agents.prompts import build_prompt
from tribes_jax.errors import InputError
from tribes_jax.jobs.config import Config
from tribes_jax.rl.mesh import DATA_AXIS, make_mesh
from tribes_jax.rl.trainer import Trainer
from tribes_models.base import Base, find_base
from tribes_models.targets import targeted

MOST_DECISIONS = 2**31 - 1  # a rollout's decisions are numbered in int32


def resolve(config: Config) -> tuple[Config, Base]:
    """Check what needs the devices or the base, and pin the base and the dtype. Loads no weights."""
    check_rollout(config, make_mesh(config.mesh))
    return resolve_base(config)


def resolve_base(config: Config) -> tuple[Config, Base]:
    config, base = pin_base(config)
    targeted(base.shape, config.lora.targets)
    build_agent(config, base)
    return config, base


def pin_base(config: Config) -> tuple[Config, Base]:
    """Find the base, and fix its revision and the dtype. Loads no weights."""
    model = config.model
    base = find_base(model.base, model.revision, random_weights=model.random_weights)
    dtype = model.dtype_on(jax.default_backend())
    return replace(config, model=replace(model, base=base.name, revision=base.revision, dtype=dtype)), base


def check_rollout(config: Config, mesh: Any) -> None:
    worlds, devices = config.rollout.worlds, mesh.shape[DATA_AXIS]
    if worlds % devices:
        raise InputError(
            f"--rollout.worlds ({worlds}) must be a multiple of the {devices} devices that share them out. "
            "Change it, or --devices, or --mesh.model."
        )
    world = envs.build(config.env)
    decisions = worlds * len(world.teams) * world.team_size * world.ticks
    if decisions > MOST_DECISIONS:
        raise InputError(
            f"An update would hold {decisions:,} decisions, and the limit is {MOST_DECISIONS:,}. "
            "Lower --rollout.worlds, or the world's units or ticks."
        )


def build_agent(config: Config, base: Base) -> ChooseAgent:
    tokenizer = base.tokenizer()
    prompt = build_prompt(config.agent.layout, envs.build(config.env).wording(), tokenizer)
    tokens = [*prompt.prefix, *(token for slot in prompt.rows.slots for phrase in slot for token in phrase)]
    if max(tokens) >= base.shape.vocabulary:
        raise InputError(
            f"The tokenizer of {base.name} gives the id {max(tokens)}, but the model has only "
            f"{base.shape.vocabulary} tokens. Its tokenizer.json belongs to another model."
        )
    length = len(prompt.prefix) + prompt.rows.longest_row
    if length > base.shape.context:
        raise InputError(
            f"A prompt can take {length} tokens, but {base.name} has a context of {base.shape.context}. "
            "Use another base, or settings that give the world shorter prompts."
        )
    return ChooseAgent(prompt, config.lora, config.agent.temperature, config.agent.row_lengths)


def build_trainer(config: Config, base: Base, mesh: Mesh | None = None) -> Trainer:
    """`config` and `base` are what `resolve` returned."""
    mesh = make_mesh(config.mesh) if mesh is None else mesh
    model = base.load(config.model.dtype, mesh)
    agent = build_agent(config, base)
    settings = (config.rollout, config.loss, config.optim, config.critic)
    return Trainer(envs.build(config.env), agent, model, mesh, *settings)
