"""Compute a gradient straight into its bucket, or onto a total that it would be added to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from braidflow._compiler.ir.plan import Instruction, Plan, Register
from braidflow._compiler.runtime import binding, matmul
from braidflow._compiler.runtime.dataflow import Dataflow, spec_of
from braidflow._tensor.layout.calls import TensorSpec

aten = torch.ops.aten
_EMBEDDING_GRADIENT = aten.embedding_dense_backward.default
SMALLEST_BYTES = 1 << 16
"""A smaller tensor is copied within the cache, and can be fused with its neighbours."""


def write_to_destinations(plan: Plan) -> Plan:
    flow, changes = Dataflow(plan), {}
    for reader in plan.instructions:
        if reader.function in (Tensor.copy_, binding.accumulate):
            call = _stored(reader, flow)
        else:
            call = _tied(reader, flow) if reader.function is aten.add.Tensor else None
        if call is not None:
            changes[reader] = [call]
    return flow.with_changes(changes)


def _stored(reader: Instruction, flow: Dataflow) -> Instruction | None:
    target, term, *accumulation = reader.arguments
    maker = flow.made_for(term, aten.mm.default, _EMBEDDING_GRADIENT)
    if maker is None or not flow.run_together(maker, reader):
        return None
    # Only a bucket's part has an owner. A variable may be an operand too, and have any strides.
    spec = accumulation[0] if accumulation else target.owner and target.spec
    if not (spec and _suits(spec, term) and (found := _writer(maker))):
        return None
    write, operands = found
    if accumulation:
        _, weight, start = accumulation
        write = functools.partial(add_to_total, write, spec_of(term), weight)
        operands = [start, *operands]
    return Instruction.calling(write, [target, *operands], reader.outputs, maker.origin, True)


def _tied(add: Instruction, flow: Dataflow) -> Instruction | None:
    """An embedding that is also the output layer adds its few rows to that layer's gradient."""
    if len(add.inputs) != 2 or add.kwargs:
        return None
    for target, term in (add.inputs, add.inputs[::-1]):
        owner = flow.made_for(target, aten.mm.default, aten.mul.Tensor, aten.add.Tensor)
        maker = flow.made_for(term, _EMBEDDING_GRADIENT)
        if owner and maker and flow.run_together(owner, add) and flow.run_together(maker, add):
            alike = spec_of(target) == spec_of(term) == spec_of(add.outputs[0])
            if alike and _suits(spec_of(target), term) and (found := _writer(maker)):
                arguments = [target, *found[1], 1, 1]
                return Instruction.calling(found[0], arguments, add.outputs, maker.origin)
    return None


def _suits(destination: TensorSpec, term: Register) -> bool:
    # In half precision, a product that is added is rounded otherwise than one that is not.
    precise = destination.dtype == spec_of(term).dtype in (torch.float32, torch.float64)
    return precise and destination.axis_order is None and spec_of(term).nbytes >= SMALLEST_BYTES


def _writer(maker: Instruction) -> tuple[Callable[..., Tensor], list[Any]] | None:
    """Return a function that works as `Library.into` does, and its operands."""
    if maker.function is aten.mm.default:
        return matmul.library_for(maker).into, [*maker.arguments]
    grad, indices, _, padding, by_frequency = maker.arguments
    # On a GPU, `index_add_` sums in no fixed order.
    if by_frequency or spec_of(grad).device.type != "cpu":
        return None
    return embedding_gradient, [grad, indices, padding]


def add_to_total(
    write: Callable[..., Tensor],
    spec: TensorSpec,
    weight: float,
    total: Any,
    start: Any,
    *operands: Any,
) -> Tensor:
    if total is None and start is not None:
        total = start.contiguous()
    if total is None:
        total = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
        return write(total, *operands, weight, 0)
    return write(total, *operands, weight, 1)


def embedding_gradient(
    out: Tensor, grad: Tensor, indices: Tensor, padding: int, alpha: float = 1, beta: int = 0
) -> Tensor:
    indices, rows = indices.reshape(-1), grad.reshape(-1, out.shape[1]) * alpha
    rows.masked_fill_((indices == padding).unsqueeze(1), 0)
    return (out if beta else out.zero_()).index_add_(0, indices, rows)
