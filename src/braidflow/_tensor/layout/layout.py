"""Where a global tensor lives, and how it is divided among its ranks.

A `Placement` is a mesh of ranks. Along each axis of the mesh the tensor has an SBP: it is split,
broadcast or a partial sum. A `Layout` is a placement with its SBPs.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch

from braidflow._base import rank_variables
from braidflow._base.errors import ArgumentTypeError, LayoutError
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.regions import Region, Runs, Shape

Ranks = Iterable["int | Ranks"] | Mapping[int, int | Iterable[int]]
"""Nested lists of ranks or, in OneFlow's older form, each host's devices."""


class Sbp:
    """The base of `split(dim)`, `broadcast` and `partial_sum`."""

    def __call__(self) -> Self:
        return self


@dataclass(frozen=True, repr=False)
class Split(Sbp):
    """Each rank holds some indices of axis `dim`.

    The axis is read as three factors (outer, parts, inner), and the middle one is divided among the
    ranks. Users only see outer = inner = 1. Other, *factored* splits let a split survive a reshape:
    3 + 2 rows of 8 flatten to 24 + 16 elements (inner = 8), where a plain split would give 20 + 20.
    """

    dim: int
    outer: int = 1
    inner: int = 1

    def __repr__(self) -> str:
        return f"oneflow.sbp.split(dim={self.dim})"

    def held(self, length: int, cuts: Iterable[tuple[int, int]]) -> Runs:
        """Return a rank's indices of an axis, given each (number of parts, the rank's part)."""
        return regions.shard_runs(length, self.outer, self.inner, cuts)


@dataclass(frozen=True, repr=False)
class SequenceSplit(Split):
    """A split with other borders, which only a compiled job has, along its context axis."""

    margins: tuple[int, int] = (0, 0)
    """The middle factor is cut as if it had this many more indices before and after it. So a slice
    of a split sequence moves nothing. Indices in a negative margin go with their neighbour."""
    folded: bool = False
    """Whether the first half is cut, and each rank also holds the mirror image of its part. Then
    all ranks have as many earlier positions to look at."""

    @classmethod
    def of(cls, split: Split, margins: tuple[int, int] = (0, 0), folded: bool = False) -> Split:
        """Return a split with the factors of another, as a plain `Split` if it is one."""
        factors = split.dim, split.outer, split.inner
        return cls(*factors, margins, folded) if folded or any(margins) else Split(*factors)

    def held(self, length: int, cuts: Iterable[tuple[int, int]]) -> Runs:
        middle, (before, after) = length // (self.outer * self.inner), self.margins
        full = before + middle + after
        start, stop, is_last = 0, full // 2 if self.folded else full, True
        for parts, index in cuts:
            low, high = regions.balanced(stop - start, parts, index)
            start, stop, is_last = start + low, start + high, is_last and index == parts - 1
        runs = [(start, stop)]
        if self.folded:  # The last part touches its image, and takes any index between the two.
            runs = [(start, full - start)] if is_last else [*runs, (full - stop, full - start)]
        runs = [
            (max(start - before, 0) if start else 0, middle if stop == full else stop - before)
            for start, stop in runs
            if start < stop
        ]
        runs = list(regions.common(tuple(runs), regions.whole(middle)))
        rows = [row * middle for row in range(self.outer)]
        every = (((row + a) * self.inner, (row + b) * self.inner) for row in rows for a, b in runs)
        return regions.common(tuple(every), regions.whole(length))


@dataclass(frozen=True, repr=False)
class Picked(Split):
    """A split of the entries that a mask has picked: a rank has those in its shard of the mask.

    Only a running step knows how many those are. So `held` is an estimate, and no tensor is ever
    converted to or from such a split.
    """

    mask: int = 0
    """The mask's number in its job."""
    positions: tuple[int, ...] = ()
    """If the entries are positions in the rank's shard of the mask, along which of its axes."""


@dataclass(frozen=True, repr=False)
class Broadcast(Sbp):
    """Each rank holds the whole tensor."""

    def __repr__(self) -> str:
        return "oneflow.sbp.broadcast"


@dataclass(frozen=True, repr=False)
class Partial(Sbp):
    """Each rank holds a term of the full shape, and the tensor is their reduction.

    A partial maximum or minimum is reduced right after the op that produces it.
    """

    reduction: Literal["sum", "max", "min"] = "sum"

    def __repr__(self) -> str:
        return f"oneflow.sbp.partial_{self.reduction}"


B = Broadcast()
P = Partial()


def split(dim: int | None = None, *, axis: int | None = None) -> Split:
    """Give each rank a consecutive slice along `dim`; earlier ranks get the longer ones."""
    if axis is not None and dim is None:
        warnings.warn("split(axis=...) is now split(dim=...)", DeprecationWarning, stacklevel=2)
        dim, axis = axis, None
    if dim is None or axis is not None:
        raise ArgumentTypeError("split() takes exactly one dimension")
    if operator.index(dim) < 0:
        raise LayoutError(f"split({dim}): the dimension must not be negative")
    return Split(operator.index(dim))


def short_name(sbp: Sbp) -> str:
    """Spell an SBP as jobs and plans print it: `S(0)`, `B` or `P`."""
    if isinstance(sbp, Split):
        factors = "" if (sbp.outer, sbp.inner) == (1, 1) else f":{sbp.outer}x_x{sbp.inner}"
        if isinstance(sbp, SequenceSplit):
            factors += ":folded" * sbp.folded + ":{}+_+{}".format(*sbp.margins) * any(sbp.margins)
        return f"S({sbp.dim}{factors}{':picked' * isinstance(sbp, Picked)})"
    if isinstance(sbp, Partial):
        return "P" if sbp == P else f"P({sbp.reduction})"
    return "B"


class Placement:
    """A mesh of ranks, each with one device of the given type. Immutable; compared by value."""

    __slots__ = ("_coordinates", "_hash", "_members", "_mesh", "_type")

    def __init__(self, type: str, ranks: Ranks, hierarchy: Sequence[int] | None = None) -> None:
        self._type = "cuda" if type == "gpu" else type
        if self._type not in ("cpu", "cuda"):
            raise LayoutError(f'a placement\'s type is "cpu" or "cuda", not {type!r}')
        mesh = _mesh_of(ranks, hierarchy)
        self._mesh: tuple[int, ...] = mesh.shape
        self._members: tuple[int, ...] = tuple(mesh.ravel().tolist())
        positions = itertools.product(*map(range, self._mesh))
        self._coordinates = dict(zip(self._members, positions, strict=True))
        if len(self._coordinates) != len(self._members):
            raise LayoutError(f"a rank is repeated in the placement {mesh.tolist()}")
        self._hash = hash((self._type, self._mesh, self._members))

    @classmethod
    def all(cls, type: str) -> Placement:
        """Return the placement that holds every rank, in order."""
        return cls(type, range(rank_variables.get_world_size()))

    @property
    def type(self) -> str:
        """`"cpu"` or `"cuda"`."""
        return self._type

    device_type = type

    @property
    def ranks(self) -> np.ndarray:
        """The ranks, as an array of the mesh's shape."""
        return np.array(self._members, dtype=np.int64).reshape(self._mesh)

    @property
    def hierarchy(self) -> torch.Size:
        """The shape of the mesh."""
        return torch.Size(self._mesh)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Placement)
            and (self._members, self._mesh, self._type)
            == (other._members, other._mesh, other._type)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Placement, (self._type, self.ranks.tolist())

    def __repr__(self) -> str:
        return f'oneflow.placement(type="{self._type}", ranks={self.ranks.tolist()})'


def _mesh_of(ranks: Ranks, hierarchy: Sequence[int] | None) -> np.ndarray:
    if isinstance(ranks, Mapping):
        per_node = rank_variables.get_world_size() // rank_variables.get_node_size()
        ranks = [
            node * per_node + device
            for node, devices in ranks.items()
            for device in (devices if isinstance(devices, Iterable) else [devices])
        ]
    try:
        mesh = np.asarray(ranks)
    except ValueError:
        raise LayoutError(f"the rows of the placement {ranks} differ in length") from None
    if mesh.ndim == 0 or mesh.size == 0 or mesh.dtype.kind not in "iu" or (mesh < 0).any():
        raise LayoutError(f"a placement's ranks are a non-empty list of ranks, not {ranks!r}")
    if hierarchy is None:
        return mesh
    if np.prod(hierarchy) != mesh.size:
        raise LayoutError(f"the hierarchy {tuple(hierarchy)} does not fit {mesh.size} ranks")
    return mesh.reshape(tuple(hierarchy))


class Layout:
    """A placement, with one SBP for each axis of its mesh.

    Equal layouts are one object, so the caches on every op's path hash and compare by identity.
    """

    __slots__ = __match_args__ = ("placement", "sbp")
    placement: Placement
    sbp: tuple[Sbp, ...]

    def __new__(cls, placement: Placement, sbp: Iterable[Sbp]) -> Layout:
        return _intern(placement, tuple(sbp))

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self.placement, self.sbp)

    def __repr__(self) -> str:
        names = ",".join(map(short_name, self.sbp))
        return f"{names}@{self.placement.type}{self.placement.ranks.tolist()}".replace(" ", "")

    @property
    def members(self) -> tuple[int, ...]:
        """The placement's ranks, in mesh order."""
        return self.placement._members

    @property
    def mesh(self) -> tuple[int, ...]:
        """The shape of the mesh."""
        return self.placement._mesh

    @property
    def partial_axes(self) -> tuple[int, ...]:
        """The partial mesh axes that have more than one rank."""
        return tuple(
            axis
            for axis, sbp in enumerate(self.sbp)
            if isinstance(sbp, Partial) and self.mesh[axis] > 1
        )

    @property
    def split_dims(self) -> frozenset[int]:
        """The tensor axes that are split over more than one rank."""
        return frozenset(
            sbp.dim
            for sbp, size in zip(self.sbp, self.mesh, strict=True)
            if isinstance(sbp, Split) and size > 1
        )

    @property
    def picked(self) -> Picked | None:
        return next((sbp for sbp in self.sbp if isinstance(sbp, Picked)), None)

    def parts_along(self, dim: int) -> int:
        """Return the number of parts into which a tensor axis is cut."""
        pairs = zip(self.plain().sbp, self.mesh, strict=True)
        return math.prod(ranks for sbp, ranks in pairs if sbp == Split(dim))

    def holds(self, rank: int) -> bool:
        return rank in self.placement._coordinates

    def coordinates(self, rank: int, axes: Iterable[int]) -> tuple[int, ...]:
        """Return a rank's position along the given mesh axes."""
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
        """Return the shape of a rank's shard, which is empty outside the placement."""
        if not self.holds(rank):
            return (0,) * max(len(shape), 1)
        return regions.shape_of(self.region(shape, rank))

    def changed(self, by_axis: Mapping[int, Sbp]) -> Layout:
        """Return the layout with other SBPs along some mesh axes."""
        return Layout(self.placement, (by_axis.get(a, s) for a, s in enumerate(self.sbp)))

    def plain(self) -> Layout:
        """Return the layout as users see it, with plain splits in place of factored ones."""
        return Layout(
            self.placement, (Split(s.dim) if isinstance(s, Split) else s for s in self.sbp)
        )

    def reduced(self) -> Layout:
        """Return the layout with broadcast in place of each partial."""
        return Layout(self.placement, (B if isinstance(s, Partial) else s for s in self.sbp))


def broadcast_on(placement: Placement) -> Layout:
    """Return the layout in which every rank of the placement holds the whole tensor."""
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


def checked_layout(placement: object, sbp: object, shape: Shape | None = None) -> Layout:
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
    # Equal splits cut each other's parts, in mesh order. Different factors of an axis intersect.
    cuts: dict[Split, list[tuple[int, int]]] = {}
    position = layout.placement._coordinates[rank]
    for sbp, parts, index in zip(layout.sbp, layout.mesh, position, strict=True):
        if isinstance(sbp, Split):
            cuts.setdefault(sbp, []).append((parts, index))
    region = [regions.whole(length) for length in shape]
    for split, sequence in cuts.items():
        held = split.held(shape[split.dim], sequence)
        region[split.dim] = regions.common(region[split.dim], held)
    return tuple(region)
