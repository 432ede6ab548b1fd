"""The recorder of a graph's step, which applies the settings that act while `build` runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.graph.scaling import LossScale
from braidflow._compiler.ir.analysis import from_whole_gradients
from braidflow._compiler.ir.job import Feed, Gradient, Job, Op, Origin, Value
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace.draws import DrawRecorder
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._compiler.trace.recorder import map_tensors
from braidflow._tensor.conversion.moving import layout_before_zero
from braidflow._tensor.conversion.relayout import boxed_spec
from braidflow._tensor.layout.layout import Placement, broadcast_on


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
        self._unread: dict[Value, Op] = {}
        self.losses: list[Value] = []
        """What the program has called `backward` on."""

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
        with contextlib.ExitStack() as contexts:
            for device in self._autocast:  # Backward ops take the dtypes of their forward ops.
                contexts.enter_context(torch.autocast(device, enabled=False))
            if function is torch.autograd.grad:
                return function(*args, **kwargs)
            map_tensors(lambda loss: self.losses.append(loss._value), args[0])
            earlier = self._take_whole_gradients()
            result = function(map_tensors(self._scaled, args[0]), *args[1:], **kwargs)
            self._show_whole_gradients(earlier)
        return result

    def finish(self, outputs: Sequence[torch.Tensor]) -> Job:
        # The compiler takes a gradient that is made from whole ones to be whole itself.
        terms = [op.inputs[0] for op in self._unread.values()]
        later = from_whole_gradients(self.job()).intersection(terms) if terms else ()
        kept = {whole for whole, op in self._unread.items() if op.inputs[0] in later}
        kept.update(self.lazy(output)._value for output in outputs)
        for variable, whole in self._take_whole_gradients(kept).items():
            self._fed[variable].grad = whole
        return super().finish(outputs)

    def _scaled(self, x: torch.Tensor) -> torch.Tensor:
        if self._scale is None:
            return x
        with torch_internals.no_autocast():
            return x * self._capture(self._scale.tensor, "constant")

    def _show_whole_gradients(self, earlier: Mapping[Feed, LazyTensor]) -> None:
        """Let the program find the whole step's gradients, unscaled, in `param.grad`."""
        for variable, grad in self._present_gradients().items():
            if self._scale is not None and grad.requires_grad:
                raise JobError(
                    "a loss scale rules out backward(create_graph=True): use autograd.grad"
                )
            whole = Value(grad._value.spec, variable.value.layout)
            origin = Origin(current_scope(), self._source(), phase="update")
            self.ops.append(Op(Gradient(variable.name), (grad._value,), (whole,), origin))
            self._unread[whole] = self.ops[-1]
            grad._become(whole)
            if variable in earlier:
                earlier[variable].add_(grad)
        for variable, grad in earlier.items():
            self._fed[variable].grad = grad

    def _take_whole_gradients(self, kept: Collection[Value] = ()) -> dict[Feed, LazyTensor]:
        """Remove the gradients that the program has used. Others go back to being backward's."""
        read = {*kept, *(value for op in self.ops for value in op.inputs)}
        unread = {value: op for value, op in self._unread.items() if value not in read}
        self.ops[:] = [op for op in self.ops if unread.keys().isdisjoint(op.outputs)]
        self._unread, whole, taken = {}, from_whole_gradients(self.job()), {}
        for variable, grad in self._present_gradients().items():
            if grad._value in unread:
                grad._become(unread[grad._value].inputs[0])
            elif grad._value in whole:
                taken[variable], self._fed[variable].grad = grad, None
            elif self._scale is not None:  # The program has assigned it.
                self._fed[variable].grad = self._scaled(grad)
        return taken

    def _present_gradients(self) -> dict[Feed, LazyTensor]:
        found = {}
        with torch_internals.no_torch_functions():
            for feed, lazy in list(self._fed.items()):
                if feed.kind != "variable" or not lazy.is_leaf:
                    continue
                real = self.bound[feed.value]
                # An `autograd.Function` given the real parameter leaves its gradient there.
                if real.is_leaf and isinstance(stray := real.grad, LazyTensor):
                    lazy.grad, real.grad = stray if lazy.grad is None else lazy.grad + stray, None
                if isinstance(lazy.grad, LazyTensor):
                    found[feed] = lazy.grad
        return found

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
