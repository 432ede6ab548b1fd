"""Take rows to their experts, multiply them there, and bring them back.

No row is dropped and none is added: the ranks first tell each other how many rows they will send.
So the number of rows that a rank computes is known only while a step runs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from braidflow._tensor.comm import groups, world
from braidflow._tensor.layout.layout import Layout, Split

Multiply = Callable[[Tensor, Tensor, Tensor], object]
"""Writes the product of two matrices to its first argument."""


@dataclass(frozen=True)
class Routing:
    """Where the rows and the experts of a routed op lie. Local tensors have no layouts."""

    count: int
    """The number of experts."""
    rows: Layout | None = None
    """The layout of the rows' ids."""
    experts: Layout | None = None
    """The layout of a vector with an entry for each expert."""

    @property
    def expert_axes(self) -> tuple[int, ...]:
        """The mesh axes along which the experts are split."""
        return _split_axes(self.experts)

    @property
    def travel_axes(self) -> tuple[int, ...]:
        """Those along which the rows are split too. Along the others, each rank picks its own."""
        return tuple(axis for axis in self.expert_axes if axis in _split_axes(self.rows))


def _split_axes(layout: Layout | None) -> tuple[int, ...]:
    pairs = enumerate(zip(layout.sbp, layout.mesh, strict=True)) if layout else ()
    return tuple(axis for axis, (sbp, ranks) in pairs if isinstance(sbp, Split) and ranks > 1)


@functools.lru_cache(maxsize=256)
def _owners(routing: Routing, rank: int) -> dict[int, slice]:
    """Return the experts of each rank to which this one sends rows, itself included."""
    if (layout := routing.experts) is None:
        return {rank: slice(0, routing.count)}
    owners = {}
    for peer in layout.peers(rank, routing.travel_axes):
        (runs,) = layout.region((routing.count,), peer)
        owners[peer] = slice(*runs[0]) if runs else slice(0, 0)
    return owners


def _multiply(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out=out)


class Route:
    """The way from this rank's rows to their experts, at which they lie sorted by expert.

    Where a rank has all experts, it keeps the rows that have none too, at the end.
    """

    def __init__(self, routing: Routing, ids: Tensor) -> None:
        self._rank, self._rows, self._device = world.get_rank(), len(ids), ids.device
        self._owners = _owners(routing, self._rank)
        ids, self._order = ids.sort(stable=True)
        borders = torch.searchsorted(ids, torch.arange(routing.count + 1, device=ids.device))
        torch.ops.aten._assert_async.msg(borders[0] == 0, "an expert's number is negative")
        own, self._ends = self._owners[self._rank], borders[1:]
        if len(self._owners) > 1:
            self._agree(borders)
        elif routing.expert_axes:
            start, stop = borders[[own.start, own.stop]].tolist()
            self._order, self._ends = self._order[start:stop], self._ends[own] - start

    def _agree(self, borders: Tensor) -> None:
        """Tell each peer how many rows its experts will get, and learn the same from them."""
        counts, own = borders.diff(), self._owners[self._rank]
        coming = counts.new_empty((len(self._owners), own.stop - own.start))
        told = {peer: counts[experts] for peer, experts in self._owners.items()}
        self._exchange(told, dict(zip(self._owners, coming, strict=True)))
        numbers = torch.cat([borders, coming.sum(1)]).tolist()
        self._sent = {p: slice(numbers[e.start], numbers[e.stop]) for p, e in self._owners.items()}
        self._received = dict(zip(self._owners, _slices(numbers[len(borders) :]), strict=True))
        # Rows arrive by peer, and within that by expert.
        experts = torch.arange(coming.shape[1], device=self._device).repeat(len(coming))
        arrived = sum(numbers[len(borders) :])
        experts = experts.repeat_interleave(coming.view(-1), output_size=arrived)
        self._arrival, self._ends = experts.argsort(stable=True), coming.sum(0).cumsum(0)

    def _exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        def others(parts: Mapping[int, Tensor]) -> dict[int, Tensor]:
            return {peer: x for peer, x in parts.items() if peer != self._rank and x.numel()}

        group = groups.group(tuple(self._owners), self._device.type)
        wait = group.exchange(others(sends), others(receives))
        receives[self._rank].copy_(sends[self._rank])
        wait()

    def dispatch(self, x: Tensor) -> Tensor:
        """Return the rows that this rank's experts are to get."""
        x = x.index_select(0, self._order)
        if len(self._owners) == 1:
            return x
        arrived = x.new_empty((len(self._arrival), *x.shape[1:]))
        self._exchange(_parts(x.contiguous(), self._sent), _parts(arrived, self._received))
        return arrived.index_select(0, self._arrival)

    def collect(self, y: Tensor) -> Tensor:
        """Undo `dispatch`. A row that went nowhere is zero."""
        shape = (self._rows, *y.shape[1:])
        if len(self._owners) > 1:
            leaving = y.new_empty(y.shape).index_copy_(0, self._arrival, y)
            y = y.new_zeros(shape)
            self._exchange(_parts(leaving, self._received), _parts(y, self._sent))
        result = y.new_empty(shape) if len(y) == self._rows else y.new_zeros(shape)
        return result.index_copy_(0, self._order, y)

    def mm(
        self,
        x: Tensor,
        weight: Tensor,
        multiply: Multiply = _multiply,
        usual_size: Callable[[int], int] = int,
    ) -> Tensor:
        """Multiply dispatched rows by their experts' matrices.

        If `multiply` prefers a `usual_size`, a product runs on into the rows of the next one.
        """
        if _has_grouped_kernel(x, weight):
            out = F.grouped_mm(x.contiguous(), weight, offs=self._ends.int())
            unused = torch.arange(len(x), device=x.device) >= self._ends[-1]
            return out.masked_fill_(unused[:, None], 0)
        out = x.new_empty((len(x), weight.shape[2]))
        for rows, matrix in zip(self._groups, weight, strict=True):
            if count := rows.stop - rows.start:
                longer = slice(rows.start, rows.start + usual_size(count))
                multiply(out[longer], x[longer], matrix)
        out[self._groups[-1].stop if self._groups else 0 :].zero_()
        return out

    def outer(self, x: Tensor, grad: Tensor, multiply: Multiply = _multiply) -> Tensor:
        """Return the gradient of each expert's matrix, given dispatched rows."""
        if len(self._ends) and _has_grouped_kernel(x, grad := grad.contiguous()):
            out = F.grouped_mm(x.contiguous().t(), grad, offs=self._ends.int())
            is_idle = self._ends.diff(prepend=self._ends.new_zeros(1)) == 0
            return out.masked_fill_(is_idle[:, None, None], 0)
        out, x = x.new_empty((len(self._ends), x.shape[1], grad.shape[1])), x.t()
        for rows, matrix in zip(self._groups, out, strict=True):
            if rows.stop > rows.start:
                multiply(matrix, x[:, rows], grad[rows])
            else:
                matrix.zero_()
        return out

    @functools.cached_property
    def _groups(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise([0, *self._ends.tolist()])))


def _slices(lengths: Iterable[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(lengths)]))


def _parts(x: Tensor, by_peer: Mapping[int, slice]) -> dict[int, Tensor]:
    return {peer: x[rows] for peer, rows in by_peer.items()}


def _has_grouped_kernel(x: Tensor, other: Tensor) -> bool:
    """Tell whether one kernel can do all experts' products, without their sizes on the host."""
    if not (x.is_cuda and x.dtype == torch.bfloat16 and x.numel() and other.numel()):
        return False
    is_dense = other.is_contiguous() or other.mT.is_contiguous()
    is_aligned = not any(n % 8 for n in (x.shape[1], other.shape[-1], other.storage_offset()))
    is_recent = torch.cuda.get_device_capability(x.device) >= (8, 0)
    return is_dense and is_aligned and not x.storage_offset() % 8 and is_recent
