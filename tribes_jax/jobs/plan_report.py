"""A plan in words, with an estimate of the time that an update takes and the arithmetic behind it."""

import math
from typing import NamedTuple

from tribes_jax.analysis.timing import layer_parameters
from tribes_jax.jobs.footprint import Workload
from tribes_jax.jobs.footprint_choose import ChooseWorkload
from tribes_jax.jobs.footprint_write import WriteWorkload
from tribes_jax.jobs.hardware import GIB
from tribes_jax.jobs.plan import Plan, advice, verdict
from tribes_jax.rl.mesh import DATA_AXIS
from tribes_jax.terminal import duration

EFFICIENCY = 0.4  # the share of a device's peak that its matrix products are assumed to reach
_PARTS = {
    "weights": "the frozen base",
    "optimizer": "banks, Adam's moments and gradients",
    "rollout": "worlds and stored decisions",
    "caches": "the shared prefix",
    "activations": "one microbatch",
    "runtime": "JAX itself",
}
_WRITERS_PARTS = _PARTS | {
    "rollout": "episodes, which stay on the host",
    "caches": "the opening, and the slots while they are held",
    "activations": "one pass, with one slice of the logits",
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
    assert isinstance(work, ChooseWorkload)
    config, trainer, prompt = work.config, work.trainer, work.agent.prompt
    world, learner, teams = trainer.world, trainer.learner, len(trainer.world.teams)
    units = work.own_worlds * world.team_size  # of one team
    steps = teams * learner.minibatches * config.optim.epochs
    acting = teams * world.ticks * math.ceil(units / work.in_flight)  # microbatches
    learning = steps * math.ceil(units * world.ticks / learner.minibatches / learner.microbatch)
    row, prefix = work.agent.tokens_per_decision, len(prompt.prefix)
    acted = acting * work.in_flight * row + teams * prefix
    learned = learning * learner.microbatch * row + steps * prefix
    passes, parameters = 2 + config.optim.remat, layer_parameters(work.shape)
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


def describe(plan: Plan) -> str:
    work, footprint = plan.workload, plan.footprint
    config, on_cpu = work.config, plan.device.platform == "cpu"
    writes = isinstance(work, WriteWorkload)
    parts, timing = (_WRITERS_PARTS, _writers_lines) if writes else (_PARTS, _timing_lines)
    lines = [
        f"Base: {config.model.base}, {config.model.dtype}, "
        f"on a {config.mesh.data} × {config.mesh.model} mesh (data × model)",
        _sizes(work),
        "",
        f"Memory at the peak, {'on the host' if on_cpu else 'on each device'} (estimate):",
        *(f"  {name:<12}{_size(size):>12}  {parts[name]}" for name, size in footprint._asdict().items()),
        f"  {'total':<12}{_size(footprint.total):>12}",
        *([_stages(work, footprint.total)] if isinstance(work, WriteWorkload) and not on_cpu else []),
        "",
        verdict(plan),
    ]
    return "\n".join(lines + (["", *timing(plan)] if plan.fits else advice(plan)))


def _sizes(work: Workload) -> str:
    if isinstance(work, WriteWorkload):
        cap = work.config.agent.max_episode_tokens
        rows, remat = work.learner.microbatch, ", with remat" * work.config.optim.remat
        return (
            f"Episodes: up to {cap:,} tokens, {work.opening:,} of them shared; "
            f"{work.slots} slots in acting and {rows} row{'s' * (rows > 1)} in learning{remat}"
        )
    assert isinstance(work, ChooseWorkload)
    return (
        f"Microbatches: {work.in_flight} decisions in acting and {work.trainer.learner.microbatch} in "
        f"learning, of up to {work.agent.tokens_per_decision} tokens each"
    )


def _stages(work: WriteWorkload, peak: int) -> str:
    """Acting and learning take turns, so the memory of one serves the other."""
    totals = {name: sum(parts) for name, parts in work.stages().items()}
    runtime = peak - max(totals.values())
    return "  By stage: " + ", ".join(f"{name} {_size(total + runtime)}" for name, total in totals.items())


def _size(size: float) -> str:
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


def _writers_lines(plan: Plan) -> list[str]:
    """How long episodes get is up to the model, so these are rates."""
    work, device, config = plan.workload, plan.device, plan.workload.config
    assert isinstance(work, WriteWorkload)
    hosts = plan.processes if device.platform == "cpu" else plan.count  # simulated devices share one CPU
    parameters, passes = layer_parameters(work.shape), 2 + config.optim.remat
    reading = hosts * EFFICIENCY * device.flops / (2 * parameters)
    slots = work.slots * work.mesh.shape[DATA_AXIS]
    traffic = work.read_bytes(work.slots) + work.slot_bytes / 2
    step = max(traffic * plan.count / hosts / device.bandwidth, slots / reading)
    tokens = config.rollout.worlds * (config.agent.max_episode_tokens - work.opening) * config.optim.epochs
    return [
        "Tokens a second over all devices (an estimate, not a measurement):",
        f"  reading   {reading:>9,.0f} = {hosts} × {EFFICIENCY:.0%} of {device.flops / 1e12:,.4g} TFLOP/s / "
        f"(2 × {parameters:,} parameters)",
        f"  writing   {slots / step:>9,.0f} with every slot busy and half full, "
        f"at {traffic / 1e9:,.1f} GB a step and {device.bandwidth / 1e9:,.0f} GB/s",
        f"  learning  {reading / passes:>9,.0f} = reading / {passes} passes",
        f"Learning from {config.rollout.worlds:,} episodes of full length would take "
        f"{duration(tokens * passes / reading)}. This leaves out attention over long rows,",
        "compiling, evaluation, the world and traffic between devices.",
    ]
