"""`make h100`: compile a configuration for H100s with no GPU, and estimate an update. See docs/gpus.md."""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks.h100.hlo import Op
from benchmarks.h100.programs import MEAN_FILL, Program, trace_update
from benchmarks.h100.roofline import Cost, Roofline
from tribes_jax.cli.flags import Parser, parse_with_config
from tribes_jax.config.schema import Config
from tribes_jax.errors import InputError
from tribes_jax.hardware import GIB, GPUS
from tribes_jax.methods import method_of
from tribes_jax.methods.plan import compiled_bytes, make_plan
from tribes_jax.methods.seats import player_name
from tribes_jax.outputs import check_writable
from tribes_models.errors import ModelError

PRESETS = ("tribes-0.8b", "tribes-0.8b-32x32", "babyai-9b", "diplomacy-9b")  # those sized for four H100s
# By `named_scope`. A kernel belongs to the first that it lies in.
PARTS = {
    "prefix": "shared prefix",
    "optimizer": "optimizer",
    "critic": "critic",
    "world": "world",
    "GatedDeltaNet": "DeltaNet",
    "Attention": "attention",
    "Mlp": "MLP",
    "logit_blocks": "logits",
}


def main(argv: Sequence[str]) -> None:
    parser = Parser("h100", "Compile for H100s with no GPU. Without --config: " + ", ".join(PRESETS))
    parser.prog = "python -m benchmarks.h100"
    parser.add_argument("--json", type=Path, metavar="FILE", help="Save the figures.")
    parser.add_argument("--hlo", type=Path, metavar="DIR", help="Save each program's optimised HLO.")
    parser.add_argument("--player", default="random", help="The scripted player whose decisions are counted.")
    options, config = parse_with_config(parser, argv)
    if options.config is None:
        if options.json or options.hlo:
            raise InputError("--json and --hlo hold one configuration. Name it with --config.")
        for preset in PRESETS:
            main([*argv, "--config", preset])
        return
    if options.json:
        check_writable(options.json, "--json")
    if options.hlo:
        check_writable(options.hlo / "learn.hlo", "--hlo")
    print(f"\n{options.config}: compiling for {options.devices or 4} × H100 ...", flush=True)
    result = estimate(config, options.devices or 4, options.player, options.hlo)
    print(describe(result))
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"config": options.config} | result, indent=2) + "\n")


def estimate(config: Config, devices: int, player: str, hlo: Path | None = None) -> dict[str, Any]:
    plan = make_plan(method_of(config).trial(config), GPUS["h100"], devices)
    if config.agent.traits.has_head:
        player = player_name(player, config.env.world().players, "--player")
    update, programs = trace_update(plan, player), {}
    for name, program in update.programs.items():
        started = _cpu_seconds()
        compiled = program.traced.lower().compile()
        compiling, text = _cpu_seconds() - started, compiled.as_text()
        if hlo:
            hlo.mkdir(parents=True, exist_ok=True)
            (hlo / f"{name}.hlo").write_text(text)
        programs[name] = _costs(program, text) | {
            "memory_bytes": compiled_bytes(compiled),
            "compile_cpu_seconds": compiling,
        }
    if "gradient" in programs:
        own = programs["gradient"]
        flops = update.facts["microbatch_model_flops"] * own["calls"]
        update.facts["learning_share_of_peak"] = flops / own["seconds"] / GPUS["h100"].flops
    return {
        "estimate": True,
        "jax": jax.__version__,
        "devices": devices,
        "update_seconds": sum(own["seconds"] for own in programs.values()),
        "peak_memory_bytes": max(own["memory_bytes"] for own in programs.values()),
        "compile_cpu_seconds": sum(own["compile_cpu_seconds"] for own in programs.values()),
        **update.facts,
        "programs": programs,
    }


def describe(result: dict[str, Any]) -> str:
    lines = [f"{'':<34}{'seconds':>9}{'kernels':>12}{'TB moved':>10}{'PFLOP':>8}"]
    for name, program in result["programs"].items():
        lines.append(
            f"{name}: {program['memory_bytes'] / GIB:.1f} GiB on each device by XLA's count, "
            f"compiled in {program['compile_cpu_seconds']:.0f} CPU seconds"
        )
        for part, own in [*program["parts"].items(), ("all", program)]:
            figures = f"{own['kernels']:>12,.0f}{own['bytes'] / 1e12:>10.2f}{own['flops'] / 1e15:>8.2f}"
            lines.append(f"  {part:<32}{own['seconds']:>9.2f}{figures}")
        if name == "decode":
            step = f"{1e3 * program['seconds'] / program['calls']:.1f} ms"
            lines.append(
                f"  A decoding step: {step}, and {program['bytes'] / program['calls'] / 1e9:.0f} GB moved"
            )
        if name == "gradient":
            lines.append(f"  Without remat's work: {result['learning_share_of_peak']:.0%} of the peak")
        if program["loops_counted_once"]:
            lines.append(f"  Loops of unknown length, each counted once: {program['loops_counted_once']}")
    if "decisions" in result:
        work = (
            f"{result['decisions']:,} decisions of `{result['player']}` and their {result['tokens']:,} tokens"
        )
        shares = (
            f"{result['acting_real_share']:.0%} in acting and {result['learning_real_share']:.0%} in learning"
        )
        lines.append(f"Real tokens among those computed: {shares}. One that rows share counts once.")
    else:
        work = f"{result['episodes']:,} whole episodes, with {result['written_tokens']:,.0f} tokens written"
    lines.append(
        f"An update of {work}: {result['update_seconds']:.1f} s. This is an estimate, not a measurement."
    )
    return "\n".join(lines)


def _costs(program: Program, text: str) -> dict[str, Any]:
    unknown = set()

    def trips(loop: Op) -> float:
        name = "".join(re.findall(r"(\w+)\)*/while$", loop.scope))
        if name not in program.trips:
            unknown.add(loop.name)
        return program.trips.get(name, 1)

    def part(op: Op) -> str:
        scopes = re.findall(r"\w+", roofline.scope(op))
        name = next((title for scope, title in PARTS.items() if scope in scopes), "the rest")
        if name not in ("DeltaNet", "attention", "MLP"):
            return name
        kind = (
            "products"
            if "cublas" in op.target
            else "Pallas kernels"
            if "triton" in op.target
            else "between them"
        )
        return f"{name}, {kind}"

    roofline, total = Roofline(text, trips, MEAN_FILL), Cost()
    parts = {name: Cost().plus(cost, program.calls) for name, cost in roofline.by(part).items()}
    for cost in parts.values():
        total = total.plus(cost)
    by_part = {name: cost._asdict() for name, cost in parts.items()}
    return total._asdict() | {"calls": program.calls, "parts": by_part, "loops_counted_once": len(unknown)}


def _cpu_seconds() -> float:
    """With those of ptxas, which XLA starts."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # any GPU here is left alone
    try:
        main(sys.argv[1:])
    except (InputError, ModelError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
