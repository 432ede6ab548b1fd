"""Compute a gradient straight into its bucket, or straight onto its total over micro-batches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from braidflow.compiler import plan_calls
from braidflow.compiler.plan import Instruction, Plan, Register
from braidflow.runtime import matmul
from braidflow.runtime.dataflow import Dataflow, spec_of
from braidflow.sbp.calls import TensorSpec

aten = torch.ops.aten
SMALLEST_BYTES = 1 << 16
"""A smaller tensor is copied within the cache, and can be fused with its neighbours."""


def write_to_destinations(plan: Plan) -> Plan:
    flow, changes = Dataflow(plan), {}
    for reader in plan.instructions:
        if reader.function not in (Tensor.copy_, plan_calls.accumulate):
            continue
        target, term, *accumulation = reader.arguments
        maker = flow.made_for(term, aten.mm.default, aten.embedding_dense_backward.default)
        if maker is None or not flow.run_together(maker, reader):
            continue
        # A variable may be an operand as well, and have any strides.
        spec = accumulation[0] if accumulation else target.owner and target.spec
        if spec and _suits(spec, term) and (found := _writer(maker)):
            write, operands = found
            if accumulation:
                write = functools.partial(add_to_total, write, spec_of(term), accumulation[1])
            arguments = [target, *operands]
            changes[reader] = [
                Instruction.calling(write, arguments, reader.outputs, maker.origin, True)
            ]
    return flow.with_changes(changes)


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
    write: Callable[..., Tensor], spec: TensorSpec, weight: float, total: Any, *operands: Any
) -> Tensor:
    if total is None:
        total = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
        return write(total, *operands, weight, 0)
    return write(total, *operands, weight, 1)


def embedding_gradient(
    out: Tensor, grad: Tensor, indices: Tensor, padding: int, alpha: float = 1, beta: int = 0
) -> Tensor:
    rows = grad.reshape(-1, out.shape[1]) * alpha
    (out if beta else out.zero_()).index_add_(0, indices.reshape(-1), rows)
    if 0 <= padding < len(out):
        out[padding] = 0
    return out
