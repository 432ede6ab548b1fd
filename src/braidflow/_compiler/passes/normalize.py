"""Make a job pure: no op writes in place, and what a step changes is listed in `writes`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.ir.analysis import RESHAPES, only_rearranges, shares_memory
from braidflow._compiler.ir.job import Job, Op, Origin, Value, op_type
from braidflow._compiler.ir.options import Options
from braidflow._compiler.ir.scope import STAGE
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.decompositions import DECOMPOSITIONS
from braidflow._tensor.layout.calls import Call, filled, flattened

aten = torch.ops.aten
_REINTERPRETATIONS = (aten.view.dtype, aten.view_as_complex.default)


def normalize(job: Job) -> Job:
    """Replay the job under PyTorch's functionalization, and record what comes out."""
    if not any(op.call is not None and op.call.written for op in job.ops):
        return job
    recorder = PureRecorder(job)
    with (
        recorder,
        torch.no_grad(),
        torch_internals.no_autocast(),
        torch_internals.functionalizing(),
    ):
        tensors: dict[Value, Any] = {
            feed.value: torch_internals.to_functional(recorder.feed(feed)) for feed in job.feeds
        }

        def current(value: Value) -> Any:
            return torch_internals.from_functional(tensors[value])

        for op in job.ops:
            with recorder.at(op.origin):
                if (call := op.call) is not None:
                    operands = [tensors[value] for value in op.inputs]
                    try:
                        outputs = _replay(call, operands)
                    except RuntimeError as error:
                        fault = f"{op_type(op)} cannot be made part of a step: {error}"
                        raise JobError(": ".join([*op.origin.source[:1], fault])) from error
                else:
                    values = [replace(value) for value in op.outputs]
                    recorder.append(op.action, [current(value) for value in op.inputs], values)
                    outputs = [
                        torch_internals.to_functional(recorder.tensor(value)) for value in values
                    ]
                tensors.update(zip(op.outputs, outputs, strict=True))
        with recorder.at(job.ops[-1].origin):
            fed = [feed.value for feed in job.feeds]
            final = {value: current(value)._value for value in (*job.results, *fed)}
    writes = {value: final[value] for value in fed if final[value] is not value}
    return replace(job.rewritten(recorder.ops, final), writes=writes)


def _replay(call: Call, operands: list[Any]) -> list[Any]:
    args, kwargs = filled(call.args, operands), filled(call.kwargs, operands)
    if call.op is aten.bernoulli_.float and (order := call.inputs[0].axis_order):
        # It draws in memory order, and its pure form in the order of the axes.
        call.op(operands[0].permute(order), *args[1:], **kwargs)
        return [operands[0]]
    return flattened(call.op(*args, **kwargs))


class PureRecorder(Recorder):
    """An op's pure form need not keep its operand's strides, on which later views may rely."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.name, moves_operands=True)
        self.keeps_batch_norm = True
        self._addressed = {
            _addressing(call.inputs[0].shape, *call.args[1:3]): call.inputs[0]
            for op in job.ops
            if (call := op.call) is not None and call.op is aten.as_strided.default
        }

    def replay(self, call: Call, operands: list[Any]) -> Any:
        return self.record(call.op, filled(call.args, operands), filled(call.kwargs, operands))

    def record(self, op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in (aten.as_strided.default, aten.as_strided_scatter.default):
            x, geometry = args[0], args[1:3] if op is aten.as_strided.default else args[2:4]
            spec = self._addressed.get(_addressing(x.shape, *geometry))
            if spec is not None and spec.stride != x.stride():
                memory = self.record(
                    aten.new_empty_strided.default, (x, spec.shape, spec.stride), {}
                )
                args = (self.record(aten.copy.default, (memory, x), {}), *args[1:])
        try:
            return super().record(op, args, kwargs)
        except (ValueError, RuntimeError):
            if op not in (*RESHAPES, *_REINTERPRETATIONS):
                raise
        dense = self.record(
            aten.clone.default, args[:1], {"memory_format": torch.contiguous_format}
        )
        return super().record(op, (dense, *args[1:]), kwargs)


def _addressing(*sizes: Any) -> tuple[Any, ...]:
    return tuple(map(tuple, sizes))


_ALIASES = (aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_REARRANGEMENTS = (*RESHAPES, aten.t.default, aten.transpose.int, aten.permute.default)
_NARROWINGS = (aten.expand.default, aten.slice.Tensor)


def simplify(job: Job) -> Job:
    renamed: dict[Value, Value] = {}
    producers: dict[Value, Op] = {}
    firsts: dict[object, Op] = {}
    ops, escaping = [], _escaping(job)
    for recorded in job.ops:
        op = recorded.reading(renamed)
        shareable = _is_pure(op) and escaping.isdisjoint(op.outputs)
        first = firsts.setdefault((op.call, op.inputs, _reach(op)), op) if shareable else op
        if first is not op:
            renamed.update(
                {a: renamed.get(b, b) for a, b in zip(op.outputs, first.outputs, strict=True)}
            )
        elif (same := _same_as(op, producers)) is not None:
            renamed[op.outputs[0]] = same
        else:
            ops.append(op)
            producers.update(dict.fromkeys(op.outputs, op))
    return prune(job.rewritten(ops, renamed))


def prune(job: Job) -> Job:
    needed = set(job.results)
    kept = []
    for op in reversed(job.ops):
        if op.has_effect or not needed.isdisjoint(op.outputs):
            kept.append(op)
            needed.update(op.inputs)
    return job.rewritten(reversed(kept))


def _is_pure(op: Op) -> bool:
    return op.call is not None and op.call.op.namespace == "aten" and not op.has_effect


def _reach(op: Op) -> object:
    """Return what an equal op must have in common with this one, to use its results."""
    if all(value.uniform for value in op.outputs):
        return None  # Attention, for one, turns the same mask into floats in every layer.
    if op.call is None or shares_memory(op.call):
        return op  # A view costs nothing.
    scope = op.origin.scope
    return op.origin.section, scope.attributes.get(STAGE), scope.placement, scope.checkpointed_block


def _escaping(job: Job) -> set[Value]:
    """Return the values whose memory a result may share. Two results must not become one."""
    found = set(job.results)
    for op in reversed(job.ops):
        may_share = op.call is None or shares_memory(op.call) or only_rearranges(op)
        if may_share and not found.isdisjoint(op.outputs):
            found.update(op.inputs)
    return found


def _same_as(op: Op, producers: dict[Value, Op]) -> Value | None:
    """Return the earlier value, if there is one, that a chain of views has come back to."""
    if op.call is None or op.call.op not in (*_ALIASES, *_REARRANGEMENTS, *_NARROWINGS):
        return None
    (value,), (result,) = op.inputs, op.outputs
    # Views of one tensor with equal shapes, strides and offsets show the same elements.
    while value.spec != result.spec:
        earlier = producers.get(value)
        if earlier is None or earlier.call is None or earlier.call.op not in _REARRANGEMENTS:
            return None
        value = earlier.inputs[0]
    overlapping = any(n > 1 and not s for n, s in zip(*value.spec[:2], strict=True))
    return None if overlapping and value is not op.inputs[0] else value


def number_draws(job: Job, options: Options) -> Job:
    if not options.positional_draws or options.sweeps:
        return job
    numbers = itertools.count()
    return job.rewritten(
        replace(op, origin=replace(op.origin, draw=next(numbers)))
        if op.call is not None and op.call.is_random
        else op
        for op in job.ops
    )


def decomposed(call: Call, operands: Sequence[Value], origin: Origin) -> Job | None:
    """Return the pure ops that stand for a call, such as a softmax over a split axis."""
    if call.op not in DECOMPOSITIONS:
        return None
    recorder = Recorder("decomposition")
    with recorder, recorder.at(origin), torch.no_grad(), torch_internals.no_autocast():
        tensors = [recorder.tensor(value) for value in operands]
        result = DECOMPOSITIONS[call.op](
            *filled(call.args, tensors), **filled(call.kwargs, tensors)
        )
        outputs = [recorder.lazy(tensor)._value for tensor in flattened(result)]
    if result is NotImplemented or any(op.call and op.call.written for op in recorder.ops):
        return None
    return recorder.job(outputs)
