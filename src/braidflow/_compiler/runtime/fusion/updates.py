"""An optimizer's update as part of a fused kernel.

Hyperparameters reach the kernel in a small tensor, so a new learning rate compiles nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braidflow._compiler.ir.plan import Instruction
from braidflow._compiler.runtime.dataflow import spec_of
from braidflow._eager.optim.updates import GroupUpdate, Options, count_steps

_NUMBERS = 8
_dtype = attrgetter("dtype")


class _Rule(NamedTuple):
    numbers: Callable[[GroupUpdate], Any]
    """This step's numbers: one row for all variables, or a row for each."""
    apply: Callable[..., None]
    """Takes a variable, its gradient, its slots by name, and its numbers."""


class FusedUpdate:
    def __init__(self, instruction: Instruction) -> None:
        self._number = instruction.args[1]
        self.variables = instruction.inputs[1 : 1 + len(instruction.inputs) // 2]
        with torch.inference_mode(False):
            dtype = functools.reduce(
                torch.promote_types, (spec_of(v).dtype for v in self.variables)
            )
            self._numbers = torch.zeros(len(self.variables), _NUMBERS, dtype=dtype, device="cpu")
        self._array = self._numbers.numpy()

    def add_operands(self, groups: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
        """Append the numbers and the slots, and return what else the kernel depends on."""
        group = self._group = groups[self._number]
        slots = [slot for name, column in group.slots.items() if name != "step" for slot in column]
        tensors += [self._numbers, *slots]
        return group.algorithm.name, *group.slots, *map(_dtype, slots)

    def set_numbers(self) -> None:
        self._array[:] = RULES[self._group.algorithm.name].numbers(self._group)

    def evaluate(self, operands: list[Any], added: Iterator[Tensor]) -> None:
        count, numbers = len(self.variables), next(added)
        names = [name for name in self._group.slots if name != "step"]
        columns = {name: [next(added) for _ in range(count)] for name in names}
        for row, (variable, grad) in enumerate(zip(operands, operands[count:], strict=False)):
            slots = {name: column[row] for name, column in columns.items()}
            own = [numbers[row, place].to(variable.dtype) for place in range(_NUMBERS)]
            RULES[self._group.algorithm.name].apply(variable, grad, slots, *own)


def _adam_numbers(options: Options, step: float, decoupled: bool, sign: int = 1) -> Any:
    lr, decay, (beta1, beta2) = float(options["lr"]), options["weight_decay"], options["betas"]
    kept, penalty = (1 - lr * decay, 0) if decoupled else (1, decay)
    corrections = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
    return sign, penalty, kept, 1 - beta1, 1 - beta2, *corrections, options["eps"]


def _flow_adam_numbers(group: GroupUpdate) -> Any:
    step = group.step if group.options["do_bias_correction"] else math.inf
    return _adam_numbers(group.options, step, group.algorithm.name == "adamw")


def _torch_adam_numbers(group: GroupUpdate) -> Any:
    count_steps(group.slots["step"])
    options, steps = group.options, list(map(Tensor.item, group.slots["step"]))
    settings = options["decoupled_weight_decay"], -1 if options["maximize"] else 1
    alike = steps.count(steps[0]) == len(steps)
    return [_adam_numbers(options, step, *settings) for step in (steps[:1] if alike else steps)]


def _adam(variable: Tensor, grad: Tensor, slots: dict[str, Tensor], *numbers: Tensor) -> None:
    sign, penalty, kept, rate1, rate2, step_size, correction, eps = numbers
    grad = grad * sign + _decay(variable, penalty)
    mean, square = slots["exp_avg"], slots["exp_avg_sq"]
    mean += (grad - mean) * rate1
    square.copy_(square * (1 - rate2) + grad * grad * rate2)
    if (largest := slots.get("max_exp_avg_sq")) is not None:
        square = largest.copy_(torch.maximum(largest, square))
    variable.copy_(variable * kept - step_size * mean / (square.sqrt() * correction + eps))


def _sgd_numbers(group: GroupUpdate) -> Any:
    options = group.options
    lr, momentum = float(options["lr"]) * (-1 if options["maximize"] else 1), options["momentum"]
    shares = (1, momentum) if options["nesterov"] else (0, 1)
    return lr, options["weight_decay"], momentum, 1 - options["dampening"], *shares, 0, 0


def _sgd(variable: Tensor, grad: Tensor, slots: dict[str, Tensor], *numbers: Tensor) -> None:
    lr, penalty, momentum, intake, of_grad, of_velocity, *_ = numbers
    grad = grad + _decay(variable, penalty)
    if (velocity := slots.get("momentum_buf")) is not None:
        velocity.copy_(velocity * momentum + grad * intake)
        grad = grad * of_grad + velocity * of_velocity
    variable -= lr * grad


def _decay(variable: Tensor, penalty: Tensor) -> Tensor:
    """An infinite entry, such as the bias of a masked class, must not meet a factor of zero."""
    return torch.where(penalty != 0, variable, 0) * penalty


RULES = {
    "adam": _Rule(_flow_adam_numbers, _adam),
    "adamw": _Rule(_flow_adam_numbers, _adam),
    "torch_adam": _Rule(_torch_adam_numbers, _adam),
    "sgd": _Rule(_sgd_numbers, _sgd),
}
