"""How a model computes on a kind of device. Every choice here gives the same numbers, up to rounding."""

from collections.abc import Callable
from dataclasses import dataclass

from tribes_models.shape import Shape


@dataclass(frozen=True)
class FusedKernel:
    """A bfloat16 GPU kernel that replaces plain XLA. Each module in `fused` defines one `KERNEL`."""

    name: str
    operation: str  # one of `comparison.CASES`
    function: Callable  # with `interpret=True` it must run on a CPU, for the tests
    supports: Callable[[Shape, float], bool]  # this model, on a GPU of this CUDA compute capability


@dataclass(frozen=True)
class Kernels:
    """Chosen once by `choice.kernels_for`, from the devices that a model is built for."""

    platform: str = "gpu"  # "cpu", or "gpu" for any accelerator
    # Block sizes, in tokens. A CPU needs a block to fit its caches, and an accelerator needs few launches.
    attention_block: int = 1024
    longest_plain_row: int = 1024  # longer sequences use blockwise attention
    logit_block: int = 512  # positions whose logits exist at once
    expert_rows_per_read: int = 512  # reading an expert's weights takes as long as multiplying this many rows
    most_transposed_rows: int = 0  # a matmul with no more rows than this has its operands swapped
    # On a CPU, XLA multiplies in bfloat16 only if the result is float32. Otherwise it upcasts both operands.
    float32_results: bool = False
    fused: tuple[FusedKernel, ...] = ()

    def fused_for(self, operation: str) -> Callable | None:
        """None leaves the operation to plain XLA."""
        return next((kernel.function for kernel in self.fused if kernel.operation == operation), None)

    def names(self) -> dict[str, str]:
        """The fused kernel in use, for each operation that has one."""
        return {kernel.operation: kernel.name for kernel in reversed(self.fused)}


XLA = Kernels()  # the reference for all other kernels
CPU = Kernels(
    "cpu",
    attention_block=64,
    longest_plain_row=320,
    logit_block=128,
    expert_rows_per_read=64,
    most_transposed_rows=128,
    float32_results=True,
)


def plain_kernels(platform: str) -> Kernels:
    return CPU if platform == "cpu" else XLA
