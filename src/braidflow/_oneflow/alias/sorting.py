"""`sort`, `argsort` and `topk` that keep equal elements in their order, as OneFlow's do."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from braidflow._base.errors import ArgumentError
from braidflow._eager import ops
from braidflow._tensor.local import Tensor


@functools.cache
def install() -> None:
    """Give braidflow's tensors the methods, once. PyTorch's own tensors keep theirs."""
    methods = {"sort": _stable(torch.sort), "argsort": _stable(torch.argsort), "topk": topk}
    for name, method in methods.items():
        setattr(Tensor, name, method)


def _stable(unstable: Callable[..., object]) -> Callable[..., object]:
    def function(
        input: torch.Tensor,
        dim: int = -1,
        descending: bool = False,
        *,
        stable: bool = True,
        axis: int | None = None,
    ) -> object:
        dim = dim if axis is None else axis
        return unstable(input, dim=dim, descending=descending, stable=stable)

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
) -> torch.return_types.topk:
    """The `k` largest or smallest elements, or all if there are fewer. Of equal ones, the first.

    The result is always sorted. `torch.topk` is faster on long axes, but breaks ties in any order.
    """
    if k < 0:
        raise ArgumentError(f"k must be at least 0, not {k}")
    dim = axis if dim is None else dim
    if input.ndim == 0:
        return torch.topk(input, k, dim)
    ordered = torch.sort(input, dim=dim, descending=largest, stable=True)
    count = min(k, input.shape[dim])
    values, indices = (
        each.narrow(dim, 0, count).clone(memory_format=torch.contiguous_format) for each in ordered
    )
    return torch.return_types.topk((values, indices))


FUNCTIONS = {"sort": sort, "argsort": argsort, "topk": topk}
"""What `oneflow` and its raw ops have in place of braidflow's functions of these names."""
