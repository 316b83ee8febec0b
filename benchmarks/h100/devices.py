"""H100s that exist only as a description, which is all that XLA's compiler needs."""

from typing import Any

from jax.experimental import topologies

CAPABILITY = 9.0
MEMORY = 84_942_979_072

# An H100 SXM, as the fields of XLA's GpuDeviceInfoProto.
_DEVICE = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.12.0"',
    "cub_version": '"3.1.2"',
    "device_interconnect_info": "{active_links: 18}",
}


def h100s(count: int) -> list[Any]:
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = (
        f'platform_name: "CUDA" device_description_str: {_DEVICE["name"]} '
        f"dnn_version_info: {{major: 9 minor: 12}} gpu_device_info: {{{fields}}}"
    )
    try:
        return topologies.get_topology_desc(
            "h100", "cuda", target_config=target, topology=f"1x1x{count}"
        ).devices
    except (RuntimeError, NotImplementedError) as error:
        raise SystemExit(f"XLA's CUDA compiler is not at hand ({error}). `make h100` installs it.") from None
