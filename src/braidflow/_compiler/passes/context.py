"""Context parallelism: choose the signatures along the mesh axis that splits the sequence.

Boxing picks the signature that is cheapest for one op. Here that would leave a sequence split by
heads after attention, or whole after a partial sum. So this file settles the context axis first:

1. Going forward from the inputs, the SBP rules tell which axes of each value are positions in a
   sequence. An op on such values takes a signature that splits one of those axes.
2. Going backward, an op that makes a whole value, such as a mask, takes the signature that gives
   its readers just their part.

Every signature is legal whatever the axes mean, so these choices never change the numbers.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from braidflow._base.errors import LayoutError
from braidflow._base.sizes import estimate, surely_equal
from braidflow._compiler.ir.analysis import (
    OPTIMIZER,
    RESHAPES,
    data_axes,
    descendants,
    shares_memory,
)
from braidflow._compiler.ir.job import Cut, FromLocal, Job, Op, ToLayout, Value, op_type
from braidflow._compiler.ir.options import Options
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.choice import NONZERO, conversion_cost, signatures
from braidflow._tensor.layout.layout import B, Layout, Placement, Sbp, SequenceSplit, Split, moved
from braidflow._tensor.layout.rules.attention import ATTENTIONS, by_queries, has_square_mask
from braidflow._tensor.layout.rules.views import along_sequence
from braidflow._tensor.layout.signatures import Signature, base_name

_Sbp = TypeVar("_Sbp", bound=Sbp)
_NEW = ("new_empty", "new_zeros", "new_ones", "new_full")


@functools.lru_cache(maxsize=256)
def context_axis(context: Layout | None, placement: Placement) -> int | None:
    """Return which axis of a placement, the mesh's own or a stage's, is the context axis."""
    if context is None or not set(placement._members) <= set(context.members):
        return None
    return next((a for a, sbp in enumerate(moved(context, placement).sbp) if sbp != B), None)


def sequence_signatures(job: Job, options: Options) -> dict[Value, Signature]:
    """Return the signatures along the context axis, by the first result of their ops.

    An op that has none is left to boxing. Refuses a step that would not use the axis.
    """
    if options.context is None:
        return {}
    sequences = _Sequences(job, options.context, options.parameters)
    for op in job.ops:
        sequences.follow(op)
    sequences.split_where_made()
    sequences.require_use()
    return sequences.chosen


class _Sequences:
    def __init__(self, job: Job, context: Layout, parameters: frozenset[str]) -> None:
        self._job, self._context = job, context
        self._ranks = context.parts_along(1)
        self.chosen: dict[Value, Signature] = {}
        self._held: dict[Value, Sbp] = {}
        """The SBP in which a value is made, if that is known."""
        self._splits: dict[Value, list[Split]] = {}
        """The splits of a value by position. Attention's scores have two."""
        inputs = [feed.value for feed in job.feeds if feed.kind == "input"]
        self._from_inputs = descendants(job.ops, inputs)
        self._from_weights = descendants(
            job.ops, (feed.value for feed in job.feeds if feed.name in parameters)
        )
        attentions = (op.call for op in job.ops if op.call and _is_attention(op.call))
        self._folds = any(call["is_causal"] and not self._by_heads(call) for call in attentions)
        """Whether sequences are folded, so that causal attention's work is even."""
        for value in inputs:
            self._take_own_layout(value)

    # Forward.

    def follow(self, op: Op) -> None:
        """Choose an op's signature, and find the sequences among its results."""
        if op.origin.scope is OPTIMIZER or not op.outputs:
            return
        if op.call is not None:
            if any(value in self._splits for value in op.inputs):
                self._follow_call(op, op.call)
            return
        if not op.inputs or op.inputs[0] not in self._from_inputs:
            return
        source, result = op.inputs[0], op.outputs[0]
        if isinstance(op.action, (Cut, ToLayout)) and source in self._splits:
            lost = isinstance(op.action, Cut)
            held, splits = self._held.get(source, B), self._splits[source]
            self._held[result] = _shifted(held, -lost)
            if kept := [_shifted(split, -lost) for split in splits if split.dim >= lost]:
                self._splits[result] = kept
        if op.action in (ToLayout(), FromLocal()):
            self._take_own_layout(result)

    def _take_own_layout(self, value: Value) -> None:
        """Follow a value whose layout the program has given."""
        if (
            not value.layout
            or (axis := context_axis(self._context, value.layout.placement)) is None
        ):
            return
        sbp = self._held[value] = value.layout.sbp[axis]
        if isinstance(sbp, Split):
            self._splits.setdefault(value, [SequenceSplit.of(sbp, folded=self._folds)])

    def _follow_call(self, op: Op, call: Call) -> None:
        held = [self._held.get(value, B) for value in op.inputs]
        present = [self._splits.get(value, [B])[0] for value in op.inputs]
        found: list[Signature] = []
        splits: list[list[Split]] = [[] for _ in op.outputs]
        for index, value in enumerate(op.inputs):
            for split in self._splits.get(value, ()):
                keeping = _keeping(call, [*present[:index], split, *present[index + 1 :]], index)
                found += keeping
                for position, result in enumerate(op.outputs):
                    made = [signature.outputs[position] for signature in keeping]
                    splits[position] += [sbp for sbp in made if isinstance(sbp, Split)]
                    splits[position] += [] if keeping else _same_axis(value, result, split)
        signature = min(found, key=functools.partial(self._cost, call, held), default=None)
        if signature is not None:
            splits = [
                [s, *rest] if isinstance(s, Split) else rest
                for s, rest in zip(signature.outputs, splits, strict=True)
            ]
        elif _is_attention(call) and (
            signature := self._by_heads(call) or by_queries(call, self._folds)
        ):
            positions = SequenceSplit.of(Split(2), folded=self._folds)
            splits = [[positions] if value.spec.ndim == 4 else [] for value in op.outputs]
        elif base_name(call.op) == NONZERO:  # What it picks are positions too.
            splits = [[Split(0)]]
        elif call.op not in DECOMPOSITIONS:  # Their parts keep the split.
            signature = self._by_another_axis(op, call, held)
        if signature is not None:
            self.chosen[op.outputs[0]] = signature
            self._held.update(zip(op.outputs, signature.outputs, strict=True))
        for result, each in zip(op.outputs, splits, strict=True):
            if each:
                firsts = {(split.dim, split.outer): split for split in reversed(each)}
                self._splits[result] = sorted(firsts.values(), key=each.index)
                self._held.setdefault(result, each[0])

    def _cost(self, call: Call, held: Sequence[Sbp], signature: Signature) -> float:
        return sum(
            conversion_cost(spec.shape, spec.dtype.itemsize, source, target, self._ranks)
            for spec, source, target in zip(call.inputs, held, signature.inputs, strict=True)
        )

    def _by_heads(self, call: Call) -> Signature | None:
        """Return the signature that exchanges heads, if they divide evenly and it sends less.

        This depends on shapes alone, so backward makes forward's choice.
        """
        index, parts = call["query"].index, self._tensor_ranks
        query, key, value = (call.spec(name) for name in ("query", "key", "value"))
        # Tensor parallelism has cut the heads already, and each of its parts is cut again.
        if query.ndim != 4 or has_square_mask(call) or key.shape[1] % (parts * self._ranks):
            return None
        # A step exchanges a rank's part of eight tensors, or else passes all keys three times.
        of_queries, of_keys = estimate(query.numel), estimate(key.numel + value.numel)
        if 4 * of_queries + 2 * of_keys > 3 * of_keys * self._ranks and by_queries(call, False):
            return None
        present: list[Sbp] = [B] * len(call.inputs)
        heads = present[index] = Split(1, parts, query.shape[1] // key.shape[1])
        return next((s for s in signatures(call, present) if s.inputs[index] == heads), None)

    @functools.cached_property
    def _tensor_ranks(self) -> int:
        """Among how many ranks with the same data a weight is split, at most."""

        def ranks(layout: Layout) -> int:
            data = data_axes(self._job, layout.placement)
            splits = (a for a, sbp in enumerate(layout.sbp) if sbp != B and a not in data)
            return math.prod(layout.mesh[axis] for axis in splits)

        layouts = {feed.value.layout for feed in self._job.feeds if feed.kind == "variable"}
        return max(map(ranks, filter(None, layouts)), default=1)

    def _by_another_axis(self, op: Op, call: Call, held: Sequence[Sbp]) -> Signature:
        """Choose for an op that needs whole sequences. Activations stay split, by another axis."""
        whole, *others = signatures(call, held)
        if op.outputs[0] not in self._from_weights and op.origin.phase != "backward":
            return whole  # Such as labels and positions, which are small.
        specs = (*call.inputs, *call.outputs)

        def largest_part(signature: Signature) -> float:
            sbps = (*signature.inputs, *signature.outputs)
            return sum(
                estimate(spec.nbytes) * self._fraction(spec.shape, sbp)
                for spec, sbp in zip(specs, sbps, strict=True)
            )

        return min([whole, *others], key=largest_part)

    def _fraction(self, shape: Sequence[int], sbp: Sbp) -> float:
        """Return how much of a tensor the busiest rank holds."""
        if not isinstance(sbp, Split):
            return 1
        units = max(estimate(shape[sbp.dim]) // estimate(sbp.outer * sbp.inner), 1)
        return math.ceil(units / self._ranks) / units

    # Backward.

    def split_where_made(self) -> None:
        """Have each op make only the part that all its readers take, if it can."""
        wanted: dict[Value, set[Sbp]] = defaultdict(set)
        for value in self._job.results:
            wanted[value].add(B)
        for op in reversed(self._job.ops):
            if not op.has_effect and wanted.keys().isdisjoint(op.outputs):
                continue  # It will be pruned.
            first = op.outputs[0] if op.outputs else None
            if first and op.call and len(op.outputs) == 1 == len(wanted[first]):
                (sbp,) = wanted[first]
                if isinstance(sbp, Split) and (found := self._making(op, op.call, sbp)):
                    self.chosen[first], self._held[first] = found, found.outputs[0]
            elif first and op.action == ToLayout(keeps_sbp=True):
                wanted[op.inputs[0]] |= wanted[first]
                continue
            signature = self.chosen.get(first) if first else None
            for index, value in enumerate(op.inputs):
                wanted[value].add(signature.inputs[index] if signature else B)

    def _making(self, op: Op, call: Call, split: Split) -> Signature | None:
        (result,) = op.outputs
        if result in self.chosen and (result in self._from_weights or self._held[result] == split):
            return None
        if call.is_random or result.spec.device.type != self._context.placement.type:
            return None
        if result.layout is None and not result.uniform:
            return None
        if found := next(_giving(call, split), None):
            return found
        grows = estimate(result.spec.numel) > self._ranks * sum(
            estimate(value.spec.numel) for value in op.inputs
        )
        if grows and op.origin.phase == "backward" and result not in self.chosen:
            return self._by_another_axis(op, call, [B] * len(op.inputs))  # As for `x[:, 0]`.
        return None

    def require_use(self) -> None:
        """Refuse a step in which each rank would compute most activations whole."""
        job, fix = self._job, 'or give the ranks to another axis, such as "data"'
        if not self._splits:
            if self._from_inputs and any(op.origin.phase == "backward" for op in job.ops):
                raise LayoutError(
                    f"the model's mesh has a context axis, but no input of {job.name} is split "
                    f"along it: pass mesh.batch of tensors shaped (rows, positions, ...), {fix}"
                )
            return
        sizes, culprit = [0, 0], None
        for op in job.ops:
            if op.origin.phase != "forward" or op.call is None or not op.outputs:
                continue
            result = op.outputs[0]
            if result in self._from_weights and result in self._from_inputs:
                is_split = result in self._splits
                sizes[is_split] += estimate(result.spec.nbytes) * (not shares_memory(op.call))
                if culprit is None and not is_split:
                    culprit = op
        if culprit is not None and sizes[False] > sizes[True]:
            raise LayoutError(
                culprit.origin.with_line(
                    f"the context axis cannot split {job.name}: from {op_type(culprit)} on, most "
                    "activations have no axis of positions. Put the positions on axis 1 of the "
                    f"inputs, {fix}"
                )
            )


def _keeping(call: Call, present: Sequence[Sbp], index: int) -> list[Signature]:
    """List the signatures that split an operand by the same positions as `present` does."""
    split = present[index]
    assert isinstance(split, Split)
    found = signatures(call, present)
    if own := along_sequence(call, split):
        found.insert(0, own)
    return [
        signature
        for signature in found
        if isinstance(sbp := signature.inputs[index], Split)
        and surely_equal((sbp.dim, sbp.outer), (split.dim, split.outer))
        and _is_folded(sbp) == _is_folded(split)
    ]


def _giving(call: Call, split: Split) -> Iterator[Signature]:
    """Yield the signatures that compute just one part of a result, from parts of the operands."""
    name, plain = base_name(call.op), Split(split.dim)
    if call.op in RESHAPES or name in ("squeeze", "unsqueeze"):
        undone = signatures(replace(call, inputs=call.outputs, outputs=call.inputs), [split])
        yield from (Signature(s.outputs, s.inputs) for s in undone if s.inputs == (split,))
    elif name in _NEW:
        yield Signature((B,), (split,))
    elif name in ("tril", "triu", "slice_backward") and (own := along_sequence(call, split)):
        yield from [own] * (own.outputs == (split,))
    length = call.outputs[0].shape[split.dim]
    for each in signatures(call, [B] * len(call.inputs)):
        # An axis that can be split as a whole can be split in any other way.
        pairs = [(s, x) for s, x in zip(each.inputs, call.inputs, strict=True) if s != B]
        if each.outputs == (plain,) and all(
            isinstance(s, Split) and s == Split(s.dim) and surely_equal(x.shape[s.dim], length)
            for s, x in pairs
        ):
            inputs = (replace(split, dim=s.dim) if isinstance(s, Split) else s for s in each.inputs)
            yield Signature(tuple(inputs), (split,))


def _same_axis(operand: Value, result: Value, split: Split) -> list[Split]:
    """Return a result's split if an op that needs whole sequences keeps their axis."""
    before, after = operand.spec.shape, result.spec.shape
    if len(before) != len(after) or estimate(after[split.dim]) < 2:
        return []
    if surely_equal(before[split.dim], after[split.dim]):
        return [split]
    is_plain = surely_equal((split.outer, split.inner), (1, 1))
    return [SequenceSplit.of(split, folded=_is_folded(split))] * is_plain


def _is_folded(split: Split) -> bool:
    return isinstance(split, SequenceSplit) and split.folded


def _is_attention(call: Call) -> bool:
    return base_name(call.op) in ATTENTIONS


def _shifted(sbp: _Sbp, axes: int) -> _Sbp:
    return replace(sbp, dim=sbp.dim + axes) if isinstance(sbp, Split) else sbp
