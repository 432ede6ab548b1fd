"""Compute 1x1 convolutions as one product an image, which reorders neither images nor weights."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from braidflow._compiler.ir.plan import Instruction, Plan
from braidflow._compiler.runtime import matmul
from braidflow._compiler.runtime.dataflow import spec_of

aten = torch.ops.aten

FEWEST_PIXELS = 128
"""In one image. With fewer, reading the weights again for each image costs more than is saved."""


def multiply_out_convolutions(plan: Plan) -> Plan:
    return replace(plan, instructions=tuple(map(_rewritten, plan.instructions)))


def _rewritten(call: Instruction) -> Instruction:
    if call.function is aten.convolution.default and _gains(call, call.arguments):
        return replace(call, function=mix_channels)
    if call.function is aten.convolution_backward.default and _gains(call, call.arguments[1:]):
        return replace(call, function=mix_channels_back)
    return call


def _gains(call: Instruction, arguments: tuple[Any, ...]) -> bool:
    """Channels-last tensors stay with PyTorch, which does not reorder those."""
    x, weight = map(spec_of, arguments[:2])
    stride, padding, _, transposed, _, groups = arguments[3:9]
    if transposed or any(padding) or {groups, *stride, *weight.shape[2:]} != {1}:
        return False
    specs = map(spec_of, (*call.inputs, *call.outputs))
    if any(s.dtype != torch.float32 or s.device.type != "cpu" or s.axis_order for s in specs):
        return False
    pixels = math.prod(x.shape[2:])
    large = pixels >= FEWEST_PIXELS and pixels * weight.numel >= matmul.SMALLEST_PRODUCT
    return large and x.numel > 0 and matmul.library() is matmul.ONEDNN


def mix_channels(x: Tensor, weight: Tensor, bias: Tensor | None, *_geometry: Any) -> Tensor:
    result = x.new_empty((len(x), len(weight), *x.shape[2:]))
    matrix = weight.flatten(1)
    for image, out in zip(x.flatten(2), result.flatten(2), strict=True):
        matmul.ONEDNN.into(out, matrix, image)
        if bias is not None:
            out.add_(bias.unsqueeze(1))
    return result


def mix_channels_back(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor | None]:
    """Return the gradients of `x`, the weight and the bias that the last argument asks for."""
    grads, (wants_x, wants_weight, wants_bias) = grad.flatten(2), rest[-1]
    of_x = mix_channels(grad, weight.transpose(0, 1), None) if wants_x else None
    of_weight = weight.new_empty(weight.shape) if wants_weight else None
    if of_weight is not None:
        for number, (given, image) in enumerate(zip(grads, x.flatten(2), strict=True)):
            matmul.ONEDNN.into(of_weight.flatten(1), given, image.t(), beta=int(number > 0))
    return [of_x, of_weight, grads.sum((0, 2)) if wants_bias else None]
