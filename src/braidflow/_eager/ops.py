"""The top-level ops that PyTorch lacks, or whose arguments or results differ from PyTorch's."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from braidflow._base.errors import ArgumentTypeError, ShapeError
from braidflow._tensor import local
from braidflow._tensor import methods as _attaches_methods  # noqa: F401
from braidflow._tensor.local import softmax_dim, tag

__all__ = [
    "addmm", "allclose", "argsort", "argwhere", "batch_gather", "broadcast_like", "cast",
    "contiguous", "div_", "erfinv_", "expand", "flip", "gather_nd", "index_add_", "lerp_",
    "log_softmax", "masked_fill_", "matmul", "meshgrid", "new_empty", "new_full", "new_ones",
    "new_zeros", "repeat", "scatter_nd", "slice", "slice_update", "softmax", "sort",
    "tensor_scatter_nd_update", "transpose", "view", "where",
]  # fmt: skip

_Bounds = Sequence[Sequence[int | None]]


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
    result = torch.matmul(input, other)
    return result if alpha == 1 else result * alpha


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, alpha: float = 1, beta: float = 1) -> Tensor:
    """`beta · input + alpha · mat1 @ mat2`."""
    return torch.addmm(input, mat1, mat2, alpha=alpha, beta=beta)


def allclose(
    input: Tensor, other: Tensor, atol: float = 1e-8, rtol: float = 1e-5, equal_nan: bool = False
) -> bool:
    """As `torch.allclose`, with the absolute tolerance first."""
    return torch.allclose(input, other, rtol, atol, equal_nan)


def transpose(
    input: Tensor,
    dim0: Any = None,
    dim1: int | None = None,
    *,
    perm: Sequence[int] | None = None,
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


def where(
    condition: Tensor, x: Tensor | float | None = None, y: Tensor | float | None = None
) -> Tensor | tuple[Tensor, ...]:
    """`x` where `condition` is non-zero and `y` elsewhere; alone, the indices where it is."""
    if x is None and y is None:
        return torch.where(condition)
    if x is None or y is None:
        raise ArgumentTypeError("where takes both x and y, or neither")
    return torch.where(condition.bool(), x, y)


def meshgrid(*tensors: Tensor | list[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """As `torch.meshgrid`, with matrix indexing as the default."""
    return torch.meshgrid(*tensors, indexing=indexing)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`."""
    return x.to(dtype)


def _method(name: str) -> Callable[..., Tensor]:
    """Return a tensor method as a function."""
    method = getattr(local.Tensor, name)

    def function(input: Tensor, *args: object, **kwargs: object) -> Tensor:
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
lerp_ = _method("lerp_")
masked_fill_ = _method("masked_fill_")
new_empty = _method("new_empty")
new_full = _method("new_full")
new_ones = _method("new_ones")
new_zeros = _method("new_zeros")
repeat = _method("repeat")
view = _method("view")


def slice(input: Tensor, slice_tup_list: _Bounds) -> Tensor:
    """Slice the leading dimensions, each by a `(start, stop, step)` in which any may be `None`."""
    return input[_slices(input, slice_tup_list)]


def slice_update(input: Tensor, update: Tensor, slice_tup_list: _Bounds) -> Tensor:
    """Assign `update` to that slice of `input`, in place, and return `input`."""
    input[_slices(input, slice_tup_list)] = update
    return input


def broadcast_like(x: Tensor, like: Tensor, broadcast_axes: Sequence[int] | None = ()) -> Tensor:
    """Expand `x` to the shape of `like`, whose new or stretched axes are `broadcast_axes`."""
    if broadcast_axes:
        if not all(-like.ndim <= axis < like.ndim for axis in broadcast_axes):
            raise IndexError(f"axes {list(broadcast_axes)} do not fit {like.ndim} dimensions")
        axes = {axis % like.ndim for axis in broadcast_axes}
        aligned = [1 if axis in axes else size for axis, size in enumerate(like.shape)]
        if [n for n in aligned if n != 1] != [n for n in x.shape if n != 1]:
            raise ShapeError(
                f"shape {tuple(x.shape)} does not broadcast to {tuple(like.shape)} "
                f"along axes {list(broadcast_axes)}"
            )
        x = x.reshape(aligned)
    return x.expand(like.shape)


def gather_nd(params: Tensor, indices: Tensor) -> Tensor:
    """The elements or slices of `params` at the coordinates in the last dimension of `indices`."""
    return params[_coordinates(indices, params.ndim)]


def scatter_nd(index: Tensor, update: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros of `shape`, with `update` added at the coordinates in `index`."""
    zeros = update.new_zeros(tuple(shape))
    return zeros.index_put(_coordinates(index, len(shape)), update, accumulate=True)


def tensor_scatter_nd_update(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """A copy of `tensor` with `updates` written at the coordinates in `indices`."""
    return tensor.index_put(_coordinates(indices, tensor.ndim), updates)


def batch_gather(input: Tensor, indices: Tensor) -> Tensor:
    """Gather along the last dimension of `indices`; the earlier ones are batch dimensions."""
    axis = indices.ndim - 1
    if not 0 <= axis < input.ndim or indices.shape[:axis] != input.shape[:axis]:
        raise ShapeError(
            f"indices of shape {tuple(indices.shape)} do not share their batch dimensions "
            f"with an input of shape {tuple(input.shape)}"
        )
    item = input.shape[axis + 1 :]
    rows = input.reshape(*input.shape[: axis + 1], math.prod(item))
    picked = rows.gather(axis, indices.long().unsqueeze(-1).expand(*indices.shape, rows.shape[-1]))
    return picked.reshape(indices.shape + item)


def _slices(input: Tensor, bounds: _Bounds) -> tuple[builtins.slice, ...]:
    if len(bounds) > input.ndim or any(len(triple) != 3 for triple in bounds):
        raise ValueError(
            f"expected at most {input.ndim} (start, stop, step) triples, not {list(bounds)}"
        )
    return tuple(builtins.slice(*triple) for triple in bounds)


def _coordinates(indices: Tensor, ndim: int) -> tuple[Tensor, ...]:
    if indices.ndim == 0 or not 1 <= indices.shape[-1] <= ndim:
        raise ShapeError(
            f"the last dimension of the indices must hold 1 to {ndim} coordinates, "
            f"but their shape is {tuple(indices.shape)}"
        )
    if torch.is_floating_point(indices):
        raise ArgumentTypeError(f"indices must be integers, not {indices.dtype}")
    return indices.long().unbind(-1)
