"""Keep an optimizer's slots in host memory, and bring a few at a time to the GPU for the update."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._eager.optim.updates import Algorithm, Options, Slots, Tensors
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.layout import Layout, Placement
from braidflow._tensor.wrapper import spec_of

CHUNK_BYTES = 64 << 20
"""The slots of this many bytes of parameters are on the GPU at a time, or of one parameter."""

OFFLOADING: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def slot_home(
    optimizer: torch.optim.Optimizer, param: Tensor, share: Layout | None = None
) -> Tensor:
    """Return a tensor that lies where a parameter's slots belong. Its values mean nothing."""
    if share is not None:
        param = GlobalTensor._of(None, spec_of(param).resized(param.shape), share)
    if optimizer not in OFFLOADING or param.device.type == "cpu":
        return param
    if not isinstance(param, GlobalTensor):
        with torch_internals.no_torch_functions():
            return torch.empty_like(param, device="cpu")
    layout, spec = param._layout, param._spec._replace(device=torch.device("cpu"))
    return GlobalTensor._of(
        None, spec, Layout(Placement("cpu", layout.placement.ranks), layout.sbp)
    )


def for_slots_of(optimizer: torch.optim.Optimizer, algorithm: Algorithm) -> Algorithm:
    """Return an elementwise algorithm in the form that can reach this optimizer's slots."""
    if optimizer not in OFFLOADING:
        return algorithm
    return replace(algorithm, kernel=functools.partial(_in_chunks, algorithm.kernel))


def _in_chunks(
    kernel: Callable[[Tensors, Tensors, Slots, Options, int], None],
    params: Tensors,
    grads: Tensors,
    slots: Slots,
    options: Options,
    step: int,
) -> None:
    def update(part: slice) -> None:
        staged = {
            name: column[part] if name == "step" else [*map(_beside, params[part], column[part])]
            for name, column in slots.items()
        }
        kernel(params[part], grads[part], staged, options, step)
        for name, column in slots.items():
            for slot, new in zip(column[part], staged[name], strict=True):
                if new is not slot:
                    slot.copy_(new)

    start = size = 0
    for index, param in enumerate(params):
        if size and size + param.nbytes > CHUNK_BYTES:
            update(slice(start, index))
            start, size = index, 0
        size += param.nbytes
    update(slice(start, None))


def _beside(param: Tensor, slot: Tensor) -> Tensor:
    return slot if slot.device == param.device else torch.empty_like(param).copy_(slot)
