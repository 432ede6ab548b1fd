"""A placement together with one SBP per mesh axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from braidflow._base import rank_variables
from braidflow._base.errors import ArgumentTypeError, LayoutError
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.kinds import B, Partial, Sbp, Split, short_name
from braidflow._tensor.layout.placement import Placement
from braidflow._tensor.layout.regions import Region, Shape


class Layout:
    """Interned, so that the caches on every op's path compare and hash it by identity."""

    __slots__ = ("placement", "sbp")
    placement: Placement
    sbp: tuple[Sbp, ...]

    def __new__(cls, placement: Placement, sbp: Iterable[Sbp]) -> Layout:
        return _intern(placement, tuple(sbp))

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.placement, self.sbp)

    def __repr__(self) -> str:
        names = ",".join(map(short_name, self.sbp))
        return f"{names}@{self.placement.type}{self.placement.ranks.tolist()}".replace(" ", "")

    @property
    def members(self) -> tuple[int, ...]:
        return self.placement._members

    @property
    def mesh(self) -> tuple[int, ...]:
        return self.placement._mesh

    @property
    def partial_axes(self) -> tuple[int, ...]:
        """The mesh axes along which there really are several terms."""
        return tuple(
            axis
            for axis, sbp in enumerate(self.sbp)
            if isinstance(sbp, Partial) and self.mesh[axis] > 1
        )

    @property
    def split_dims(self) -> frozenset[int]:
        """The tensor axes that really are cut."""
        return frozenset(
            sbp.dim
            for sbp, size in zip(self.sbp, self.mesh, strict=True)
            if isinstance(sbp, Split) and size > 1
        )

    def parts_along(self, dim: int) -> int:
        """Return the number of parts into which a tensor axis is cut."""
        pairs = zip(self.plain().sbp, self.mesh, strict=True)
        return math.prod(ranks for sbp, ranks in pairs if sbp == Split(dim))

    def holds(self, rank: int) -> bool:
        return rank in self.placement._coordinates

    def coordinates(self, rank: int, axes: Iterable[int]) -> tuple[int, ...]:
        position = self.placement._coordinates[rank]
        return tuple(position[axis] for axis in axes)

    def peers(self, rank: int, axes: tuple[int, ...]) -> tuple[int, ...]:
        """Return the ranks whose position differs from `rank`'s only along `axes`."""
        fixed = [axis for axis in range(len(self.sbp)) if axis not in axes]
        own = self.coordinates(rank, fixed)
        return tuple(peer for peer in self.members if self.coordinates(peer, fixed) == own)

    def region(self, shape: Shape, rank: int) -> Region:
        """Return the indices that a member of the placement holds."""
        return _region(self, tuple(shape), rank)

    def local_shape(self, shape: Shape, rank: int) -> Shape:
        if not self.holds(rank):
            return (0,) * max(len(shape), 1)
        return regions.shape_of(self.region(shape, rank))

    def changed(self, by_axis: Mapping[int, Sbp]) -> Layout:
        return Layout(self.placement, (by_axis.get(a, s) for a, s in enumerate(self.sbp)))

    def plain(self) -> Layout:
        """Return the layout as users see it, where every split is of a whole axis."""
        return Layout(
            self.placement, (Split(s.dim) if isinstance(s, Split) else s for s in self.sbp)
        )

    def reduced(self) -> Layout:
        """Return the layout with broadcast in place of each partial."""
        return Layout(self.placement, (B if isinstance(s, Partial) else s for s in self.sbp))


def broadcast_on(placement: Placement) -> Layout:
    return Layout(placement, (B,) * len(placement._mesh))


def moved(layout: Layout, placement: Placement | None) -> Layout:
    """Return the most similar layout on another placement, such as one stage of a mesh."""
    if placement is None or placement == layout.placement:
        return layout
    sbp, count = layout.sbp, len(placement._mesh)
    if len(sbp) != count and set(placement._members) <= set(layout.members):
        positions = [layout.placement._coordinates[rank] for rank in placement._members]
        varying = [len(set(along)) > 1 for along in zip(*positions, strict=True)]
        axes = (s for s, varies in zip(sbp, varying, strict=True) if varies)
        sbp = tuple(B if size == 1 else next(axes, B) for size in placement._mesh)
    return Layout(placement, (*sbp, *[B] * count)[:count])


def shifted(layout: Layout, axes: int) -> Layout:
    """Return the layout of a tensor that has gained, or lost, leading axes that are not split."""
    sbp = (replace(s, dim=s.dim + axes) if isinstance(s, Split) else s for s in layout.sbp)
    return Layout(layout.placement, sbp)


def checked_layout(placement: Any, sbp: Any, shape: Shape | None = None) -> Layout:
    """Make a layout from a user's arguments, for a tensor of `shape` if that is known."""
    if not isinstance(placement, Placement):
        raise ArgumentTypeError(
            f"placement must be a flow.placement, not {placement!r}: pass mesh.placement, or "
            'flow.placement.all("cpu")'
        )
    entries = tuple(sbp) if isinstance(sbp, (list, tuple)) else (sbp,)
    if not all(isinstance(entry, Sbp) for entry in entries):
        raise ArgumentTypeError(
            f"sbp must be a flow.sbp value or a list of them, not {sbp!r}: pass "
            "flow.sbp.broadcast or flow.sbp.split(dim)"
        )
    if len(entries) != len(placement._mesh):
        raise LayoutError(
            f"{placement} needs one sbp for each of its {len(placement._mesh)} axes, got "
            f"{entries}: pass a list of that length, such as mesh.sbp(data=flow.sbp.split(0))"
        )
    if max(placement._members) >= (size := rank_variables.get_world_size()):
        raise LayoutError(
            f"{placement} names rank {max(placement._members)}, but the run has {size} rank(s); "
            f"start it with `braidflow run --ranks {max(placement._members) + 1}`"
        )
    for entry in entries:
        if shape is not None and isinstance(entry, Split) and entry.dim >= len(shape):
            raise LayoutError(
                f"{entry} is out of range for a tensor of shape {tuple(shape)}: split an axis that "
                "it has, or broadcast it. For a model, flow.parallel.lay_out takes an sbp by name"
            )
    return Layout(placement, entries)


@functools.cache
def _intern(placement: Placement, sbp: tuple[Sbp, ...]) -> Layout:
    layout = object.__new__(Layout)
    layout.placement, layout.sbp = placement, sbp
    return layout


@functools.lru_cache(maxsize=1 << 14)
def _region(layout: Layout, shape: Shape, rank: int) -> Region:
    # Equal splits nest in mesh order; different factors of one axis intersect.
    cuts: dict[Split, list[tuple[int, int]]] = {}
    position = layout.placement._coordinates[rank]
    for sbp, parts, index in zip(layout.sbp, layout.mesh, position, strict=True):
        if isinstance(sbp, Split):
            cuts.setdefault(sbp, []).append((parts, index))
    region = [regions.whole(length) for length in shape]
    for split, sequence in cuts.items():
        held = regions.share(shape[split.dim], split, sequence)
        region[split.dim] = regions.common(region[split.dim], held)
    return tuple(region)
