"""Make a job pure: no op writes in place, and what a step changes is listed in `writes`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.ir.aliasing import RESHAPES
from braidflow._compiler.ir.job import Job, Value
from braidflow._compiler.ir.text import op_type
from braidflow._compiler.trace.recorder import Recorder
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
