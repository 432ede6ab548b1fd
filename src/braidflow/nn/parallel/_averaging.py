"""Average local gradients over all ranks while backward is still running."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._tensor.comm import groups, world


class GradientAverager:
    """Buckets start in one fixed order, so ranks may use different parameters."""

    def __init__(self, parameters: Sequence[torch.Tensor], bucket_size: int) -> None:
        self._parameters = [p for p in parameters if p.is_floating_point() or p.is_complex()]
        self._bucket_size = bucket_size
        self._buckets: list[_Bucket] = []
        self._started = 0
        self._arrived: set[int] = set()
        self._arrived_twice = self._will_finish = False
        for parameter in self._parameters:
            # Frozen ones get the hook too, since they may be thawed later.
            trainable = parameter.requires_grad
            parameter.requires_grad_().register_post_accumulate_grad_hook(self._arrive)
            parameter.requires_grad_(trainable)

    def forget_failed_pass(self) -> None:
        """Drop what a backward pass that raised has left behind."""
        for bucket in self._buckets[: self._started]:
            bucket.wait()
        self._reset()

    def watch(self, result: Any) -> None:
        """Finish with the pass that reaches a forward's result, and not with one nested in it."""
        for leaf in torch_internals.tree_flatten(result)[0]:
            if isinstance(leaf, torch.Tensor) and not leaf.is_leaf:
                leaf.register_hook(self._finish_after_this_pass)

    def _finish_after_this_pass(self, grad: Any = None) -> None:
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
            if self._arrived_twice:  # A nested backward pass added to a gradient that had left.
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
    def __init__(self) -> None:
        self.parameters: list[torch.Tensor] = []

    def start(self) -> None:
        size, first = world.get_world_size(), self.parameters[0]
        terms = [
            p.new_zeros(p.numel()) if p.grad is None else p.grad.to_dense().flatten()
            for p in self.parameters
        ]
        # The tail tells whether any rank has each gradient: if none does, it stays None.
        present = first.new_tensor([size * (p.grad is not None) for p in self.parameters])
        self._flat = torch.cat([*terms, present]).div_(size)
        buffer = torch.view_as_real(self._flat) if first.is_complex() else self._flat
        self.wait = groups.group(range(size), first.device.type).all_reduce(buffer)

    def finish(self) -> None:
        self.wait()
        sizes = [p.numel() for p in self.parameters]
        *means, present = self._flat.split([*sizes, len(sizes)])
        for parameter, mean, used in zip(self.parameters, means, present.tolist(), strict=True):
            if not used:
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            if parameter.grad.is_sparse:
                parameter.grad = mean.view(parameter.shape).to_sparse(parameter.grad.sparse_dim())
            else:
                parameter.grad.copy_(mean.view(parameter.shape))
