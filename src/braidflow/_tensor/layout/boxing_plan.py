"""Boxing: the cheapest steps that take a tensor from one layout to another.

There are two moves. An `Exchange` sends each rank just the elements that it lacks and adds up
terms on arrival, which covers slice, all-gather, all-to-all, reduce-scatter and transfer between
placements. An `AllReduce` is cheaper where every rank wants the whole sum.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from braidflow._base.sizes import estimate
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.layout import B, Layout, Partial, Split
from braidflow._tensor.layout.regions import Region, Shape


@dataclass(frozen=True, eq=False)
class Piece:
    """A region that one rank sends to another, or keeps if they are the same."""

    sender: int
    receiver: int
    region: Region


@dataclass(frozen=True, eq=False)
class Exchange:
    """Point-to-point transfers, whose terms the receivers reduce."""

    shape: Shape
    source: Layout
    target: Layout
    pieces: tuple[Piece, ...]
    """Ordered by partial term, so that every replica adds in the same order."""

    @functools.cached_property
    def elements_moved(self) -> int:
        return sum(regions.size_of(p.region) for p in self.pieces if p.sender != p.receiver)

    @property
    def kind(self) -> str:
        """The name of the collective that this exchange amounts to."""
        if self.source.members != self.target.members:
            return "transfer"
        if not self.elements_moved:
            return "pad" if self.target.partial_axes else "slice"
        if set(self.source.partial_axes) - set(self.target.partial_axes):
            return "reduce_scatter"
        changed = [t for s, t in zip(self.source.sbp, self.target.sbp, strict=False) if s != t]
        return "all_gather" if all(sbp == B for sbp in changed) else "all_to_all"


@dataclass(frozen=True, eq=False)
class AllReduce:
    """An all-reduce along some mesh axes."""

    shape: Shape
    source: Layout
    target: Layout
    axes: tuple[int, ...]
    kind = "all_reduce"

    @functools.cached_property
    def elements_moved(self) -> int:
        ranks = math.prod(self.source.mesh[axis] for axis in self.axes)
        held = sum(regions.size_of(self.source.region(self.shape, r)) for r in self.source.members)
        return 2 * held * (ranks - 1) // ranks


Step = Exchange | AllReduce


@functools.lru_cache(maxsize=1 << 12)
def plan(shape: Shape, source: Layout, target: Layout) -> tuple[Step, ...]:
    """Return the steps that move the fewest elements; none if each rank already has its part."""
    return min(
        _routes(shape, source, target),
        key=lambda steps: (sum(estimate(step.elements_moved) for step in steps), len(steps)),
    )


def reduction_of(layout: Layout) -> str:
    """Return how a layout's partial terms are reduced: sum, max or min."""
    return next((s.reduction for s in layout.sbp if isinstance(s, Partial)), "sum")


def holders(shape: Shape, layout: Layout) -> dict[Region, dict[tuple[int, ...], list[int]]]:
    """Group the ranks by region and then by partial term. The ranks in one list are replicas."""
    groups: dict[Region, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
    for rank in layout.members:
        term = layout.coordinates(rank, layout.partial_axes)
        groups[layout.region(shape, rank)].setdefault(term, []).append(rank)
    return groups


def _routes(shape: Shape, source: Layout, target: Layout) -> Iterator[tuple[Step, ...]]:
    """Yield the candidate sequences of steps."""
    same_mesh = source.placement == target.placement
    axes = tuple(a for a in source.partial_axes if not (same_mesh and a in target.partial_axes))
    if axes:
        # All-reduce, and then exchange.
        summed = source.changed(dict.fromkeys(axes, B))
        yield AllReduce(shape, source, summed, axes), *_exchange(shape, summed, target)
        if same_mesh and (late := tuple(a for a in axes if target.sbp[a] == B)):
            # Exchange first, so that less is left to all-reduce.
            cut = target.changed({axis: source.sbp[axis] for axis in late})
            yield *_exchange(shape, source, cut), AllReduce(shape, cut, target, late)
        if shape:
            # Reduce-scatter along the longest axis, and then exchange.
            longest = max(range(len(shape)), key=lambda dim: estimate(shape[dim]))
            scattered = source.changed(dict.fromkeys(axes, Split(longest)))
            yield *_exchange(shape, source, scattered), *_exchange(shape, scattered, target)
    yield _exchange(shape, source, target)


def _exchange(shape: Shape, source: Layout, target: Layout) -> tuple[Exchange, ...]:
    """Return the one exchange between two layouts, or none if every rank has its shard."""
    held, wanted = holders(shape, source), holders(shape, target)
    if held == wanted and source.placement.type == target.placement.type:
        return ()
    pieces = []
    for held_region, terms in held.items():
        for wanted_region, slots in wanted.items():
            region = regions.overlap(held_region, wanted_region)
            if not regions.size_of(region):
                continue
            for senders in terms.values():
                # A partial target takes each term once, preferably on the rank that has it.
                receivers = max(slots.values(), key=lambda r: len(set(r) & set(senders)))
                for turn, receiver in enumerate(receivers):
                    sender = receiver if receiver in senders else senders[turn % len(senders)]
                    pieces.append(Piece(sender, receiver, region))
    return (Exchange(shape, source, target, tuple(pieces)),)
