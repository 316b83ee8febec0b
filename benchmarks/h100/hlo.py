"""Reading the text of optimised HLO."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

_HEADER = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
_LINE = re.compile(r"^ +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][\w-]*)\((?P<rest>.*)$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return self.elements * int((re.findall(r"\d+", self.dtype) or [8])[0]) / 8


@dataclass(eq=False)
class Op:
    name: str
    opcode: str
    arrays: list[Array]  # its results
    operands: list["Op"]
    attributes: str
    users: list["Op"] = field(default_factory=list)

    @cached_property
    def bytes(self) -> float:
        return sum(array.bytes for array in self.arrays)

    @property
    def elements(self) -> int:
        return sum(array.elements for array in self.arrays)

    @property
    def scope(self) -> str:
        """JAX's name stack, with its `named_scope`s."""
        return self.find(r'op_name="([^"]*)"')

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="([^"]*)"')

    def find(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Module:
    """Each computation is a list of operations in their order, with the root last."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Op]] = {}
        named: dict[str, Op] = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                ops = self.computations[header["name"]] = []
                if header["entry"]:
                    self.entry = ops
            elif found := _LINE.match(line):
                operands, _, attributes = found["rest"].partition(")")
                arrays = [
                    Array(dtype, tuple(int(n) for n in shape.split(",") if n))
                    for dtype, shape in _ARRAY.findall(found["type"])
                ]
                inputs = [named[name] for name in re.findall(r"%([^\s,]+)", operands)]
                op = named[found["name"]] = Op(found["name"], found["opcode"], arrays, inputs, attributes)
                ops.append(op)
                for operand in dict.fromkeys(inputs):
                    operand.users.append(op)

    def called(self, op: Op, role: str = r"\w+") -> list[list[Op]]:
        """The computations that its attributes name, such as a loop's `body`."""
        lists = re.findall(rf"\b{role}=(\{{%[^}}]*\}}|%[^\s,]+)", op.attributes)
        names = [name for own in lists for name in re.findall(r"%([^\s,}]+)", own)]
        return [self.computations[name] for name in names if name in self.computations]
