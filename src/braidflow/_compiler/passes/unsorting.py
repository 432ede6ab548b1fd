"""Take away the sort by expert, so that a mixture's rows stay in the order of their tokens.

A mixture sorts all rows of the batch by expert, runs grouped products, and puts the rows back. That
makes every row depend on every other, so no split of the batch would survive it. But a routed op
needs no order. This pass proves that a value is `rows[order]`, and computes `rows` beside it. Where
the program undoes the sort or sums over the rows, it reads those instead, and the sort goes unread.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.sizes import surely_equal
from braidflow._compiler.ir.analysis import first_equal_values
from braidflow._compiler.ir.job import Job, Op, Value
from braidflow._compiler.passes.normalize import simplify
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.layout.calls import Call, flattened
from braidflow._tensor.layout.choice import row_wise_signature
from braidflow._tensor.layout.layout import B, Split
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.routed_ops import IDS, ROUTED, ROUTED_MM, ROUTED_OUTER, row_operands

_RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze", "clone", "alias", "detach")
_INTEGERS = (torch.int32, torch.int64)
_EXACT = (*_INTEGERS, torch.float32, torch.float64)
"""The dtypes that hold any expert's number, and its count of rows."""
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_LOOKUPS = ("index", "index_select", "gather")
_WRITES = ("index_put", "_index_put_impl", "index_copy", "scatter", "index_add", "scatter_add")


def unsort(job: Job) -> Job:
    """Rewrite a pure job so that its routed ops take unsorted rows, where that is provable."""
    called = {op.call.op for op in job.ops if op.call is not None}
    if called.isdisjoint(ROUTED) or "sort" not in map(base_name, called):
        return job
    return simplify(_Unsorter(job).run())


class _Sorted(NamedTuple):
    """A value is `rows`, taken along `dim` in the order that a sort has given."""

    order: Value
    rows: Value
    dim: int = 0


class _Tally(NamedTuple):
    """A vector says how many of `ids` are 0, 1, 2 and so on."""

    ids: Value
    is_running: bool = False
    """Whether each entry includes those before it."""
    is_closed: bool = False
    """Whether the last entry also counts the number after its own, as a histogram's may."""


class _Unsorter:
    def __init__(self, job: Job) -> None:
        self._job, self._recorder = job, Recorder.for_replay(job)
        self._ops: list[Op] = []
        self._firsts = first_equal_values(job)
        self._renamed: dict[Value, Value] = {}
        self._sorted: dict[Value, _Sorted] = {}
        self._keys: dict[Value, Value] = {}
        """What each order sorts, if that is integers and ascending."""
        self._inverts: dict[Value, Value] = {}
        """The order that a value undoes."""
        self._repeats: dict[Value, int] = {}
        """If flattened, such a value is 0, 1, 2 and so on, with each number this many times."""
        self._originals: dict[Value, Value] = {}
        """The first value that had the same integers, in the same order."""
        self._same_numbers: dict[Value, Value] = {}
        """The first value that had the same integers, in any order, shape and dtype."""
        self._fills: dict[Value, int] = {}
        self._tallies: dict[Value, _Tally] = {}
        self._groups: dict[Value, Value] = {}
        """For the ids that a grouped product's offsets stand for, those offsets."""
        self._ids: dict[tuple[Value, Value], Value] = {}
        """The unsorted ids, by offsets and order."""
        self._weights: dict[Value, list[Value]] = defaultdict(list)
        """The weights of the routed products so far, by their ids."""
        self._closed: dict[tuple[Value, int], Value] = {}
        self._ones: dict[tuple[Value, torch.dtype], Value] = {}

    def run(self) -> Job:
        for recorded in self._job.ops:
            op = recorded.reading(self._renamed)
            if op.call is None or (results := self._replaced(op, op.call)) is None:
                self._append(op)
            else:
                self._renamed.update(zip(op.outputs, results, strict=True))
        return self._job.rewritten(self._ops, self._renamed)

    def _record(
        self, op: Op, function: Callable[..., object], values: Iterable[Value] = ()
    ) -> list[Value]:
        """Add the ops that a function applies to the values, with the origin of `op`."""
        recorder = self._recorder
        with recorder, recorder.at(op.origin), torch.no_grad(), torch_internals.no_autocast():
            results = list(map(recorder.value, flattened(function(*map(recorder.tensor, values)))))
        ops, recorder.ops = recorder.ops, []
        for each in ops:
            self._append(each)
        return results

    # What is known of integers: positions, ids and counts.

    def _append(self, op: Op) -> None:
        self._ops.append(op)
        if (call := op.call) is None or not op.outputs:
            return
        name, result = base_name(call.op), op.outputs[0]
        if call.op is ROUTED_MM:
            self._weights[op.inputs[IDS]].append(op.inputs[1])
        elif name in _FILLS:
            self._fills[result] = _FILLS[name]
        elif name == "arange" and result.spec.dtype in _INTEGERS:
            if call.get("start", 0) == 0 and call.get("step", 1) == 1:
                self._repeats[result] = 1
        elif name in _RESHAPES or (name == "_to_copy" and result.spec.dtype in _EXACT):
            self._note_copy(op.inputs[0], result)
        elif op.inputs and op.inputs[0] in self._repeats:
            self._note_repeats(op, call)
        elif op.inputs:
            self._note_counts(op, call)

    def _note_copy(self, source: Value, result: Value) -> None:
        if source in self._repeats and result.spec.dtype in _INTEGERS:
            self._repeats[result] = self._repeats[source]
        if source in self._fills:
            self._fills[result] = self._fills[source]
        if source in self._tallies and result.spec.ndim == 1:
            self._tallies[result] = self._tallies[source]
        if source.spec.dtype in _INTEGERS or source in self._same_numbers:
            self._same_numbers[result] = self._numbers(source)
            self._originals[result] = self._originals.get(source, source)

    def _note_repeats(self, op: Op, call: Call) -> None:
        name, before, after = base_name(call.op), call.inputs[0], call.outputs[0]
        repeats = self._repeats[op.inputs[0]]
        if name == "floor_divide" or call.get("rounding_mode"):
            if type(divisor := call.args[1]) is int and divisor > 0:
                self._repeats[op.outputs[0]] = repeats * divisor
        elif name in ("expand", "repeat") and surely_equal(before.shape, (*after.shape[:-1], 1)):
            self._repeats[op.outputs[0]] = repeats * after.shape[-1]

    def _note_counts(self, op: Op, call: Call) -> None:
        name, first, result = base_name(call.op), op.inputs[0], op.outputs[0]
        if result.spec.ndim != 1 or result.spec.dtype not in _EXACT:
            return
        if name == "histc" and call["min"] == 0 < call["max"]:
            if call["max"] in (call["bins"] - 1, call["bins"]):
                is_closed = call["max"] == call["bins"]
                self._tallies[result] = _Tally(self._numbers(first), is_closed=is_closed)
        elif name in ("scatter_add", "index_add") and call.get("alpha", 1) == 1:
            if (self._fills.get(first), self._fills.get(op.inputs[2])) == (0, 1):
                self._tallies[result] = _Tally(self._numbers(op.inputs[1]))
        elif name == "cumsum" and first in self._tallies and not self._tallies[first].is_running:
            self._tallies[result] = self._tallies[first]._replace(is_running=True)
        elif name == "searchsorted" and call["right"] and self._repeats.get(op.inputs[-1]) == 1:
            self._groups[result] = first

    def _numbers(self, value: Value) -> Value:
        return self._same_numbers.get(value) or self._firsts.get(value, value)

    # Sorted values. Each method returns what replaces the op's results, or None to keep the op.

    def _replaced(self, op: Op, call: Call) -> Sequence[Value] | None:
        name = base_name(call.op)
        if call.op in ROUTED:
            return self._routed(op, call)
        if name == "sort" and call.inputs[0].ndim == 1:
            self._note_sort(op, call)
            return None
        if (index := _row_index(op, call)) is not None:
            by_index = self._lookup if name in _LOOKUPS else self._write
            if (results := by_index(op, call, index)) is not None:
                return results
        return self._row_wise(op, call)

    def _note_sort(self, op: Op, call: Call) -> None:
        (keys,), (values, order) = op.inputs, op.outputs
        if (order_of := self._sorted.get(keys)) and order_of.order is keys:
            if not call["descending"]:
                self._inverts[order] = keys
            return
        (positions,) = self._record(
            op, lambda: torch.arange(keys.spec.shape[0], device=keys.spec.device)
        )
        self._sorted[order] = _Sorted(order, positions)
        self._note_sorted(values, _Sorted(order, keys))
        if keys.spec.dtype in _INTEGERS and not call["descending"]:
            self._keys[order] = keys

    def _note_sorted(self, value: Value, found: _Sorted) -> None:
        self._sorted[value] = found
        if value.spec.dtype in _INTEGERS:
            self._same_numbers[value] = self._numbers(found.rows)

    def _row_wise(self, op: Op, call: Call) -> Sequence[Value] | None:
        found = [self._sorted.get(value) for value in op.inputs]
        if len(orders := {each.order for each in found if each}) != 1 or not op.outputs:
            return None
        signature = row_wise_signature(call, [Split(each.dim) if each else B for each in found])
        if signature is None:
            return None
        operands = [each.rows if each else v for each, v in zip(found, op.inputs, strict=True)]
        twins = self._record(op, lambda *tensors: self._recorder.replay(call, [*tensors]), operands)
        (order,), results = orders, []
        self._append(op)
        for value, twin, sbp in zip(op.outputs, twins, signature.outputs, strict=True):
            if isinstance(sbp, Split):
                self._note_sorted(value, _Sorted(order, twin, sbp.dim))
            results.append(value if isinstance(sbp, Split) else twin)
        return results

    def _lookup(self, op: Op, call: Call, index: Value) -> Sequence[Value] | None:
        table, (result,) = op.inputs[0], op.outputs
        if (found := self._sorted.get(table)) and self._inverts.get(index) is found.order:
            return None if found.dim else [found.rows]
        if (found := self._sorted.get(index)) is None or found.dim:
            return None
        if (k := self._rows_for_each(table, found.rows)) is not None:
            (rows,) = self._record(op, lambda x: x if k == 1 else _repeated(x, k), [table])
        elif (ids := self._experts_named(op, found, table)) is not None:
            operands = [self._ones_for(op, ids, table.spec.dtype), table, ids]
            (rows,) = self._record(op, lambda a, b, ids: ROUTED_MM(a, b[:, None], ids), operands)
        else:
            return None
        self._append(op)
        self._note_sorted(result, _Sorted(found.order, rows))
        return [result]

    def _write(self, op: Op, call: Call, index: Value) -> Sequence[Value] | None:
        (table, _, source), (result,) = op.inputs, op.outputs
        adds = base_name(call.op).endswith("_add") or call.get("accumulate")
        adds_to = [table] * bool(adds and self._fills.get(table) != 0)
        if (order := self._inverts.get(index)) is not None:
            if adds_to or not surely_equal(table.spec.shape, source.spec.shape):
                return None
            self._append(op)
            self._note_sorted(result, _Sorted(order, source))
            return [result]
        if (where := self._sorted.get(index)) is None or where.dim:
            return None
        k, found = self._rows_for_each(table, where.rows), self._sorted.get(source)
        if k == 1 and not adds_to and source.spec.ndim == 1 and self._repeats.get(source) == 1:
            self._inverts[result] = where.order
        if found is None or found.order is not where.order or found.dim:
            return None
        if k is not None and (adds or k == 1):

            def total(rows: Tensor, *start: Tensor) -> Tensor:
                by_row = rows.reshape(table.spec.shape[0], k, *rows.shape[1:])
                return sum(start, rows if k == 1 else by_row.sum(1, dtype=rows.dtype))

            return self._record(op, total, [found.rows, *adds_to])
        if adds and (ids := self._experts_named(op, where, table)) is not None:

            def of_biases(ones: Tensor, grad: Tensor, ids: Tensor, *start: Tensor) -> Tensor:
                return sum(start, self._outer(ones, grad, ids, _length(table)).squeeze(1))

            ones = self._ones_for(op, ids, table.spec.dtype)
            return self._record(op, of_biases, [ones, found.rows, ids, *adds_to])
        return None

    def _rows_for_each(self, table: Value, index: Value) -> int | None:
        """Return k, if an index names each row of a table k times running, in order."""
        if index not in self._repeats or not table.spec.numel:
            return None
        k, rest = divmod(self._repeats[index], math.prod(index.spec.shape[1:]))
        fits = not rest and surely_equal(table.spec.shape[0] * k, index.spec.shape[0])
        return k if fits else None

    def _experts_named(self, op: Op, index: _Sorted, table: Value) -> Value | None:
        """Return the unsorted ids, if an index is the sorted ones, and a table has their biases."""
        keys, (count, *rest) = self._keys.get(index.order), table.spec.shape
        if keys is None or len(rest) != 1 or not table.spec.dtype.is_floating_point:
            return None
        if self._originals.get(index.rows, index.rows) is not self._originals.get(keys, keys):
            return None
        tallies = (v for v, tally in self._tallies.items() if tally.ids is self._numbers(keys))
        counts = next((value for value in tallies if _length(value) == count), None)
        return counts and self._as_counted(op, keys, counts)

    def _as_counted(self, op: Op, keys: Value, counts: Value) -> Value:
        """Return the entry of a tally that counts each of the keys."""
        if not self._tallies[counts].is_closed:
            return keys
        if (keys, end := _length(counts)) not in self._closed:
            (self._closed[keys, end],) = self._record(
                op, lambda ids: ids.masked_fill(ids == end, end - 1), [keys]
            )
        return self._closed[keys, end]

    def _routed(self, op: Op, call: Call) -> Sequence[Value] | None:
        if (ends := self._groups.get(op.inputs[IDS])) is None:
            return None  # An earlier run of this pass has made it.
        rows = [op.inputs[position] for position in row_operands(call)]
        orders = [self._sorted[value].order for value in rows if value in self._sorted]
        orders += [order for offsets, order in self._ids if offsets is ends]
        if not orders or not surely_equal(orders[0].spec.shape, op.inputs[IDS].spec.shape):
            return None
        order = orders[0]
        if (ends, order) not in self._ids:
            self._ids[ends, order] = self._unsorted_ids(op, ends, order)
        operands = [*(self._unsorted(op, value, order) for value in rows), self._ids[ends, order]]
        if call.op is ROUTED_OUTER:
            return self._record(op, functools.partial(self._outer, count=call["count"]), operands)
        (twin,) = self._record(op, ROUTED_MM, [operands[0], op.inputs[1], operands[1]])
        (result,) = self._record(op, lambda x, index: x.index_select(0, index), [twin, order])
        self._sorted[result] = _Sorted(order, twin)
        return [result]

    def _unsorted(self, op: Op, value: Value, order: Value) -> Value:
        """Return a value's rows in their first order. Without a proof, it takes a sort."""
        if (found := self._sorted.get(value)) and found.order is order and not found.dim:
            return found.rows
        return self._record(op, lambda x, by: x.index_select(0, by.argsort()), [value, order])[0]

    def _unsorted_ids(self, op: Op, ends: Value, order: Value) -> Value:
        """Return each row's expert. It is the key of the sort, if the offsets count those keys."""
        tally, keys = self._tallies.get(ends), self._keys.get(order)
        if not (tally and keys and tally.is_running and tally.ids is self._numbers(keys)):
            return self._unsorted(op, op.inputs[IDS], order)
        return self._as_counted(op, keys, ends)

    def _outer(self, x: Tensor, grad: Tensor, ids: Tensor, count: int) -> Tensor:
        """Make the gradient of a weight that has met the same ids, in that weight's layout."""
        shape, tensor = (count, x.shape[1], grad.shape[1]), self._recorder.tensor
        weights = [tensor(value) for value in reversed(self._weights[self._recorder.value(ids)])]
        as_stored = (weight if weight.stride(2) == 1 else weight.mT for weight in weights)
        like = next((weight for weight in as_stored if surely_equal(weight.shape, shape)), None)
        return ROUTED_OUTER(x, grad, ids, count, like)

    def _ones_for(self, op: Op, ids: Value, dtype: torch.dtype) -> Value:
        """Return a column of ones. A row of biases is a product with it, so stays at its expert."""
        if (ids, dtype) not in self._ones:
            (self._ones[ids, dtype],) = self._record(
                op, lambda x: torch.ones_like(x, dtype=dtype).unsqueeze(1), [ids]
            )
        return self._ones[ids, dtype]


def _length(value: Value) -> int:
    return value.spec.shape[0]


def _repeated(x: Tensor, k: int) -> Tensor:
    rest = x.shape[1:]
    return x.unsqueeze(1).expand(x.shape[0], k, *rest).reshape(x.shape[0] * k, *rest)


def _row_index(op: Op, call: Call) -> Value | None:
    """Return the index of an op that reads or writes whole rows of its first operand."""
    name = base_name(call.op)
    if name not in (*_LOOKUPS, *_WRITES) or len(op.inputs) != 2 + (name in _WRITES):
        return None
    table, index = call.inputs[:2]
    rows = call.outputs[0] if name in _LOOKUPS else call.inputs[2]
    if not (table.ndim and index.ndim) or index.dtype not in _INTEGERS or table.dtype != rows.dtype:
        return None
    is_plain = call.get("alpha", 1) == 1 and call.get("reduce") is None
    is_first = call.get("indices", [0])[0] is not None and not call.get("dim", 0) % table.ndim
    shape = (index.shape[0], *table.shape[1:])
    by_element = name in ("gather", "scatter", "scatter_add")
    fits = surely_equal((rows.shape, index.shape), (shape, shape if by_element else shape[:1]))
    return op.inputs[1] if is_plain and is_first and fits else None
