"""Rewrite a plan so that its row-wise instructions run on the live rows alone.

A packed tensor keeps all its axes, and holds the rows of one level as if they were one sequence.
Attention gets whole tensors, with zeros standing in for the dead rows.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from braidflow._base.sizes import surely_equal
from braidflow._compiler.ir.analysis import shares_memory
from braidflow._compiler.ir.plan import Instruction, Operation, Plan, Register, needed, spec_of
from braidflow._compiler.runtime.dataflow import with_changes
from braidflow._compiler.runtime.dead_rows.live import PRODUCTS, Clues, Level, LiveRows, aten_name
from braidflow._compiler.runtime.dead_rows.proof import ABSENT, DROPOUT, RESHAPES, Axes, Form, Proof
from braidflow._compiler.runtime.dead_rows.tiles import on_tiles
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.signatures import Kernel, Shard, base_name, rule_for

aten = torch.ops.aten
_COPIES = (*RESHAPES, "transpose", "permute", "expand", "clone", "_to_copy")


def pack_rows(plan: Plan, clues: Clues, counts: Sequence[int]) -> Plan | None:
    """Return the plan with a further feed, the `LiveRows`, or None if that saves no matmul.

    `counts` has a symbolic size for each of `LiveRows.counts`.
    """
    proof = Proof(_plainer(plan), clues)
    packed = _worth_packing(proof)
    if not any(aten_name(each) in PRODUCTS for each in packed):
        return None
    return _Packer(proof, packed, counts).plan()


def _plainer(plan: Plan) -> Plan:
    """Replace two ops that only seem to need all rows."""
    changes = {}
    for each in plan.instructions:
        if each.op is aten.empty_like.default:  # Dropout's mask starts as this.
            shape, stride, _, dtype, device = spec_of(each.outputs[0])
            op, kwargs = aten.empty_strided.default, {"dtype": dtype, "device": device}
            changes[each] = [replace(each, op=op, args=(shape, stride), kwargs=kwargs, inputs=())]
        elif each.op is aten.cat.default:  # Keys and values are joined to an empty cache.
            filled = [r for r in each.inputs if not surely_equal(spec_of(r).numel, 0)]
            if len(filled) == 1 and spec_of(filled[0]).dtype == spec_of(each.outputs[0]).dtype:
                clone = Instruction.calling(aten.clone.default, filled, each.outputs, each.origin)
                changes[each] = [clone]
    return with_changes(plan, changes)


def _worth_packing(proof: Proof) -> dict[Instruction, Level]:
    """Choose the instructions to run on packed rows.

    The copies and sums around attention stay with it, where other rewrites look for them. They
    cannot make a NaN of the stand-in values in dead rows. Dropout stays whole to keep its draws.
    """
    flow, packed = proof.flow, dict[Instruction, Level]()
    for each in flow.plan.instructions:
        level = proof.levels.get(each, Level.ALL)
        if level is Level.ALL or each in proof.clues.attentions or each.op is DROPOUT:
            continue
        follows = any(flow.producers.get(register) in packed for register in each.inputs)
        if follows or aten_name(each) not in (*_COPIES, "sum"):
            packed[each] = level
    for each in reversed(list(packed)):
        is_copy = aten_name(each) in _COPIES
        if is_copy and not any(reader in packed for reader in flow.readers[each.outputs[0]]):
            del packed[each]
    return packed


class _Packer:
    def __init__(
        self, proof: Proof, packed: dict[Instruction, Level], counts: Sequence[int]
    ) -> None:
        self._proof, self._levels, self._counts = proof, packed, counts
        self._plan, self._live = proof.flow.plan, Register()
        self._rows = self._live, self._plan.micro_batch if self._plan.order else 0
        self._instructions: list[Instruction] = []
        self._packed: dict[Register, tuple[Register, Level]] = {}
        self._unpacked: set[Register] = set()
        self._converted: dict[object, Register] = {}
        self._kernel = functools.cache(_kernel)

    def plan(self) -> Plan:
        plan, flow = self._plan, self._proof.flow
        for each in plan.instructions:
            if each not in self._levels:
                for register in each.inputs:
                    self._unpack(register, each)
                self._instructions.append(self._on_live_queries(each))
                continue
            self._add_packed(each)
            for register in each.outputs:
                readers = (r for r in flow.readers[register] if r not in self._levels)
                if register in flow.results or not all(
                    flow.in_one_section(each, r) for r in readers
                ):
                    self._unpack(register, each)
        instructions = needed(self._instructions, plan.results)
        return replace(plan, feeds=(*plan.feeds, self._live), instructions=instructions)

    def _on_live_queries(self, each: Instruction) -> Instruction:
        """Have an attention leave out its dead queries. Any other instruction stays as it is."""
        clues, level = self._proof.clues, self._proof.levels.get(each, Level.ALL)
        if (sight := clues.attentions.get(each)) is None or level is Level.ALL:
            return each
        arguments = [*self._rows, clues.sights.index(sight), self._counts[level]]
        self._emit(LiveRows.tiles, arguments, tiles := Register(), each)
        return on_tiles(each, sight.is_causal, tiles) or each

    def _add_packed(self, each: Instruction) -> None:
        form, level = self._proof.forms[each], self._levels[each]
        call, count = self._proof.calls[each], self._counts[level]
        inputs = tuple(
            self._operand(register, axes, each)
            for register, axes in zip(each.inputs, form, strict=False)
        )
        outputs, owner = list(each.outputs), inputs[0] if shares_memory(call) else None
        for index, axes in enumerate(form[len(inputs) :]):
            if axes:
                whole = outputs[index]
                outputs[index] = Register(_spec(whole, axes, count), owner)
                self._packed[whole] = outputs[index], level
        op, args, kwargs = self._kernel(call, form, count)
        self._instructions.append(
            replace(each, op=op, args=args, kwargs=kwargs, inputs=inputs, outputs=tuple(outputs))
        )

    def _operand(self, register: Register, axes: Axes, reader: Instruction) -> Register:
        level = self._levels[reader]
        source, made_for = self._packed.get(register, (None, None))
        if axes != self._proof.axes.get(register):
            source = None
        if source is None:
            self._unpack(register, reader)
        if not axes or (source is not None and made_for is level):
            return source or register
        # A stage's forward comes before its other sections, whose order is up to the schedule.
        key, origin = (register, axes, level), reader.origin
        for section in (origin.during("forward").section, origin.section):
            if (key, section) in self._converted:
                return self._converted[key, section]
        count = self._counts[level]
        spec = _spec(register, axes, count)
        spec = _with_rows_outermost(spec, axes) if source is None else spec
        result = self._converted[key, origin.section] = Register(spec, source)
        if source is None:
            self._emit(pack, [register, axes, *self._rows, count], result, reader)
        else:
            self._emit(with_count, [source, axes[-1], count], result, reader)
        return result

    def _unpack(self, register: Register, served: Instruction) -> None:
        if register in self._packed and register not in self._unpacked:
            self._unpacked.add(register)
            source, spec = self._packed[register][0], spec_of(register)
            arguments = [source, self._proof.axes[register], *self._rows, spec.resized(spec.shape)]
            self._emit(unpack, arguments, register, served)

    def _emit(
        self, op: Operation, arguments: Sequence[object], result: Register, served: Instruction
    ) -> None:
        self._instructions.append(Instruction.calling(op, arguments, [result], served.origin))


def _shape(shape: Sequence[int], axes: Axes, count: int) -> tuple[int, ...]:
    return tuple(
        size if axis not in axes else count if axis == axes[-1] else 1
        for axis, size in enumerate(shape)
    )


def _spec(whole: Register, axes: Axes, count: int) -> TensorSpec:
    spec = spec_of(whole)
    return spec.resized(_shape(spec.shape, axes, count))


def _with_rows_outermost(spec: TensorSpec, axes: Axes) -> TensorSpec:
    """Describe what `pack` gives. Fused kernels are built ahead for the strides in the plan."""
    order = sorted(range(spec.ndim), key=lambda axis: axis not in axes)
    dense = TensorSpec.dense([spec.shape[axis] for axis in order], spec.dtype, spec.device)
    return spec._replace(stride=tuple(dense.stride[order.index(a)] for a in range(spec.ndim)))


def _kernel(call: Call, form: Form, count: int) -> Kernel:
    """Adapt the sizes among a call's arguments to the packed rows."""
    specs, first = (*call.inputs, *call.outputs), len(call.inputs)
    shapes = tuple(_shape(spec.shape, axes, count) for spec, axes in zip(specs, form, strict=True))
    if base_name(call.op) in RESHAPES:
        return Kernel(aten.view.default, (call.args[0], list(shapes[1])), {})
    if (rule := rule_for(call.op)) is None or rule.localize is None:
        return Kernel(call.op, call.args, call.kwargs)
    parts = tuple(tuple(map(regions.whole, shape)) for shape in shapes)
    return rule.localize(call, Shard(parts[:first], parts[first:], shapes[first:]))


def pack(x: Tensor, axes: Axes, live: LiveRows, micro_batch: int, count: int) -> Tensor:
    rows = live.first(micro_batch, count).to(x.device)
    *outer, inner = axes
    if not outer or outer == [ABSENT]:
        return x.index_select(inner, rows % x.shape[inner] if outer else rows)
    return x.movedim(axes, (0, 1)).flatten(0, 1).index_select(0, rows)[None].movedim((0, 1), axes)


def unpack(x: Tensor, axes: Axes, live: LiveRows, micro_batch: int, spec: TensorSpec) -> Tensor:
    """The result lies in memory as it would have, since random draws follow that order."""
    whole = x.new_empty_strided(spec.shape, spec.stride).zero_()
    rows, front = live.first(micro_batch, x.shape[axes[-1]]).to(x.device), tuple(range(len(axes)))
    target, values = whole.movedim(axes, front), x.movedim(axes, front).flatten(0, front[-1])
    if len(axes) == 1 or target.is_contiguous():
        target.flatten(0, front[-1]).index_copy_(0, rows, values)
    else:
        target[rows // target.shape[1], rows % target.shape[1]] = values
    return whole


def with_count(x: Tensor, axis: int, count: int) -> Tensor:
    """Take packed rows to another level. A lower level's rows come first, and zeros follow them."""
    if (more := count - x.shape[axis]) <= 0:
        return x.narrow(axis, 0, count)
    return torch.constant_pad_nd(x, (0, 0) * (x.ndim - 1 - axis) + (0, more))
