"""Follow a traced function's use of `param.grad`, which outlives each call."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._base.errors import GraphArgumentError
from braidflow._compiler.graph.guards.objects import ObjectGraph
from braidflow._compiler.graph.traced.roster import Roster, RosterChanged
from braidflow._compiler.graph.traced.writer import Writer
from braidflow._compiler.ir.job import Feed, Value
from braidflow._compiler.runtime.executable import variable_traits
from braidflow._compiler.trace.capture import Capture
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._tensor.wrapper import layout_of, spec_of


class Gradients:
    """Fills in the `GradientUse` of a script."""

    def __init__(self, writer: Writer, roster: Roster, params: Iterable[torch.Tensor]) -> None:
        self._writer, self._recorder, self._roster = writer, writer.recorder, roster
        self._use = writer.script.gradients
        with torch_internals.no_torch_functions():
            self._earlier = {id(param): param.grad for param in params}
        """By its parameter's id, each gradient from before the call, until the function uses it."""
        self._known = set(self._earlier)

    @contextlib.contextmanager
    def following(self, capture: Capture, objects: ObjectGraph) -> Iterator[None]:
        recorder, usual = self._recorder, torch.nn.Module.zero_grad
        with torch_internals.no_torch_functions():
            self._inputs = [lazy for lazy in recorder.fed.values() if lazy.requires_grad]

        def zero_grad(module: Any, set_to_none: bool = True) -> None:
            params = [*getattr(module, "_block_origin", module).parameters()]
            is_lazy = any(isinstance(each, LazyTensor) for each in params)
            if is_lazy or active_recorder() is not recorder:
                return usual(module, set_to_none)
            self.clear(params, set_to_none)

        self._objects = objects
        capture.before_backward, capture.before_grad = self._require_trainable, self._note_use
        type.__setattr__(torch.nn.Module, "zero_grad", zero_grad)
        try:
            yield
        finally:
            type.__setattr__(torch.nn.Module, "zero_grad", usual)
            capture.before_backward = capture.before_grad = None
            self._earlier.clear()

    def having_one(self, params: Sequence[torch.Tensor]) -> list[LazyTensor]:
        """Return the lazy tensors of those parameters that have a gradient by now."""
        self._require_trainable(params)
        for param in params:
            self._take_earlier(param)
        recorder, found = self._recorder, self._recorder.gradients()
        lazy = [recorder.lazy(param) for param in params if recorder.has_captured(param)]
        return [param for param in lazy if self._writer.feed_of(param) in found]

    def clear(self, params: Sequence[torch.Tensor], set_to_none: bool) -> None:
        self._require_trainable(params)
        recorder = self._recorder
        recorder.gradients()  # This collects any that an `autograd.Function` has left.
        for param in params:
            self._drop_earlier(param) if set_to_none else self._take_earlier(param)
            with torch_internals.no_torch_functions():
                if recorder.has_captured(param) and (lazy := recorder.lazy(param)).grad is not None:
                    lazy.grad = None if set_to_none else torch.zeros_like(lazy)

    def refuse_outside_history(self, losses: Collection[Value]) -> None:
        """In eager code, `backward` would go on past these tensors. Here it ends at them."""
        recorder = self._recorder
        with torch_internals.no_torch_functions():
            reached = [self._writer.feed_of(x) for x in self._inputs if x.grad is not None]
            history = {feed for feed, real in recorder.bound.items() if not real.is_leaf}
        for feed in (feed for feed in recorder.feeds if feed.value in reached):
            raise GraphArgumentError(
                f"{feed.name} requires a gradient, which an argument does not get: detach() it "
                "before the call, or let the function reach a parameter by its variable"
            )
        for op in recorder.ops if history else ():
            is_cut = op.call is not None and op.call.op is torch.ops.aten.detach.default
            if not (is_cut or history.isdisjoint(op.inputs)):
                history.update(v for v in op.outputs if v.spec.dtype.is_floating_point)
        if not history.isdisjoint(losses):
            raise GraphArgumentError(
                "the loss depends on a tensor with autograd history from before the call, which "
                "backward() cannot follow here: compute it in the function, or detach() it"
            )

    def _require_trainable(self, params: Iterable[torch.Tensor] = ()) -> None:
        """Start again if the graph lacks a parameter that is in use, or did not know it trains."""
        with torch_internals.no_torch_functions():
            used = [x for x in self._recorder.bound.values() if x.requires_grad and x.is_leaf]
        missing = {id(x): x for x in (*used, *params) if id(x) not in self._known}
        found: list[tuple[str, object]] = []
        for module in self._objects.modules() if missing else ():
            if any(id(param) in missing for param in module.parameters()):
                found.append((self._objects.label(module), module))
        found += [("parameter", param) for param in missing.values()]
        if self._roster.add(found) | self._roster.note_training():
            raise RosterChanged

    def _note_use(self, lazy: torch.Tensor, is_assigned: bool) -> None:
        """The function reads or assigns `lazy.grad`."""
        if (param := self._writer.real_tensor(lazy)) is not None:
            self._drop_earlier(param) if is_assigned else self._take_earlier(param)

    def _drop_earlier(self, param: torch.Tensor) -> torch.Tensor | None:
        if id(param) not in self._earlier:
            return None
        self._use.dropped.append(param)
        return self._earlier.pop(id(param))

    def _take_earlier(self, param: torch.Tensor) -> None:
        """Add the gradient that earlier calls have left. Until now, only `backward` added to it."""
        if id(param) not in self._earlier:
            return
        recorder, use, earlier = self._recorder, self._use, self._drop_earlier(param)
        with torch_internals.no_torch_functions(), torch.no_grad():
            use.read.append(param)
            use.traits += variable_traits([earlier])
            if earlier is None:
                return
            value = Value(spec_of(earlier), layout_of(earlier))
            fed = recorder.feed(Feed(f"EarlierGradient-{len(use.fed)}", "free", value))
            use.fed[value], lazy = param, recorder.lazy(param)
            lazy.grad = fed.clone() if lazy.grad is None else lazy.grad + fed
