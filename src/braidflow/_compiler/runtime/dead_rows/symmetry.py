"""Prove that a job's results do not depend on the order of its batch's sequences.

An op that the SBP rules can split by sequence, with one kernel for all, treats each sequence by
itself. Its split results then follow the batch's order, and its sums do not depend on it. With
micro-batches, the proof covers the orders that keep each sequence in its micro-batch.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import torch

from braidflow._base.sizes import surely_equal
from braidflow._compiler.ir.analysis import RESHAPES, producers
from braidflow._compiler.ir.job import Cut, Job, Op, Sharded, ToLayout, ToLocal, Value
from braidflow._compiler.passes.rows import Rows
from braidflow._compiler.runtime.dead_rows.proof import call_key
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.choice import signatures
from braidflow._tensor.layout.layout import B, Layout, Sbp, Split
from braidflow._tensor.layout.signatures import Signature

aten = torch.ops.aten

UNKNOWN = Sbp()
"""For a value that depends on the order in any other way."""


def outputs_in_order(
    job: Job, inputs: Collection[int], micro_batches: int
) -> dict[int, int] | None:
    """Return the axis of each output that follows the order of these inputs' first axis.

    None means that some result is not proved either to follow that order or to be free of it.
    """
    batch = [job.feeds[position].value for position in inputs]
    if any(value.layout and value.layout.picked for value in job.values):
        return None
    assert batch[0].layout is not None
    proof = _Proof(job, batch, len(batch[0].layout.members), micro_batches)
    effects = (value for op in job.ops if op.has_effect for value in op.inputs)
    if any(value in proof.facts for value in (*effects, *job.writes, *job.writes.values())):
        return None
    axes = {}
    for position, value in enumerate(job.outputs):
        if (fact := proof.facts.get(value)) is None:
            continue
        if not isinstance(fact, Split) or fact.outer != 1 or value.layout is None:
            return None
        if value.layout.placement != batch[0].layout.placement or not is_split(value.layout, fact):
            return None
        axes[position] = fact.dim
    return axes


def is_split(layout: Layout, split: Split) -> bool:
    """Tell whether a layout has this split along every mesh axis that has several ranks."""
    return all(
        sbp == split for sbp, ranks in zip(layout.sbp, layout.mesh, strict=True) if ranks > 1
    )


class _Rules(Rows):
    """What the rules say of a batch of `count` sequences."""

    def __init__(self, count: int) -> None:
        super().__init__(Job("sequences", (), ()), [count], frozenset())

    def signature_taking(self, call: Call, present: Sequence[Sbp]) -> Signature | None:
        """Find the signature that takes split operands as they are, and splits fewest others."""
        fitting = [
            each
            for each in signatures(call, present)
            if all(old in (B, new) for old, new in zip(present, each.inputs, strict=True))
            and self._splits_rows(call, each)
        ]
        return max(fitting, key=lambda each: each.inputs.count(B), default=None)


class _Proof:
    def __init__(self, job: Job, batch: Sequence[Value], ranks: int, micro_batches: int) -> None:
        self.facts: dict[Value, Sbp] = dict.fromkeys(batch, Split(0))
        """Where each value has the sequences. One that is absent does not depend on their order."""
        self._producers, self._ranks, self._micro_batches = producers(job.ops), ranks, micro_batches
        self._rules, self._signatures = functools.cache(_Rules), dict[object, Signature | None]()
        for op in job.ops:
            pairs = zip(op.outputs, self._results(op), strict=False)
            self.facts |= {v: s for v, s in pairs if isinstance(s, Split) or s is UNKNOWN}

    def _results(self, op: Op) -> Sequence[Sbp]:
        present = tuple(self.facts.get(value, B) for value in op.inputs)
        unknown = [UNKNOWN] * len(op.outputs)
        if isinstance(op.action, ToLocal) and op.action.layout.partial_axes:
            return unknown  # A rank's term of a sum is that of the sequences that it has.
        if all(sbp is B for sbp in present):
            return ()
        if isinstance(op.action, ToLayout):
            return present
        if isinstance(op.action, Cut) and self._is_cut_in_order(op.inputs[0]):
            return [Split(0)]
        if not isinstance(op.action, Sharded) or UNKNOWN in present or op.has_effect:
            return unknown
        call, pairs = op.action.call, zip(op.inputs, present, strict=True)
        value, split = next((v, sbp) for v, sbp in pairs if isinstance(sbp, Split))
        rules = self._rules(value.spec.shape[split.dim] // (split.outer * split.inner))
        if (key := (call_key(call), present)) not in self._signatures:
            self._signatures[key] = rules.signature_taking(call, present)
        if (found := self._signatures[key]) is None:
            return unknown
        others = [
            pair for pair in zip(op.inputs, found.inputs, strict=True) if pair[0] not in self.facts
        ]
        return found.outputs if self._are_alike(others, rules) else unknown

    def _are_alike(self, pending: list[tuple[Value, Sbp]], rules: _Rules) -> bool:
        """Tell whether every sequence gets the same part of each value, as of an expanded mask."""
        visited = set()
        while pending:
            value, sbp = pair = pending.pop()
            if not isinstance(sbp, Split) or pair in visited:
                continue
            if value in self.facts or (op := self._producers.get(value)) is None:
                return False
            if (found := rules.signature_giving(op, op.outputs.index(value), sbp)) is None:
                return False
            visited.add(pair)
            pending += zip(op.inputs, found.inputs, strict=True)
        return True

    def _is_cut_in_order(self, stack: Value) -> bool:
        """Tell whether micro-batch `n` of a stack has the `n`th part of each rank's sequences."""
        swap = self._producers.get(self._before_reshapes(stack))
        if swap is None or swap.call is None or not _swaps_first_axes(swap.call):
            return False
        shape, source = swap.inputs[0].spec.shape, self._before_reshapes(swap.inputs[0])
        if self.facts.get(source) != Split(0):
            return False
        count, ranks, parts = source.spec.shape[0], self._ranks, self._micro_batches
        return (
            surely_equal(shape[:2], (ranks, parts))
            and count % (ranks * parts) == 0
            and surely_equal(stack.spec.shape[:2], (parts, count // parts))
        )

    def _before_reshapes(self, value: Value) -> Value:
        """Return the latest value with a known order of which this one is a reshaped copy."""
        while self.facts.get(value) is UNKNOWN:
            op = self._producers[value]
            is_copy = op.call is not None and op.call.op in (*RESHAPES, aten.clone.default)
            if not (is_copy or isinstance(op.action, ToLayout)):
                break
            value = op.inputs[0]
        return value


def _swaps_first_axes(call: Call) -> bool:
    if call.op is aten.transpose.int:
        return {call["dim0"], call["dim1"]} == {0, 1}
    swapped = [1, 0, *range(2, call.outputs[0].ndim)]
    return call.op is aten.permute.default and list(call["dims"]) == swapped
