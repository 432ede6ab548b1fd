"""The recorder of a graph's step, which applies the settings that act while `build` runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from braidflow import _torch
from braidflow._source import advise
from braidflow.graph.draws import DrawRecorder
from braidflow.graph.scaling import LossScale
from braidflow.job.ir import Cut, Feed, Job, Value
from braidflow.job.scope import current_scope
from braidflow.sbp.layout import broadcast_on
from braidflow.sbp.placement import Placement
from braidflow.tensor.conversion.moving import layout_before_zero
from braidflow.tensor.conversion.relayout import boxed_spec
from braidflow.tensor.lazy import LazyTensor
from braidflow.tensor.recording.recorder import map_tensors


class StepRecorder(DrawRecorder):
    def __init__(
        self,
        name: str,
        source: Callable[[], tuple[str, ...]],
        variable_names: Mapping[int, str],
        stages: Sequence[Placement],
        scale: LossScale | None,
    ) -> None:
        super().__init__(name, source, variable_names)
        self.moves_operands, self._stages, self._scale = bool(stages), stages, scale
        self._autocast: list[str] = []
        self._after_backward: dict[int, Value] = {}

    @property
    def scale_feed(self) -> str | None:
        fed = (
            f for f in self.feeds if self._scale and self.bound.get(f.value) is self._scale.tensor
        )
        return next((feed.name for feed in fed), None)

    @contextlib.contextmanager
    def autocasting(self, dtype: torch.dtype | None) -> Iterator[None]:
        self._autocast = [] if dtype is None else ["cpu", *["cuda"] * torch.cuda.is_available()]
        with contextlib.ExitStack() as contexts:
            for device in self._autocast:
                # A cached cast would be kept from its first use to its last, and across stages.
                contexts.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield

    def differentiate(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._scale is not None and function is not torch.autograd.grad:
            with _torch.no_autocast():
                scale = self._capture(self._scale.tensor, "constant")
                args = map_tensors(lambda loss: loss * scale, args[0]), *args[1:]
        with contextlib.ExitStack() as contexts:
            for device in self._autocast:  # Backward ops take the dtypes of their forward ops.
                contexts.enter_context(torch.autocast(device, enabled=False))
            result = function(*args, **kwargs)
        self._after_backward = self._present_gradients()
        return result

    def finish(self, outputs: Sequence[torch.Tensor]) -> Job:
        if self._scale is not None or any(isinstance(op.action, Cut) for op in self.ops):
            self._note_changed_gradients()
        return super().finish(outputs)

    def _present_gradients(self) -> dict[int, Value]:
        with _torch.no_torch_functions():
            grads = {key: lazy.grad for key, lazy in self._captured.items() if lazy.is_leaf}
        return {key: grad._value for key, grad in grads.items() if isinstance(grad, LazyTensor)}

    def _note_changed_gradients(self) -> None:
        changed = set(self._present_gradients().values()) - set(self._after_backward.values())
        for op in (op for op in self.ops if not changed.isdisjoint(op.outputs)):
            seen = "one micro-batch's gradients" if self._scale is None else "scaled gradients"
            return advise(
                "".join(f"{line}: " for line in op.origin.source[:1])
                + f"`build` changes gradients after backward(), where it sees {seen} and not "
                "the step's. To clip, give the optimizer's parameter group 'clip_grad_max_norm' "
                "and 'clip_grad_norm_type'"
            )

    def _variable_feed(self, name: str, tensor: torch.Tensor, value: Value) -> Feed:
        if (whole := layout_before_zero(tensor)) is not None:
            return Feed(name, "variable", Value(value.spec, whole), stored=value.layout)
        if value.layout is None and self._stages:  # The compiler finds its real stage.
            layout = broadcast_on(self._stages[0])
            value = Value(boxed_spec(value.spec, layout), layout)
        return Feed(name, "variable", value)

    def _meeting_place(self, placements: list[Placement]) -> Placement:
        order = {placement: stage for stage, placement in enumerate(self._stages)}
        return current_scope().placement or max(placements, key=lambda p: order.get(p, -1))
