"""The benchmark job: one configuration, at each number of worlds and of devices that is asked for."""

import itertools
import math
import resource
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tribes_jax.config.schema import Config
from tribes_jax.errors import InputError
from tribes_jax.jobs.devices import quickest_cpu_devices, start_devices
from tribes_jax.jobs.own_process import in_own_process
from tribes_jax.methods import method_of
from tribes_jax.outputs import check_replaceable, check_report_path, write_json_output, write_output
from tribes_jax.terminal import RANDOM_MARK, random_mark, say
from tribes_models.progress import progress

BENCH_VERSION = 1
Point = dict[str, Any]

# key: (label, format)
_LINES = {
    "world_steps_per_s": ("world steps/s, no policy", ",.0f"),
    "world_episodes_per_s": ("episodes/s, scripted player", ",.1f"),
    "episodes_per_s": ("episodes/s, acted and learned", ",.2f"),
    "tokens_per_s": ("tokens/s, acted and learned", ",.0f"),
    "decisions_per_s": ("living decisions/s, acted and learned", ",.1f"),
    "acting_tokens_per_s": ("tokens/s, acting", ",.0f"),
    "learning_tokens_per_s": ("tokens/s, learning", ",.0f"),
    "acting_share_of_peak": ("share of matmul peak, acting", ".1%"),
    "learning_share_of_peak": ("share of matmul peak, learning", ".1%"),
    "update_seconds": ("seconds per update", ",.2f"),
    "matmul_peak_flops": ("matmul peak, FLOP/s", ".3g"),
    "compile_seconds": ("seconds to compile, no cache", ".1f"),
    "work_space_bytes": ("XLA temp buffers, bytes per device", ","),
    "peak_memory_bytes": ("peak memory, bytes", ","),
    "scaling_efficiency": ("scaling efficiency", ".0%"),
}


def bench(
    config: Config,
    *,
    worlds: Sequence[int],
    devices: Sequence[int | None],
    repeats: int,
    world_only: bool = False,
    json_path: Path | None = None,
    plot_path: Path | None = None,
) -> dict[str, Any]:
    """The files are written again after each point, so an interrupted sweep keeps its results."""
    if json_path:
        check_report_path(json_path, "--json", "points")
    if plot_path:
        _check_plot_path(plot_path)
    points: list[Point] = []
    report = {
        "format_version": BENCH_VERSION,
        "config": config.to_json(),
        "random_weights": config.model.random_weights,
        "repeats": repeats,
        "points": points,
    }
    for count, device_count in _grid(config, worlds, devices):
        sized = replace(config, mesh=replace(config.mesh, data=None)) if len(devices) > 1 else config
        sized = method_of(config).with_batch_size(sized, count)
        point = _in_own_process(_start_and_measure, sized, device_count, repeats, world_only)
        points.append(point | _scaling(point, points))
        _show(points[-1], config.model.random_weights)
        if json_path:
            write_json_output(json_path, report)
        if plot_path:
            from tribes_jax.analysis.speed_plot import plot_speed

            title = RANDOM_MARK if config.model.random_weights else ""
            write_output(plot_path, plot_speed(points, plot_path.suffix[1:].lower(), title))
    return report


def _check_plot_path(path: Path) -> None:
    from tribes_jax.analysis.speed_plot import SIGNATURE

    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot {path} must end in .png, .svg or .pdf.")
    check_replaceable(path, "--plot", lambda path: SIGNATURE.encode() in path.read_bytes())


def measure(config: Config, world_only: bool, repeats: int) -> Point:
    """One point, on the devices that JAX has."""
    from tribes_jax.rl.mesh import make_mesh

    mesh, method = make_mesh(config.mesh), method_of(config)
    point = {"worlds": method.batch_size(config), "devices": mesh.size, "mesh": dict(mesh.shape)}
    return point | method.benchmark(config, world_only, repeats) | _peak_memory()


def _peak_memory() -> Point:
    import jax

    on_devices = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"peak_memory_bytes": max(on_devices) or on_host}


def _grid(
    config: Config, worlds: Sequence[int], devices: Sequence[int | None]
) -> list[tuple[int, int | None]]:
    """In a sweep, the points that this machine cannot run are left out."""
    if len(worlds) == len(devices) == 1:
        return [(worlds[0], devices[0])]
    present, model, grid = _in_own_process(start_devices), config.mesh.model, []
    for count, asked in itertools.product(worlds, devices):
        used = asked or present.count
        if present.platform != "cpu" and used > present.count:
            print(f"Left out: {used} devices, since there are only {present.count}.")
        elif config.agent.traits.generates and math.gcd(count, config.rollout.group_size) < 2:
            print(f"Left out: {count} episodes make no groups.")
        elif used % model or count % (used // model):
            print(f"Left out: {count} worlds do not divide over {used} devices.")
        else:
            grid.append((count, asked))
    if not grid:
        raise InputError("No point of this sweep can run: worlds must be a multiple of the data devices.")
    return grid


def _in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """JAX fixes its devices once in a process, and a process's peak memory never comes down."""
    killed = "A measurement was killed, probably out of memory. `tribes plan` tells what fits."
    return in_own_process(function, *arguments, if_killed=killed)


def _start_and_measure(config: Config, count: int | None, repeats: int, world_only: bool) -> Point:
    devices = start_devices(count, cpu_default=quickest_cpu_devices(config), mesh=config.mesh)
    print(devices, flush=True)
    import jax

    jax.config.update("jax_enable_compilation_cache", False)
    if config.agent.traits.has_base and not world_only:
        say(f"Base: {config.model.base}, {config.model.dtype_on(devices.platform)}")
    with progress(f"Measuring {method_of(config).batch_size(config):,} worlds"):
        return measure(config, world_only, repeats) | {"hardware": str(devices)}


def _scaling(point: Point, earlier: Sequence[Point]) -> Point:
    """Throughput per device, relative to the first point with as many worlds."""
    first = next((other for other in earlier if other["worlds"] == point["worlds"]), None)
    if first is None:
        return {}
    name = next(filter(point.get, ("decisions_per_s", "world_steps_per_s", "world_episodes_per_s")))
    each, reference = (item[name]["median"] / item["devices"] for item in (point, first))
    return {"scaling_efficiency": each / reference}


def _show(point: Point, random_weights: bool) -> None:
    say(f"{point['worlds']:,} worlds; median (min to max){random_mark(random_weights)}")
    for key, (label, style) in _LINES.items():
        if isinstance(value := point.get(key), dict):
            say(f"  {label:<40}{value['median']:{style}} ({value['min']:{style}} to {value['max']:{style}})")
        elif value is not None:
            say(f"  {label:<40}{value:{style}}")
