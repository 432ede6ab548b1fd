"""Stand in for a `torch.amp.GradScaler`. Its scale is a feed, and events do its bookkeeping."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from braidflow._base import torch_internals
from braidflow._base.context import replaced
from braidflow._compiler.graph.traced.optimizers import OptimizerStandIn
from braidflow._compiler.graph.traced.overriding import Method
from braidflow._compiler.graph.traced.writer import Writer
from braidflow._compiler.passes.gradients import all_finite
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.recorder import map_tensors


class ScalerStandIn:
    def __init__(
        self, scaler: GradScaler, writer: Writer, find: Callable[[Optimizer], OptimizerStandIn]
    ) -> None:
        self._scaler, self._writer, self._find = scaler, writer, find
        self._flags: dict[Optimizer, torch.Tensor] = {}
        """For each optimizer since the latest `update`, whether its gradients are all finite."""

    def in_place(self) -> contextlib.AbstractContextManager[None]:
        return replaced(
            self._scaler,
            scale=Method(self._scale),
            unscale_=Method(self._unscale),
            step=Method(self._step),
            update=Method(self._update),
        )

    def _factor(self, device: torch.device | None = None) -> LazyTensor:
        with torch_internals.real_tensors():
            scale = torch_internals.loss_scale(self._scaler, device)
        return self._writer.recorder.capture(scale, "constant")

    def _scale(self, outputs: Any) -> Any:
        outputs = outputs if isinstance(outputs, (torch.Tensor, list, tuple)) else [*outputs]
        return map_tensors(lambda x: x * self._factor(x.device).to(x.device), outputs)

    def _unscale(self, optimizer: Optimizer) -> None:
        scaler, defer = self._scaler, self._writer.defer
        if optimizer in self._flags:
            raise RuntimeError("unscale_() has already been called on this optimizer")
        grads: list[Any] = [param.grad for param in self._find(optimizer).with_gradients()]
        if not grads or any(grad.dtype == torch.float16 for grad in grads):
            raise ValueError("a GradScaler needs gradients, and none of them in float16")
        defer(scaler, torch_internals.require_unused_scaler, scaler, optimizer)
        with torch.no_grad(), torch_internals.no_autocast():
            inverse = self._factor().double().reciprocal().float()
            for grad in grads:
                grad.mul_(inverse)
            flag = self._flags[optimizer] = all_finite(grads)
        defer(scaler, torch_internals.note_unscaled, scaler, optimizer, flag)

    def _step(self, optimizer: Optimizer, closure: Any = None) -> None:
        if optimizer not in self._flags:
            self._unscale(optimizer)
        self._find(optimizer).take_step(closure, flag=self._flags[optimizer])
        self._writer.defer(self._scaler, torch_internals.note_scaled_step, self._scaler, optimizer)

    def _update(self, new_scale: Any = None) -> None:
        self._flags, scaler = {}, self._scaler
        self._writer.defer(
            scaler, lambda new: scaler.update(new), new_scale, changed=[self._factor()]
        )
