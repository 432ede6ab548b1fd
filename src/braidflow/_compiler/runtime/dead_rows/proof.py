"""Prove on which rows each instruction of a plan has to run.

1. The SBP rules say which axes of each tensor number the rows, and which ops treat each row by
   itself. Any other instruction needs all rows of its operands.
2. Going forwards: a loss's gradient is zero in the rows without a label, and linear ops keep zeros.
3. Going backwards: an op runs on the rows that its readers need, less those where it gives zero.

Only attention takes one row's values to another, which raises the level from `LABELLED` to `SEEN`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from braidflow._base import torch_internals
from braidflow._base.sizes import surely_equal
from braidflow._compiler.ir.plan import Instruction, Plan, Register, spec_of
from braidflow._compiler.runtime.dataflow import Dataflow
from braidflow._compiler.runtime.dead_rows.live import (
    Clues,
    Level,
    call_of,
    have_same_batch,
)
from braidflow._tensor.layout.calls import Call, Operand
from braidflow._tensor.layout.choice import row_wise_signature, signatures
from braidflow._tensor.layout.layout import B, P, Split
from braidflow._tensor.layout.regions import Shape
from braidflow._tensor.layout.rules.attention import mask_of
from braidflow._tensor.layout.signatures import base_name

aten = torch.ops.aten
RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
DROPOUT = aten.native_dropout.default

ABSENT = -1
Axes = tuple[int, ...]
"""Where a tensor has its rows: along one axis, or along one of sequences and one of positions.

`(ABSENT, axis)` marks an operand that has positions and serves all sequences, and `()` any other.
"""
Form = tuple[Axes, ...]
"""The axes of each operand of an instruction, and then of each result."""


def has_rows(axes: Axes) -> bool:
    return bool(axes) and axes[0] != ABSENT


class Proof:
    def __init__(self, plan: Plan, clues: Clues) -> None:
        self.flow, self.clues = Dataflow(plan), clues
        self.calls: dict[Instruction, Call] = {}
        """Equal instructions share a call, so the rules are asked once for all layers."""
        self.axes: dict[Register, Axes] = {}
        self.forms: dict[Instruction, Form] = {}
        """For the attentions, and the instructions that treat each row by itself."""
        self.levels: dict[Instruction, Level] = {}
        """For each of those, the rows in which its results must be computed."""
        self._form = functools.cache(_form)
        origin, shared = next(iter(clues.losses)).origin, dict[object, Call]()
        for each in plan.instructions:
            if (call := call_of(each)) and have_same_batch(plan, each.origin, origin):
                self.calls[each] = shared.setdefault(call_key(call), call)
        self._find_forms()
        self._find_levels(self._find_zeros())

    def _find_forms(self) -> None:
        """Spread the axes from the losses and attentions, to producers and to readers."""
        pending: list[Register] = []

        def adopt(each: Instruction, form: Form) -> None:
            pairs = zip((*each.inputs, *each.outputs), form, strict=True)
            claims = [(register, axes) for register, axes in pairs if has_rows(axes)]
            new = dict(claims)
            if all(self.axes.get(r, new[r]) == axes for r, axes in claims):
                self.forms[each] = form
                pending.extend(register for register in new if register not in self.axes)
                self.axes |= new

        for each in self.clues.losses:
            adopt(each, _loss_form(self.calls[each]))
        for each in self.clues.attentions:
            adopt(each, _attention_form(self.calls[each]))
        while pending:
            register = pending.pop()
            sizes = (spec_of(register).shape[axis] for axis in self.axes[register])
            if not surely_equal(math.prod(sizes), self.clues.rows):  # A GPU pads its log-sums.
                continue
            for each in filter(
                None, (self.flow.producers.get(register), *self.flow.readers[register])
            ):
                if each in self.forms or each not in self.calls:
                    continue
                position = (*each.inputs, *each.outputs).index(register)
                if form := self._form(self.calls[each], position, self.axes[register]):
                    adopt(each, form)

    def _find_zeros(self) -> dict[Instruction, Level]:
        """For each instruction, find the rows outside which it gives, or adds up, only zeros."""
        found: dict[Instruction, Level] = {}
        zeros: dict[Register, Level] = defaultdict(lambda: Level.ALL)
        constants: set[Register] = set()
        linear_groups = functools.cache(_linear_groups)
        for each, call in self.calls.items():
            if _gives_zeros(call):
                constants.update(each.outputs)
            if (form := self.forms.get(each)) is None:
                continue
            given = [
                Level.LABELLED if r in constants else zeros[r] if has_rows(axes) else Level.ALL
                for r, axes in zip(each.inputs, form, strict=False)
            ]
            levels = (max(given[index] for index in group) for group in linear_groups(call))
            level = Level.LABELLED if each in self.clues.losses else min(levels, default=Level.ALL)
            found[each] = level
            for index, register in enumerate(each.outputs):
                is_of_keys = each in self.clues.attentions and call.returns[0] != Operand(index)
                if has_rows(form[len(each.inputs) + index]):
                    zeros[register] = max(level, Level.SEEN) if is_of_keys else level
        return found

    def _find_levels(self, nonzero: dict[Instruction, Level]) -> None:
        needs: dict[Register, Level] = defaultdict(lambda: Level.LABELLED)
        needs |= dict.fromkeys(self.flow.results, Level.ALL)
        for each in reversed(self.flow.plan.instructions):
            if (form := self.forms.get(each)) is None:
                needs |= dict.fromkeys(each.inputs, Level.ALL)
                continue
            call, is_attention = self.calls[each], each in self.clues.attentions
            if is_attention and _is_backward(call):
                level = nonzero[each]
            else:
                results = zip(each.outputs, form[len(each.inputs) :], strict=True)
                if is_attention:  # Its random state depends on no row.
                    results = zip(each.outputs[:2], form[len(each.inputs) :], strict=False)
                wanted = (needs[r] if axes else Level.ALL for r, axes in results)
                level = min(max(wanted), nonzero[each])
            self.levels[each] = level
            for index, register in enumerate(each.inputs):
                need = level if has_rows(form[index]) else Level.ALL
                if is_attention and Operand(index) in (call["key"], call["value"]):
                    need = max(level, Level.SEEN)
                needs[register] = max(needs[register], need)


def call_key(call: Call) -> object:
    """Return what equal calls have in common."""
    return call.op, _hashable(call.args), _hashable(call.kwargs), call.inputs, call.outputs


def _hashable(argument: object) -> object:
    if isinstance(argument, dict):
        return _hashable(list(argument.items()))
    if isinstance(argument, (list, tuple)):
        return tuple(map(_hashable, argument))
    return type(argument), argument


def _is_backward(call: Call) -> bool:
    first = torch_internals.schema(call.op).arguments[0].name
    return "_backward" in base_name(call.op) and first.startswith("grad")


def _gives_zeros(call: Call) -> bool:
    if call.op is aten.scalar_tensor.default:
        return surely_equal(call.args[0], 0)
    return base_name(call.op) in ("zeros", "zeros_like", "new_zeros")


def _linear_groups(call: Call) -> list[Sequence[int]]:
    """Return each group of operands whose zeros make the results zero."""
    count, name = len(call.inputs), base_name(call.op)
    # The rules leave these out, since a partial sum should not pass through them.
    if _is_backward(call) or name in (*RESHAPES, "expand", "_to_copy"):
        return [[0]]
    if name == "mul" and count == 2:
        return [[0], [1]]
    sums = (s for s in signatures(call, [B] * count) if set(s.outputs) == {P})
    plain = (s for s in sums if set(s.inputs) <= {B, P} and P in s.inputs)
    return [[index for index, sbp in enumerate(s.inputs) if sbp == P] for s in plain]


def _loss_form(call: Call) -> Form:
    """The class weights have no rows, even if there are as many classes."""
    specs = enumerate((*call.inputs, *call.outputs))
    return tuple((0,) if s.ndim and Operand(at) != call["weight"] else () for at, s in specs)


def _attention_form(call: Call) -> Form:
    axes = (2,) if surely_equal(call.spec("query").shape[0], 1) else (0, 2)
    inputs = [Operand(at) != mask_of(call) and s.ndim >= 3 for at, s in enumerate(call.inputs)]
    results = call.returns[: 3 if _is_backward(call) else 2]
    outputs = [Operand(at) in results for at in range(len(call.outputs))]
    return tuple(axes if has else () for has in (*inputs, *outputs))


def _form(call: Call, position: int, axes: Axes) -> Form | None:
    """Find how a call treats each row by itself, given the axes of one operand or result."""
    specs, count = (*call.inputs, *call.outputs), len(call.inputs)
    if call.op is DROPOUT:
        return (axes,) * len(specs)
    if base_name(call.op) in RESHAPES and call.inputs[0].dtype == call.outputs[0].dtype:
        other = _reshaped(axes, specs[position].shape, specs[1 - position].shape)
        return None if other is None else (other, axes) if position else (axes, other)
    found = []
    for axis in axes:
        options = (s for s in signatures(call, [B] * count) if set(s.inputs) - {B, P})
        wanted = next(
            (s for s in options if (*s.inputs, *s.outputs)[position] == Split(axis)), None
        )
        if (
            wanted is None
            or P in wanted.inputs
            or row_wise_signature(call, wanted.inputs) != wanted
        ):
            return None
        if not all(isinstance(sbp, Split) or sbp == P for sbp in wanted.outputs):
            return None
        found.append(
            [s.dim if isinstance(s, Split) else ABSENT for s in (*wanted.inputs, *wanted.outputs)]
        )
    form = tuple(() if set(dims) == {ABSENT} else dims for dims in zip(*found, strict=True))
    for at, dims in enumerate(form):
        if dims and (dims[-1] == ABSENT or (at >= count and not has_rows(dims))):
            return None
        # An index is checked where it is used, in a dead row too.
        if has_rows(dims) and specs[at].dtype in (torch.int32, torch.int64):
            return None
    return form


def _reshaped(axes: Axes, before: Shape, after: Shape) -> Axes | None:
    """Return where the rows are after a reshape, if they still have axes of their own."""
    starts = [math.prod(after[:axis]) for axis in range(len(after) + 1)]
    long = [axis for axis, size in enumerate(after) if not surely_equal(size, 1)]

    def covering(first: int, last: int, candidates: Sequence[tuple[int, ...]]) -> Axes:
        span = math.prod(before[:first]), math.prod(before[: last + 1])
        fits = (c for c in candidates if surely_equal((starts[c[0]], starts[c[-1] + 1]), span))
        return next(fits, ())

    singles = [(axis,) for axis in long]
    if all(kept := [covering(dim, dim, singles) for dim in axes]):
        return tuple(itertools.chain(*kept))
    first, last = axes[0], axes[-1]
    if first <= last and all(surely_equal(size, 1) for size in before[first + 1 : last]):
        return covering(first, last, [*singles, *itertools.pairwise(long)]) or None
    return None
