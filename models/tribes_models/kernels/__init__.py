"""How a model computes on some kind of device. Every choice here gives the same numbers, up to rounding."""

from collections.abc import Callable
from dataclasses import dataclass

import jax


@dataclass(frozen=True)
class Kernels:
    """Chosen once, from the devices that a model is built for: see `choice.kernels_for`."""

    platform: str  # "cpu", or "gpu" for any accelerator
    # Block sizes. A CPU wants a block to stay in its caches, and an accelerator wants few launches.
    attention_block: int
    longest_plain_row: int  # longer rows attend a block at a time
    logit_block: int  # places whose logits exist at once
    expert_rows_per_read: int  # reading an expert's weights takes as long as multiplying so many rows
    most_transposed_rows: int  # a product with no more rows than this has its operands swapped
    # XLA multiplies bfloat16 on a CPU only into a float32 result. For any other, it widens both operands.
    float32_results: bool
    # Kernels written for the device. None leaves the work to plain XLA.
    fused_attention: Callable[..., jax.Array] | None = None
    fused_delta_rule: Callable[..., tuple[jax.Array, jax.Array]] | None = None
    fused_convolution: Callable[..., tuple[jax.Array, jax.Array]] | None = None  # its backward pass

    def names(self) -> dict[str, str]:
        return {
            "attention": "cudnn" if self.fused_attention else "xla",
            "delta_rule": "pallas" if self.fused_delta_rule else "xla",
            "convolution": "pallas" if self.fused_convolution else "xla",
        }


CPU = Kernels(
    "cpu",
    attention_block=64,
    longest_plain_row=320,
    logit_block=64,
    expert_rows_per_read=64,
    most_transposed_rows=128,
    float32_results=True,
)
# Plain XLA on an accelerator: the reference for all other kernels.
XLA = Kernels(
    "gpu",
    attention_block=1024,
    longest_plain_row=1024,
    logit_block=512,
    expert_rows_per_read=512,
    most_transposed_rows=0,
    float32_results=False,
)


def plain_kernels(platform: str) -> Kernels:
    return CPU if platform == "cpu" else XLA
