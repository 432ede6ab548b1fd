"""Capture a user's Python code as a job: its inputs, mixed precision, `backward` and outputs.

The recorder sees ATen ops, below autograd. This file handles what must be seen above autograd.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.ir.analysis import from_whole_gradients
from braidflow._compiler.ir.job import Feed, Gradient, Job, Op, Origin, Value
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace import ctc_loss
from braidflow._compiler.trace.lazy_floats import LazyFloat
from braidflow._compiler.trace.lazy_tensor import LazyTensor, values_needed
from braidflow._compiler.trace.recorder import Recorder, map_tensors, require_dense
from braidflow._compiler.trace.seen_sizes import seen
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.random_ops import is_layout_independent
from braidflow._tensor.wrapper import layout_of, spec_of

_VALUE_READS = {torch.Tensor.numpy, torch.Tensor.__array__}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
_AUTOGRAD = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_DROPOUT_POSITIONS: dict[object, int] = {
    torch.nn.functional.scaled_dot_product_attention: 4,
    torch.nn.functional.multi_head_attention_forward: 10,
}
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_GET_GRAD, _SET_GRAD = torch.Tensor.grad.__get__, torch.Tensor.grad.__set__  # type: ignore[union-attr]
_METADATA_READS = {
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_leaf", "requires_grad")
    ),
}


class Capture:
    """One run of a user's code under a recorder. Open it with `with`, and end with `finish`.

    Ops are recorded only while the thread's lazy mode is on, which the caller switches.
    """

    def __init__(
        self,
        recorder: Recorder,
        loss_scale: Callable[[torch.device], torch.Tensor] | None = None,
        declares_variables: bool = False,
    ) -> None:
        """`loss_scale` gives the factor of the loss, as a real tensor on the loss's device."""
        self.recorder = recorder
        self.losses: list[Value] = []
        """What the program has called `backward` on."""
        self.backward_refusal: str | None = None
        """If set, `backward` raises an error with this message."""
        self.declares_variables = declares_variables
        """Whether the program names its variables as it goes. Then reading the shape of a real
        tensor must not capture it, since it may yet become one."""
        self.is_symbolic = False
        self.before_backward: Callable[[], None] | None = None
        self.before_grad: Callable[[torch.Tensor, bool], None] | None = None
        """Is given a tensor whose `grad` the program is about to use, and whether to assign it."""
        self._loss_scale = loss_scale
        self._factor: torch.Tensor | None = None
        self._autocast_devices: list[str] = []
        self._unread: dict[Value, Op] = {}
        """The `Gradient` ops of the latest `backward`, which the program may never read."""
        self._contexts = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(self.recorder)
            contexts.enter_context(_Functions(self))
            contexts.enter_context(torch_internals.compiling())
            contexts.enter_context(torch_internals.portable_kernels())
            contexts.callback(torch.clear_autocast_cache)
            self._contexts = contexts.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._contexts.close()

    def feed_input(
        self, name: str, tensor: torch.Tensor, shape: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Declare an input like `tensor`. A `shape` with symbolic sizes replaces its own."""
        self.is_symbolic |= shape is not None
        require_dense(name, tensor)
        spec = spec_of(tensor)
        dense = TensorSpec.dense(shape or spec.shape, spec.dtype, spec.device)
        lazy = self.recorder.feed(Feed(name, "input", Value(dense, layout_of(tensor))))
        with torch_internals.no_torch_functions():
            # Not a leaf, so that the program may change it in place, as it could its argument.
            return lazy.requires_grad_().clone() if tensor.requires_grad else lazy

    @contextlib.contextmanager
    def autocast(self, dtype: torch.dtype | None) -> Iterator[None]:
        """Record forward ops in mixed precision, unless `dtype` is None."""
        if dtype is not None:
            self._autocast_devices = ["cpu", *["cuda"] * torch.cuda.is_available()]
        with contextlib.ExitStack() as contexts:
            for device in self._autocast_devices:
                # A cached cast would be kept from its first use to its last, and across stages.
                contexts.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield

    def autocast_until_closed(self, dtype: torch.dtype) -> None:
        self._contexts.enter_context(self.autocast(dtype))

    @property
    def loss_scale_feed(self) -> str | None:
        """The name of the feed by which `backward` has multiplied the loss."""
        bound, scale = self.recorder.bound, self._factor
        feeds = (f for f in self.recorder.feeds if f.value in bound and bound[f.value] is scale)
        return next((feed.name for feed in feeds), None)

    def finish(self, outputs: Sequence[torch.Tensor]) -> Job:
        """Return the job, with its outputs and each variable's gradient."""
        recorder = self.recorder
        # A gradient that was computed from whole ones keeps its op, or it would pass for whole.
        terms = [op.inputs[0] for op in self._unread.values()]
        later = from_whole_gradients(recorder.job()).intersection(terms) if terms else ()
        kept = {whole for whole, op in self._unread.items() if op.inputs[0] in later}
        for variable, whole in self._take_whole_gradients(
            kept | set(map(recorder.value, outputs))
        ).items():
            recorder.fed[variable].grad = whole
        gradients = {fed: recorder.value(grad) for fed, grad in recorder.gradients().items()}
        outputs = self._write_assigned_data(outputs)
        return replace(recorder.job(list(map(recorder.value, outputs))), gradients=gradients)

    def differentiate(self, function: Callable[..., object], args: Any, kwargs: Any) -> object:
        """Run `backward` or `autograd.grad` for the program. Autograd's ops are recorded too."""
        with contextlib.ExitStack() as contexts:
            for device in self._autocast_devices:  # Backward ops take their forward ops' dtypes.
                contexts.enter_context(torch.autocast(device, enabled=False))
            if function is torch.autograd.grad:
                return function(*args, **kwargs)
            if self.backward_refusal is not None:
                raise JobError(self.backward_refusal)
            if self.before_backward is not None:
                self.before_backward()
            map_tensors(lambda loss: self.losses.append(self.recorder.value(loss)), args[0])
            earlier = self._take_whole_gradients()
            result = function(map_tensors(self._scaled, args[0]), *args[1:], **kwargs)
            self._show_whole_gradients(earlier)
        return result

    # Autograd leaves a term of the gradient in `param.grad`: that of one micro-batch, times the
    # loss scale. Code after `backward` must see the whole step's gradient, so a `Gradient` op
    # takes the term's place. If the program never reads it, the op is removed again.

    def _show_whole_gradients(self, earlier: Mapping[Value, LazyTensor]) -> None:
        """Put whole gradients in `param.grad`, added to those of an `earlier` backward."""
        recorder = self.recorder
        names = {feed.value: feed.name for feed in recorder.feeds}
        for variable, grad in recorder.gradients().items():
            if self._loss_scale is not None and grad.requires_grad:
                raise JobError(
                    "a loss scale rules out backward(create_graph=True): use autograd.grad"
                )
            whole = Value(grad._value.spec, variable.layout)
            origin = Origin(current_scope(), recorder.source(), phase="update")
            self._unread[whole] = Op(Gradient(names[variable]), (grad._value,), (whole,), origin)
            recorder.ops.append(self._unread[whole])
            grad._become(whole)
            if variable in earlier:
                earlier[variable].add_(grad)
        for variable, grad in earlier.items():
            recorder.fed[variable].grad = grad

    def _take_whole_gradients(self, kept: Collection[Value] = ()) -> dict[Value, LazyTensor]:
        """Remove and return the whole gradients that were read. Others become terms again."""
        recorder = self.recorder
        read = {*kept, *(value for op in recorder.ops for value in op.inputs)}
        unread = {value: op for value, op in self._unread.items() if value not in read}
        recorder.ops[:] = [op for op in recorder.ops if unread.keys().isdisjoint(op.outputs)]
        self._unread, whole, taken = {}, from_whole_gradients(recorder.job()), {}
        for variable, grad in recorder.gradients().items():
            if grad._value in unread:
                grad._become(unread[grad._value].inputs[0])
            elif grad._value in whole:
                taken[variable], recorder.fed[variable].grad = grad, None
            elif self._loss_scale is not None:  # The program has assigned it.
                recorder.fed[variable].grad = self._scaled(grad)
        return taken

    def _scaled(self, x: torch.Tensor) -> torch.Tensor:
        if self._loss_scale is None:
            return x
        if self._factor is None:
            self._factor = self._loss_scale(x.device)
        with torch_internals.no_autocast():
            return x * self.recorder.capture(self._factor, "constant").to(x.device)

    def _write_assigned_data(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Turn each `fed.data = x` into a last write. Return copies of `outputs` from before it."""
        fed = self.recorder.fed
        assigned = {f: fed[f.value] for f in self.recorder.feeds if fed[f.value]._data_assigned}
        if not assigned:
            return outputs
        with torch.no_grad():
            outputs = [output.clone() for output in outputs]
            for feed, data in [(feed, lazy.clone()) for feed, lazy in assigned.items()]:
                if data.shape != feed.value.spec.shape:
                    raise JobError(f"assigning .data cannot change the shape of {feed.name}")
                self.recorder.tensor(feed.value).copy_(data)
        return outputs


class _Functions(TorchFunctionMode):
    """Swaps real tensors for lazy ones above autograd, so that gradients never reach them."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def _lazy(self, tensor: torch.Tensor) -> torch.Tensor:
        is_wrapped = torch_internals.is_transformed(tensor)
        return tensor if is_wrapped else self._capture.recorder.lazy(tensor)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        capture, recorder = self._capture, self._capture.recorder
        if recorder.is_paused or (
            capture.declares_variables
            and func in _METADATA_READS
            and not recorder.has_captured(args[0])
        ):
            return func(*args, **(kwargs or {}))
        if func is torch.Tensor.tolist:
            return recorder.read(args[0], "tolist()")
        if func in _VALUE_READS:
            raise values_needed(f"{func.__name__}()")
        args, kwargs = map_tensors(self._lazy, (tuple(args), kwargs or {}))
        if func is torch.Tensor.item and recorder.float_reader and args[0].numel() == 1:
            return recorder.read(args[0].reshape(()), "item()")
        if func in _FROM_DATA and any(map(_is_list_of_tensors, args)):
            return _from_list(*args, **kwargs)
        if func in ctc_loss.FUNCTIONS:
            args, kwargs = ctc_loss.with_lengths_beside_scores(args, kwargs)
        if capture.before_grad is not None and func in (_GET_GRAD, _SET_GRAD):
            capture.before_grad(args[0], func == _SET_GRAD)
        if func == _SET_DATA:
            args[0].data = args[1]
            return None
        if func in _AUTOGRAD:
            return capture.differentiate(func, args, kwargs)
        with _attention_kernels(func, args, kwargs):
            if capture.is_symbolic:
                return seen(_with_symbolic_sizes(func, args, kwargs, recorder.ops))
            return func(*args, **kwargs)


def _attention_kernels(
    function: Callable[..., object], args: Any, kwargs: Any
) -> contextlib.AbstractContextManager[None]:
    """A GPU's fused attention draws its dropout inside, where no draw can follow the position."""
    if (position := _DROPOUT_POSITIONS.get(function)) and is_layout_independent():
        dropout = args[position] if position < len(args) else kwargs.get("dropout_p")
        if dropout and kwargs.get("training", True):
            return sdpa_kernel(SDPBackend.MATH)
    return contextlib.nullcontext()


def _with_symbolic_sizes(
    function: Callable[..., object], args: Any, kwargs: Any, ops: list[Op]
) -> object:
    """Call a function, through PyTorch's Python kernels only if it needs them, as matmul does.

    Some of those round differently from eager code, or leave out its checks.
    """
    count = len(ops)
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        has_acted = any(op.has_effect or (op.call and op.call.written) for op in ops[count:])
        if has_acted or not torch_internals.needs_python_kernels(error):
            raise
    with torch_internals.python_kernels():
        return function(*args, **kwargs)


def _from_list(
    *args: Any,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool | None = False,
    **copy_options: object,
) -> torch.Tensor:
    """Stand in for `torch.tensor` and `x.new_tensor`, which would read each tensor's one number."""
    *like, data = args
    for x in like:
        dtype, device = dtype or x.dtype, device or x.device
    device = device or torch.get_default_device()

    def stacked(item: Any) -> torch.Tensor:
        if isinstance(item, (list, tuple)):
            return torch.stack([stacked(each) for each in item])
        if type(item) is LazyFloat:
            return item._as_tensor().to(device, dtype or torch.get_default_dtype(), copy=True)
        if not isinstance(item, torch.Tensor):
            return torch.tensor(item, dtype=dtype, device=device)
        if item.numel() != 1:
            raise ValueError("only one element tensors can be converted to Python scalars")
        return item.detach().reshape(()).to(device, dtype)

    return stacked(data).requires_grad_(bool(requires_grad))


def _is_list_of_tensors(data: object) -> bool:
    if type(data) is LazyFloat:
        return True
    return isinstance(data, (list, tuple)) and any(
        isinstance(item, torch.Tensor) or _is_list_of_tensors(item) for item in data
    )
