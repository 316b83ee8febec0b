"""Choosing a model's kernels from the devices that it is built for."""

from functools import cache
from typing import Any

import jax
from jax.sharding import Mesh

from tribes_models.decoder import LanguageModel
from tribes_models.kernels import CPU, XLA, FusedKernel, Kernels
from tribes_models.kernels.comparison import error_against_xla
from tribes_models.kernels.fused import fused_kernels, warn_of_fallback
from tribes_models.parameters import MODEL_AXIS
from tribes_models.shape import Shape

AMPERE = 8.0
GPU_OPTIONS: dict[str, Any] = {
    # cuBLAS adds LoRA's output within the base's matmul, and needs no kernel compiled.
    "xla_gpu_enable_triton_gemm": False,
    # To merge matmuls that share an input, XLA would concatenate their weights at every call.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
# XLA slices bfloat16 weights as float32. These passes would convert all layers' before the loop over them.
CPU_BFLOAT16_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion,while-loop-expensive-invariant-code-motion"
}

TOLERANCE = 0.03  # rounding to bfloat16 gives about 0.005


def target_device(mesh: Any = None) -> Any:
    """One of the mesh's devices in this process. Without a mesh, JAX's default device."""
    return mesh.local_devices[0] if isinstance(mesh, Mesh) else jax.local_devices()[0]


def kernels_for(shape: Shape, dtype: str, mesh: Mesh | None = None) -> Kernels:
    """With each fused kernel that suits the device, and that matches plain XLA when run on it."""
    device = target_device(mesh)
    if device.platform == "cpu":
        return CPU
    split = mesh is not None and mesh.shape[MODEL_AXIS] > 1
    candidates = suitable_kernels(shape, dtype, capability_of(device), split).fused
    return Kernels(fused=tuple(kernel for kernel in candidates if matches_xla(kernel, shape, device)))


def compiler_options(mesh: Any, arguments: Any = None) -> dict[str, Any] | None:
    """For a `jax.jit` on this mesh, whose `arguments` hold a model. It has only options that XLA knows."""
    options = GPU_OPTIONS
    if target_device(mesh).platform == "cpu":
        leaves = jax.tree.leaves(arguments, is_leaf=lambda node: isinstance(node, LanguageModel))
        converts = any(isinstance(own, LanguageModel) and own.activation_dtype != own.dtype for own in leaves)
        options = CPU_BFLOAT16_OPTIONS if converts else {}
    return {name: value for name, value in options.items() if _is_known(name, value)} or None


@cache
def _is_known(option: str, value: Any) -> bool:
    try:
        jax.jit(jax.lax.neg, compiler_options={option: value}).lower(0.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def suitable_kernels(shape: Shape, dtype: str, capability: float, split: bool) -> Kernels:
    """Those that an NVIDIA GPU of this compute capability should be able to run. Nothing is run."""
    # The compiler cannot shard a fused kernel by head, and float32 is for exact results.
    if split or dtype != "bfloat16" or capability < AMPERE:
        return XLA
    return Kernels(fused=tuple(kernel for kernel in fused_kernels() if kernel.supports(shape, capability)))


def matches_xla(kernel: FusedKernel, shape: Shape, device: Any) -> bool:
    """False, with a warning, for a kernel that raises or gives other numbers."""
    try:
        if (error := error_against_xla(kernel, shape, device)) <= TOLERANCE:
            return True
        reason = f"its results differ from XLA's, with a relative error of {error:.2g}"
    except Exception as raised:  # what is raised depends on the versions of JAX, cuDNN and the driver
        reason = str(raised).partition("\n")[0]
    warn_of_fallback(kernel.name, reason)
    return False


def capability_of(device: Any) -> float:
    try:
        return float(getattr(device, "compute_capability", 0))
    except ValueError:  # an AMD GPU gives a name
        return 0
