"""`sort`, `argsort` and `topk` that keep equal elements in their order, as OneFlow's do."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from braidflow._base.errors import ArgumentError
from braidflow._eager import ops
from braidflow._tensor.local import Tensor

_Result = torch.Tensor | tuple[torch.Tensor, ...]


@functools.cache
def install() -> None:
    """Give braidflow's tensors the methods, once. PyTorch's own tensors keep theirs."""
    methods = {"sort": _stable(torch.sort), "argsort": _stable(torch.argsort), "topk": topk}
    for name, method in methods.items():
        setattr(Tensor, name, method)


def _stable(unstable: Callable[..., _Result]) -> Callable[..., object]:
    def function(
        input: torch.Tensor,
        dim: int = -1,
        descending: bool = False,
        *,
        stable: bool = True,
        axis: int | None = None,
        out: _Result | None = None,
    ) -> object:
        dim = dim if axis is None else axis
        return _into(out, unstable(input, dim=dim, descending=descending, stable=stable))

    function.__name__ = function.__qualname__ = unstable.__name__
    function.__doc__ = f"`{unstable.__name__}`, with equal elements in their order."
    return function


sort, argsort = _stable(ops.sort), _stable(ops.argsort)


def topk(
    input: torch.Tensor,
    k: int,
    dim: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    *,
    axis: int = -1,
    out: _Result | None = None,
) -> _Result:
    """The `k` largest or smallest elements, or all if there are fewer. Of equal ones, the first.

    The result is always sorted. `torch.topk` is faster on long axes, but breaks ties in any order.
    """
    if k < 0:
        raise ArgumentError(f"k must be at least 0, not {k}")
    dim = axis if dim is None else dim
    if input.ndim == 0:
        return _into(out, torch.topk(input, k, dim))
    ordered = torch.sort(input, dim=dim, descending=largest, stable=True)
    count = min(k, input.shape[dim])
    values, indices = (
        each.narrow(dim, 0, count).clone(memory_format=torch.contiguous_format) for each in ordered
    )
    return _into(out, torch.return_types.topk((values, indices)))


def _into(out: _Result | None, result: _Result) -> _Result:
    """Return `result`, or `out` with its values. Indices may go to int32 or int64 tensors."""
    if out is None:
        return result
    if isinstance(result, torch.Tensor):
        return _into((out,), (result,))[0]  # type: ignore[arg-type]
    if isinstance(out, torch.Tensor) or len(out) != len(result):
        raise ArgumentError("out is a pair of tensors, for the values and the indices")
    *values, indices = (target.dtype for target in out)
    if indices not in (torch.int32, torch.int64) or values != [x.dtype for x in result[:-1]]:
        raise ArgumentError("out takes the values in their own dtype, and int32 or int64 indices")
    for target, value in zip(out, result, strict=True):
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return type(result)(tuple(out))


FUNCTIONS = {"sort": sort, "argsort": argsort, "topk": topk}
"""What `oneflow` and its raw ops have in place of braidflow's functions of these names."""
