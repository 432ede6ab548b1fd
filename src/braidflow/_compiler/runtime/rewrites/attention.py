"""Compute short attention from batched products, where their library is faster than PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from braidflow._compiler.ir.plan import Instruction, Plan
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.dataflow import Dataflow, spec_of

aten = torch.ops.aten
_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default

MOST_SCORES = 1 << 18
"""So many are held at a time, in the core's cache. For a longer head, PyTorch's blocks win."""
FEWEST_SCORES = 1 << 12
"""For one head. Below it, the products no longer take the time."""


def multiply_out_attention(plan: Plan) -> Plan:
    flow, changes = Dataflow(plan), {}
    for forward in plan.instructions:
        if forward.function is not _FORWARD or not _gains(forward):
            continue
        result, log_sums = forward.outputs
        backwards = flow.readers[log_sums]
        if log_sums in flow.results or any(each.function is not _BACKWARD for each in backwards):
            continue
        width = spec_of(forward.inputs[0]).shape[-1]
        scale = forward.kwargs.get("scale")
        settings = [any(forward.args[4:]), width**-0.5 if scale is None else scale]
        arguments = [*forward.inputs, *settings]
        changes[forward] = [Instruction.calling(attend, arguments, [result], forward.origin)]
        for each in backwards:
            arguments = [*each.inputs[:4], *settings]
            changes[each] = [Instruction.calling(attend_back, arguments, each.outputs, each.origin)]
    return flow.with_changes(changes)


def _gains(forward: Instruction) -> bool:
    """Masks, and keys that several heads share, stay with PyTorch."""
    q, k, v, *mask = map(spec_of, forward.inputs)
    if mask or q.dtype != torch.float32 or not q.shape[:2] == k.shape[:2] == v.shape[:2]:
        return False
    short = FEWEST_SCORES <= q.shape[2] * k.shape[2] <= MOST_SCORES
    large = q.numel * k.shape[2] >= matmul.SMALLEST_PRODUCT
    return short and large and matmul.library() is matmul.ONEDNN


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    result = q.new_empty((*q.shape[:-1], v.shape[-1]))
    for chances, _, _, values, out in _heads(causal, scale, q, k, v, result):
        matmul.ONEDNN.into(out, chances, values)
    return result


def attend_back(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
) -> list[Tensor]:
    grads, into = [each.new_empty(each.shape) for each in (q, k, v)], matmul.ONEDNN.into
    for chances, queries, keys, values, given, *out in _heads(causal, scale, q, k, v, grad, *grads):
        into(out[2], chances.mT, given)
        errors = matmul.ONEDNN.mm(given, values.mT)
        aten._softmax_backward_data.out(errors, chances, -1, q.dtype, grad_input=errors)
        into(out[0], errors, keys, scale)
        into(out[1], errors.mT, queries, scale)
    return grads


def _heads(causal: bool, scale: float, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the softmax of a few heads at a time, with their part of q, k and the rest."""
    rows, columns = tensors[0].shape[2], tensors[1].shape[2]
    future = tensors[0].new_full((rows, columns), -math.inf).triu_(1) if causal else None
    count = MOST_SCORES // (rows * columns)
    parts = [tensor.contiguous().flatten(0, 1).split(count) for tensor in tensors]
    for queries, keys, *others in zip(*parts, strict=True):
        scores = queries.new_empty((len(queries), rows, columns))
        matmul.ONEDNN.into(scores, queries, keys.mT, scale)
        if future is not None:
            scores += future
        yield torch.softmax(scores, -1, out=scores), queries, keys, *others
