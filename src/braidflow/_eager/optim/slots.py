"""Slots: the tensors that an optimizer keeps for each parameter, in that parameter's layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import LayoutError, OptimizerError
from braidflow._eager.optim.offload import slot_home
from braidflow._eager.optim.updates import Algorithm, Options, Slots
from braidflow._tensor.conversion import to_global
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.layout import B, Layout, P, broadcast_on
from braidflow._tensor.local import tag
from braidflow._tensor.moving import laid_out
from braidflow._tensor.wrapper import layout_of, local_piece

SCALAR_SLOTS = ("step", "mu_product", "eta", "mu")
"""PyTorch's optimizers keep these as local numbers, whatever the parameter is."""


def ensure_slots(
    optimizer: torch.optim.Optimizer,
    algorithm: Algorithm,
    group: Options,
    params: list[Tensor],
    shares: Sequence[Layout | None] = (),
) -> Slots:
    """Return the slots of `params` from `optimizer.state`, making the missing ones.

    A slot follows its parameter if that has changed dtype, device or layout. It takes the layout
    in `shares`, if that has one for the parameter.
    """
    fills = algorithm.slots(group)
    slots: Slots = {name: [] for name in fills}
    with torch.no_grad(), torch_internals.no_subclass_functions():
        for param, share in zip_longest(params, shares):
            if (layout := layout_of(param)) is not None and P in layout.sbp:
                raise LayoutError("a parameter cannot be a partial sum; make it broadcast or split")
            state, home = optimizer.state[param], slot_home(optimizer, param, share)
            for name, fill in fills.items():
                if name == "step":
                    state[name] = _step_counter(state.get(name, fill), param, group)
                elif name in state:
                    state[name] = laid_out_like(state[name], home)
                else:
                    state[name] = torch.full_like(home, fill)
                slots[name].append(state[name])
    return slots


def laid_out_like(tensor: Tensor, param: Tensor) -> Tensor:
    """Return the tensor with the dtype and the device or layout of `param`; itself if it has them.

    If the tensor is local and the parameter global, the tensor is taken to be the whole value.
    """
    if tensor.shape != param.shape:
        raise OptimizerError(
            f"a parameter of shape {tuple(param.shape)} has optimizer state of shape "
            f"{tuple(tensor.shape)}; was the state saved for another model?"
        )
    if tensor.dtype != param.dtype:
        tensor = tensor.to(param.dtype)
    own, wanted = layout_of(tensor), layout_of(param)
    if wanted is None:
        if own is not None:
            tensor = local_piece(to_global(tensor, sbp=[B] * len(own.sbp)))
        return tensor if tensor.device == param.device else tensor.to(param.device)
    if own is wanted:
        return tensor
    return laid_out(tag(tensor.detach()) if own is None else tensor, wanted)


def follow_parameters(
    optimizer: torch.optim.Optimizer, adopts_local: bool, shares: Mapping[int, Layout] = {}
) -> None:
    """Move every slot to its parameter, which may have gone to a stage or been sharded.

    With `adopts_local`, a local slot of the parameter's shape moves too: it is taken to date from
    when the parameter was local. `shares` has other layouts for the slots, by a parameter's id.
    """
    adopts_local = adopts_local or has_known_slots(optimizer)

    def follow(value: Any, param: Tensor, slot: str) -> object:
        if type(value) in (list, tuple):
            return type(value)(follow(item, param, slot) for item in value)
        if type(value) is dict:
            return {key: follow(item, param, key) for key, item in value.items()}
        if not isinstance(value, Tensor) or (layout := layout_of(value)) is layout_of(param):
            return value
        if layout is None and (
            not adopts_local or slot in SCALAR_SLOTS or value.shape != param.shape
        ):
            return value
        return laid_out_slot(value, param)

    with torch.no_grad():
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            slots = optimizer.state.get(param, {})
            home = slot_home(optimizer, param, shares.get(id(param)))
            slots.update({slot: follow(value, home, slot) for slot, value in slots.items()})


def laid_out_slot(slot: Tensor, param: Tensor) -> Tensor:
    """Return a slot of any shape and dtype in the layout that suits its parameter."""
    own, wanted = layout_of(slot), layout_of(param)
    if wanted is None:
        return (slot._whole() if isinstance(slot, GlobalTensor) else slot).to(param.device)
    if own is not None and slot.shape != param.shape and own.placement == wanted.placement:
        return slot
    return laid_out(tag(slot.detach()) if own is None else slot, slot_layout(slot, param))


def slot_layout(slot: Tensor, param: Tensor) -> Layout:
    """A slot's layout: its global parameter's if their shapes are equal, and else broadcast."""
    layout = layout_of(param)
    assert layout is not None
    return layout if slot.shape == param.shape else broadcast_on(layout.placement)


def has_known_slots(optimizer: torch.optim.Optimizer) -> bool:
    """Whether PyTorch or braidflow wrote its `step`, so that its slots are known."""
    return type(optimizer).step.__module__.startswith(("torch.optim.", "braidflow."))


def _step_counter(count: Tensor | float, param: Tensor, group: Options) -> Tensor:
    """A parameter's own step count, kept where `torch.optim` keeps it."""
    device = local_piece(param).device if group.get("fused") else "cpu"
    return torch.as_tensor(count, dtype=torch.float32, device=device)
