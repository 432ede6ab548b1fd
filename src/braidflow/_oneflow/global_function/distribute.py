"""`flow.distribute`: how a variable or a blob is divided among its devices."""

from __future__ import annotations

from dataclasses import dataclass

from braidflow._base.errors import ArgumentError
from braidflow._tensor.layout.layout import B, Sbp, Split

__all__ = ["BroadcastDistribute", "SplitDistribute", "broadcast", "split"]


@dataclass(frozen=True)
class BroadcastDistribute:
    """Every device holds the whole."""


@dataclass(frozen=True)
class SplitDistribute:
    """Each device holds a part of one axis."""

    axis: int


Distribute = BroadcastDistribute | SplitDistribute


def broadcast() -> BroadcastDistribute:
    """Give every device the whole."""
    return BroadcastDistribute()


def split(axis: int) -> SplitDistribute:
    """Give each device a part of `axis`."""
    if type(axis) is not int:
        raise ArgumentError(f"the axis of a split is an int, not {axis!r}")
    return SplitDistribute(axis)


def sbp_of(distribute: object, ndim: int) -> Sbp:
    """Check a user's `distribute` for a tensor of `ndim` axes, and return its SBP."""
    if isinstance(distribute, BroadcastDistribute):
        return B
    if not isinstance(distribute, SplitDistribute):
        raise ArgumentError(f"expected flow.distribute.broadcast() or split(), not {distribute!r}")
    if not -ndim <= distribute.axis < ndim:
        raise ArgumentError(f"cannot split axis {distribute.axis} of a tensor with {ndim} axes")
    return Split(distribute.axis % ndim)
