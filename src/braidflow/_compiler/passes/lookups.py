"""Send an embedding's gradient as the rows that were looked up, instead of the whole table.

The ranks gather their ids and the gradients of their rows, and each adds up all of them in the same
order. No shape depends on the ids. Where the table has other uses, such as a tied output layer,
their term is reduced apart, and so need not wait for the end of backward.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

import torch

from braidflow._base.sizes import estimate, surely_equal
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.analysis import OPTIMIZER, fold_back, producers
from braidflow._compiler.ir.job import Job, Op, Origin, Sharded, ToLayout, Value
from braidflow._compiler.passes.normalize import prune
from braidflow._tensor.layout.choice import Choice, choose
from braidflow._tensor.layout.layout import B, Layout, P, Split
from braidflow._tensor.relayout import boxed_spec

aten = torch.ops.aten
_Terms = tuple[list[Op], list[Value], list[Op]]

SMALLEST_TABLE_BYTES = 1 << 20
"""A smaller table joins a bucket, which costs less than two more messages."""
LARGEST_TIED_SHARE = 0.25
"""Of a table's bytes, for rows that are sent as well as the table."""


def send_rows(job: Job) -> Job:
    """Rewrite each reduction of a large table's gradient whose rows take fewer bytes."""
    sender = _RowSender(job)
    replaced = {op: new for op in job.ops if (new := sender.in_place_of(op))}
    if not replaced:
        return job
    return prune(job.rewritten(new for op in job.ops for new in replaced.get(op, [op])))


class _RowSender:
    def __init__(self, job: Job) -> None:
        self._has_sections, self._producers = bool(job.order), producers(job.ops)
        self._readers = Counter([*job.results, *(value for op in job.ops for value in op.inputs)])

    def in_place_of(self, op: Op) -> list[Op]:
        """Return other ops that give a reduction's result, or none if it is to stay."""
        if not isinstance(op.action, ToLayout):
            return []
        (gradient,), (result,) = op.inputs, op.outputs
        old, new = gradient.layout, result.layout
        if old is None or new is None or old.placement != new.placement:
            return []
        axes = [axis for axis, sbp in enumerate(old.sbp) if sbp != new.sbp[axis]]
        if any(old.sbp[axis] != P for axis in axes) or all(old.mesh[axis] == 1 for axis in axes):
            return []
        lookups, rest, sums = self._terms(gradient, op)
        choices = [choice for each in lookups if (choice := _gathering(each, axes, new))]
        if not lookups or len(choices) < len(lookups):
            return []
        gathered = list(zip(lookups, choices, strict=True))
        rows = sum(_shard_bytes(each.inputs[0], choice.inputs[0]) for each, choice in gathered)
        if not _is_worth_it(rows, _shard_bytes(gradient, old), is_tied=bool(rest)):
            return []
        ops, terms = list[Op](), list[Value]()
        for lookup, choice in gathered:
            assert lookup.call is not None
            origin = replace(lookup.origin, scope=OPTIMIZER)
            pairs = zip(lookup.inputs, choice.inputs, strict=True)
            inputs = tuple([_converted(value, layout, origin, ops) for value, layout in pairs])
            terms.append(replace(result))
            ops.append(Op(Sharded(lookup.call, choice), inputs, (terms[-1],), lookup.origin))
        terms += [_converted(value, new, op.origin, ops) for value in rest]
        total = terms[0]
        for add, term in zip(sums, terms[1:], strict=True):
            assert add.call is not None
            action = Sharded(add.call, Choice((new, new), (new,), (new,)))
            ops.append(Op(action, (total, term), (total := replace(result),), op.origin))
        return [*ops[:-1], replace(ops[-1], outputs=(result,))]

    def _terms(self, gradient: Value, reduction: Op) -> _Terms:
        """Take a sum apart, into lookups' gradients, its other terms and its additions."""
        spec = reduction.outputs[0].spec

        def own_op(value: Value, kind: OpOverload) -> Op | None:
            op = self._producers.get(value)
            if op is None or not isinstance(op.action, Sharded) or self._readers[value] > 1:
                return None
            is_near = not self._has_sections or op.origin.section == reduction.origin.section
            return op if is_near and op.action.call.op is kind else None

        def addends(value: Value) -> list[Value]:
            op = own_op(value, aten.add.Tensor)
            if op is None or op.call is None or op.call["alpha"] != 1:
                return []
            same = [v for v in op.inputs if v.layout is value.layout and surely_equal(v.spec, spec)]
            return same if len(same) == 2 else []

        def joined(value: Value, parts: list[_Terms]) -> _Terms:
            lookup = own_op(value, aten.embedding_dense_backward.default)
            if lookup and surely_equal(value.spec, spec):
                return [lookup], [], []
            if parts and len(rest := parts[0][1] + parts[1][1]) < 2:  # Two would each be reduced.
                first, second = parts
                return first[0] + second[0], rest, [*first[2], *second[2], self._producers[value]]
            return [], [value], []

        return fold_back(gradient, addends, joined)


def _is_worth_it(rows: int, table: int, is_tied: bool) -> bool:
    """Compare the bytes of all ranks' rows with those of their table."""
    most = estimate(table) * (LARGEST_TIED_SHARE if is_tied else 1)
    if estimate(table) < SMALLEST_TABLE_BYTES or estimate(rows) > most:
        return False
    # This guards a size that varies. Past it the rows cost more than an all-reduce. Far past it,
    # CUDA's kernel adds them in no fixed order, which would let the replicas drift apart.
    return rows <= 2 * table


def _gathering(lookup: Op, axes: list[int], target: Layout) -> Choice | None:
    """Return the layouts in which a lookup's gradient needs no reduction, if its rule has such."""
    assert isinstance(lookup.action, Sharded)
    whole = tuple(each.changed(dict.fromkeys(axes, B)) for each in lookup.action.choice.inputs)
    pinned = frozenset((len(whole), axis, sbp) for axis, sbp in enumerate(target.sbp))
    choice = choose(lookup.action.call, whole, pinned)
    return choice if choice.produced == (target,) else None


def _converted(value: Value, layout: Layout, origin: Origin, ops: list[Op]) -> Value:
    if value.layout is layout or (value.layout is None and not layout.split_dims):
        return value
    ops.append(Op(ToLayout(), (value,), (Value(boxed_spec(value.spec, layout), layout),), origin))
    return ops[-1].outputs[0]


def _shard_bytes(value: Value, layout: Layout) -> int:
    """Return about how much of a value one rank holds in a layout."""
    cuts = zip(layout.mesh, layout.sbp, strict=True)
    return value.spec.nbytes // math.prod(ranks for ranks, sbp in cuts if isinstance(sbp, Split))
