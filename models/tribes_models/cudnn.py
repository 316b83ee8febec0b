"""cuDNN's fused attention. It raises where it cannot run, so it is used only after a trial on the device."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from tribes_models.shape import Shape

SHORTEST_CUDNN_ROW = 17  # odd, and so the length of the trial
HOPPER = 9.0


def cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def cudnn_allows(shape: Shape, dtype: str, capability: float) -> bool:
    """By its documented limits, on an NVIDIA GPU of this compute capability."""
    widest = 256 if capability >= HOPPER else 128
    return dtype == "bfloat16" and capability >= 8 and shape.head_dim % 8 == 0 and shape.head_dim <= widest


def cudnn_works(shape: Shape, dtype: str, mesh: Mesh | None) -> bool:
    device = jax.local_devices()[0]
    # It wants q, k and v split alike, which a base with fewer KV heads than devices cannot offer.
    if (mesh is not None and mesh.shape["model"] > 1) or not cudnn_allows(shape, dtype, _capability(device)):
        return False
    try:
        if _agrees_with_xla(shape, device):
            return True
        reason = "its results differ from XLA's"
    except Exception as error:  # what is raised depends on the versions of JAX, cuDNN and the driver
        reason = str(error).partition("\n")[0]
    warnings.warn(f"cuDNN attention is left out, and XLA's used instead: {reason}", stacklevel=2)
    return False


def _capability(device: Any) -> float:
    try:
        return float(getattr(device, "compute_capability", 0))
    except ValueError:  # an AMD GPU gives a name
        return 0


def _agrees_with_xla(shape: Shape, device: Any) -> bool:
    """Both passes, inside `shard_map` and a loop as in training."""
    generator = np.random.default_rng(0)
    inputs = [
        jnp.asarray(
            generator.standard_normal((1, 2, SHORTEST_CUDNN_ROW, heads, shape.head_dim)), jnp.bfloat16
        )
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    ]

    def gradients(attention: Any) -> list[np.ndarray]:
        gradient = jax.grad(lambda qkv: jnp.square(attention(*qkv).astype(jnp.float32)).sum())
        mapped = jax.shard_map(
            lambda stacked: jax.lax.map(gradient, stacked),
            mesh=Mesh(np.array([device]), "trial"),
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            check_vma=False,
        )
        return [np.asarray(leaf, np.float32) for leaf in jax.jit(mapped)(inputs)]

    expected = gradients(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True))
    pairs = zip(gradients(cudnn_attention), expected, strict=True)
    return all(np.abs(found - wanted).max() <= 0.05 * np.abs(wanted).max() for found, wanted in pairs)
