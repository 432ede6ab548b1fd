"""Check indices, and other values that kernels assert on, before those kernels run.

A CPU kernel raises an error for an index out of range. A CUDA kernel breaks the device for the
rest of the process. So the checks run on every device, each at the cheapest place that can see its
values:

- on the host, for indices that are an input;
- before a plan's first run, for values that follow from sizes and weights, as positions do;
- otherwise in the step, just before the kernel, which waits for the device.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from braidflow._base.errors import InferenceInputError
from braidflow._compiler.ir.analysis import descendants, producers
from braidflow._compiler.ir.job import HostCall, Job, Op, Value, op_type
from braidflow._compiler.ir.options import Options
from braidflow._compiler.runtime.executable import Executable
from braidflow._tensor.layout.calls import Call, Operand

# In one dtype, their results have all the values of their operands, and no others.
_REARRANGING = {
    *("alias", "clone", "detach", "expand", "permute", "squeeze", "t", "transpose", "unsqueeze"),
    *("to_copy", "unsafe_view", "view"),
}
_ALONG_AN_AXIS = {
    *("gather", "index_add", "index_copy", "index_fill", "index_select"),
    *("scatter", "scatter_add", "scatter_reduce"),
}


class _Check(NamedTuple):
    fault: Callable[..., str | None]
    """Says what is wrong with the operands' tensors, if anything is."""
    operands: tuple[Operand, ...]
    is_of_indices: bool = False
    """If so, it has one operand, whose shape and order do not matter."""


class CheckedExecutable:
    """A saved model's job, which raises `InferenceInputError` where a kernel would assert."""

    def __init__(self, job: Job, bound: Sequence[Tensor | None], options: Options) -> None:
        self._inputs = [feed for feed in job.feeds if feed.kind == "input"]
        self._weights = [tensor for tensor in bound if tensor is not None]
        self._on_host: list[tuple[int, Callable[..., object]]] = []
        places = {feed.value: place for place, feed in enumerate(self._inputs)}
        drawn = [value for op in job.ops if op.has_effect for value in op.outputs]
        varying, made = descendants(job.ops, [*places, *drawn]), producers(job.ops)
        step: list[Op] = []
        once: list[Op] = []
        for op in job.ops:
            for check in _checks(op):
                values = tuple(op.inputs[operand.index] for operand in check.operands)
                place = places.get(_source(values[0], made)) if check.is_of_indices else None
                where = op_type(op) if place is None else self._inputs[place].name
                require = functools.partial(_require, where, check.fault)
                if place is not None:
                    self._on_host.append((place, require))
                else:
                    ops = once if varying.isdisjoint(values) else step
                    ops.append(Op(HostCall("check", require), values, (), op.origin))
            step.append(op)
            if op.outputs and varying.isdisjoint(op.outputs):
                once.append(op)
        self._step = Executable(replace(job, ops=tuple(step)), bound, options)
        self._step.load(is_frozen=True)
        self._once = None
        if any(op.call is None for op in once):
            self._once = Executable(Job(job.name, job.feeds, tuple(once)), bound, Options())
            self._once.load(is_private=True)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """`inputs` are on the host."""
        for place, require in self._on_host:
            require(inputs[place])
        specs = (feed.value.spec for feed in self._inputs)
        fed = [x.to(spec.device, spec.dtype) for x, spec in zip(inputs, specs, strict=True)]
        if (once := self._once) is not None:
            once.run(fed + self._weights)
            self._once = None
        return self._step.run(fed + self._weights)


def _require(where: str, fault: Callable[..., str | None], *tensors: Tensor) -> tuple[()]:
    if tensors[0].numel() and (found := fault(*tensors)):
        raise InferenceInputError(f"{where}: {found}")
    return ()


def _source(value: Value, made: Mapping[Value, Op]) -> Value:
    """Go back to the first tensor that has the same integers."""
    while (op := made.get(value)) is not None and value.spec.numel:
        if (name := op_type(op).lstrip("_")) not in _REARRANGING:
            break
        dtypes = op.inputs[0].spec.dtype, value.spec.dtype
        if dtypes[0] != dtypes[1] and (name, *dtypes) != ("to_copy", torch.int32, torch.int64):
            break
        value = op.inputs[0]
    return value


def _checks(op: Op) -> Iterator[_Check]:
    if (call := op.call) is None:
        return
    match name := call.op.overloadpacket.__name__:
        case "embedding":
            yield _indices(call["indices"], call.spec("weight").shape[0])
        case "embedding_dense_backward":
            yield _indices(call["indices"], call["num_weights"])
        case "_embedding_bag" | "_embedding_bag_forward_only":
            yield _indices(call["indices"], call.spec("weight").shape[0])
            count = call.spec("indices").numel
            yield _Check(functools.partial(_offsets_fault, count), (call["offsets"],))
        case _ if name in _ALONG_AN_AXIS:
            size = (call.spec("self").shape or (1,))[call["dim"]]
            yield _indices(call["index"], size, wraps=name == "index_fill")
        case "index" | "index_put":
            yield from _advanced_indices(call)
        case "take":
            yield _indices(call["index"], call.spec("self").numel, wraps=True)
        case "nll_loss_forward" | "nll_loss2d_forward":
            classes = call.spec("self").shape[:2][-1]
            yield _indices(call["target"], classes, ignored=call["ignore_index"])
        case "max_unpool2d":
            yield _indices(call["indices"], math.prod(call["output_size"]))
        case "masked_scatter":
            sizes = op.outputs[0].spec.numel, call.spec("source").numel
            yield _Check(functools.partial(_mask_fault, *sizes), (call["mask"],))
        case "multinomial":
            yield _Check(_weights_fault, (call["self"],))
        case "bernoulli" if isinstance(chances := call.get("p", call["self"]), Operand):
            yield _Check(_probabilities_fault, (chances,))
        case "binary_cross_entropy":
            yield _Check(_probabilities_fault, (call["self"],))
            yield _Check(_probabilities_fault, (call["target"],))
        case "normal" if isinstance(call["std"], Operand):
            yield _Check(_deviations_fault, (call["std"],))
        case "_assert_async":
            message = call.get("assert_msg", "an assertion of the model fails")
            yield _Check(lambda holds: None if holds else message, (call["self"],))


def _advanced_indices(call: Call) -> Iterator[_Check]:
    axis = 0
    for index in call["indices"]:
        if index is not None and call.inputs[index.index].dtype in (torch.bool, torch.uint8):
            axis += call.inputs[index.index].ndim
            continue
        # Indices that broadcast to nothing are never read.
        if index is not None and call.outputs[0].numel:
            yield _indices(index, call.spec("self").shape[axis], wraps=True)
        axis += 1


def _indices(
    operand: Operand, size: int, wraps: bool = False, ignored: int | None = None
) -> _Check:
    allowed = range(-size if wraps else 0, size)

    def fault(indices: Tensor) -> str | None:
        if ignored is not None:
            indices = indices.long().masked_fill(indices.long() == ignored, 0)
        for index in torch.stack(torch.aminmax(indices)).tolist():
            if index not in allowed:
                return f"index out of range: {index} is not from {allowed.start} to {size - 1}"
        return None

    return _Check(fault, (operand,), is_of_indices=True)


def _offsets_fault(count: int, offsets: Tensor) -> str | None:
    ordered = (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all() & (offsets[-1] <= count)
    return None if ordered else f"offsets must start at 0, never fall, and be {count} at most"


def _mask_fault(size: int, available: int, mask: Tensor) -> str | None:
    needed = int(mask.sum()) * (size // mask.numel())
    return None if needed <= available else f"the mask takes {needed} of {available} values"


def _weights_fault(weights: Tensor) -> str | None:
    valid = (weights.isfinite() & (weights >= 0)).all() & (weights.sum(-1) > 0).all()
    return None if valid else "weights must be finite, not negative, and not all 0"


def _probabilities_fault(values: Tensor) -> str | None:
    return None if ((values >= 0) & (values <= 1)).all() else "probabilities must be from 0 to 1"


def _deviations_fault(values: Tensor) -> str | None:
    return None if (values >= 0).all() else "standard deviations must be 0 or more"
