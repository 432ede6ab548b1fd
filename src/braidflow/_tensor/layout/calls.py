"""An op call as data: the op and its arguments, with a `TensorSpec` in place of each tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from braidflow._base import torch_internals
from braidflow._base.sizes import SYMBOLIC, all_interned, interned
from braidflow._tensor.layout.regions import Shape


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


class TensorSpec(NamedTuple):
    """Everything about a tensor but its values. A global tensor's spec is that of the whole."""

    shape: Shape
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        shape, stride = all_interned(tensor.shape), all_interned(tensor.stride())
        return cls(shape, stride, interned(tensor.storage_offset()), tensor.dtype, tensor.device)

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> TensorSpec:
        """Describe a contiguous tensor."""
        shape = all_interned(shape)
        sizes = [max(size, 1) for size in shape]
        stride = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        return cls(shape, stride, 0, dtype, device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def reach(self) -> int:
        """How many elements the tensor's storage must have."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.offset + max(last, 0) + 1

    @property
    def axis_order(self) -> tuple[int, ...] | None:
        """The axes from outermost to innermost in memory, or None if that is the usual order."""
        long_axes = [axis for axis in range(self.ndim) if self.shape[axis] > 1]
        if any(self.stride[axis] == 0 for axis in long_axes):
            return None
        if long_axes == sorted(long_axes, key=lambda axis: -self.stride[axis]):
            return None
        return tuple(sorted(range(self.ndim), key=lambda axis: -self.stride[axis]))

    def resized(self, shape: Sequence[int]) -> TensorSpec:
        """Describe a dense tensor of the given shape, with its axes in this one's order."""
        order = self.axis_order or tuple(range(len(shape)))
        strides = self.dense([shape[axis] for axis in order], self.dtype, self.device).stride
        stride = tuple(strides[order.index(axis)] for axis in range(len(order)))
        return TensorSpec(all_interned(shape), stride, 0, self.dtype, self.device)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Operand:
    """Stands for the tensor at position `index` among a call's inputs, or among its outputs."""

    index: int


@dataclass(frozen=True, eq=False)
class Call:
    """An op with its arguments, in which every tensor is an `Operand`."""

    op: torch_internals.OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...] = ()
    returns: Any = None
    """The op's result, in which output number `i` is `Operand(i)`."""

    def __getitem__(self, name: str) -> Any:
        """Return the argument with this name in the op's schema, or its default."""
        position, default = _parameters(self.op)[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def get(self, name: str, default: object = None) -> Any:
        """Return the named argument, or `default` if the op has no such parameter."""
        return self[name] if name in _parameters(self.op) else default

    def spec(self, name: str) -> TensorSpec:
        """Return the spec of the named tensor argument."""
        return self.inputs[self[name].index]

    def replacing(self, **changes: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and keyword arguments, with some changed by name."""
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in changes.items():
            if (position := _parameters(self.op)[name][0]) < len(args):
                args[position] = value
            else:
                kwargs[name] = value
        return tuple(args), kwargs

    @functools.cached_property
    def written(self) -> tuple[int, ...]:
        """The indices of the inputs that the op changes in place."""
        names = [a.name for a in torch_internals.schema(self.op).arguments if a.is_write]
        return tuple(o.index for name in names for o in operands_in(self[name]))

    @property
    def is_random(self) -> bool:
        if torch.Tag.nondeterministic_seeded not in self.op.tags:
            return False
        return self.get("dropout_p") != 0 and self.get("train") is not False


def operands_in(argument: object) -> list[Operand]:
    items = argument if isinstance(argument, (list, tuple)) else [argument]
    return [item for item in items if isinstance(item, Operand)]


def abstracted(argument: object, tensors: list[torch.Tensor]) -> Any:
    """Replace the tensors in nested containers by operands, and append them to `tensors`."""
    if isinstance(argument, torch.Tensor):
        tensors.append(argument)
        return Operand(len(tensors) - 1)
    if type(argument) is list or type(argument) is tuple:
        return type(argument)(abstracted(item, tensors) for item in argument)
    if type(argument) is dict:
        return {name: abstracted(item, tensors) for name, item in argument.items()}
    return interned(argument) if isinstance(argument, SYMBOLIC) else argument


def filled(argument: Any, tensors: Sequence[object]) -> Any:
    """Replace each operand in nested containers by its entry in `tensors`."""
    kind = type(argument)
    if kind is Operand:
        return tensors[argument.index]
    if kind is list or kind is tuple:
        return kind([filled(item, tensors) for item in argument])
    if kind is dict:
        return {name: filled(item, tensors) for name, item in argument.items()}
    return argument


def flattened(result: object) -> list[torch.Tensor]:
    """Return the tensors in an op's result, in the order of `Call.outputs`."""
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, (list, tuple)):
        return [tensor for item in result for tensor in flattened(item)]
    return []


@functools.cache
def _parameters(op: torch_internals.OpOverload) -> dict[str, tuple[int, object]]:
    """Return each parameter's position and default, by name."""
    arguments = torch_internals.schema(op).arguments
    return {a.name: (position, a.default_value) for position, a in enumerate(arguments)}
