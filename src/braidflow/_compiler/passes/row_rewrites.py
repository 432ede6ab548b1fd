"""Rewrite the ops that would hide how a step depends on its rows, while proving that it does."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braidflow._compiler.ir.job import Job, Op, Value
from braidflow._compiler.passes.decomposing import decomposed
from braidflow._compiler.passes.rows import EACH, Rows
from braidflow._tensor.conversion.relayout import relayout
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.inference import uses_batch_statistics
from braidflow._tensor.layout.calls import Call, filled, flattened
from braidflow._tensor.layout.layout import B, Layout, Placement, Split, broadcast_on
from braidflow._tensor.layout.rules.layers import NO_REDUCTION
from braidflow._tensor.layout.signatures import base_name

aten = torch.ops.aten
_TIME = Placement("cpu", [0, 1])
"""Stands for the micro-batches, where a decomposition asks how its operands are split."""
_CLASS_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
_FILLS = {"zeros_like": 0, "new_zeros": 0, "zero": 0, "ones_like": 1, "new_ones": 1}
_FILLS |= dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), 0)


class _Statistics(NamedTuple):
    """What a batch norm's running mean and variance are made of, at some point in the step."""

    start: tuple[Value, Value]
    uses: tuple[tuple[Value, Value], ...] = ()
    """For each call so far, every micro-batch's mean and unbiased variance."""


class RewrittenRows(Rows):
    def __init__(self, job: Job, sizes: Sequence[int], parameters: frozenset[str]) -> None:
        self._statistics: dict[Value, _Statistics] = {}
        super().__init__(job, sizes, parameters)

    def norm_updates(self, running_mean: Value) -> int:
        """Return how often a batch norm has updated its statistics, for each call of it."""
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
        """A mean over the rows, for one, becomes a sum and a division."""
        if call.op not in DECOMPOSITIONS:
            return None
        stand_ins = [
            Value(v.spec, Layout(_TIME, [self.facts[v].sbp if self.is_split(v) else B]))
            for v in op.inputs
        ]
        if (parts := decomposed(call, stand_ins, op.origin)) is None:
            return None

        def replay(*tensors: Tensor) -> list[Tensor]:
            known = dict(zip(stand_ins, tensors, strict=True))
            for part in parts.ops:
                results = operands = [known[value] for value in part.inputs]
                if (each := part.call) is not None:  # The others only change a stand-in's SBP.
                    results = flattened(self._recorder.replay(each, operands))
                known.update(zip(part.outputs, results, strict=True))
            return [known[value] for value in parts.outputs]

        return self.record(replay, op.inputs, op.origin)

    def _as_constant(self, op: Op, call: Call) -> Sequence[Value] | None:
        """An op that reads only a shape, as `ones_like(loss)` does, need not wait for values."""
        fill = call.get("fill_value", _FILLS.get(base_name(call.op)))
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
        """Count a class loss's labels without its scores, so that the model need not run for it."""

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

        def normalize(*tensors: Tensor) -> Any:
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
    """The result of `start.lerp_(x, momentum)` for each use in each micro-batch, in turn."""
    in_turn = torch.stack(uses, 1).flatten(0, 1)
    count = len(in_turn)
    later = torch.arange(count - 1, -1, -1, dtype=in_turn.dtype, device=start.device)
    weights = momentum * (1 - momentum) ** later
    return ((1 - momentum) ** count * start + (weights[:, None] * in_turn).sum(0)).to(start.dtype)
