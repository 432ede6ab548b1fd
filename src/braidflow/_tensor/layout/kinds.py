"""How a tensor is laid out along one axis of a mesh: split, broadcast or partial."""

from __future__ import annotations

import operator
import warnings
from dataclasses import dataclass
from typing import Literal, Self

from braidflow._base.errors import ArgumentTypeError, LayoutError


class Sbp:
    """The base of `split(dim)`, `broadcast` and `partial_sum`."""

    def __call__(self) -> Self:
        return self


@dataclass(frozen=True, repr=False)
class Split(Sbp):
    """Each rank holds some indices of axis `dim`.

    The axis is read as three factors (outer, parts, inner), and the middle one is shared out.
    Users only see outer = inner = 1. The others follow a split through reshapes: 3 + 2 rows of
    8 flatten to 24 + 16 elements (inner = 8), where a plain split would give 20 + 20.
    """

    dim: int
    outer: int = 1
    inner: int = 1

    def __repr__(self) -> str:
        return f"oneflow.sbp.split(dim={self.dim})"


@dataclass(frozen=True, repr=False)
class Broadcast(Sbp):
    """Each rank holds the whole tensor."""

    def __repr__(self) -> str:
        return "oneflow.sbp.broadcast"


@dataclass(frozen=True, repr=False)
class Partial(Sbp):
    """Each rank holds a full-shaped term. Only sums outlive the op that made them."""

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
        factors = "" if sbp == Split(sbp.dim) else f":{sbp.outer}x_x{sbp.inner}"
        return f"S({sbp.dim}{factors})"
    if isinstance(sbp, Partial):
        return "P" if sbp == P else f"P({sbp.reduction})"
    return "B"
