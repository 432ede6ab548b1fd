"""Reduce and clip gradients, and step an optimizer, on each rank's own shards."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from braidflow._base import torch_internals
from braidflow._compiler.passes.overlap import BUCKET_BYTES
from braidflow._eager.optim import muon
from braidflow._eager.optim.slots import follow_parameters, laid_out_like
from braidflow._eager.optim.standard import Stepper, stepper_for
from braidflow._tensor.clipping import scale_for
from braidflow._tensor.comm import groups, world
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.layout import B
from braidflow._tensor.wrapper import layout_of, local_piece

_LARGEST_JOINED_BYTES = {"cpu": 1 << 16, "cuda": 8 << 20}
"""A larger gradient is reduced where it lies, which costs less than copying it to a bucket."""


@torch.no_grad()
def reduce_partial_gradients(params: Sequence[torch.Tensor]) -> None:
    """Add up, in place, the ranks' terms of each gradient that is a partial sum."""
    rank, shards = world.get_rank(), defaultdict[tuple[Any, ...], list[torch.Tensor]](list)
    with torch_internals.no_torch_functions():  # Or a first use would add a hook, and so a plan.
        grads = [param.grad for param in params]
    for grad in grads:
        if isinstance(grad, GlobalTensor) and (axes := grad._layout.partial_axes):
            if (shard := grad._shard()) is not None and shard.numel():
                shards[axes, grad._layout.peers(rank, axes), str(shard.dtype)].append(shard)
            for each in (grad, *grad._views()):
                each._take_layout(each._layout.reduced())
    with torch_internals.no_torch_functions():
        for (_, peers, _), alike in sorted(shards.items()):
            group = groups.group(peers, alike[0].device.type)
            buckets = list(_buckets(alike))
            flat = [_flattened(bucket) for bucket in buckets]
            for wait in [group.all_reduce(each, "sum") for each in flat]:
                wait()
            for bucket, total in zip(buckets, flat, strict=True):
                parts = total.split([shard.numel() for shard in bucket])
                for shard, part in zip(bucket, parts, strict=True):
                    if shard.data_ptr() != part.data_ptr():
                        shard.copy_(part.view(shard.shape))


def _buckets(shards: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    small, size = list[torch.Tensor](), 0
    for shard in shards:
        if shard.nbytes > _LARGEST_JOINED_BYTES[shard.device.type]:
            yield [shard]
            continue
        small.append(shard)
        if (size := size + shard.nbytes) >= BUCKET_BYTES:
            yield small
            small, size = [], 0
    if small:
        yield small


def _flattened(bucket: Sequence[torch.Tensor]) -> torch.Tensor:
    parts = [shard.reshape(-1) for shard in bucket]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@torch.no_grad()
def clip_shards(params: Sequence[torch.Tensor], max_norm: float) -> torch.Tensor:
    """Clip the gradients of global parameters by their 2-norm, and return it as a local tensor."""
    grads = _gradients(params)
    held = [grad for grad in grads if _is_held(grad)]
    shards, device = list(map(local_piece, held)), local_piece(params[0]).device
    squares = torch.zeros((), dtype=torch.float64, device=device)
    with torch_internals.no_torch_functions():
        if shards:
            norms = torch.stack(torch_internals.foreach_norm(shards, 2.0)).double()
            squares = (norms.square() / norms.new_tensor(list(map(_copies, held)))).sum()
        norm = groups.all_reduced(squares, range(world.get_world_size())).sqrt().float()
        if shards and max_norm != math.inf:
            torch_internals.foreach_mul_(shards, scale_for(norm, max_norm))
    torch.autograd.graph.increment_version(grads)
    return norm


class ShardOptimizer(AcceleratedOptimizer):
    """Runs an update that braidflow knows on shards, and any other on global tensors."""

    def __init__(self, optimizer: torch.optim.Optimizer, scaler: object) -> None:
        super().__init__(optimizer, device_placement=False, scaler=scaler)
        self._has_stepped = False

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        is_plain = closure is None and self.scaler is None
        if is_plain and (stepper := stepper_for(self.optimizer)):
            self._step_on_shards(stepper)
        else:
            follow_parameters(self.optimizer, adopts_local=not self._has_stepped)
            if is_plain and muon.can_share_step(self.optimizer):
                muon.share_step(self.optimizer)
                torch_internals.mark_stepped(self)
            else:
                super().step(closure)
        self._has_stepped = True

    @torch.no_grad()
    def _step_on_shards(self, stepper: Stepper) -> None:
        for group in self.param_groups:
            if not (params := [param for param in group["params"] if param.grad is not None]):
                continue
            # Another stage's parameters have empty shards here, and their steps are counted too.
            slots, grads = stepper.slots(group, params), list(map(local_piece, _gradients(params)))
            with torch_internals.no_torch_functions():
                shards = list(map(local_piece, params))
                stepper.algorithm.kernel(shards, grads, slots, group, stepper.next_step)
            torch.autograd.graph.increment_version(params)
        stepper.advance()
        torch_internals.mark_stepped(self)


def _gradients(params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the gradients that exist, each in its parameter's layout."""
    grads = []
    for param in params:
        if (grad := param.grad) is not None:
            if layout_of(grad) is not layout_of(param):
                param.grad = grad = laid_out_like(grad, param)
            grads.append(grad)
    return grads


def _is_held(tensor: torch.Tensor) -> bool:
    return (layout := layout_of(tensor)) is None or layout.holds(world.get_rank())


def _copies(tensor: torch.Tensor) -> int:
    """Return how many ranks hold each element."""
    if (layout := layout_of(tensor)) is None:
        return world.get_world_size()
    return math.prod(size for size, sbp in zip(layout.mesh, layout.sbp, strict=True) if sbp == B)
