"""An optimizer's update as part of a fused kernel.

Hyperparameters reach the kernel in a small tensor, so a new learning rate compiles nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from braidflow._compiler.ir.plan import Instruction, spec_of
from braidflow._eager.optim.updates import (
    COEFFICIENT_COUNT,
    FORMULAS,
    GroupUpdate,
    count_steps,
)

RULES = FORMULAS
_dtype = attrgetter("dtype")


class FusedUpdate:
    """One update instruction in a fused region: its formula, and the operands that it adds."""

    def __init__(self, instruction: Instruction) -> None:
        self._number = instruction.args[1]
        self.variables = instruction.inputs[1 : 1 + len(instruction.inputs) // 2]
        with torch.inference_mode(False):
            dtype = functools.reduce(
                torch.promote_types, (spec_of(v).dtype for v in self.variables)
            )
            self._coefficients = torch.zeros(
                len(self.variables), COEFFICIENT_COUNT, dtype=dtype, device="cpu"
            )
        self._array = self._coefficients.numpy()

    def add_operands(
        self, groups: Sequence[GroupUpdate], tensors: list[Tensor]
    ) -> tuple[object, ...]:
        """Append the coefficients and the slots, and return what else the kernel depends on."""
        group = self._group = groups[self._number]
        slots = [slot for name, column in group.slots.items() if name != "step" for slot in column]
        tensors += [self._coefficients, *slots]
        return group.algorithm.name, *group.slots, *map(_dtype, slots)

    def set_numbers(self) -> None:
        """Count the step, and write its coefficients where the kernel reads them."""
        group = self._group
        count_steps(group.slots.get("step", []))
        formula = FORMULAS[group.algorithm.name]
        self._array[:] = formula.coefficients(group.slots, group.options, group.step)

    def evaluate(self, operands: list[Any], added: Iterator[Tensor]) -> None:
        """Apply the formula, for tracing. `added` yields what `add_operands` appended."""
        count, coefficients = len(self.variables), next(added)
        names = [name for name in self._group.slots if name != "step"]
        columns = {name: [next(added) for _ in range(count)] for name in names}
        for row, (variable, grad) in enumerate(zip(operands, operands[count:], strict=False)):
            slots = {name: column[row] for name, column in columns.items()}
            own = [
                coefficients[row, place].to(variable.dtype) for place in range(COEFFICIENT_COUNT)
            ]
            FORMULAS[self._group.algorithm.name].apply(variable, grad, slots, *own)
