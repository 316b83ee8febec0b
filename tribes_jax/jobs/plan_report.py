"""A plan in words, with an estimate of the time that an update takes and the arithmetic behind it."""

import math
from typing import NamedTuple

import jax

from tribes_jax.jobs.display import duration
from tribes_jax.jobs.hardware import GIB
from tribes_jax.jobs.plan import Plan, advice, verdict
from tribes_models.shape import Shape
from tribes_models.weights import abstract_model

EFFICIENCY = 0.4  # the share of a device's peak that its matrix products are assumed to reach
_PARTS = {
    "weights": "the frozen base",
    "optimizer": "banks, Adam's moments and gradients",
    "rollout": "worlds and stored decisions",
    "caches": "the shared prefix",
    "activations": "one microbatch",
    "runtime": "JAX itself",
}


class Timing(NamedTuple):
    """For one update on one device, if no unit dies."""

    decisions: int  # over all devices
    parameters: int  # that each token passes through
    acted: int  # tokens, prefixes and padding included
    learned: int
    passes: int  # over the weights in learning: forward and backward, and forward again with remat
    flops: float
    traffic: float  # bytes
    computing: float  # seconds
    moving: float


def estimate_time(plan: Plan) -> Timing:
    work, device = plan.workload, plan.device
    config, trainer, prompt = work.config, work.trainer, work.agent.prompt
    world, learner, teams = trainer.world, trainer.learner, len(trainer.world.teams)
    units = work.own_worlds * world.team_size  # of one team
    steps = teams * learner.minibatches * config.optim.epochs
    acting = teams * world.ticks * math.ceil(units / work.in_flight)  # microbatches
    learning = steps * math.ceil(units * world.ticks / learner.minibatches / learner.microbatch)
    row, prefix = work.agent.tokens_per_decision, len(prompt.prefix)
    acted = acting * work.in_flight * row + teams * prefix
    learned = learning * learner.microbatch * row + steps * prefix
    passes, parameters = 2 + config.optim.remat, active_parameters(work.shape)
    flops = 2 * parameters * (acted + passes * learned) / config.mesh.model
    working = sum(
        work.working_bytes(kind, prompt.rows.longest_row, prefix) for kind in work.shape.layer_types
    )
    traffic = acting * work.read_bytes(work.in_flight * row)
    traffic += passes * (learning + steps * bool(prefix)) * work.read_bytes(learner.microbatch * row)
    traffic += 2 * working * (acted + (passes + 1) * learned)  # each value is written, and read
    sharing = plan.count // plan.processes if device.platform == "cpu" else 1
    seconds = (sharing * flops / (EFFICIENCY * device.flops), sharing * traffic / device.bandwidth)
    decisions = config.rollout.worlds * teams * world.team_size * world.ticks
    return Timing(decisions, parameters, acted, learned, passes, sharing * flops, sharing * traffic, *seconds)


def active_parameters(shape: Shape) -> int:
    """In the layers' products for one token. The embedding and the output head take part in none."""
    model = abstract_model(shape, "float32")
    dense, experts = (
        sum(leaf.size for leaf in jax.tree.leaves(part)) for part in (model.layers, model.experts)
    )
    return dense + experts * shape.active_experts // (shape.experts or 1)


def describe(plan: Plan) -> str:
    work, footprint = plan.workload, plan.footprint
    config, on_cpu = work.config, plan.device.platform == "cpu"
    lines = [
        f"Base: {config.model.base}, {config.model.dtype}, "
        f"on a {config.mesh.data} × {config.mesh.model} mesh (data × model)",
        f"Microbatches: {work.in_flight} decisions in acting and {work.trainer.learner.microbatch} in "
        f"learning, of up to {work.agent.tokens_per_decision} tokens each",
        "",
        f"Memory at the peak, {'on the host' if on_cpu else 'on each device'} (estimate):",
        *(f"  {name:<12}{_size(size):>12}  {_PARTS[name]}" for name, size in footprint._asdict().items()),
        f"  {'total':<12}{_size(footprint.total):>12}",
        "",
        verdict(plan),
    ]
    return "\n".join(lines + (["", *_timing_lines(plan)] if plan.fits else advice(plan)))


def _size(size: int) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def _timing_lines(plan: Plan) -> list[str]:
    time, device, config = estimate_time(plan), plan.device, plan.workload.config
    seconds = time.computing + time.moving
    split = f" / {config.mesh.model} devices" if config.mesh.model > 1 else ""
    shared = f" × {plan.count} simulated devices" if device.platform == "cpu" and plan.count > 1 else ""
    return [
        f"Time for an update of {time.decisions:,} decisions (an estimate, not a measurement): "
        f"{duration(seconds)}",
        f"  work      2 × {time.parameters:,} parameters × ({time.acted:,} tokens acted on + {time.passes} × "
        f"{time.learned:,} learned from){split}{shared} = {time.flops / 1e12:,.1f} TFLOP",
        f"  products  that work / ({EFFICIENCY:.0%} of {device.flops / 1e12:,.4g} TFLOP/s) = "
        f"{duration(time.computing)}",
        f"  memory    {time.traffic / 1e9:,.1f} GB of weights and activations / "
        f"{device.bandwidth / 1e9:,.0f} GB/s = {duration(time.moving)}",
        f"A run to update {config.updates:,} would take {duration(config.updates * seconds)}. "
        "This takes every unit to live to the end and every row to be of full length,",
        "and leaves out compiling, evaluation, the world and traffic between devices.",
    ]
