"""`DistributedDataParallel`: data parallelism on local tensors, for eager code."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeVar

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    CollectiveError,
    TensorKindError,
)
from braidflow._tensor.comm import groups, world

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
    hooks = _ForwardHooks(_GradientAverager(parameters, bucket_size), broadcast_buffers)
    module.register_forward_pre_hook(hooks.before)
    module.register_forward_hook(hooks.after)
    return module


class _ForwardHooks:
    def __init__(self, averager: _GradientAverager | None, copies_buffers: bool) -> None:
        self._averager, self._copies_buffers = averager, copies_buffers

    def before(self, module: torch.nn.Module, args: object) -> None:
        # Recomputation calls forward during backward.
        if self._averager is not None and torch_internals.backward_node_number() is None:
            self._averager.forget_failed_pass()
            if self._copies_buffers:
                _copy_from_first_rank(list(module.buffers()))

    def after(self, module: torch.nn.Module, args: object, result: object) -> None:
        if self._averager is not None:
            self._averager.watch(result)

    def __reduce__(self) -> tuple[object, ...]:
        # Copies of parameters lose their hooks, so a copy of the module is an ordinary one.
        return _ForwardHooks, (None, False)


def _require_replicas(module: torch.nn.Module) -> None:
    named = [*module.named_parameters(), *module.named_buffers()]
    for name, tensor in named:
        if torch_internals.is_wrapper(tensor):
            raise TensorKindError(
                f"DistributedDataParallel takes local tensors, but {name} is global"
            )
    gathered = groups.gather_values(
        [f"{n} {t.dtype}{list(t.shape)}{'' if t.requires_grad else ' frozen'}" for n, t in named]
    )
    for entries in zip_longest(*gathered.values()):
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


class _GradientAverager:
    """Averages gradients over all ranks while backward is still running.

    Buckets start in one fixed order, so ranks may use different parameters.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], bucket_size: int) -> None:
        self._parameters = [p for p in parameters if p.is_floating_point() or p.is_complex()]
        self._bucket_size = bucket_size
        self._buckets: list[_Bucket] = []
        self._started = 0
        self._arrived: set[int] = set()
        self._arrived_twice = self._will_finish = False
        for parameter in self._parameters:
            # Frozen ones get the hook too, since they may be unfrozen later.
            trainable = parameter.requires_grad
            parameter.requires_grad_().register_post_accumulate_grad_hook(self._arrive)
            parameter.requires_grad_(trainable)

    def forget_failed_pass(self) -> None:
        """Drop what a backward pass that raised has left behind."""
        for bucket in self._buckets[: self._started]:
            bucket.wait()
        self._reset()

    def watch(self, result: object) -> None:
        """Finish at the end of the backward pass that reaches `result`, not of one nested in it."""
        for leaf in torch_internals.tree_flatten(result)[0]:
            if isinstance(leaf, torch.Tensor) and not leaf.is_leaf:
                leaf.register_hook(self._finish_after_this_pass)

    def _finish_after_this_pass(self, grad: torch.Tensor | None = None) -> None:
        if not self._will_finish:
            self._will_finish = True
            torch_internals.after_backward(self._finish)

    def _reset(self) -> None:
        self._buckets, self._started, self._arrived = [], 0, set()
        self._arrived_twice = self._will_finish = False

    def _arrive(self, parameter: torch.Tensor) -> None:
        with torch_internals.no_torch_functions(), torch.no_grad():
            if not self._arrived:
                self._buckets = self._new_buckets()
                self._finish_after_this_pass()
            self._arrived_twice |= id(parameter) in self._arrived
            self._arrived.add(id(parameter))
            for bucket in self._buckets[self._started :]:
                if not self._arrived.issuperset(map(id, bucket.parameters)):
                    break
                bucket.start()
                self._started += 1

    def _finish(self) -> None:
        with torch_internals.no_torch_functions(), torch.no_grad():
            for bucket in self._buckets[self._started :]:
                bucket.start()
            if self._arrived_twice:  # A nested backward pass added to a gradient already sent.
                for bucket in self._buckets:
                    bucket.wait()
                    bucket.start()
            for bucket in self._buckets:
                bucket.finish()
        self._reset()

    def _new_buckets(self) -> list[_Bucket]:
        buckets: list[_Bucket] = []
        filling: dict[tuple[torch.dtype, torch.device], _Bucket] = {}
        # Gradients tend to arrive from the last layer to the first.
        for parameter in reversed(self._parameters):
            if parameter.requires_grad:
                kind = parameter.dtype, parameter.device
                if kind not in filling or len(filling[kind].parameters) == self._bucket_size:
                    filling[kind] = _Bucket()
                    buckets.append(filling[kind])
                filling[kind].parameters.append(parameter)
        return buckets


class _Bucket:
    """Gradients that share one all-reduce."""

    def __init__(self) -> None:
        self.parameters: list[torch.Tensor] = []

    def start(self) -> None:
        size, first = world.get_world_size(), self.parameters[0]
        terms = [
            p.new_zeros(p.numel()) if p.grad is None else p.grad.to_dense().flatten()
            for p in self.parameters
        ]
        # The tail tells whether any rank has each gradient: if none does, it stays None.
        marks = [size * (p.grad is not None) for p in self.parameters]
        self._has_all = all(marks)
        present = torch.tensor(marks, dtype=first.dtype, device="cpu")
        present = present.to(first.device, non_blocking=True)
        self._flat = torch.cat([*terms, present]).div_(size)
        buffer = torch.view_as_real(self._flat) if first.is_complex() else self._flat
        self.wait = groups.group(range(size), first.device.type).all_reduce(buffer)

    def finish(self) -> None:
        self.wait()
        sizes = [p.numel() for p in self.parameters]
        *means, present = self._flat.split([*sizes, len(sizes)])
        # On a GPU, reading the tail is a host sync.
        are_used = [True] * len(sizes) if self._has_all else present.tolist()
        for parameter, mean, used in zip(self.parameters, means, are_used, strict=True):
            if not used:
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            if parameter.grad.is_sparse:
                parameter.grad = mean.view(parameter.shape).to_sparse(parameter.grad.sparse_dim())
            else:
                parameter.grad.copy_(mean.view(parameter.shape))
