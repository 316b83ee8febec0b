"""An H100's time for optimised HLO. A kernel takes the longest of its memory traffic, FLOPs and launch.

Hits in the L2 cache are left out, which makes it too high. Kernels are taken to reach the rates below, which
makes it too low.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.h100.hlo import Module, Op
from tribes_models.kernels.fused import (
    pallas_convolution,
    pallas_decode_attention,
    pallas_delta_rule,
    pallas_delta_step,
)

BANDWIDTH = 3.0e12  # bytes/s of a large copy; the data sheet has 3.35e12
LINK_BANDWIDTH = 360e9  # bytes/s each way; four fifths of NVLink's
LAUNCH = 3e-6  # seconds
HOST_WAIT = 10e-6  # for a loop's condition or a branch's number to reach the host
# Operations a second. A large bfloat16 product reaches 800e12; the others get the same share of their peaks.
RATES = {"bf16": 800e12, "f16": 800e12, "tf32": 400e12, "f32": 54e12, "elementwise": 27e12}
SPECIAL_FUNCTION = 8  # operations: there is one such unit to eight others

_NO_KERNEL = re.compile(
    r"parameter|constant|(get-)?tuple(-element)?|bitcast|(partition|replica)-id|opt-barrier|after-all"
    r"|add-dependency|.*-(done|update)"
)
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-permute")
_VIEWS = {"bitcast", "reshape", "transpose", "copy", "convert"}
_PICKS = {"slice", "dynamic-slice", "gather"}
_PATCHES = {"dynamic-update-slice": 1, "scatter": -1}  # in place; the operand that they write
_INDEXING = _VIEWS - {"convert"} | _PICKS | {"broadcast", "concatenate", "pad", "reverse", "iota"}
_SPECIAL = re.compile(r"exponential.*|log.*|tanh|r?sqrt|power|sine|cosine|divide|remainder|erf")


class Cost(NamedTuple):
    seconds: float = 0
    kernels: float = 0
    bytes: float = 0
    flops: float = 0  # of matrix products

    def plus(self, other: "Cost", times: float = 1) -> "Cost":
        return Cost(*(own + times * more for own, more in zip(self, other, strict=True)))


class Roofline:
    """`trips(loop)` is the mean length of a data-dependent loop. Slots are `filled` to this share."""

    def __init__(self, text: str, trips: Callable[[Op], float], filled: float = 1) -> None:
        self.module, self.trips, self.filled = Module(text), trips, filled

    def by(self, label: Callable[[Op], str]) -> dict[str, Cost]:
        """The costs of the whole program under each label, the largest first."""
        totals: dict[str, Cost] = {}
        for op, cost, times in self._run(self.module.entry, 1):
            totals[label(op)] = totals.get(label(op), Cost()).plus(cost, times)
        return dict(sorted(totals.items(), key=lambda item: -item[1].seconds))

    def scope(self, op: Op) -> str:
        """A fusion is labelled by its matrix product, if it has one."""
        inside = self._inside(op)[::-1]
        return next(
            filter(None, (own.scope for own in [*(x for x in inside if x.opcode == "dot"), op, *inside])), ""
        )

    def _run(self, ops: list[Op], times: float) -> Iterator[tuple[Op, Cost, float]]:
        for op in ops:
            if op.opcode == "while":
                known = op.find(r'known_trip_count":\{"n":"(\d+)')
                trips = int(known) if known else self.trips(op)
                yield from self._run(*self.module.called(op, "body"), times * trips)
                if not known:
                    yield from self._run(*self.module.called(op, "condition"), times * (trips + 1))
                    yield op, Cost(HOST_WAIT), times * (trips + 1)
            elif op.opcode == "conditional":  # the most expensive branch
                branches = [list(self._run(branch, times)) for branch in self.module.called(op)]
                yield from max(branches, key=lambda own: sum(cost.seconds * n for _, cost, n in own))
                yield op, Cost(HOST_WAIT), times
            elif op.opcode in ("call", "async-start"):
                yield from self._run(self.module.called(op)[0], times)
            elif not _NO_KERNEL.fullmatch(op.opcode) and op.target != "AllocateBuffer":
                yield op, self._kernel(op), times

    def _kernel(self, op: Op) -> Cost:
        if _COLLECTIVE.match(op.opcode):  # a ring sends each byte at most twice
            sent = sum(operand.bytes for operand in op.operands) if "reduce" in op.opcode else op.bytes / 2
            return Cost(2 * sent / LINK_BANDWIDTH + LAUNCH, 1, 2 * sent)
        work, moved = _decoding_kernel(op, self.filled) or (self._arithmetic(op), self._traffic(op))
        computing = sum(count / RATES.get(kind, RATES["f32"]) for kind, count in work.items())
        launches = _sort_passes(op) if op.opcode == "sort" else 1
        seconds = max(launches * moved / BANDWIDTH, computing, launches * LAUNCH)
        return Cost(seconds, launches, launches * moved, work.total() - work["elementwise"])

    def _inside(self, op: Op) -> list[Op]:
        return self.module.called(op, "calls")[0] if op.opcode == "fusion" else []

    def _arithmetic(self, op: Op) -> Counter:
        if op.opcode == "fusion":
            return sum(map(self._arithmetic, self._inside(op)), Counter())
        if op.opcode == "dot" or (op.target.startswith("__cublas") and "Solve" not in op.target):
            left = op.operands[0].arrays[0]
            axes = re.findall(r"\d+", op.find(r'lhs_contracting_dim\w*"?[=:].([^}\]]*)'))
            rounded = left.dtype == "f32" and "highest" not in op.attributes.lower()
            depth = math.prod(left.shape[int(axis)] for axis in axes)
            return Counter({"tf32" if rounded else left.dtype: 2 * depth * op.arrays[0].elements})
        if "triton" in op.target:
            return _pallas_arithmetic(op)
        if op.opcode == "custom-call" and not re.search("cub|topk", op.target, re.IGNORECASE):
            raise ValueError(f"The arithmetic of {op.target} is not known.")
        if _NO_KERNEL.fullmatch(op.opcode) or op.opcode in _INDEXING or op.opcode == "dynamic-update-slice":
            return Counter()
        if op.opcode == "reduce-window":
            count = op.elements * math.prod(map(int, op.find(r"window=\{size=(\w+)").split("x")))
        elif op.opcode == "sort":
            count = op.elements * math.log2(max(2, *op.arrays[0].shape)) ** 2
        elif op.opcode in ("reduce", "scatter"):
            count = op.operands[0 if op.opcode == "reduce" else -1].elements * len(op.arrays)
        else:
            count = op.elements * (SPECIAL_FUNCTION if _SPECIAL.fullmatch(op.opcode) else 1)
        return Counter(elementwise=count)

    def _traffic(self, op: Op) -> float:
        if inside := self._inside(op):
            return sum(_read(own) for own in inside if own.opcode == "parameter") + _written(inside[-1])
        if op.opcode in _PICKS or op.opcode in _PATCHES:
            return 2 * _written(op)
        return _written(op) + sum(operand.bytes for operand in set(op.operands))


def _read(op: Op) -> float:
    """The bytes of a fusion's parameter that its users take."""

    def taken_by(user: Op) -> float:
        if user.opcode in _VIEWS:
            return op.bytes * _read(user) / max(user.bytes, 1)
        if user.operands[0] is not op:
            return op.bytes
        return user.bytes if user.opcode in _PICKS else 0 if user.opcode in _PATCHES else op.bytes

    return min(op.bytes, sum(map(taken_by, op.users))) if op.users else op.bytes


def _written(op: Op) -> float:
    if op.opcode in ("tuple", "bitcast"):
        return sum(map(_written, op.operands))
    if op.opcode in _PATCHES:
        return op.operands[_PATCHES[op.opcode]].bytes
    return op.arrays[0].bytes if op.target.startswith("__cublas") else op.bytes  # the rest is work space


def _sort_passes(op: Op) -> int:
    """A bitonic sort merges within tiles of 2,048 in one launch, and takes one for each longer stride."""
    beyond = max(0, math.ceil(math.log2(max(1, *op.arrays[0].shape))) - 11)
    return 1 + beyond * (beyond + 3) // 2


def _delta_rule_arithmetic(name: str, programs: int, length: int, dim: int) -> Counter:
    """FLOPs of products by the operands' type, and other operations. A program takes one head of one row."""
    block = pallas_delta_rule.BLOCK
    blocks = length // block
    below = blocks * (blocks - 1) // 2  # pairs of blocks below the diagonal
    pair, with_state, square = 2 * block * block * dim, 2 * block * dim * dim, block * block
    if name == pallas_delta_rule.FORWARD:
        doublings = block.bit_length() - 2
        products = 4 * (blocks + below) * pair + 2 * blocks * with_state
        inverse = blocks * 2 * doublings * 2 * block**3
        others = (blocks + below) * 24 * square + blocks * (doublings * 8 * square + 8 * block * dim)
    else:
        products = ((4 + 8) * (blocks + below) - blocks) * pair + 4 * blocks * with_state
        inverse = 0
        others = 3 * (blocks + below) * 24 * square + blocks * 32 * block * dim
    return Counter(bf16=products * programs, tf32=inverse * programs, elementwise=others * programs)


def _convolution_arithmetic(batch: int, length: int, width: int, reach: int) -> Counter:
    block, channels = pallas_convolution.BLOCK, pallas_convolution.CHANNELS
    blocks, programs = length // block, batch * width // channels
    rows = reach * (block * blocks * (blocks + 1) // 2 + pallas_convolution.STATE_ROWS * blocks)
    others = 2 * rows * (block + channels) + 2 * length * channels
    return Counter(bf16=2 * rows * block * channels * programs, elementwise=others * programs)


def _decoding_kernel(op: Op, filled: float) -> tuple[Counter, float] | None:
    """Its arithmetic and traffic. It is given the whole cache, but touches one layer of its rows' slots."""
    if "triton" not in op.target:
        return None
    if pallas_decode_attention.NAME in op.attributes:
        q, keys = (operand.arrays[0] for operand in op.operands[:2])
        read = 2 * q.shape[0] * math.prod(keys.shape[2:]) * filled
        return Counter(bf16=2 * pallas_decode_attention.QUERIES * read), 2 * read + op.bytes
    if pallas_delta_step.NAME in op.attributes:
        touched = op.arrays[0].shape[0] * math.prod(op.operands[0].arrays[0].shape[2:])
        return Counter(elementwise=7 * touched), 2 * 4 * touched
    return None


def _pallas_arithmetic(op: Op) -> Counter:
    for name in (pallas_delta_rule.FORWARD, pallas_delta_rule.BACKWARD):
        if name in op.scope or name in op.attributes:
            q, _, _, scalars = (operand.arrays[0] for operand in op.operands[:4])
            *batch, heads, _, length = scalars.shape
            return _delta_rule_arithmetic(name, math.prod(batch) * heads, length, q.shape[-1] // heads)
    if pallas_convolution.NAME in op.attributes:
        *batch, length, width = op.operands[0].arrays[0].shape
        reach = op.operands[2].arrays[0].shape[-2]
        return _convolution_arithmetic(math.prod(batch), length, width, reach)
    raise ValueError(f"The arithmetic of the Pallas kernel {op.name} is not known.")
