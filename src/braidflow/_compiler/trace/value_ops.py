"""The ops whose result is a value, or has a shape that depends on one, in terms of a read."""

from __future__ import annotations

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
    return torch.nonzero_static(x, size=read((x != 0).sum()))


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
    is_first = torch.cat([torch.ones_like(order[:1], dtype=torch.bool), values[1:] != values[:-1]])
    starts, nothing = _nonzero(read, is_first)[:, 0], order.new_empty(0)
    numbers = order.scatter(0, order, is_first.cumsum(0) - 1).view(x.shape)
    ends = torch.cat([starts[1:], torch.full_like(starts[:1], x.numel())])
    return values[starts], numbers if inverse else nothing, ends - starts if counts else nothing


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
    aten._ctc_loss.Tensor: lambda read, *args: ctc_loss.forward(*args),
    aten._ctc_loss_backward.Tensor: lambda read, *args: ctc_loss.backward(*args),
}
