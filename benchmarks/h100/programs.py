"""A configuration's programs, traced for H100s, and how often an update runs each of them and their loops."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from benchmarks.h100.counting import count_workload
from benchmarks.h100.devices import CAPABILITY, h100s
from tribes_jax.agents.banks import bank_shapes
from tribes_jax.agents.write.passes import blank_decode, blank_feed, pass_sizes
from tribes_jax.agents.write.programs import Programs, SamplerParams
from tribes_jax.analysis.timing import layer_parameters
from tribes_jax.methods.choose.build import trainer_on
from tribes_jax.methods.choose.workload import ChooseWorkload
from tribes_jax.methods.plan import ResourcePlan
from tribes_jax.methods.write.workload import WRITTEN_SHARE, WriteWorkload
from tribes_jax.rl.choose.critic import STEPS
from tribes_jax.rl.mesh import BY_WORLD, DATA_AXIS, make_mesh, placed
from tribes_jax.rl.write.learner import WriteLearner
from tribes_models.decoder import LanguageModel
from tribes_models.kernels.choice import suitable_kernels
from tribes_models.moe import block_size
from tribes_models.weights import abstract_model

MEAN_FILL = 0.5  # of a slot or a row of keys, over an episode of full length


class Program(NamedTuple):
    traced: Any
    calls: float  # in an update
    # For data-dependent loops, by their `named_scope`: the iterations each time that one is entered.
    trips: dict[str, float]


class Update(NamedTuple):
    programs: dict[str, Program]
    facts: dict[str, Any]  # its size: decisions or episodes, and tokens


def trace_update(plan: ResourcePlan, player: str) -> Update:
    work = plan.workload
    config = work.config
    mesh = make_mesh(config.mesh, h100s(plan.count))
    kernels = suitable_kernels(work.shape, config.model.dtype, CAPABILITY, config.mesh.model > 1)
    # cuDNN builds its kernels on a device, so long sequences attend in plain XLA here.
    fused = tuple(kernel for kernel in kernels.fused if kernel.name != "cudnn")
    model = abstract_model(work.shape, config.model.dtype, mesh, replace(kernels, fused=fused))
    if isinstance(work, WriteWorkload):
        return _writing(work, model, mesh)
    assert isinstance(work, ChooseWorkload)
    return _choosing(work, model, mesh, player)


def _choosing(work: ChooseWorkload, model: LanguageModel, mesh: Any, player: str) -> Update:
    trainer, epochs = trainer_on(work.config, work.agent, model, mesh), work.config.optim.epochs
    world, counted = trainer.world, count_workload(trainer, player)
    queues = len(world.teams) // trainer.acting.teams_at_once
    acting = {"microbatches": counted.acting.microbatches / (queues * world.ticks)}
    learning = {
        "microbatches": counted.learning.microbatches / (queues * trainer.learner.minibatches),
        "critic_ticks": world.ticks / min(STEPS, world.ticks),
    }
    collect, learn = trainer.traced()
    programs = {
        "collect": Program(collect, 1, acting | _expert_trips(model, trainer.acting.tokens)),
        "learn": Program(learn, 1, learning | _expert_trips(model, trainer.learner.microbatches.tokens)),
    }
    facts = {"player": player, "decisions": counted.decisions, "tokens": counted.tokens, "epochs": epochs}
    for name, own in (("acting", counted.acting), ("learning", counted.learning)):
        facts |= {f"{name}_computed_tokens": own.computed, f"{name}_real_share": own.distinct / own.computed}
    return Update(programs, facts)


def _writing(work: WriteWorkload, model: LanguageModel, mesh: Any) -> Update:
    """Every episode is of full length, all passes are full, and no episode is filtered out."""
    config, agent, shards, kernels = work.config, work.agent, mesh.shape[DATA_AXIS], model.kernels
    rollout = config.rollout
    learner = WriteLearner(agent, model, mesh, config.loss, config.optim, rollout.worlds, rollout.group_size)
    sampler, length = Programs(agent, model, mesh, work.slots), learner.lengths[-1]
    bank = bank_shapes(model.shape, config.lora, head=False)
    own = jax.eval_shape(agent.adapter, bank), jax.eval_shape(agent.prefix, model, bank)
    shared = SamplerParams(model, *placed(own, mesh)), sampler.empty.eval_shape()
    size = pass_sizes(model, work.slots)[0]
    feed = sampler.feed.trace(
        *shared, placed(blank_feed(shards, size.rows, size.length), mesh, BY_WORLD), width=size.width
    )
    decode = sampler.decode.trace(*shared, placed(blank_decode(shards, work.slots), mesh, BY_WORLD))

    tokens = config.rollout.worlds * (config.agent.max_episode_tokens - work.prefix_length)
    written, row_tokens = tokens * WRITTEN_SHARE, learner.microbatch_tokens
    keys = {"key_blocks": MEAN_FILL * (1 + math.ceil(length / kernels.attention_block))}
    steps = keys | {"decoding_steps": 1} | _expert_trips(model, work.slots)
    logits = {"logit_blocks": math.ceil(row_tokens * WRITTEN_SHARE / kernels.logit_block)}
    prefills, decodes, gradients = work.pass_counts()
    gradients = config.optim.epochs * math.ceil(
        gradients / config.optim.epochs
    )  # padded to whole microbatches
    programs = {
        "feed": Program(feed, prefills, keys | _expert_trips(model, size.width)),
        "decode": Program(decode, decodes, steps),
        "gradient": Program(
            learner.traced_gradient(), gradients, keys | logits | _expert_trips(model, row_tokens)
        ),
    }
    # Forward and backward through frozen weights. Only written tokens need the output head.
    head = model.shape.vocabulary * model.shape.hidden * WRITTEN_SHARE
    flops = 4 * row_tokens * (layer_parameters(model.shape) + head) / config.mesh.model
    facts = {"episodes": config.rollout.worlds, "tokens": tokens, "written_tokens": written}
    return Update(programs, facts | {"microbatch_model_flops": flops})


def _expert_trips(model: LanguageModel, tokens: int) -> dict[str, float]:
    """On one device, if the router spreads the tokens evenly."""
    shape = model.shape
    if not shape.experts:
        return {}
    pairs = tokens * shape.active_experts
    size = block_size(model.kernels, tokens, shape.active_experts, shape.experts)
    busy = min(pairs, shape.experts)
    own = jax.tree.leaves(model.experts)[0]
    share = own.sharding.shard_shape(own.shape)[1] / shape.experts
    return {"expert_blocks": share * busy * math.ceil(pairs / busy / size)}
