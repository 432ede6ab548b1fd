"""Run a stretch as one kernel, compiled at its first call for the strides that it then meets."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from braidflow._compiler.ir.aliasing import RESHAPES
from braidflow._compiler.ir.plan import Plan, Register
from braidflow._compiler.passes import plan_calls
from braidflow._compiler.runtime.codegen import Source
from braidflow._compiler.runtime.fusion import inductor
from braidflow._compiler.runtime.fusion.progress import Progress
from braidflow._compiler.runtime.fusion.updates import FusedUpdate
from braidflow._compiler.runtime.memory import overlap
from braidflow._compiler.runtime.tuning import tune
from braidflow._tensor.layout.calls import filled, flattened
from braidflow._tensor.layout.rules.layers import MEAN

_stride, _address = Tensor.stride, Tensor.data_ptr


class Stretch:
    __name__ = "fused"

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan, self._progress, self._number = plan, progress, progress.add()
        updates = [each for each in plan.instructions if each.function is plan_calls.update]
        self._updates = {update: FusedUpdate(update) for update in updates}
        self._groups_at = plan.feeds.index(updates[0].inputs[0]) if updates else None
        self._operands = [feed for feed in plan.feeds if feed.spec is not None]
        self._kernels: dict[tuple[Any, ...], inductor.Kernel | None] = {}
        self._written = self._written_operands()
        self._apart: tuple[Any, ...] = ()

    def __call__(self, *feeds: Any) -> list[Tensor]:
        tensors = list(feeds)
        groups = None if self._groups_at is None else tensors.pop(self._groups_at)
        forms = [update.add_operands(groups, tensors) for update in self._updates.values()]
        key = (*map(_stride, tensors), *forms)
        if self._written and (memory := (key, *map(_address, tensors))) != self._apart:
            # Inductor takes its operands to be separate, and may write one before it reads another.
            if overlap(tensors, self._written) is not None:
                return self._unfused(list(feeds))
            self._apart = memory
        try:
            kernel = self._kernels[key]
        except KeyError:
            kernel = self._kernels[key] = self._compiled(tensors, forms)
        if kernel is None:
            return self._unfused(list(feeds))
        for update in self._updates.values():
            update.set_numbers()
        return kernel(tensors)

    @functools.cached_property
    def _unfused(self) -> Callable[[list[Any]], list[Tensor]]:
        return Source(tune(self._plan)).function("<braidflow stretch>")

    def _compiled(self, tensors: list[Tensor], forms: list[Any]) -> inductor.Kernel | None:
        announce = functools.partial(self._progress.compiling, self._number)
        return inductor.kernel(self._evaluate, tensors, f"{self._text()}\n{forms}", announce)

    def _written_operands(self) -> set[int]:
        copies = [each for each in self._plan.instructions if each.function is Tensor.copy_]
        written = {copy.inputs[0] for copy in copies}
        written.update(r for update in self._updates.values() for r in update.variables)
        return {position for position, r in enumerate(self._operands) if r in written}

    def _evaluate(self, *tensors: Tensor) -> list[Tensor]:
        """The stretch as ordinary PyTorch code, for tracing."""
        remaining = iter(tensors)
        values: dict[Any, Any] = {register: next(remaining) for register in self._operands}
        for each in self._plan.instructions:
            operands = [values.get(register) for register in each.inputs]
            if each in self._updates:
                self._updates[each].evaluate(operands[1:], remaining)
                continue
            function = _TRACED_AS.get(each.function, each.function)
            result = function(*filled(each.args, operands), **filled(each.kwargs, operands))
            values.update(zip(each.outputs, flattened(result), strict=False))
        # Inductor's wrappers would have to make a result that is a view, and these are left out.
        return [values[register].clone() for register in self._plan.outputs]

    def _text(self) -> str:
        """Equal for equal stretches, wherever they stand."""
        numbers: dict[Register | None, int] = {}

        def numbered(registers: Any) -> list[int]:
            return [numbers.setdefault(register, len(numbers)) for register in registers]

        lines: list[object] = [numbered(self._operands)]
        for each in self._plan.instructions:
            name = getattr(each.function, "__name__", "")
            lines += [(name, each.args, each.kwargs, numbered(each.inputs), numbered(each.outputs))]
        return "\n".join(map(str, [*lines, numbered(self._plan.outputs)]))


def _class_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, count: Any
) -> Tensor:
    """PyTorch's decomposition scatters, which Inductor does not fuse."""
    if x.ndim != 2 or weight is not None:
        return _nll_loss_backward(grad, x, target, weight, reduction, ignored, count)
    labels, classes = target.unsqueeze(1), torch.arange(x.shape[1], device=x.device)
    share = grad / count if reduction == MEAN else grad
    return torch.where((labels == classes) & (labels != ignored), -share.reshape(-1, 1), 0)


def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    """With float32 weights, ATen's statistics are float32. The decomposition's follow `x`."""
    mixed = any(each is not None and each.dtype != x.dtype for each in (weight, bias))
    result, *statistics = torch.native_layer_norm(
        x.float() if mixed else x, shape, weight, bias, eps
    )
    return result.to(x.dtype), *statistics


_nll_loss_backward = torch.ops.aten.nll_loss_backward.default
_TRACED_AS: dict[Any, Any] = dict.fromkeys(RESHAPES, torch.reshape)
_TRACED_AS[_nll_loss_backward] = _class_loss_backward
_TRACED_AS[torch.ops.aten.native_layer_norm.default] = _layer_norm
