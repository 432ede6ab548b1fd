"""Exact accumulation, step 1: prove how each value depends on the rows of the batch.

Micro-batches split the rows over time, as a mesh axis splits them over ranks, so the SBP rules
apply. A value is split (each micro-batch has its rows), partial (each has a term of a sum) or
broadcast. An op with no signature for its operands' split needs them whole, and has to wait until
all micro-batches have run. Each such wait starts a new level.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import GraphSetupError
from braidflow._base.sizes import estimate, surely_divides
from braidflow._compiler.ir.job import (
    FromLocal,
    Gradient,
    HostCall,
    Job,
    Join,
    Op,
    Origin,
    ToLayout,
    Value,
    op_type,
    stack_of,
)
from braidflow._compiler.passes.normalize import decomposed
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.inference import uses_batch_statistics
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.calls import Call, TensorSpec, filled, flattened
from braidflow._tensor.layout.choice import signatures
from braidflow._tensor.layout.layout import B, Layout, P, Placement, Sbp, Split, broadcast_on
from braidflow._tensor.layout.regions import Region
from braidflow._tensor.layout.rules.layers import NO_REDUCTION
from braidflow._tensor.layout.rules.views import placed
from braidflow._tensor.layout.signatures import Kernel, Shard, Signature, base_name, rule_for
from braidflow._tensor.relayout import relayout

aten = torch.ops.aten

_MICRO_BATCHES = Placement("cpu", [0, 1])
"""A placement that stands for the micro-batches, to tell a decomposition what is split."""
_CLASS_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
_FILLS = {"zeros_like": 0, "new_zeros": 0, "zero": 0, "ones_like": 1, "new_ones": 1}
_FILLS |= dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), 0)
_FACTORIES = ("empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full")

EACH = Sbp()
"""A fourth kind of SBP: each micro-batch has its own value, such as batch norm's statistics."""


class Content(IntEnum):
    """What a value holds of the batch."""

    NOTHING = 0
    SUMS = 1
    """Only reductions over the rows."""
    ROWS = 2


@dataclass(frozen=True)
class Fact:
    """What has been proved of one value."""

    sbp: Sbp = B
    """How it is spread over the micro-batches."""
    content: Content = Content.NOTHING
    level: int = 0
    """How many passes over all micro-batches must end before it can be computed."""
    only_in_parts: bool = False
    """Whether it is never computed for the whole batch at once, being large or an activation."""
    is_fixed: bool = False
    """Whether it depends on neither the batch nor a random op, and so can be recomputed."""
    is_weight: bool = False

    @property
    def whole_level(self) -> int:
        """The level at which the value exists for the whole batch."""
        return self.level + self.only_in_parts


class Rows:
    """The proof for a pure job: a fact for each value, and a signature for each op."""

    def __init__(self, job: Job, sizes: Sequence[int], parameters: frozenset[str]) -> None:
        """`sizes` has the rows of each micro-batch. Without any, nothing counts as a batch."""
        self.sizes, self.count = tuple(sizes), sum(sizes)
        self.ops: list[Op] = []
        self.facts: dict[Value, Fact] = {}
        self.signatures: dict[Op, Signature] = {}
        self.host_levels: dict[Op, int] = {}
        """The level of each host call, which is never below that of an earlier one."""
        self._renamed: dict[Value, Value] = {}
        self._recorded, self._recorder = job, Recorder.for_replay(job)
        self._is_global = is_global(job)
        self._small = self._small_size(job)
        for feed in job.feeds:
            value, is_weight = feed.value, feed.name in parameters and feed.value.spec.numel > 1
            self.facts[value] = (
                Fact(self._as_batch(value), Content.ROWS if value.spec.shape else Content.NOTHING)
                if feed.kind == "input"
                else Fact(is_fixed=True, is_weight=is_weight)
            )
        for op in job.ops:
            self.add(op)

    @property
    def job(self) -> Job:
        """The job, with all ops that have been added."""
        return self._recorded.rewritten(self.ops, self._renamed)

    def add(self, recorded: Op) -> None:
        """Add an op to the proof, or the ops that replace it."""
        op = recorded.reading(self._renamed)
        if (results := self._rewritten(op)) is None:
            self._append(op)
        else:
            self._renamed.update(zip(op.outputs, results, strict=True))

    def _append(self, op: Op) -> None:
        signature = self.signatures[op] = self._signature(op)
        if isinstance(op.action, HostCall):
            levels = (self.facts[value].whole_level for value in op.inputs)
            self.host_levels[op] = max([0, *levels, *self.host_levels.values()])
        self.facts.update(zip(op.outputs, self._results(op, signature), strict=True))
        self.ops.append(op)

    def record(
        self, function: Callable[..., object], values: Iterable[Value], origin: Origin
    ) -> list[Value]:
        """Add the ops that a function applies to the values, and return its results."""
        recorder = self._recorder
        with recorder, recorder.at(origin), torch.no_grad(), torch_internals.no_autocast():
            tensors = flattened(function(*map(recorder.tensor, values)))
            results = [recorder.value(tensor) for tensor in tensors]
        ops, recorder.ops = recorder.ops, []
        for op in ops:
            self.add(op)
        return [self._renamed.get(value, value) for value in results]

    def stacked(self, value: Value, origin: Origin) -> Value:
        """Return every micro-batch's term, or own value, along a new first axis."""
        result = stack_of(value, len(self.sizes))
        self.add(Op(Join(), (value,), (result,), origin))
        return result

    def is_split(self, value: Value) -> bool:
        return isinstance(self.facts[value].sbp, Split)

    def is_like_batch(self, value: Value) -> bool:
        """Tell whether a value is global if the batch is, and local if not.

        Local tensors beside a global batch may differ in size by rank, so no decision may use them.
        """
        return (value.layout is not None) == self._is_global

    def coupling_ops(self) -> Iterator[Op]:
        """Yield the ops that need all rows of a value at once, in order."""
        for op, signature in self.signatures.items():
            pairs = zip((self.facts[value] for value in op.inputs), signature.inputs, strict=True)
            if op.call and any(fact.only_in_parts and fact.sbp != sbp for fact, sbp in pairs):
                yield op

    def part_of(self, spec: TensorSpec, sbp: Sbp, size: int, first: int = 0) -> Region:
        """Return the indices that belong to `size` rows of the batch."""
        region = [regions.whole(length) for length in spec.shape]
        if isinstance(sbp, Split):
            starts = (block * self.count + first for block in range(sbp.outer))
            region[sbp.dim] = tuple((at * sbp.inner, (at + size) * sbp.inner) for at in starts)
        return tuple(region)

    def kernel(self, call: Call, signature: Signature, size: int, first: int = 0) -> Kernel:
        """Return the call that a micro-batch of `size` rows makes."""
        inputs, outputs = (
            tuple(self.part_of(s, sbp, size, first) for s, sbp in zip(specs, sbps, strict=True))
            for specs, sbps in ((call.inputs, signature.inputs), (call.outputs, signature.outputs))
        )
        shard = Shard(inputs, outputs, tuple(map(regions.shape_of, outputs)))
        if base_name(call.op) in _FACTORIES:
            return Kernel(call.op, *call.replacing(size=list(shard.output_shapes[0])))
        rule = rule_for(call.op)
        if rule is None or rule.localize is None:
            return Kernel(call.op, call.args, call.kwargs)
        return rule.localize(call, shard)

    def signature_giving(self, op: Op, result: int, split: Split) -> Signature | None:
        """Find a signature that computes just a micro-batch's rows of a broadcast result."""
        call, spec = op.call, op.outputs[result].spec
        if isinstance(op.action, ToLayout):
            return Signature((split,), (split,))
        if call is None or call.is_random:
            return None
        if base_name(call.op) in _FACTORIES:
            return Signature((B,) * len(op.inputs), (split,))
        specs, found = (*call.inputs, *call.outputs), []
        for each in signatures(call, [B] * len(op.inputs)):
            # An axis that can be split as a whole can be split by any of its factors.
            sbps = (*each.inputs, *each.outputs)
            axes = {(s.outer, s.inner, t.shape[s.dim]) for s, t in _splits(sbps, specs)}
            if axes == {(1, 1, spec.shape[split.dim])}:
                sbps = tuple(replace(split, dim=s.dim) if isinstance(s, Split) else s for s in sbps)
                found.append(Signature(sbps[: len(op.inputs)], sbps[len(op.inputs) :]))
        if op.inputs:  # Reshapes and cuts offer a factor only if their operand has it.
            shape, outer = call.inputs[0].shape, math.prod(spec.shape[: split.dim]) * split.outer
            if math.prod(shape) and (source := placed(shape, outer, self.count)) is not None:
                found += signatures(call, [source, *[B] * (len(op.inputs) - 1)])
        fitting = (s for s in found if s.outputs[result] == split and P not in s.inputs)
        return next((s for s in fitting if self._splits_rows(call, s)), None)

    def _rewritten(self, op: Op) -> Sequence[Value] | None:
        """Add other ops in the place of this one and return their results, or else None."""
        return None

    def _signature(self, op: Op) -> Signature:
        """Choose how an op runs. All-broadcast means on the whole batch."""
        present = tuple(self.facts[value].sbp for value in op.inputs)
        whole = Signature((B,) * len(op.inputs), (B,) * len(op.outputs))
        if (call := op.call) is not None and uses_batch_statistics(call):
            return _batch_norm_signature(call, present[call["input"].index])
        if isinstance(op.action, Join):
            return Signature(present, (B,))
        if EACH in present:
            raise inexact_error(
                op, "reads batch norm's statistics, which differ between micro-batches"
            )
        if isinstance(op.action, Gradient):
            return Signature(present, (B,)) if present == (P,) else whole
        if isinstance(op.action, ToLayout):
            passes = present == (P,) or isinstance(present[0], Split)
            return Signature(present, present) if passes else whole
        if call is None or not op.outputs:
            return whole
        if any(isinstance(sbp, Split) for sbp in present):
            found = [s for s in signatures(call, present) if self._keeps_a_split(op, s)]
            return min([*found, whole], key=functools.partial(self._gathered_bytes, op))
        if base_name(call.op) == "copy" and present == (B, P):  # It reads no old value.
            is_cast = call.inputs[0].dtype != call.inputs[1].dtype
            return whole if is_cast else Signature(present, (P,))
        found = signatures(call, present) if P in present else []
        return next((s for s in found if self._passes_terms(op, s)), whole)

    def _keeps_a_split(self, op: Op, signature: Signature) -> bool:
        """Tell whether a signature takes an operand in the split that it already has."""
        pairs = [(self.facts[v].sbp, s) for v, s in zip(op.inputs, signature.inputs, strict=True)]
        if not any(old == new and isinstance(new, Split) for old, new in pairs):
            return False
        assert op.call is not None
        return self._splits_rows(op.call, signature)

    def _splits_rows(self, call: Call, signature: Signature) -> bool:
        """Tell whether a signature splits the batch, and has all micro-batches make one call."""
        splits = _splits((*signature.inputs, *signature.outputs), (*call.inputs, *call.outputs))
        if any(spec.shape[s.dim] != s.outer * self.count * s.inner for s, spec in splits):
            return False
        first, last = (self.kernel(call, signature, 1, row) for row in (0, self.count - 1))
        return isinstance(first.function, torch_internals.OpOverload) and first == last

    def _gathered_bytes(self, op: Op, signature: Signature) -> tuple[int, int]:
        """Return the bytes that a signature needs whole: computed in parts, and otherwise."""
        sizes = [0, 0]
        for value, sbp in zip(op.inputs, signature.inputs, strict=True):
            if self.is_split(value) and self.facts[value].sbp != sbp:
                sizes[not self.facts[value].only_in_parts] += estimate(value.spec.nbytes)
        return sizes[0], sizes[1]

    def _passes_terms(self, op: Op, signature: Signature) -> bool:
        """Tell whether a linear op should run on each term, and not on their total."""
        if set(signature.outputs) != {P} or any(isinstance(s, Split) for s in signature.inputs):
            return False
        is_backward, terms, others = op.origin.phase == "backward", list[Value](), list[Value]()
        for value, sbp in zip(op.inputs, signature.inputs, strict=True):
            fact = self.facts[value]
            if sbp == P and fact.sbp != P and not (is_backward and fact.is_fixed):
                return False
            (terms if sbp == P == fact.sbp else others).append(value)
        level = max((self.facts[value].level for value in terms), default=-1)
        made, read = ([estimate(v.spec.numel) for v in side] for side in (op.outputs, terms))
        grows = max(made) > sum(read)
        waits = any(self.facts[value].whole_level > level for value in others)
        return bool(terms) and not waits and (is_backward or not grows)

    def _results(self, op: Op, signature: Signature) -> Iterator[Fact]:
        """Yield the facts of an op's results."""
        facts = [self.facts[value] for value in op.inputs]
        content = max((fact.content for fact in facts), default=Content.NOTHING)
        has_weight = any(fact.is_weight for fact in facts)
        if isinstance(op.action, (Join, Gradient)):
            level = facts[0].whole_level if signature.inputs == (B,) else facts[0].level + 1
            yield Fact(B, Content.SUMS, level)
        elif set(signature.inputs) <= {B}:
            level = max([self.host_levels.get(op, 0), *(fact.whole_level for fact in facts)])
            is_fixed = all(fact.is_fixed for fact in facts) and not op.has_effect
            for value in op.outputs:
                sbp = self._as_batch(value, op) if content is Content.ROWS else B
                is_weight = has_weight and content is not Content.ROWS
                yield Fact(sbp, content, level, False, is_fixed, is_weight)
        else:
            pairs = list(zip(facts, signature.inputs, strict=True))
            level = max(fact.level if fact.sbp == sbp else fact.whole_level for fact, sbp in pairs)
            read = [v for v, fact in zip(op.inputs, facts, strict=True) if fact.only_in_parts]
            only_in_parts = (
                has_weight
                or EACH in (*signature.inputs, *signature.outputs)
                or any(fact.whole_level > level for fact in facts)
                or any(estimate(v.spec.nbytes) > self._small for v in (*read, *op.outputs))
            )
            for sbp in signature.outputs:
                content = Content.ROWS if isinstance(sbp, Split) else Content.SUMS
                yield Fact(sbp, content, level, only_in_parts)

    def _as_batch(self, value: Value, maker: Op | None = None) -> Sbp:
        """Choose how to cut a value that exists whole. Any choice gives the right numbers."""
        shape = value.spec.shape
        if not self.count or not value.spec.numel or not self.is_like_batch(value):
            return B
        if maker is None or isinstance(maker.action, FromLocal):
            return Split(0) if shape[:1] == (self.count,) else B
        operands = [(self.facts[v].sbp, v.spec) for v in maker.inputs]
        splits = [(sbp, spec) for sbp, spec in operands if isinstance(sbp, Split)]
        for split, spec in splits:
            if shape[split.dim : split.dim + 1] == (spec.shape[split.dim],):
                return split
        fits = splits and shape and surely_divides(self.count, shape[0])
        return Split(0, 1, shape[0] // self.count) if fits else B

    def _small_size(self, job: Job) -> int:
        """Return the size in bytes up to which a value may be computed for the whole batch."""

        def sizes(values: Iterable[Value]) -> list[int]:
            return [estimate(value.spec.nbytes) for value in values if self.is_like_batch(value)]

        inputs = sizes(feed.value for feed in job.feeds if feed.kind == "input")
        made = sizes(v for op in job.ops if op.origin.phase == "forward" for v in op.outputs)
        return max([*inputs, sum(made) // (8 * max(len(self.sizes), 1))])


def is_global(job: Job) -> bool:
    """Tell whether a job trains global variables, so that its batch is a global one."""
    return any(variable.layout is not None for variable in job.gradients)


def inexact_error(op: Op, problem: str) -> GraphSetupError:
    """Return the error for an op that exact accumulation cannot handle."""
    message = (
        f"{op_type(op)} {problem}, so accumulation cannot give the whole batch's step. To "
        "average the micro-batches' own gradients, pass exact=False to "
        "set_gradient_accumulation_steps"
    )
    return GraphSetupError(op.origin.with_line(message))


def _batch_norm_signature(call: Call, split: Sbp) -> Signature:
    """Batch norm takes each micro-batch's own statistics, as a loop over them would."""
    if not isinstance(split, Split):
        return Signature((B,) * len(call.inputs), (B,) * len(call.outputs))
    # Instance norm is a batch norm whose channels are the rows.
    weight, statistic, gradient = [replace(split, dim=0)] * 3 if split.dim == 1 else (B, EACH, P)
    saved = {call[name].index for name in ("save_mean", "save_invstd") if call.get(name)}
    return Signature(
        tuple(
            split if spec.ndim > 1 else statistic if index in saved else weight
            for index, spec in enumerate(call.inputs)
        ),
        tuple(split if s.ndim > 1 else gradient if saved else statistic for s in call.outputs),
    )


def _splits(sbps: Sequence[Sbp], specs: Sequence[TensorSpec]) -> list[tuple[Split, TensorSpec]]:
    return [(s, spec) for s, spec in zip(sbps, specs, strict=True) if isinstance(s, Split)]


class _Statistics(NamedTuple):
    """What a batch norm's running mean and variance are made of, at some point in the step."""

    start: tuple[Value, Value]
    uses: tuple[tuple[Value, Value], ...] = ()
    """For each call so far, every micro-batch's mean and unbiased variance."""


class RewrittenRows(Rows):
    """A proof that also rewrites the ops that would hide how a step depends on its rows."""

    def __init__(self, job: Job, sizes: Sequence[int], parameters: frozenset[str]) -> None:
        self._statistics: dict[Value, _Statistics] = {}
        super().__init__(job, sizes, parameters)

    def norm_updates(self, running_mean: Value) -> int:
        """Return how many updates of its running statistics one call of a batch norm makes."""
        found = self._statistics.get(running_mean)
        return 1 if found is None else found.uses[-1][0].spec.shape[0]

    def _rewritten(self, op: Op) -> Sequence[Value] | None:
        if (call := op.call) is None:
            return None
        if uses_batch_statistics(call):
            return self._batch_norm(op, call)
        if (results := self._as_constant(op, call)) is not None:
            return results
        if not any(map(self.is_split, op.inputs)):
            return None
        if (results := self._decomposed(op, call)) is not None:
            return results
        is_loss = base_name(call.op) in _CLASS_LOSSES and call["reduction"] != NO_REDUCTION
        return self._with_count_apart(op, call) if is_loss else None

    def _decomposed(self, op: Op, call: Call) -> Sequence[Value] | None:
        """Decompose an op on split rows. A mean, for example, becomes a sum and a division."""
        if call.op not in DECOMPOSITIONS:
            return None
        stand_ins = [
            Value(v.spec, Layout(_MICRO_BATCHES, [self.facts[v].sbp if self.is_split(v) else B]))
            for v in op.inputs
        ]
        if (parts := decomposed(call, stand_ins, op.origin)) is None:
            return None

        def replay(*tensors: Tensor) -> list[Tensor]:
            known = dict(zip(stand_ins, tensors, strict=True))
            for part in parts.ops:
                results = operands = [known[value] for value in part.inputs]
                if (each := part.call) is not None:  # Any other op only changes an SBP.
                    results = flattened(self._recorder.replay(each, operands))
                known.update(zip(part.outputs, results, strict=True))
            return [known[value] for value in parts.outputs]

        return self.record(replay, op.inputs, op.origin)

    def _as_constant(self, op: Op, call: Call) -> Sequence[Value] | None:
        """Replace an op that reads only a shape, such as `ones_like(loss)`, by a constant."""
        name = base_name(call.op)
        fill = call["fill_value"] if name in ("full_like", "new_full") else _FILLS.get(name)
        if fill is None or len(op.inputs) != 1 or self.facts[op.inputs[0]].is_fixed:
            return None
        if not self.count or isinstance(self._signature(op).outputs[0], Split):
            return None
        (result,) = op.outputs
        if result.layout is None and not result.uniform and self._is_global:
            return None  # It may differ in shape from rank to rank.

        def constant() -> Tensor:
            shape, _, _, dtype, device = result.spec
            made = torch.full(shape, fill, dtype=dtype, device=device)
            return relayout(made, broadcast_on(result.layout.placement)) if result.layout else made

        return self.record(constant, [], op.origin)

    def _with_count_apart(self, op: Op, call: Call) -> Sequence[Value] | None:
        """Count a class loss's labels in separate ops, which do not need the model's output."""

        def count(*operands: Tensor) -> Tensor:
            labels, weight = filled(call.args[1:3], operands)
            kept = labels != call["ignore_index"]
            total = (kept if weight is None else kept * weight[labels * kept]).sum()
            return total.to(op.outputs[1].spec.dtype)

        loss = Op(call, op.inputs, tuple(Value(v.spec, v.layout) for v in op.outputs), op.origin)
        self._append(loss)
        return [loss.outputs[0], *self.record(count, op.inputs, op.origin)]

    def _batch_norm(self, op: Op, call: Call) -> Sequence[Value] | None:
        """Take the running statistics out of the op, to update them once from all micro-batches."""
        if call.get("running_mean") is None:
            return None
        if call.op is aten.native_batch_norm_backward.default:  # In training it does not read them.
            args, kwargs = call.replacing(running_mean=None, running_var=None)
            return self.record(
                lambda *tensors: call.op(*filled(args, tensors), **kwargs), op.inputs, op.origin
            )

        def normalize(*tensors: Tensor) -> tuple[Tensor, ...]:
            args = (*filled(call.args[:3], tensors), *call.args[5:])
            return aten._native_batch_norm_legit.no_stats(*args)

        results = self.record(normalize, op.inputs, op.origin)
        x, in_parts = call.spec("input"), self.facts[results[1]].sbp is EACH
        per_channel = x.numel // x.shape[1]
        counts = [per_channel * n // self.count for n in self.sizes] if in_parts else [per_channel]
        saved = [self.stacked(value, op.origin) if in_parts else value for value in results[1:]]
        mean, variance = self.record(
            functools.partial(_batch_statistics, counts, call["eps"]), saved, op.origin
        )
        running = op.inputs[call["running_mean"].index], op.inputs[call["running_var"].index]
        before = self._statistics.get(running[0])
        if before is None or before.uses[0][0].spec.shape != mean.spec.shape:
            before = _Statistics(running)
        found = before._replace(uses=(*before.uses, (mean, variance)))
        average = functools.partial(_running_average, call["momentum"])
        for start, *uses in zip(found.start, *found.uses, strict=True):
            results += self.record(average, [start, *uses], op.origin)
        self._statistics[results[3]] = found
        return results


def _batch_statistics(
    counts: Sequence[int], eps: float, mean: Tensor, inverse_std: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a row of means and one of unbiased variances for each micro-batch."""
    dtype = torch.promote_types(mean.dtype, torch.float32)
    mean, inverse_std = (x.to(dtype).view(len(counts), -1) for x in (mean, inverse_std))
    corrections = [
        torch.full((counts.count(n), 1), n / max(n - 1, 1), dtype=dtype, device=mean.device)
        for n in dict.fromkeys(counts)
    ]
    return mean, (inverse_std**-2 - eps).clamp(min=0) * torch.cat(corrections)


def _running_average(momentum: float, start: Tensor, *uses: Tensor) -> Tensor:
    """Return what `start.lerp_(x, momentum)` gives for each use in each micro-batch, in turn."""
    in_turn = torch.stack(uses, 1).flatten(0, 1)
    count = len(in_turn)
    later = torch.arange(count - 1, -1, -1, dtype=in_turn.dtype, device=start.device)
    weights = momentum * (1 - momentum) ** later
    return ((1 - momentum) ** count * start + (weights[:, None] * in_turn).sum(0)).to(start.dtype)
