"""Choosing the devices and initialising JAX. Every job calls `start_devices` before it computes anything."""

import contextlib
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tribes_jax.config.schema import Config
from tribes_jax.errors import InputError
from tribes_jax.hardware import usable_cores
from tribes_jax.jobs.hosts import Cluster, Hosts
from tribes_jax.rl.settings import MeshSettings
from tribes_models.hub import EMBEDDED_NAME
from tribes_models.progress import mute

MOST_CPU_DEVICES = 4  # by default. More leave each too few worlds to fill its microbatches
# Present when NVIDIA's driver is loaded. The last is how WSL passes a GPU on.
_NVIDIA_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/usr/lib/wsl/lib/nvidia-smi")
_CPU_COUNT_FLAG = "--xla_force_host_platform_device_count"
_DETERMINISTIC_FLAGS = ("--xla_gpu_deterministic_ops=true", "--xla_gpu_autotune_level=0")
# XLA aborts when a simulated device is 40 s late to a collective, as a large base's microbatch can be.
_PATIENT_CPU_FLAGS = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=3600",
    "--xla_cpu_collective_call_terminate_timeout_seconds=86400",
    "--xla_cpu_collective_timeout_seconds=86400",
)
# A collective blocks a thread of the pool that all simulated devices share. A sharded base has independent
# ones, which take every thread of XLA's default pool and deadlock. Other jobs are faster with that default.
THREADS_PER_SHARD = 8

_GPU_ADVICE = (
    'Install CUDA JAX with `pip install "jax[cuda13]"` (`jax[cuda12]` for a driver older than 580), '
    "or set JAX_PLATFORMS=cpu to use the CPU."
)


@dataclass(frozen=True)
class Devices:
    platform: str
    kind: str
    count: int  # over all processes
    processes: int
    simulated: bool
    deterministic: bool

    def __str__(self) -> str:
        text = f"Devices: {self.count} × {self.kind}"
        text += f" in {self.processes} processes" if self.processes > 1 else ""
        text += " (simulated: they share the CPU's cores)" if self.simulated else ""
        return text + (", deterministic" if self.deterministic else "")


def start_devices(
    count: int | None = None,
    *,
    deterministic: bool = False,
    cluster: Cluster | None = None,
    cpu_default: int | None = None,
    mesh: MeshSettings | None = None,
) -> Devices:
    """Start JAX on `count` devices in this process, or on all. Print the result: it is a job's first line.

    A CPU simulates `cpu_default` devices if neither `count` nor JAX's own variables give a number.
    """
    if deterministic:
        _add_xla_flags(_DETERMINISTIC_FLAGS)
    if (count or cpu_default or 1) > 1 and _expects_cpu():
        _add_xla_flags(_PATIENT_CPU_FLAGS)
    import jax

    if mesh is not None and mesh.model > 1 and _expects_cpu():
        shards = count or max(cpu_default or 1, _option("jax_num_cpu_devices"), MOST_CPU_DEVICES)
        os.environ.setdefault("PJRT_NPROC", str(max(usable_cores(), THREADS_PER_SHARD * shards)))
    _enable_compilation_cache()
    has_flag = _CPU_COUNT_FLAG in os.environ.get("XLA_FLAGS", "")
    if count is not None:
        _ask_for(count)
    elif cpu_default and not has_flag and _option("jax_num_cpu_devices") < 0:
        with contextlib.suppress(RuntimeError):  # JAX has started already
            jax.config.update("jax_num_cpu_devices", cpu_default)
    if cluster is not None:
        cluster.join(count)
    try:
        local = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if JAX_PLATFORMS names only absent devices
        cause = str(error).partition("\n")[0] or f"none of the kind {_option('jax_platforms')} was found"
        raise InputError(f"JAX cannot start its devices ({cause}). {_GPU_ADVICE}") from None
    if cluster is not None:
        _share_compilations(Hosts.current())
    if jax.process_index():
        mute()
    platform = local[0].platform
    if platform == "cpu" and not _expects_cpu():
        raise InputError(f"This machine has an NVIDIA GPU that JAX cannot use. {_GPU_ADVICE}")
    if count is not None and len(local) != count:
        raise InputError(
            f"--devices is {count}, but JAX has {len(local)} × {local[0].device_kind} here. "
            f"Give --devices {len(local)}, or leave it out."
        )
    kind, simulated = local[0].device_kind, platform == "cpu" and len(local) > 1
    return Devices(platform, kind, jax.device_count(), jax.process_count(), simulated, deterministic)


def quickest_cpu_devices(config: Config) -> int:
    """The embedded base's matmuls are too small to split over cores, so each core gets its own worlds."""
    compiled_whole = config.agent.traits.has_base and not config.agent.traits.generates
    if not compiled_whole or (config.model.base, config.mesh) != (EMBEDDED_NAME, MeshSettings()):
        return 1
    most = min(usable_cores(), MOST_CPU_DEVICES)
    return max(count for count in range(1, most + 1) if config.rollout.worlds % count == 0)


def cache_folder() -> Path:
    """Where compiled programs are kept, unless JAX_COMPILATION_CACHE_DIR names another place."""
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default), "tribes-jax", "jax")  # noqa: PTH111


def _option(name: str) -> Any:
    import jax

    return jax.config.values[name]


def _add_xla_flags(wanted: tuple[str, ...]) -> None:
    """A flag that the user has set keeps its value."""
    given = os.environ.get("XLA_FLAGS", "")
    added = [item for item in wanted if item.partition("=")[0] not in given]
    os.environ["XLA_FLAGS"] = " ".join([*given.split(), *added])


def _ask_for(count: int) -> None:
    import jax

    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        return  # JAX has started already; the caller checks the count that it has
    if _option("jax_cuda_visible_devices") == "all":
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(count))))


def _enable_compilation_cache() -> None:
    import jax

    folder = _option("jax_compilation_cache_dir")
    folder = str(cache_folder()) if folder is None else folder
    if folder and "://" not in folder:
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            folder = ""  # the job only starts more slowly
    jax.config.update("jax_compilation_cache_dir", folder or None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


def _share_compilations(hosts: Hosts) -> None:
    """Keep the cache only if all processes see the same one.

    Only rank 0 writes it, and on GPUs the processes with a cache miss would wait forever for one with a hit.
    """
    import jax

    folder = _option("jax_compilation_cache_dir")
    local = bool(folder) and "://" not in folder
    with contextlib.ExitStack() as undo:

        def leave_mark() -> str | None:
            if not local:
                return folder
            return Path(undo.enter_context(tempfile.NamedTemporaryFile(dir=folder)).name).name

        mark = hosts.decide("cache mark", leave_mark)
        same = bool(mark) and (Path(folder, str(mark)).exists() if local else mark == folder)
        if not all(hosts.gather("cache shared", same)):
            jax.config.update("jax_compilation_cache_dir", None)


def _has_nvidia_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and any(Path(name).exists() for name in _NVIDIA_FILES)


def _expects_cpu() -> bool:
    chosen = (_option("jax_platforms") or "").strip().lower().startswith("cpu")
    return chosen or not _has_nvidia_gpu()
