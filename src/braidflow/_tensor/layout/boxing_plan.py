"""Boxing: the cheapest steps that take a tensor from one layout to another.

There are two moves. An `Exchange` sends each rank just the elements that it lacks and adds up
terms on arrival, which covers slice, all-gather, all-to-all, reduce-scatter and transfer between
placements. An `AllReduce` is cheaper where every rank wants the whole sum.

An exchange also says among which ranks it runs, and whether a ring can carry it.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from braidflow._base.sizes import estimate
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.layout import B, Layout, Partial, Split
from braidflow._tensor.layout.regions import Region, Shape

MOST_PADDING = 1.1
"""How much longer a gather or a reduce-scatter may get by padding its parts to one size."""
_MOST_PAIRS = 8
"""With how many peers a rank may talk in pairs. On NCCL, each pair costs a communicator."""


@dataclass(frozen=True, eq=False)
class Piece:
    """A region that one rank sends to another, or keeps if they are the same."""

    sender: int
    receiver: int
    region: Region


@dataclass(frozen=True, eq=False)
class Ring:
    """An exchange in which each rank has one part: to send to its group, or to get the sum of."""

    gathers: bool
    parts: dict[int, Region]
    """By rank, except the empty ones."""
    padding: float
    """The factor by which the bytes grow if a group's parts are padded to its longest."""


@dataclass(frozen=True, eq=False)
class Exchange:
    """Pieces that go from rank to rank, whose terms the receivers reduce."""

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

    @functools.cached_property
    def axes(self) -> tuple[int, ...] | None:
        """The axes of the source's mesh along which pieces travel. None for a transfer."""
        if self.source.members != self.target.members:
            return None
        every = range(len(self.source.mesh))
        at = {rank: self.source.coordinates(rank, every) for rank in self.source.members}
        return tuple(a for a in every if any(at[s][a] != at[r][a] for s, r in self._links))

    @functools.cached_property
    def is_in_pairs(self) -> bool:
        """Whether it is a transfer that is sent point to point, with no group of all its ranks."""
        peers = Counter(rank for pair in set(map(frozenset, self._links)) for rank in pair)
        return self.axes is None and max(peers.values(), default=0) <= _MOST_PAIRS

    def group(self, rank: int) -> tuple[int, ...]:
        """Return the sorted ranks that exchange together with `rank`, or () if all are idle."""
        busy = {end for link in self._links for end in link}
        if self.axes is None:
            return tuple(sorted(busy)) if rank in busy else ()
        peers = self.source.peers(rank, self.axes) if self.source.holds(rank) else ()
        return () if busy.isdisjoint(peers) else tuple(sorted(peers))

    @functools.cached_property
    def ring(self) -> Ring | None:
        """The exchange as an all-gather or a reduce-scatter in each group, if it is one."""
        if not self.axes or self.source.placement.type != self.target.placement.type:
            return None
        size = math.prod(self.source.mesh[axis] for axis in self.axes)
        fixed = [axis for axis in range(len(self.source.mesh)) if axis not in self.axes]
        for gathers in (True, False):
            found: dict[int, list[Region]] = defaultdict(list)
            for piece in self.pieces:
                found[piece.sender if gathers else piece.receiver].append(piece.region)
            if any(parts != parts[:1] * size for parts in found.values()):
                continue
            groups: dict[tuple[int, ...], set[Region]] = defaultdict(set)
            for rank, parts in found.items():
                groups[self.source.coordinates(rank, fixed)].add(parts[0])
            if sum(map(len, groups.values())) == len(found):  # Else it is an all-reduce.
                sizes = [list(map(regions.size_of, parts)) for parts in groups.values()]
                padding = size * sum(map(max, sizes)) / sum(map(sum, sizes))
                return Ring(gathers, {rank: parts[0] for rank, parts in found.items()}, padding)
        return None

    @functools.cached_property
    def _links(self) -> set[tuple[int, int]]:
        return {(p.sender, p.receiver) for p in self.pieces if p.sender != p.receiver}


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
        if same_mesh and all(isinstance(target.sbp[a], Split) for a in axes):
            # Reduce-scatter to the wanted splits, and then exchange along the other axes.
            cut = source.changed({axis: target.sbp[axis] for axis in axes})
            yield *_exchange(shape, source, cut), *_exchange(shape, cut, target)
            if cut is target:  # No route moves less, and trying one would guard on free sizes.
                return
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
                pieces += [Piece(*ends, region) for ends in _ends(senders, slots, source, target)]
    return (Exchange(shape, source, target, tuple(pieces)),)


def _ends(
    senders: list[int], slots: dict[tuple[int, ...], list[int]], source: Layout, target: Layout
) -> Iterator[tuple[int, int]]:
    """Pair the replicas of one term with its receivers. A partial target takes each term once."""
    if source.placement == target.placement:
        # Stay in line along the axes that need no traffic, so that the groups are small.
        along = [axis for axis, sbp in enumerate(source.sbp) if sbp == B]
        replicas = {source.coordinates(sender, along): sender for sender in senders}
        for receiver in slots[target.coordinates(senders[0], target.partial_axes)]:
            yield replicas[source.coordinates(receiver, along)], receiver
        return
    receivers = max(slots.values(), key=lambda ranks: len(set(ranks) & set(senders)))
    for turn, receiver in enumerate(receivers):
        yield receiver if receiver in senders else senders[turn % len(senders)], receiver
