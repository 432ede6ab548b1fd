"""Record a pure job again on one device, so that its shapes and strides are inferred anew."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import SavedModelError
from braidflow._compiler.ir.job import (
    Feed,
    FromLocal,
    Job,
    Op,
    Origin,
    ToLayout,
    ToLocal,
    Value,
    op_type,
)
from braidflow._compiler.ir.scope import ROOT
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.layout.calls import Call, TensorSpec, filled, flattened
from braidflow._tensor.layout.layout import B

aten = torch.ops.aten
ADDRESSING = (aten.as_strided.default, aten.as_strided_scatter.default)
CPU = torch.device("cpu")
Arguments = Callable[[Op, Sequence[TensorSpec]], tuple[Any, Any]]
"""Gives an op's positional and keyword arguments, from the new specs of its operands."""

# Shape inference shares one fake mode and its caches among all threads.
inferring = threading.RLock()


def replay(
    job: Job,
    device: torch.device = CPU,
    shapes: Mapping[Value, Sequence[int]] | None = None,
    arguments: Arguments | None = None,
) -> Job:
    """Return the job without layouts or scopes, with `shapes` for some of its feeds."""
    # The recorder is called directly and never opened, so another job may be open meanwhile.
    recorder, tensors = Recorder(job.name, is_pure=True), dict[Value, Any]()
    read = {value for op in job.ops for value in op.inputs}.union(job.outputs)
    origin = Origin(ROOT)
    with inferring, torch_internals.real_tensors(), torch_internals.no_autocast(), torch.no_grad():
        for feed in job.feeds:
            old = feed.value.spec
            shape = (shapes or {}).get(feed.value, old.shape)
            spec = TensorSpec.dense(shape, old.dtype, device)
            if feed.kind != "input":
                spec = old.resized(shape)._replace(device=device)
            tensors[feed.value] = recorder.feed(Feed(feed.name, feed.kind, Value(spec)))
        for op in job.ops:
            if not all(value in tensors for value in op.inputs):
                raise SavedModelError(f"{described(op)} reads a part that this size does not have")
            operands = [tensors[value] for value in op.inputs]
            try:
                with recorder.at(origin):
                    results = _apply(recorder, op, operands, device, arguments, read)
            except (RuntimeError, ValueError, IndexError, AssertionError, TypeError) as error:
                raise SavedModelError(f"{described(op)}: {error}") from error
            tensors.update(zip(op.outputs, results, strict=False))
    if not all(value in tensors for value in job.outputs):
        raise SavedModelError("an output is a part that this size does not have")
    return recorder.job([tensors[value]._value for value in job.outputs])


def described(op: Op) -> str:
    return " at ".join([op_type(op), *op.origin.source[:1]])


def is_attention(call: Call) -> bool:
    """Each device has attention kernels of its own, which all compute the same first result."""
    return call.op.name().startswith("aten::_scaled_dot_product_") and "math" not in call.op.name()


def attention_arguments(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    mask = call.get("attn_mask") or call.get("attn_bias")
    grouped = call.spec("query").shape[1] != call.spec("key").shape[1]
    args = *call.args[:3], mask, call["dropout_p"], call["is_causal"]
    return args, {"scale": call["scale"], "enable_gqa": grouped}


def _apply(
    recorder: Recorder,
    op: Op,
    operands: list[LazyTensor],
    device: torch.device,
    arguments: Arguments | None,
    read: set[Value],
) -> Sequence[torch.Tensor]:
    if (call := op.call) is None:
        if not _keeps_whole_value(op):
            raise SavedModelError("its result depends on the ranks, and a saved model has one")
        return [recorder.record(aten.alias.default, operands, {})]
    specs = [operand._spec for operand in operands]
    function, (args, kwargs) = (
        call.op,
        arguments(op, specs) if arguments else (call.args, call.kwargs),
    )
    if function in ADDRESSING:
        before, after = call.inputs[0], call.outputs[0]
        # Pooling restrides axes of size one, or not, as the batch size picks a library.
        is_same = before.shape == after.shape and addresses(before) == addresses(after)
        if is_same and function is aten.as_strided.default:
            return operands
        if before.shape == specs[0].shape and addresses(before) != addresses(specs[0]):
            raise SavedModelError("it addresses memory that a saved model lays out differently")
    has_moved = any(spec.device.type != device.type for spec in call.inputs)
    if has_moved and is_attention(call) and read.isdisjoint(op.outputs[1:]):
        function = aten.scaled_dot_product_attention.default
        args, kwargs = attention_arguments(replace(call, args=args, kwargs=kwargs))
    if "device" in kwargs:
        kwargs = {**kwargs, "device": device}
    return flattened(recorder.record(function, filled(args, operands), filled(kwargs, operands)))


def addresses(spec: TensorSpec) -> tuple[int, ...]:
    return spec.offset, *(step for size, step in zip(*spec[:2], strict=True) if size > 1)


def _keeps_whole_value(op: Op) -> bool:
    if isinstance(op.action, (FromLocal, ToLocal)):
        layout = op.action.layout if isinstance(op.action, ToLocal) else op.outputs[0].layout
        assert layout is not None
        return len(layout.members) == 1 or all(sbp == B for sbp in layout.sbp)
    return isinstance(op.action, ToLayout)
