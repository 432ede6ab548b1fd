"""A step of `torch.optim.Muon` in which one rank orthogonalizes each matrix for all the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._eager.optim.slots import laid_out_like
from braidflow._eager.optim.standard import inherits_step
from braidflow._eager.optim.updates import Options
from braidflow._tensor.comm import world
from braidflow._tensor.comm.exchange import converter
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Placement, broadcast_on
from braidflow._tensor.wrapper import local_piece

_OPTIONS = {
    *("lr", "weight_decay", "momentum", "nesterov"),
    *("ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"),
}
"""A release of PyTorch that has others takes its own step."""
_Matrix = tuple[GlobalTensor, Options]


def can_share_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is a Muon of global matrices, whose `step` runs nothing but its own update."""
    if not (isinstance(optimizer, torch.optim.Muon) and inherits_step(optimizer, torch.optim.Muon)):
        return False
    params = [param for group in optimizer.param_groups for param in group["params"]]
    is_plain = all(isinstance(p, GlobalTensor) and p.is_floating_point() for p in params)
    is_known = optimizer.defaults.keys() - {"differentiable"} == _OPTIONS
    return is_plain and is_known and not torch_internals.has_step_hooks(optimizer)


@torch.no_grad()
def share_step(optimizer: torch.optim.Optimizer) -> None:
    """Update in rounds, in each of which every rank takes one matrix of about the same size."""
    by_placement: dict[Placement, list[_Matrix]] = defaultdict(list)
    for group in optimizer.param_groups:
        for param in (param for param in group["params"] if param.grad is not None):
            by_placement[param._layout.placement].append((param, group))
            state = optimizer.state[param]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(param)
    for placement, matrices in by_placement.items():
        matrices.sort(key=lambda matrix: -matrix[0].numel() * min(matrix[0].shape))
        ranks = placement._members
        for start in range(0, len(matrices), len(ranks)):
            _update(optimizer.state, matrices[start : start + len(ranks)], ranks)
    torch_internals.mark_stepped(optimizer)


def _update(state: Any, matrices: Sequence[_Matrix], owners: Sequence[int]) -> None:
    params = [param for param, _ in matrices]
    grads = [local_piece(laid_out_like(p.grad, p)) for p in params if p.grad is not None]
    torch.autograd.graph.increment_version(params)
    if world.get_rank() not in owners:
        return
    moves, wholes = [], []
    with torch_internals.no_torch_functions():
        for (param, options), grad, owner in zip(matrices, grads, owners, strict=False):
            momentum, layout = options["momentum"], param._layout
            average = local_piece(state[param]["momentum_buffer"]).lerp_(grad, 1 - momentum)
            direction = grad.lerp(average, momentum) if options["nesterov"] else average
            # Muon's iteration starts by rounding to bfloat16, so only that has to travel.
            spec = TensorSpec.dense(param.shape, torch.bfloat16, param._spec.device)
            alone = broadcast_on(Placement(layout.placement.type, [owner]))
            wholes.append(converter(spec, layout, alone)(direction.bfloat16().contiguous()))
            moves.append(converter(spec, alone, layout))
        results = [
            None if whole is None else torch_internals.muon_direction(whole, options).contiguous()
            for whole, (_, options) in zip(wholes, matrices, strict=True)
        ]
        for (param, options), move, result in zip(matrices, moves, results, strict=True):
            shard, lr = local_piece(param), float(options["lr"])
            rate = torch_internals.muon_rate(lr, options["adjust_lr_fn"], param.shape)
            own = move(result)
            assert own is not None
            shard.mul_(1 - lr * options["weight_decay"]).add_(own, alpha=-rate)
