"""Carry out this rank's part of a boxing plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from braidflow._tensor.comm import groups, rings, world
from braidflow._tensor.comm.backends import BackendGroup
from braidflow._tensor.comm.groups import all_reduced
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.layout import boxing_plan, regions
from braidflow._tensor.layout.boxing_plan import AllReduce, Exchange
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.regions import Window

Move = Callable[[torch.Tensor | None], torch.Tensor | None]
"""Takes a rank's shard to its shard in another layout. A rank outside a placement has None."""
Finish = Callable[[], torch.Tensor | None]
"""Waits for a conversion that has been started, and returns the new shard."""


@functools.lru_cache(maxsize=1 << 12)
def converter(spec: TensorSpec, source: Layout, target: Layout) -> Move:
    """Return the function that takes this rank's shard from one layout to the other.

    It never writes to its argument, and returns that very tensor if nothing has to move.
    """
    moves, order = _moves(spec, source, target), spec.axis_order

    def convert(shard: torch.Tensor | None) -> torch.Tensor | None:
        for move in moves:
            shard = move(shard)
        # Later kernels were chosen for the recorded memory order, and some rely on it.
        return dense_in_order(shard, order) if moves and order and shard is not None else shard

    return convert


def async_converter(spec: TensorSpec, source: Layout, target: Layout) -> Callable[..., Finish]:
    """Like `converter`, but the function only starts the plan's last step, if an exchange.

    The result is always a new tensor.
    """
    moves, order = _moves(spec, source, target) or [copied], spec.axis_order
    last = moves.pop() if isinstance(moves[-1], _Exchange) else None

    def start(shard: torch.Tensor | None, buffered: bool) -> Finish:
        for move in moves:
            shard = move(shard)
        finish = last.start(shard, buffered) if isinstance(last, _Exchange) else lambda: shard
        return lambda: None if (result := finish()) is None else dense_in_order(result, order)

    return start


def bucket_converter(
    conversions: Sequence[tuple[TensorSpec, Layout, Layout]],
) -> Callable[..., Callable[[], list[torch.Tensor]]]:
    """Return a function that starts several gathers, or reduce-scatters, as one collective.

    It takes the shards, and needs none of them once it has returned.
    """
    steps = []
    for spec, source, target in conversions:
        (step,) = boxing_plan.plan(spec.shape, source, target)
        assert isinstance(step, Exchange)
        steps.append(step)
    collective = rings.Collective(steps, conversions[0][0].dtype, world.get_rank())
    orders = [spec.axis_order for spec, _, _ in conversions]

    def start(*shards: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
        finish = collective.start(shards)
        return lambda: list(map(dense_in_order, finish(), orders))

    return start


def copied(shard: torch.Tensor | None) -> torch.Tensor | None:
    return None if shard is None else shard.clone()


def _moves(spec: TensorSpec, source: Layout, target: Layout) -> list[Move]:
    rank = world.get_rank()
    return [
        _AllReduce(step, rank) if isinstance(step, AllReduce) else _Exchange(step, spec.dtype, rank)
        for step in boxing_plan.plan(spec.shape, source, target)
    ]


def dense_in_order(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    """Return the tensor dense, with its axes lying in memory in the given order."""
    if order is None:
        return tensor.contiguous()
    return tensor.permute(*order).contiguous().permute(*map(order.index, range(len(order))))


class _AllReduce:
    def __init__(self, step: AllReduce, rank: int) -> None:
        self._peers = step.source.peers(rank, step.axes) if step.source.holds(rank) else ()
        self._reduction = boxing_plan.reduction_of(step.source)

    def __call__(self, shard: torch.Tensor | None) -> torch.Tensor | None:
        return None if shard is None else all_reduced(shard, self._peers, self._reduction)


class _Exchange:
    def __init__(self, step: Exchange, dtype: torch.dtype, rank: int) -> None:
        source, target = step.source, step.target
        self._rank, self._dtype = rank, dtype
        self._reduction = boxing_plan.reduction_of(source)
        self._sends = {
            piece.receiver: Window(source.region(step.shape, rank), piece.region)
            for piece in step.pieces
            if piece.sender == rank
        }
        # The sender, where its piece goes, and whether it is the first term to arrive there.
        self._receives: list[tuple[int, Window, bool]] = []
        landed: set[regions.Region] = set()
        pieces = [piece for piece in step.pieces if piece.receiver == rank]
        if len(pieces) == 2:  # Two terms add up alike in either order, and this one saves a copy.
            pieces.sort(key=lambda piece: piece.sender == rank)
        for piece in pieces:
            window = Window(target.region(step.shape, rank), piece.region)
            self._receives.append((piece.sender, window, piece.region not in landed))
            landed.add(piece.region)
        self._shape = target.local_shape(step.shape, rank) if target.holds(rank) else None
        filled = sum(map(regions.size_of, landed)) == torch.Size(self._shape or ()).numel()
        self._allocate = torch.empty if filled else torch.zeros
        self._members, self._is_in_pairs = step.group(rank), step.is_in_pairs
        self._collective = None
        if self._members and rings.can_carry(step, dtype, boxing_plan.MOST_PADDING):
            self._collective = rings.Collective([step], dtype, rank)
        self._tag = TransferTag(tuple(step.shape), dtype, source, target)
        self._target_type = target.placement.type
        self._wire_type = (
            source.placement.type if source.placement.type == self._target_type else "cpu"
        )

    def __call__(self, shard: torch.Tensor | None) -> torch.Tensor | None:
        return self.start(shard)()

    def start(self, shard: torch.Tensor | None, buffered: bool = False) -> Finish:
        if shard is None and self._shape is None:
            return lambda: None
        # In shared memory each piece goes straight to its place, which a ring cannot better.
        if self._collective and isinstance(
            groups.group(self._members, self._wire_type), BackendGroup
        ):
            assert shard is not None
            results = self._collective.start([shard])
            return lambda: results()[0]
        device = world.device_for(self._wire_type)
        parts = (
            {} if shard is None else {p: w.read(shard).to(device) for p, w in self._sends.items()}
        )
        own = parts.pop(self._rank, None)
        result = self._allocate(
            (0,) if self._shape is None else self._shape, dtype=self._dtype, device=device
        )
        # A piece that is contiguous in the result is received straight into it.
        buffers, direct = {}, set()
        for sender, window, first in self._receives:
            if sender == self._rank:
                continue
            view = window.view(result) if first else None
            if view is not None and view.is_contiguous():
                buffers[sender] = view
                direct.add(sender)
            else:
                buffers[sender] = result.new_empty(window.shape)
        wait = None
        if self._members:
            sends = {peer: part.contiguous() for peer, part in parts.items()}
            with self._tag:
                if self._is_in_pairs:
                    wait = groups.send_and_receive(sends, buffers, self._wire_type, buffered)
                else:
                    group = groups.group(self._members, self._wire_type)
                    wait = group.exchange(sends, buffers, buffered)

        def finish() -> torch.Tensor | None:
            if wait is not None:
                wait()
            for sender, window, first in self._receives:
                if sender not in direct:
                    part = own if sender == self._rank else buffers[sender]
                    assert part is not None
                    window.write(result, part, None if first else self._reduction)
            return None if self._shape is None else result.to(world.device_for(self._target_type))

        return finish
