"""The ops whose result is a value, or has a shape that depends on one, in terms of a read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from braidflow._compiler.trace import ctc_loss

aten = torch.ops.aten
Read = Callable[[Tensor], Any]
"""Gives what `tolist` does. Each function below takes one, and then its op's arguments."""


def _item(read: Read, x: Tensor) -> Any:
    return read(x.reshape(()))


def _equal(read: Read, x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and read((x == y).all())


def _allclose(read: Read, *args: Any, **kwargs: Any) -> bool:
    return read(torch.isclose(*args, **kwargs).all())


def _nonzero(read: Read, x: Tensor) -> Tensor:
    _define_ops()
    return torch.ops.braidflow.nonzero(x, read((x != 0).sum()))


def _index(read: Read, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    positions: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            positions.append(index)
            continue
        if (shape := x.shape[len(positions) :][: index.ndim]) != index.shape:
            raise IndexError(f"a mask of shape {[*index.shape]} cannot index axes of {[*shape]}")
        positions += _nonzero(read, index).unbind(1)
    return aten.index.Tensor(x, positions)


def _masked_select(read: Read, x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return _index(read, x.reshape(-1), [mask.reshape(-1)])


def _repeat_interleave(read: Read, repeats: Tensor, output_size: None = None) -> Tensor:
    return aten.repeat_interleave.Tensor(repeats, output_size=read(repeats.sum()))


def _unique(
    read: Read, x: Tensor, is_sorted: bool = True, inverse: bool = False, counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    values, order = x.reshape(-1).sort()
    unique, numbers, lengths = _runs(read, values, 0, inverse, counts)
    return unique, order.scatter(0, order, numbers).view(x.shape) if inverse else numbers, lengths


def _unique_consecutive(
    read: Read, x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if dim is not None:
        return _runs(read, x, dim, inverse, counts)
    unique, numbers, lengths = _runs(read, x.reshape(-1), 0, inverse, counts)
    return unique, numbers.view(x.shape) if inverse else numbers, lengths


def _unique_dim(
    read: Read,
    x: Tensor,
    dim: int,
    is_sorted: bool = True,
    inverse: bool = False,
    counts: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    _define_ops()
    numbers = torch.ops.braidflow.unique_inverse(x, dim)
    order = numbers.argsort(stable=True)
    starts, _, lengths = _runs(read, numbers[order], 0, False, counts, order)
    return x.index_select(dim, starts), numbers, lengths


def _runs(
    read: Read, x: Tensor, dim: int, inverse: bool, counts: bool, labels: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `unique_consecutive`. With `labels`, a run is given by the label of its first slice."""
    slices = x.movedim(dim, 0).unsqueeze(-1).flatten(1)
    is_first = (slices != slices.roll(1, 0)).any(1)
    is_first = is_first | (torch.ones_like(is_first, dtype=torch.int64).cumsum(0) == 1)
    starts = _nonzero(read, is_first)[:, 0]
    numbers, nothing = is_first.cumsum(0) - 1, starts.new_empty(0)
    lengths = torch.zeros_like(starts).scatter_add(0, numbers, torch.ones_like(numbers))
    unique = (x if labels is None else labels).index_select(dim, starts)
    return unique, numbers if inverse else nothing, lengths if counts else nothing


def _bincount(read: Read, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if x.ndim != 1 or x.is_floating_point() or x.dtype == torch.bool or minlength < 0:
        raise RuntimeError("bincount takes integers along one axis, and no negative minlength")
    if weights is not None and weights.shape != x.shape:
        raise RuntimeError("bincount takes one weight for each number")
    x = x.long()
    if not x.numel():
        return x.new_zeros(minlength)
    aten._assert_async.msg((x >= 0).all(), "bincount takes no negative number")
    if weights is not None and weights.dtype != torch.float32:
        weights = weights.double()
    terms = torch.ones_like(x) if weights is None else weights
    return terms.new_zeros(read((x.max() + 1).clamp(min=minlength))).scatter_add(0, x, terms)


@functools.cache
def _define_ops() -> torch.library.Library:
    """Of what `unique` gives along an axis, the inverse alone has a fixed shape.

    Our `nonzero` is told the exact count, so unlike `nonzero_static` it never cuts or pads.
    """

    def inverse(x: Tensor, dim: int) -> Tensor:
        return aten.unique_dim(x, dim, True, True)[1]

    def shape(x: Tensor, dim: int) -> Tensor:
        return x.new_empty(x.shape[dim], dtype=torch.int64)

    library = torch.library.Library("braidflow", "FRAGMENT")
    library.define("unique_inverse(Tensor x, int dim) -> Tensor")
    library.impl("unique_inverse", inverse, "CompositeExplicitAutograd")
    library.impl("unique_inverse", shape, "Meta")
    library.define("nonzero(Tensor x, SymInt count) -> Tensor")
    library.impl("nonzero", lambda x, n: x.nonzero_static(size=n), "CompositeExplicitAutograd")
    library.impl("nonzero", lambda x, n: x.new_empty((n, x.ndim), dtype=torch.int64), "Meta")
    return library


VALUES: dict[object, Callable[..., Any]] = {
    aten._local_scalar_dense.default: _item,
    aten.equal.default: _equal,
    aten.allclose.default: _allclose,
}
SHAPES: dict[object, Callable[..., Any]] = {
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten._unique2.default: _unique,
    aten.unique_dim.default: _unique_dim,
    aten.unique_consecutive.default: _unique_consecutive,
    aten.bincount.default: _bincount,
    aten._ctc_loss.Tensor: lambda read, *args: ctc_loss.forward(*args),
    aten._ctc_loss_backward.Tensor: lambda read, *args: ctc_loss.backward(*args),
}
