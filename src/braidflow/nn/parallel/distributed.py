"""Keep a module's replicas alike on all ranks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    CollectiveError,
    TensorKindError,
)
from braidflow._tensor.comm import groups, world
from braidflow.nn.parallel._averaging import GradientAverager

_Module = TypeVar("_Module", bound=torch.nn.Module)


def DistributedDataParallel(
    module: _Module,
    *,
    broadcast_buffers: bool = True,
    broadcast_parameters: bool = True,
    bucket_size: int = 10,
) -> _Module:
    """Return the same module, with hooks that average its gradients over all ranks.

    Parameters are copied from rank 0 now, and buffers before each forward. Gradients are sent
    during backward, `bucket_size` tensors at a time.
    """
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(
            f"DistributedDataParallel takes a module, not {type(module).__name__}"
        )
    if not isinstance(bucket_size, int) or bucket_size < 1:
        raise ArgumentError(f"bucket_size is a count of tensors, at least 1, not {bucket_size!r}")
    _require_replicas(module)
    if world.get_world_size() == 1:
        return module
    parameters = list(module.parameters())
    if broadcast_parameters:
        for parameter in parameters:
            _copy_from_first_rank([parameter])
    hooks = _ForwardHooks(GradientAverager(parameters, bucket_size), broadcast_buffers)
    module.register_forward_pre_hook(hooks.before)
    module.register_forward_hook(hooks.after)
    return module


class _ForwardHooks:
    def __init__(self, averager: GradientAverager | None, copies_buffers: bool) -> None:
        self._averager, self._copies_buffers = averager, copies_buffers

    def before(self, module: torch.nn.Module, args: Any) -> None:
        # Recomputation calls forward in the midst of backward.
        if self._averager is not None and torch_internals.backward_node_number() is None:
            self._averager.forget_failed_pass()
            if self._copies_buffers:
                _copy_from_first_rank(list(module.buffers()))

    def after(self, module: torch.nn.Module, args: Any, result: Any) -> None:
        if self._averager is not None:
            self._averager.watch(result)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies of parameters lose their hooks, so a copy of the module is an ordinary one.
        return _ForwardHooks, (None, False)


def _require_replicas(module: torch.nn.Module) -> None:
    named = [*module.named_parameters(), *module.named_buffers()]
    for name, tensor in named:
        if torch_internals.is_wrapper(tensor):
            raise TensorKindError(
                f"DistributedDataParallel takes local tensors, but {name} is global"
            )
    told = groups.gather_values(
        [f"{n} {t.dtype}{list(t.shape)}{'' if t.requires_grad else ' frozen'}" for n, t in named]
    )
    for entries in zip_longest(*told.values()):
        if len(set(entries)) > 1:
            by_rank = dict(enumerate(entries))
            raise CollectiveError(f"DistributedDataParallel: modules differ: {by_rank}")


def _copy_from_first_rank(tensors: Sequence[torch.Tensor]) -> None:
    everyone = range(world.get_world_size())
    with torch_internals.no_torch_functions():
        kinds: dict[tuple[torch.dtype, str], list[torch.Tensor]] = {}
        for tensor in tensors:
            if tensor.numel():
                # Through `data`, since an earlier forward may have saved a buffer for backward.
                kinds.setdefault((tensor.dtype, tensor.device.type), []).append(tensor.data)
        for (_, device_type), alike in kinds.items():
            flat = torch.cat([tensor.flatten() for tensor in alike])
            group = groups.group(everyone, device_type)
            if world.get_rank() == 0:
                group.exchange(dict.fromkeys(everyone[1:], flat), {})()
                continue
            group.exchange({}, {0: flat})()
            for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))
