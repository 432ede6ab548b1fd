"""Tensors with a formula and no memory, for another library to rename, cut, join and transpose.

What the library returns has a formula too, so any region of it can be read from the regions of the
original tensors that it needs. An op that does more than move elements runs on whole values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsIndex, TypeVar

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import CheckpointError
from braidflow._base.torch_internals import OpOverload
from braidflow._checkpoint.tensor_files import whole_share
from braidflow._tensor.formulas import Block, Cast, Formula, Part, Reading, evaluate, everything
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.regions import Region, Runs, Shape

aten = torch.ops.aten
_T = TypeVar("_T")

_CPU = torch.device("cpu")
_KEEP_ORDER = {
    aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.clone, aten.detach, aten.alias,
}  # fmt: skip


class StandIn(torch.Tensor):
    """A contiguous CPU tensor that holds only a formula. `copy_` gives it another."""

    formula: Formula
    __torch_function__ = torch_internals.disabled_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(formula: Formula) -> StandIn:
        tensor = torch_internals.make_wrapper(
            StandIn, formula.shape, dtype=formula.dtype, device=_CPU
        )
        tensor.formula = formula
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch_internals.is_composite(op):  # Only in inference mode, which skips autograd.
            return torch_internals.decomposed(op, *args, **kwargs)
        if torch_internals.schema(op).is_mutable and isinstance(target := args[0], StandIn):
            if op is not aten.copy_.default or target._is_view():
                raise CheckpointError(f"cannot apply {op} to a weight that is being moved")
            target.formula = Cast(target.formula.shape, target.dtype, formula_in(args[1]))
            return target
        if (moved := _moved(op, args, kwargs)) is not None:
            return torch_internals.tree_map(StandIn.of, moved)
        args, kwargs = torch_internals.tree_map_only(StandIn, StandIn.whole, (args, kwargs))
        return op(*args, **kwargs)

    def whole(self) -> torch.Tensor:
        return evaluate(self.formula, everything(self.formula.shape), _CPU)

    def untyped_storage(self) -> Any:
        """Libraries find tied weights by their storage, so one formula counts as one storage."""
        return _Storage(id(self.formula), self.nbytes)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.whole().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({self.dtype}, {list(self.shape)})"


class _Storage(NamedTuple):
    address: int
    size: int

    def data_ptr(self) -> int:
        return self.address

    def nbytes(self) -> int:
        return self.size


def formula_in(tensor: torch.Tensor) -> Formula:
    """Return the formula of a stand-in or a local tensor."""
    return tensor.formula if isinstance(tensor, StandIn) else whole_share("", tensor).source


def call_with(
    model: torch.nn.Module, stand_ins: Mapping[int, StandIn], action: Callable[[], _T]
) -> _T:
    """Run `action` while the model has stand-ins in place of the tensors with these ids."""
    caller = _Caller(model)
    swapped: dict[str, torch.Tensor] = {
        f"{path}.{name}": stand_ins[id(tensor)]
        for path, module in caller.named_modules()
        for name, tensor in (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        )
        if id(tensor) in stand_ins
    }
    with torch.no_grad():
        return torch.func.functional_call(caller, swapped, (action,), tie_weights=False)


class _Caller(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, action: Callable[[], _T]) -> _T:
        return action()


@dataclass(frozen=True, eq=False)
class Joined(Formula):
    """Other formulas, end to end along an axis."""

    parts: Sequence[Formula]
    axis: int

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        axis, start, pieces = self.axis, 0, []
        for part in self.parts:
            held = ((start, start := start + part.shape[axis]),)
            if runs := regions.positions_in(held, regions.common(held, region[axis])):
                pieces.append(reading(part, (*region[:axis], runs, *region[axis + 1 :])))
        return torch.cat(pieces, axis).to(self.dtype)


@dataclass(frozen=True, eq=False)
class Permuted(Formula):
    """Another formula, with its axes in another order."""

    inner: Formula
    order: tuple[int, ...]

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        before = tuple(region[self.order.index(axis)] for axis in range(len(region)))
        return reading(self.inner, before).permute(self.order)


@dataclass(frozen=True, eq=False)
class Reshaped(Formula):
    """The elements of another formula, in the same order."""

    inner: Formula

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        cover = list(everything(self.inner.shape))
        picks: list[tuple[int, torch.Tensor | None]] = []
        for old, new in _axis_groups(self.inner.shape, self.shape):
            if len(old) == len(new) == 1:
                cover[old[0]] = region[new[0]]
                picks.append((regions.shape_of(region)[new[0]], None))
                continue
            wanted = np.ix_(*(regions.indices_of(region[axis], _CPU).numpy() for axis in new))
            flat = np.ravel_multi_index(wanted, [self.shape[axis] for axis in new]).ravel()
            indices = np.unravel_index(flat, [self.inner.shape[axis] for axis in old])
            held, places = zip(*(np.unique(at, return_inverse=True) for at in indices), strict=True)
            for axis, kept in zip(old, held, strict=True):
                cover[axis] = _runs_of(kept)
            sizes = list(map(len, held))
            picks.append((math.prod(sizes), torch.from_numpy(np.ravel_multi_index(places, sizes))))
        values = reading(self.inner, tuple(cover)).reshape([size for size, _ in picks])
        for axis, (size, pick) in enumerate(picks):
            if pick is not None and len(pick) < size:
                values = values.index_select(axis, pick)
        return values.reshape(regions.shape_of(region))


def _axis_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest spans of axes that hold the same elements. Axes of size 1 are in none."""
    left, right = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    while left:
        before, after = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(old[a] for a in before) - math.prod(new[a] for a in after):
            if excess > 0:
                after.append(right.pop(0))
            else:
                before.append(left.pop(0))
        yield before, after


def _runs_of(indices: np.ndarray) -> Runs:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs)


def _moved(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the formulas of an op's results, if it only moves or casts elements."""
    kind = op.overloadpacket
    if op in (aten.cat.default, aten.stack.default):
        parts, result = list(map(formula_in, args[0])), _on_meta(op, args, kwargs)
        axis = (args[1] if len(args) > 1 else 0) % result.ndim
        if kind is aten.stack:
            parts = [_reshaped(p, (*p.shape[:axis], 1, *p.shape[axis:])) for p in parts]
        parts = [part for part in parts if math.prod(part.shape)]
        return Joined(tuple(result.shape), result.dtype, parts, axis)
    if not isinstance(args[0], StandIn) or op is aten.view.dtype:
        return None
    old = args[0].formula
    if kind in _KEEP_ORDER:
        return _reshaped(old, tuple(_on_meta(op, args, kwargs).shape))
    if kind is aten._to_copy:
        return Cast(old.shape, kwargs.get("dtype") or old.dtype, old)
    if not old.shape or not math.prod(old.shape):
        return None
    if kind in (aten.permute, aten.transpose, aten.t):
        axes = torch.empty(list(range(len(old.shape))), device="meta")  # Each as long as its index.
        order = tuple(op(axes, *args[1:]).shape)
        return Permuted(tuple(old.shape[axis] for axis in order), old.dtype, old, order)
    if kind in (aten.select, aten.unbind):
        axis = (args[1] if len(args) > 1 else 0) % len(old.shape)
        shape = (*old.shape[:axis], *old.shape[axis + 1 :])
    elif kind in (aten.split, aten.split_with_sizes):
        axis, shape = (args[2] if len(args) > 2 else 0) % len(old.shape), None
    elif kind is aten.slice and list(args[4:]) in ([], [1]):
        axis, shape = (args[1] if len(args) > 1 else 0) % len(old.shape), None
    else:
        return None

    def part(view: torch.Tensor) -> Formula:
        start = int(view.storage_offset()) // math.prod(old.shape[axis + 1 :])
        box = list(everything(old.shape))
        box[axis] = ((start, start + (view.shape[axis] if shape is None else 1)),)
        return Part(tuple(view.shape), old.dtype, old, Block(tuple(box), tuple(view.shape)))

    return torch_internals.tree_map(part, _on_meta(op, args, kwargs))


def _reshaped(formula: Formula, shape: Shape) -> Formula:
    return formula if shape == formula.shape else Reshaped(shape, formula.dtype, formula)


def _on_meta(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def empty(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return op(*torch_internals.tree_map_only(torch.Tensor, empty, tuple(args)), **kwargs)
