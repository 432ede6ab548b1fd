"""Keep what a split mask picks on the ranks that have it, as in `x[mask]` or a loop over experts.

`nonzero` numbers the picks of the whole batch, so by itself it would make the ranks gather their
rows. But ops that treat each pick alone do not care for that order. So each rank takes `nonzero` of
its own shard, and the results are `Picked`. Its positions count within the shard, and serve only
to read and write tables that are split like the mask.

If any op needs a mask's picks in another way, the mask is given up, and layouts are chosen anew.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from braidflow._base.sizes import surely_equal
from braidflow._compiler.ir.analysis import data_axes, first_equal_values, shares_memory
from braidflow._compiler.ir.job import Job, Op, Origin, Sharded, Value
from braidflow._tensor.layout.calls import Call, Operand
from braidflow._tensor.layout.choice import NONZERO, Choice, row_wise_signature
from braidflow._tensor.layout.layout import (
    B,
    Layout,
    P,
    Picked,
    Placement,
    Sbp,
    Split,
    broadcast_on,
)
from braidflow._tensor.layout.signatures import base_name

_NEW = ("new_empty", "new_zeros", "new_ones", "new_full")
_FILLS = (*_NEW[1:], "zeros", "ones", "full", "zeros_like", "ones_like", "full_like")
_PUTS = ("index_put", "_index_put_impl")
_ALONG_DIM = ("index_select", "gather", "index_add", "scatter_add")
_AS_THEY_ARE = ("t", "transpose", "permute", "alias", "detach", "clone")
_ALIAS = torch.ops.aten.alias.default
_Sbps = list[Sbp | Mapping[int, int]]
"""For each operand and result: its SBP along the mask's split mesh axes. A table has, in its place,
its own axis for each axis of the mask."""


class Picks:
    """Chooses the layouts of the ops that make or read picks, in the order of the ops."""

    def __init__(self, job: Job, ops: Sequence[Op], equal: Mapping[Value, Value]) -> None:
        """`equal` maps a mask to one with the same contents. Without an entry, it has no equal."""
        self._data_axes = functools.cache(functools.partial(data_axes, job))
        self._numbers: dict[Value, int] = {}
        """The number of the mask that an op reads, by the op's result."""
        self._constants: dict[Value, list[bool]] = {}
        """Whether each operand of an op has all its elements equal, by the op's first result."""
        self._given_up: set[int] = set()
        self._masks: dict[int, tuple[Layout, tuple[int, ...]]] = {}
        self._proved: set[tuple[Call, Choice]] = set()
        numbers: dict[object, int] = {}
        for op in ops:
            if op.call is not None and (at := _mask_at(op.call)) is not None:
                key = equal.get(op.inputs[at], op)
                self._numbers[op.outputs[0]] = numbers.setdefault(key, len(numbers))

    @classmethod
    def of(cls, job: Job) -> Picks:
        """For a pure job."""
        if not any(op.call and base_name(op.call.op) == NONZERO for op in job.ops):
            return cls(job, (), {})
        picks = cls(job, job.ops, {v: v for v in job.values} | first_equal_values(job))
        constants = {value for value in job.values if surely_equal(value.spec.numel, 1)}
        for op in job.ops:
            if (call := op.call) is not None and op.outputs and not call.is_random:
                known = picks._constants[op.outputs[0]] = [v in constants for v in op.inputs]
                is_view = shares_memory(call) and call.inputs[0].dtype == call.outputs[0].dtype
                keeps = is_view or torch.Tag.pointwise in call.op.tags
                if base_name(call.op) in _FILLS or (keeps and all(known)):
                    constants.update(op.outputs)
        return picks

    def from_constant(self, constant: Value, layout: Layout, origin: Origin) -> Op:
        """Let a whole tensor whose elements are all equal stand for any rank's picks."""
        call = Call(_ALIAS, (Operand(0),), {}, (constant.spec,), (constant.spec,), Operand(0))
        choice = Choice((broadcast_on(layout.placement),), (layout,), (layout,))
        self._proved.add((call, choice))
        return Op(Sharded(call, choice), (constant,), (Value(constant.spec, layout),), origin)

    def concern(self, op: Op) -> bool:
        has_mask = bool(op.outputs) and op.outputs[0] in self._numbers
        return has_mask or (bool(self._masks) and any(_picked(v.layout) for v in op.inputs))

    def are_proved(self, ops: Iterable[Op], results: Iterable[Value]) -> bool:
        """Check that only ops in the chosen layouts have picks. If not, give up those masks."""
        strays = [value.layout for value in results]
        for op in ops if self._masks else ():
            action = op.action
            if not (isinstance(action, Sharded) and (action.call, action.choice) in self._proved):
                strays += [value.layout for value in (*op.inputs, *op.outputs)]
        return self._give_up(strays)

    def choices(self, ops: Sequence[Op], results: Collection[Value]) -> dict[Op, Choice]:
        """Choose for recorded ops, whose other values keep their provisional layouts."""
        while True:
            chosen, strays, picked = {}, [], dict[Value, Layout | None]()
            for op in ops if self._numbers else ():
                layouts = [picked.get(value, value.layout) for value in op.inputs]
                home = op.outputs[0].layout if op.outputs and op.call else None
                if home and (choice := self.choose(op, layouts, home.placement)):
                    chosen[op] = choice
                    made = zip(op.outputs, choice.outputs, strict=True)
                    picked |= {value: layout for value, layout in made if layout.picked}
                else:
                    strays += layouts
            if self._give_up([*strays, *map(picked.get, results)]):
                return chosen

    def _give_up(self, strays: Iterable[Layout | None]) -> bool:
        masks = {picked.mask for picked in map(_picked, strays) if picked}
        self._given_up |= masks
        self._masks.clear()
        return not masks

    def choose(
        self, op: Op, layouts: Sequence[Layout | None], placement: Placement
    ) -> Choice | None:
        """Return layouts in which a call keeps its picks apart, if there are any."""
        call, picks = op.call, [_picked(layout) for layout in layouts]
        if call is None or call.is_random or not op.outputs:
            return None
        numbers = {each.mask for each in picks if each}
        if (number := self._numbers.get(op.outputs[0])) is not None:
            numbers.add(number)
        if len(numbers) != 1 or (mask := numbers.pop()) in self._given_up:
            return None
        is_nonzero = base_name(call.op) == NONZERO
        if is_nonzero and not any(picks) and layouts[0] and layouts[0].split_dims:
            self._masks.setdefault(mask, (layouts[0].reduced(), call.inputs[0].shape))
        if mask not in self._masks:
            return None
        held, shape = self._masks[mask]
        axes = {axis for axis, sbp in enumerate(held.sbp) if isinstance(sbp, Split)}
        for layout in filter(None, layouts):
            # A tensor-parallel operand keeps its split, which picks cannot follow.
            splits = {
                a for a, sbp in enumerate(layout.sbp) if type(sbp) is Split and layout.mesh[a] > 1
            }
            if layout.placement != placement or not splits <= self._data_axes(placement):
                return None
        if held.placement != placement:
            return None
        every = {dim: dim for dim in range(len(shape))}
        if is_nonzero:
            found: _Sbps | None = [every, Picked(0, mask=mask, positions=tuple(every))]
        elif base_name(call.op) in _NEW:
            like = _like_mask(call.outputs[0].shape, shape, held.split_dims)
            found = [picks[0] or B, like or B]
        elif number is not None:
            found = self._put_by_mask(op, call, picks, mask)
        else:
            found = self._row_wise(op, call, picks, mask)
        if found is None:
            return None
        chosen = [_layout(held, axes, each) for each in found]
        inputs, outputs = tuple(chosen[: len(picks)]), tuple(chosen[len(picks) :])
        self._proved.add((call, choice := Choice(inputs, outputs, outputs)))
        return choice

    def _put_by_mask(
        self, op: Op, call: Call, picks: Sequence[Picked | None], mask: int
    ) -> _Sbps | None:
        """For `table[mask] = values`, which fills a rank's picks in the order that it has them."""
        table, picker, values = call.inputs
        start = [entry is None for entry in call["indices"]].index(False)
        along = {dim: start + dim for dim in range(picker.ndim)}
        dim, own = start + values.ndim - (table.ndim - picker.ndim + 1), picks[2]
        is_constant = self._constants.get(op.outputs[0], [False])[-1]
        wanted = Picked(dim, mask=mask)
        if any(picks[:2]) or dim < 0 or not (own == wanted if own else is_constant):
            return None
        if not own and values.shape[dim] == 1:
            return None  # It is broadcast, which the op's own rule covers.
        return [along, {dim: dim for dim in along}, wanted, along]

    def _row_wise(
        self, op: Op, call: Call, picks: Sequence[Picked | None], mask: int
    ) -> _Sbps | None:
        name, (held, shape) = base_name(call.op), self._masks[mask]
        positions = {at: each.positions for at, each in enumerate(picks) if each and each.positions}
        indexed = _indexed_axes(call)
        along = {dims[0]: indexed[at] for at, dims in positions.items() if at in indexed}
        if along:
            fits = all(call.inputs[0].shape[axis] == shape[dim] for dim, axis in along.items())
            is_once = len(along) == sum(map(len, positions.values()))
            if picks[0] or not (fits and is_once and along.keys() == held.split_dims):
                return None
        asked = call
        if along and name in _PUTS:  # All writes to a row are one rank's, so they keep their order.
            args, kwargs = call.replacing(accumulate=True)
            asked = replace(call, args=args, kwargs=kwargs)
        present: list[Sbp] = [Split(each.dim) if each else B for each in picks]
        signature = row_wise_signature(asked, present) or row_wise_signature(
            asked, self._with_constants(op, call, present)
        )
        if signature is None or not all(s in (B, P) or type(s) is Split for s in signature.outputs):
            return None
        kept: Sequence[tuple[int, ...]] | None = [()] * len(call.outputs)
        if positions and not along:
            kept = _positions_after(call, picks[0], held.split_dims)
        if kept is None or (call.written and positions.keys() & set(call.written)):
            return None
        found: _Sbps = [
            own or (Picked(sbp.dim, mask=mask) if isinstance(sbp, Split) else sbp)
            for own, sbp in zip(picks, signature.inputs, strict=True)
        ]
        found += [
            Picked(sbp.dim, mask=mask, positions=dims) if isinstance(sbp, Split) else sbp
            for sbp, dims in zip(signature.outputs, kept, strict=True)
        ]
        if along:
            found[0] = along
            found[-1] = found[-1] if isinstance(found[-1], Picked) else along
        return found

    def _with_constants(self, op: Op, call: Call, present: Sequence[Sbp]) -> list[Sbp]:
        """Also split each constant operand that has an axis as long as the picks."""
        pairs = list(zip(present, call.inputs, strict=True))
        count = next(spec.shape[sbp.dim] for sbp, spec in pairs if isinstance(sbp, Split))
        constants, found = self._constants.get(op.outputs[0], [False] * len(pairs)), []
        for (sbp, spec), is_constant in zip(pairs, constants, strict=True):
            dims = [dim for dim, size in enumerate(spec.shape) if surely_equal(size, count)]
            found.append(Split(dims[0]) if dims and is_constant and sbp == B else sbp)
        return found


def _picked(layout: Layout | None) -> Picked | None:
    return layout.picked if layout else None


def _layout(mask: Layout, axes: Collection[int], sbp: Sbp | Mapping[int, int]) -> Layout:
    if isinstance(sbp, Sbp):
        return mask.changed(dict.fromkeys(axes, sbp))
    splits = {a: s for a, s in enumerate(mask.sbp) if isinstance(s, Split)}
    return mask.changed(
        {a: replace(s, dim=sbp[s.dim]) if s.dim in sbp else B for a, s in splits.items()}
    )


def _mask_at(call: Call) -> int | None:
    """Return the position of the operand by which a call picks, if it is a mask."""
    if base_name(call.op) == NONZERO:
        return 0
    is_put = base_name(call.op) in _PUTS and len(call.inputs) == 3
    return 1 if is_put and call.inputs[1].dtype == torch.bool else None


def _indexed_axes(call: Call) -> dict[int, int]:
    """Map the position of each index among a call's operands to the table's axis that it is for."""
    if base_name(call.op) in _ALONG_DIM and call.inputs[0].ndim:
        return {1: call["dim"] % call.inputs[0].ndim}
    entries = call["indices"] if base_name(call.op) in ("index", *_PUTS) else ()
    return {entry.index: axis for axis, entry in enumerate(entries) if entry is not None}


def _like_mask(
    shape: Sequence[int], mask: Sequence[int], split: Collection[int]
) -> dict[int, int] | None:
    """Guess the axes of a new table that go with the mask's. A wrong guess costs a conversion."""
    along: dict[int, int] = {}
    for dim in sorted(split):
        free = (axis for axis in range(len(shape)) if axis not in along.values())
        if (axis := next((a for a in free if surely_equal(shape[a], mask[dim])), None)) is None:
            return None
        along[dim] = axis
    return along


def _positions_after(
    call: Call, picked: Picked | None, split: Collection[int]
) -> list[tuple[int, ...]] | None:
    """Follow positions through a view. Along an axis that is not split, they are plain numbers."""
    name = base_name(call.op)
    if picked is None or len(call.inputs) != 1:
        return None
    if name in _AS_THEY_ARE or (len(picked.positions) == 1 and shares_memory(call)):
        return (
            [picked.positions] * len(call.outputs) if call.outputs[0].dtype == torch.int64 else None
        )
    if name not in ("unbind", "select"):
        return None
    taken = picked.positions if name == "unbind" else [picked.positions[call["index"]]]
    return [(dim,) if dim in split else () for dim in taken]
