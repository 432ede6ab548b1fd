"""Record a user's program, which reaches real tensors: inputs, variables and free tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from braidflow._base import torch_internals
from braidflow._base.errors import GraphArgumentError, JobError
from braidflow._base.source_lines import advise
from braidflow._compiler.ir.job import Feed, Job, Value
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace.lazy_tensor import LazyTensor, values_needed
from braidflow._compiler.trace.recorder import Recorder, map_tensors
from braidflow._oneflow.scopes import lazy_mode
from braidflow._tensor.global_tensor import GradientAligner, user_attributes
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.layout import broadcast_on, checked_layout
from braidflow._tensor.wrapper import layout_of, spec_of

_VALUE_READS = {torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
_AUTOGRAD = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_CAST = torch.ops.aten._to_copy.default
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class ProgramRecorder(Recorder):
    """A real tensor is fed at its first use: as a variable if `variable_names` has its id."""

    def __init__(
        self, name: str, source: Callable[[], tuple[str, ...]], variable_names: Mapping[int, str]
    ) -> None:
        super().__init__(name, source)
        self.bound: dict[Value, torch.Tensor] = {}
        """The real tensor behind each feed but the inputs."""
        self._variable_names = variable_names
        self._captured: dict[int, LazyTensor] = {}
        self._hidden_grads: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._fed: dict[Feed, LazyTensor] = {}
        self._thread = threading.get_ident()

    @property
    def is_paused(self) -> bool:
        # Lazy mode is each thread's own, so another thread's says nothing.
        return not lazy_mode.is_enabled() and threading.get_ident() == self._thread

    def require_recording(self) -> None:
        super().require_recording()
        if self.is_paused:
            raise JobError(f"job {self.name} takes no op while lazy mode is off")

    def leaves_alone(self, function: Any, args: Any) -> bool:
        """Tell whether a call is to get the real tensors that it was given."""
        return self.is_paused

    def has_captured(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._captured

    def feed(self, feed: Feed) -> LazyTensor:
        feed = replace(feed, scope=current_scope())
        self._fed[feed] = super().feed(feed)
        return self._fed[feed]

    def feed_input(self, name: str, tensor: torch.Tensor) -> LazyTensor:
        _require_dense(name, tensor)
        spec = spec_of(tensor)
        dense = TensorSpec.dense(spec.shape, spec.dtype, spec.device)
        lazy = self.feed(Feed(name, "input", Value(dense, layout_of(tensor))))
        with torch_internals.no_torch_functions():
            # Not a leaf, so that the program may change it in place, as it could its argument.
            return lazy.requires_grad_().clone() if tensor.requires_grad else lazy  # type: ignore[return-value]

    def finish(self, outputs: Sequence[torch.Tensor]) -> Job:
        """Return the job, in which fed tensors end with the `.data` that they were assigned."""
        gradients = self.gradients()
        if assigned := {feed: t for feed, t in self._fed.items() if t._data_assigned}:
            with torch.no_grad():
                outputs = [output.clone() for output in outputs]
                for feed, data in [(feed, tensor.clone()) for feed, tensor in assigned.items()]:
                    if data.shape != feed.value.spec.shape:
                        raise JobError(f"assigning .data cannot change the shape of {feed.name}")
                    self.tensor(feed.value).copy_(data)
        return self.job([self.lazy(output)._value for output in outputs], gradients=gradients)

    def is_computed_from(self, new: torch.Tensor, real: torch.Tensor) -> bool:
        """Tell whether `new` depends on a captured tensor, and is more than a view or a cast."""
        if not isinstance(new, LazyTensor) or self._captured.get(id(real), new) is new:
            return False
        same = {value for value, tensor in self.bound.items() if tensor is real}
        computed: set[Value] = set()
        for op in self.ops:
            if not computed.isdisjoint(op.inputs):
                computed.update(op.outputs)
            elif not same.isdisjoint(op.inputs):
                keeps = op.call is None or op.call.op.is_view or op.call.op is _CAST
                (same if keeps else computed).update(op.outputs)
        return new._value in computed

    def gradients(self) -> dict[Value, Value]:
        """Return the gradient that `backward` has left for each variable."""
        found = {}
        for feed in self.feeds:
            if feed.kind == "variable":
                real = self.bound[feed.value]
                with torch_internals.no_torch_functions():
                    # An `autograd.Function` given the real parameter leaves its gradient there.
                    grads = [t.grad for t in (self._captured[id(real)], real) if t.is_leaf]
                if terms := [grad for grad in grads if isinstance(grad, LazyTensor)]:
                    found[feed.value] = self.lazy(sum(terms[1:], terms[0]))._value
        return found

    def differentiate(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run one of autograd's entry points for the program."""
        return function(*args, **kwargs)

    def _variable_feed(self, name: str, tensor: torch.Tensor, value: Value) -> Feed:
        return Feed(name, "variable", value)

    def _apply(self, call: Call, operands: list[LazyTensor]) -> list[LazyTensor]:
        pinned = current_scope().placement
        if pinned is not None and any(operand._layout for operand in operands):
            checked_layout(pinned, broadcast_on(pinned).sbp)
            self.moves_operands = True
        return super()._apply(call, operands)

    def _lazy_mode(self) -> contextlib.AbstractContextManager[None]:
        return lazy_mode.guard(True)

    def _modes(self) -> list[Any]:
        return [
            self._lazy_mode(),
            *super()._modes(),
            _Functions(self),
            torch_internals.compiling(),
            self._restoring_grads(),
            _portable_kernels(),
        ]

    def _capture(self, tensor: torch.Tensor, kind: Any) -> LazyTensor:
        if (lazy := self._captured.get(id(tensor))) is not None:
            return lazy
        name = self._variable_names.get(id(tensor))
        _require_dense(name or "a free tensor", tensor)
        value = Value(spec_of(tensor), layout_of(tensor), uniform=kind == "constant")
        free = Feed(f"FreeEagerTensor-{len(self.feeds)}", kind, value)
        feed = free if name is None else self._variable_feed(name, tensor, value)
        lazy = self._captured[id(tensor)] = self.feed(feed)
        self.bound[feed.value] = tensor
        with torch_internals.no_torch_functions():
            if name is None and isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                advice = "it will not be trained; assign its module to the graph"
                advise(f"a parameter is outside {self.name}: {advice}")
            if name is not None:
                vars(lazy).update(user_attributes(tensor))
                lazy._is_param = isinstance(tensor, torch.nn.Parameter)
            if tensor.requires_grad and tensor.is_leaf:
                self._hidden_grads.append((tensor, tensor.grad))
                tensor.grad = None
                if name is not None:
                    _follow_hooks(name, tensor, lazy.requires_grad_())
        return lazy

    @contextlib.contextmanager
    def _restoring_grads(self) -> Iterator[None]:
        try:
            yield
        finally:
            with torch_internals.real_tensors():
                while self._hidden_grads:
                    tensor, grad = self._hidden_grads.pop()
                    tensor.grad = grad
            torch.clear_autocast_cache()


class _Functions(TorchFunctionMode):
    """Swaps real tensors for lazy ones above autograd, so that gradients never reach them."""

    def __init__(self, recorder: ProgramRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._recorder.leaves_alone(func, args):
            return func(*args, **(kwargs or {}))
        if func in _VALUE_READS:
            raise values_needed(f"{func.__name__}()")
        if func in _FROM_DATA and any(map(_is_list_of_tensors, args)):
            raise values_needed(f"{func.__name__}() of a list of tensors, unlike stack(),")
        args, kwargs = map_tensors(self._recorder.lazy, (tuple(args), kwargs or {}))
        if func == _SET_DATA:
            return setattr(args[0], "data", args[1])
        if func in _AUTOGRAD:
            return self._recorder.differentiate(func, args, kwargs)
        return func(*args, **kwargs)


def _is_list_of_tensors(data: Any) -> bool:
    return isinstance(data, (list, tuple)) and any(
        isinstance(item, torch.Tensor) or _is_list_of_tensors(item) for item in data
    )


def _require_dense(name: str, tensor: torch.Tensor) -> None:
    with torch_internals.no_torch_functions():
        if tensor.layout != torch.strided or tensor.is_nested:
            raise GraphArgumentError(f"{name} is sparse or nested: make it a dense tensor")


@contextlib.contextmanager
def _portable_kernels() -> Iterator[None]:
    # cuDNN's and oneDNN's own ops for batch norm and RNNs keep state that a job cannot describe.
    # Convolutions choose their library when they run, and are not affected.
    cudnn, onednn = torch.backends.cudnn, torch.backends.mkldnn
    before = cudnn.enabled, onednn.enabled
    torch_internals.enable_kernel_libraries(False, False)
    try:
        yield
    finally:
        torch_internals.enable_kernel_libraries(*before)


def _follow_hooks(name: str, real: torch.Tensor, lazy: torch.Tensor) -> None:
    if torch_internals.has_accumulation_hooks(real):
        raise JobError(f"{name} has a post-accumulate-grad hook, which a graph cannot run")
    for hook in torch_internals.gradient_hooks(real):
        if not isinstance(hook, GradientAligner):
            lazy.register_hook(hook)
