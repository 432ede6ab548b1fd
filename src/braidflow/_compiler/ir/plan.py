"""A plan: one rank's part of a job, as calls on plain local tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from braidflow._compiler.ir.job import Order, Origin
from braidflow._tensor.layout.calls import Operand, TensorSpec, filled

_ONE_TENSOR = Operand(0)


@dataclass(frozen=True, eq=False)
class Register:
    """Holds a shard, or (with no spec) some other object such as a transfer in flight."""

    spec: TensorSpec | None = None
    owner: Register | None = None
    """The register whose memory this one may share."""

    @property
    def root(self) -> Register:
        return self if self.owner is None else self.owner.root


@dataclass(frozen=True, eq=False)
class Instruction:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    """With `Operand(i)` for `inputs[i]`; so are the keyword arguments."""
    inputs: tuple[Register, ...]
    outputs: tuple[Register, ...]
    origin: Origin
    kwargs: dict[str, Any] = field(default_factory=dict)
    returns: Any = _ONE_TENSOR
    """The shape of the function's result, with `Operand(i)` for `outputs[i]`."""
    has_effect: bool = False

    @classmethod
    def calling(
        cls,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        outputs: Sequence[Register],
        origin: Origin,
        has_effect: bool = False,
    ) -> Instruction:
        """Call a function on registers and constants. With several outputs it returns a list."""
        inputs = tuple(argument for argument in arguments if isinstance(argument, Register))
        numbers = iter(range(len(inputs)))
        args = tuple(Operand(next(numbers)) if isinstance(a, Register) else a for a in arguments)
        results = [*map(Operand, range(len(outputs)))]
        returns = results if len(results) > 1 else next(iter(results), None)
        return cls(function, args, inputs, tuple(outputs), origin, {}, returns, has_effect)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The positional arguments, with registers in place of operands."""
        return filled(self.args, self.inputs)


@dataclass(frozen=True, eq=False)
class Plan:
    name: str
    feeds: tuple[Register, ...]
    """For a whole step, the last is the list of the optimizers' update functions."""
    instructions: tuple[Instruction, ...]
    outputs: tuple[Register | None, ...]
    """None where this rank holds no part. None shares memory with a feed."""
    order: Order = ()
    """If there is one, it says when each section of the instructions runs, and how often."""
    carried: Mapping[Register, Register] = field(default_factory=dict)
    """A micro-batch finds in a key what the one before it left in the value."""
    totals: Mapping[Register, Register] = field(default_factory=dict)
    """Everyone finds in a key what the last micro-batch left in the value."""
    micro_batch: Register | None = None
    """Holds the number of the micro-batch."""
    constants: Mapping[Register, torch.Tensor] = field(default_factory=dict)
    """Registers that hold the same tensor in every step."""

    @property
    def results(self) -> list[Register]:
        """The registers that are read other than by instructions."""
        return [*filter(None, self.outputs), *self.carried.values(), *self.totals.values()]


def needed(
    instructions: Sequence[Instruction], results: Iterable[Register | None]
) -> tuple[Instruction, ...]:
    wanted = set(results)
    kept = []
    for instruction in reversed(instructions):
        if instruction.has_effect or not wanted.isdisjoint(instruction.outputs):
            kept.append(instruction)
            wanted.update(instruction.inputs)
    return tuple(reversed(kept))
