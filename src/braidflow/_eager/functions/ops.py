"""Top-level ops whose arguments or results differ from PyTorch's, and methods as functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from braidflow._base.errors import ArgumentTypeError
from braidflow._tensor.local import tag
from braidflow._tensor.methods.oneflow import OneFlowMethods, softmax_dim

__all__ = [
    "addmm", "allclose", "argsort", "argwhere", "cast", "contiguous", "div_", "erfinv_", "expand",
    "flip", "index_add_", "log_softmax", "masked_fill_", "matmul", "meshgrid", "new_empty",
    "new_full", "new_ones", "new_zeros", "repeat", "softmax", "sort", "transpose", "view", "where",
]  # fmt: skip


def matmul(
    input: Tensor,
    other: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
) -> Tensor:
    """`alpha · input @ other`; each flag swaps the last two dimensions of its operand."""
    if transpose_a and input.ndim > 1:
        input = input.transpose(-1, -2)
    if transpose_b and other.ndim > 1:
        other = other.transpose(-1, -2)
    product = torch.matmul(input, other)
    return product if alpha == 1 else product * alpha


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, alpha: float = 1, beta: float = 1) -> Tensor:
    """`beta · input + alpha · mat1 @ mat2`."""
    return torch.addmm(input, mat1, mat2, alpha=alpha, beta=beta)


def allclose(
    input: Tensor, other: Tensor, atol: float = 1e-8, rtol: float = 1e-5, equal_nan: bool = False
) -> bool:
    """As `torch.allclose`, with the absolute tolerance first."""
    return torch.allclose(input, other, rtol, atol, equal_nan)


def transpose(
    input: Tensor, dim0: Any = None, dim1: int | None = None, *, perm: Sequence[int] | None = None
) -> Tensor:
    """Swap two dimensions, or reorder them all by one sequence."""
    if dim1 is not None and perm is None:
        return torch.transpose(input, dim0, dim1)
    orders = [order for order in (dim0, dim1, perm) if order is not None]
    if len(orders) != 1 or not isinstance(orders[0], Sequence):
        raise ArgumentTypeError("transpose takes two dimensions, or one permutation of them all")
    return torch.permute(input, tuple(orders[0]))


def flip(input: Tensor, dims: int | Sequence[int]) -> Tensor:
    """Reverse along one dimension or several."""
    return torch.flip(input, [dims] if isinstance(dims, int) else list(dims))


def softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Softmax; `dim` defaults to 0 for one or three dimensions, and otherwise to 1."""
    return torch.softmax(input, softmax_dim(input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """The logarithm of `softmax`, with the same default `dim`."""
    return torch.log_softmax(input, softmax_dim(input, dim), dtype)


def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> torch.return_types.sort:
    """The sorted values and their int32 indices."""
    values, indices = torch.sort(input, dim=dim, descending=descending, stable=stable)
    return torch.return_types.sort((values, indices.int()))


def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    """The int32 indices that sort `input`."""
    return torch.argsort(input, dim=dim, descending=descending, stable=stable).int()


def argwhere(input: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """The coordinates of the non-zero elements, one row each."""
    return torch.argwhere(input).to(dtype)


def where(condition: Tensor, x: Any = None, y: Any = None) -> Any:
    """`x` where `condition` is non-zero and `y` elsewhere; alone, the indices where it is."""
    if x is None and y is None:
        return torch.where(condition)
    return torch.where(condition.bool(), x, y)


def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    """As `torch.meshgrid`, with matrix indexing as the default."""
    return torch.meshgrid(*tensors, indexing=indexing)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`."""
    return x.to(dtype)


def _method(name: str) -> Callable[..., Tensor]:
    method = getattr(OneFlowMethods, name)

    def function(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = method(input, *args, **kwargs)
        return result if result is input else tag(result)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`input.{name}(...)`."
    return function


contiguous = _method("contiguous")
div_ = _method("div_")
erfinv_ = _method("erfinv_")
expand = _method("expand")
index_add_ = _method("index_add_")
masked_fill_ = _method("masked_fill_")
new_empty = _method("new_empty")
new_full = _method("new_full")
new_ones = _method("new_ones")
new_zeros = _method("new_zeros")
repeat = _method("repeat")
view = _method("view")
