"""Write a plan's instructions one by one, and know which register holds each value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from braidflow._compiler.ir.job import Origin, Value
from braidflow._compiler.ir.plan import Instruction, Register
from braidflow._tensor.comm import world
from braidflow._tensor.layout.calls import TensorSpec


class Emitter:
    def __init__(self, origin: Origin) -> None:
        self.instructions: list[Instruction] = []
        self.registers: dict[Value, Register] = {}
        self.origin = origin
        """That of the next instructions."""

    def emit(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        *outputs: Register,
        has_effect: bool = True,
    ) -> None:
        """Call a function on registers and constants."""
        call = Instruction.calling(function, arguments, outputs, self.origin, has_effect)
        self.instructions.append(call)

    def apply(
        self,
        function: Callable[..., Any],
        values: Sequence[Value],
        result: Value,
        aliases: bool = False,
        has_effect: bool = False,
    ) -> None:
        inputs = [self.registers[value] for value in values]
        output = self.define(result, inputs[0] if aliases else None)
        self.emit(function, inputs, output, has_effect=has_effect)

    def define(self, value: Value, owner: Register | None = None) -> Register:
        self.registers[value] = Register(local_spec(value), owner)
        return self.registers[value]


def holds(value: Value) -> bool:
    return value.layout is None or value.layout.holds(world.get_rank())


def local_spec(value: Value) -> TensorSpec:
    if value.layout is None or not value.layout.split_dims or not holds(value):
        return value.spec
    return value.spec.resized(value.layout.local_shape(value.spec.shape, world.get_rank()))
