"""Fit a step in a memory limit, by choosing the ops whose results backward computes again.

Forward is cut into segments at narrow places, and what crosses a cut is always kept. So backward
never needs more than one segment's results at once. Within the segments, the results that take the
least time for each byte go first. A *share*, from 0 to 1, says how far down that list to go.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from braidflow._base.errors import PlanningError
from braidflow._base.sizes import symbols_in
from braidflow._compiler.ir.analysis import device_type_of, shares_memory
from braidflow._compiler.ir.job import Job, Op, Planned, ToLayout, Value
from braidflow._compiler.ir.options import Options
from braidflow._compiler.passes.driver import compile_job
from braidflow._compiler.passes.normalize import normalize, simplify
from braidflow._compiler.passes.recompute import marked_to_repeat, recompute, repetition
from braidflow._compiler.search import costs
from braidflow._compiler.search.prediction import Prediction
from braidflow._compiler.search.report import format_bytes
from braidflow._tensor.layout.layout import Layout

_MOST_TRIALS = 4
"""Between the shares 0 and 1. Each compiles the job."""
_CLOSE_ENOUGH = 0.02
"""Of all that recomputation can save."""


def within_limit(
    job: Job, options: Options, slots: Mapping[str, int], limit: float
) -> tuple[Job, Options]:
    """Mark a recorded job with the least recomputation that fits it in `limit` bytes a rank."""
    job = simplify(normalize(job))
    bound_sizes(job)
    example, cluster = with_present_sizes(job), _typical_cluster(job)
    peaks: dict[float, int] = {}

    def peak_at(share: float) -> int:
        compiled = compile_job(with_recomputation(example, share), options)
        return peaks.setdefault(share, Prediction(compiled, slots, cluster).peak_bytes)

    if (share := least_share(peak_at, limit)) is None:
        least = min(peaks.values())
        raise PlanningError(
            f"{job.name} does not fit in {format_bytes(limit)} a rank: with all recomputation it "
            f"needs {format_bytes(least)} ({least} bytes). Raise the limit, or add accumulation "
            "steps, ranks or ZeRO"
        )
    return with_recomputation(job, share), options


def with_present_sizes(job: Job) -> Job:
    """Return the job with this call's numbers for its symbolic sizes."""
    symbols = symbols_in([value.spec.shape for value in job.values])
    return symbols.substitution(symbols.hints)(job) if symbols else job


def bound_sizes(job: Job) -> None:
    """Guard that no later call has a larger size, which might not fit."""
    if symbols := symbols_in([value.spec.shape for value in job.values]):
        for size in symbols.sizes:
            symbols.compare("le", size, size.hint)


def least_share(peak_at: Callable[[float], int], limit: float) -> float | None:
    """Find about the least share whose peak is within the limit, or None if there is none."""
    if (most := peak_at(0.0)) <= limit:
        return 0.0
    if (least := peak_at(1.0)) > limit:
        return None
    (low, above), (high, below), slack = (0.0, most), (1.0, least), _CLOSE_ENOUGH * (most - least)
    for _ in range(_MOST_TRIALS):
        if limit - below <= slack:
            break
        share = round(low + (high - low) * (above - limit + slack / 2) / (above - below), 4)
        if (peak := peak_at(share)) <= limit:
            high, below = share, peak
        else:
            low, above = share, peak
    return high


def with_recomputation(job: Job, share: float) -> Job:
    """Mark the ops of a pure job that a share repeats."""
    if not share:
        return job
    example = with_present_sizes(job)
    repeated = _Forward(example).repeated(share)
    return job.rewritten(
        replace(op, origin=marked_to_repeat(op.origin)) if same in repeated else op
        for op, same in zip(job.ops, example.ops, strict=True)
    )


def _typical_cluster(job: Job) -> costs.Cluster:
    """No cluster file counts here, so a share means the same ops on every host."""
    return costs.TYPICAL[device_type_of(job)]


class _Saving(NamedTuple):
    """Some ops to repeat, and the memory that this frees."""

    seconds_a_byte: float
    size: float
    ops: list[Op]
    newly_kept: set[Value]


class _Forward:
    """A job's forward ops, and the tensors that they leave for backward.

    A tensor is a value that has memory of its own. It stands for all its views.
    """

    def __init__(self, job: Job) -> None:
        self._cluster = _typical_cluster(job)
        self._ops = [op for op in job.ops if op.origin.phase == "forward"]
        self._layouts = {value: value.layout for value in job.values}
        self._tensors: dict[Value, Value] = {}
        self._producers: dict[Value, Op] = {}
        for op in self._ops:
            if isinstance(op.action, Planned):
                self._layouts.update(zip(op.outputs, op.action.choice.outputs, strict=True))
            if op.call is None or not shares_memory(op.call):
                self._tensors.update({value: value for value in op.outputs})
                self._producers.update(dict.fromkeys(op.outputs, op))
            elif op.inputs[0] in self._tensors:
                self._tensors.update(dict.fromkeys(op.outputs, self._tensors[op.inputs[0]]))
        # The blocks that the user has marked are repeated whatever the share.
        later = [op for op in recompute(job).ops if op.origin.phase != "forward"]
        self._kept = self._tensors_of([value for op in later for value in op.inputs])
        once = [value for op in later if op.origin.phase != "backward" for value in op.inputs]
        self._fixed = self._tensors_of([*once, *job.results])
        self._repeated: set[Op] = set()

    def repeated(self, share: float) -> set[Op]:
        """Return the ops to repeat for a share, with the views of their results."""
        by_segment = [list(self._savings(segment)) for segment in self._segments()]
        savings = list(heapq.merge(*by_segment, key=lambda saving: saving.seconds_a_byte))
        freed = [0, *itertools.accumulate(saving.size for saving in savings)]
        ops = {op for s in savings[: bisect.bisect_left(freed, share * freed[-1])] for op in s.ops}
        gone = {value for op in ops for value in self._again(op).outputs}
        return ops | {op for op in self._ops if self._tensors_of(op.outputs) & gone}

    def _segments(self) -> list[Sequence[Op]]:
        """Cut forward, and fix what crosses a cut. Backward needs the last segment at once."""
        ops, count = self._ops, len(self._ops)
        kept = (sum(self._size(v) for v in op.outputs if v in self._kept) for op in ops)
        so_far = list(itertools.accumulate(kept))
        if not ops or not (total := so_far[-1]):
            return []
        last_read = {t: at for at, op in enumerate(ops) for t in self._tensors_of(op.inputs)}
        spans = [(v, at, last_read.get(v, at)) for at, op in enumerate(ops) for v in op.outputs]
        changes = [0.0] * count
        for value, start, stop in spans:
            if value in self._producers and stop - start <= count // 2:  # Masks cross every cut.
                changes[start] += self._size(value)
                changes[stop] -= self._size(value)
        widths = list(itertools.accumulate(changes))  # What forward holds after each op.

        def narrowest(first: float, last: float) -> int | None:
            places = range(bisect.bisect_left(so_far, first), bisect.bisect_left(so_far, last))
            return min(places, key=widths.__getitem__, default=None)

        # The peak is the cuts and one segment, which is least where the two are about equal.
        middle = narrowest(total / 4, 3 * total / 4)
        width = max(widths[middle] if middle is not None else total, total / count)
        number = max(2, round(math.sqrt(total / width)))
        step = total / number
        found = (narrowest((n - 0.5) * step, (n + 0.5) * step) for n in range(1, number))
        cuts = [cut + 1 for cut in found if cut is not None]
        for value, start, stop in spans:
            if bisect.bisect(cuts, start) != bisect.bisect(cuts, stop):
                self._fixed.add(value)
        return [ops[start:stop] for start, stop in itertools.pairwise([0, *cuts])]

    def _savings(self, segment: Sequence[Op]) -> Iterator[_Saving]:
        """Yield the cheapest saving, and then the cheapest given that one, and so on."""
        seconds = {op: self._seconds(op) for op in segment if self._can_repeat(op)}
        while True:
            left = (op for op in seconds if not self._kept.isdisjoint(self._again(op).outputs))
            savings = filter(None, (self._saving(op, seconds) for op in left))
            if (best := min(savings, key=lambda each: each.seconds_a_byte, default=None)) is None:
                return
            self._repeated.update(best.ops)
            self._kept -= {value for op in best.ops for value in self._again(op).outputs}
            self._kept |= best.newly_kept
            yield best

    def _saving(self, last: Op, seconds: Mapping[Op, float]) -> _Saving | None:
        """Repeat an op, and the ops before it back to what is kept. None if that frees nothing."""
        ops, newly_kept = [last], set[Value]()
        for op in ops:  # The list grows.
            for tensor in self._tensors_of(self._again(op).inputs) - self._kept:
                source = self._producers[tensor]
                if source not in seconds or tensor not in self._again(source).outputs:
                    newly_kept.add(tensor)
                elif source not in self._repeated and source not in ops:
                    ops.append(source)
        freed = {value for op in ops for value in self._again(op).outputs} & self._kept
        if (size := sum(map(self._size, freed)) - sum(map(self._size, newly_kept))) <= 0:
            return None
        return _Saving(math.fsum(map(seconds.__getitem__, ops)) / size, size, ops, newly_kept)

    def _can_repeat(self, op: Op) -> bool:
        is_free = op.origin.scope.checkpointed_block is None and self._fixed.isdisjoint(op.outputs)
        computes = op.call is not None or isinstance(op.action, ToLayout)
        is_own = any(value in self._producers for value in op.outputs)
        return is_free and computes and is_own and repetition(op) is not None

    @staticmethod
    def _again(op: Op) -> Op:
        return repetition(op) or op

    def _seconds(self, op: Op) -> float:
        """Estimate an op's time, with the transfers that it is likely to need."""
        layouts, cluster = self._layouts, self._cluster
        wanted: list[Layout | None]
        if isinstance(op.action, Planned):
            wanted = list(op.action.choice.inputs)
        elif op.call is None:
            wanted = [layouts[op.outputs[0]]]
        else:
            stays_partial = any((each := layouts[v]) and each.partial_axes for v in op.outputs)
            given = [layouts[value] for value in op.inputs]
            wanted = given if stays_partial else [each and each.reduced() for each in given]
        seconds = sum(
            costs.traffic(value.spec, layouts[value], layout, cluster).seconds
            for value, layout in zip(op.inputs, wanted, strict=True)
            if layout is not None and layouts[value] is not None
        )
        if op.call is None:
            return seconds
        fractions = [costs.layout_fraction(v.spec, layouts[v]) for v in (*op.inputs, *op.outputs)]
        return seconds + costs.op_seconds(op.call, fractions, min(fractions), cluster)

    def _size(self, tensor: Value) -> int:
        return round(tensor.spec.nbytes * costs.layout_fraction(tensor.spec, self._layouts[tensor]))

    def _tensors_of(self, values: Sequence[Value]) -> set[Value]:
        """Feeds and their views are left out, since they are there anyway."""
        return {self._tensors[value] for value in values if value in self._tensors}
