"""The local tensor: a `torch.Tensor` that stays a braidflow tensor through every op.

It is also the base class of the global, deferred and lazy tensors. Its members that need those
are attached from above, by `methods.py` and `_oneflow/undetermined.py`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any, ClassVar, SupportsIndex, TypeVar

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._base.errors import ArgumentTypeError, BackwardError, LayoutError
from braidflow._base.torch_internals import (
    is_wrapper,
    make_subclass,
    no_subclass_functions,
    no_torch_dispatch,
)
from braidflow._tensor import batch_norm, first_use, initializers
from braidflow._tensor.first_use import WAITING, PendingWork
from braidflow._tensor.layout.layout import Placement, Sbp
from braidflow._tensor.printing import format_tensor

_T = TypeVar("_T")
_Plain = torch.Tensor

SbpArgument = Sbp | Sequence[Sbp]
"""How users give an SBP: one for each axis of the placement, or alone if there is one axis."""

# NumPy 2 changed `copy=False` to mean "never".
_COPY_IF_NEEDED = None if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else False

# A part of one of autograd's messages, and the advice that is added to it.
_BACKWARD_ADVICE = {
    "does not require grad": (
        "call backward() on a loss that is computed from trainable parameters. A graph's results "
        "have no history: call it inside `build`, and give the graph add_optimizer(optimizer)"
    ),
    "only for scalar outputs": "reduce the loss first, with .mean() or .sum()",
}


class Tensor(torch.Tensor):
    """A tensor held whole by one process, and the base class of global and lazy tensors.

    `Tensor(data)` is a float32 copy of a list or an array, `Tensor(*sizes)` is uninitialized,
    and `Tensor(tensor)` is an alias. Keywords: `dtype`, `device`, `requires_grad`, `placement`
    and `sbp`, and those of OneFlow 0.4's undetermined tensors, such as `data_initializer`.
    """

    _waiting: PendingWork | None = None
    _built_deferred = False
    """Whether the tensor was made under `deferred()`, and so is the whole in `to_global`."""

    # Declared here for type checkers, and attached by `methods.py`.
    to_global: ClassVar[Callable[..., Tensor]]
    """Make the tensor global, or change its layout, as `flow.to_global` does."""
    local_to_global: ClassVar[Callable[..., Tensor]]
    """The global tensor of which this is this rank's piece."""
    global_to_global: ClassVar[Callable[..., Tensor]]
    """The same value in another layout."""
    to_local: ClassVar[Callable[..., Tensor]]
    """This rank's piece of a global tensor."""
    to_consistent: ClassVar[Callable[..., Tensor]]
    new_empty: ClassVar[Callable[..., torch.Tensor]]
    new_zeros: ClassVar[Callable[..., torch.Tensor]]
    new_ones: ClassVar[Callable[..., torch.Tensor]]
    new_full: ClassVar[Callable[..., torch.Tensor]]
    new_tensor: ClassVar[Callable[..., torch.Tensor]]
    copy_: ClassVar[Callable[..., torch.Tensor]]
    in_top_k: ClassVar[Callable[..., torch.Tensor]]
    nms: ClassVar[Callable[..., torch.Tensor]]

    def __init__(self, *args: object, **options: object) -> None:
        """`__new__` has done the work; this lets a subclass pass its arguments up."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type[torch.Tensor]],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        # Every eager op comes through here. Changing a fresh result's class costs far less than
        # PyTorch's default, which makes an alias of it and an autograd node for the alias.
        if WAITING and first_use.uses_waiting_tensor(func, args, kwargs):
            return first_use.determine_and_call(func, args, kwargs)
        if len(types) > 1 and not _LOCAL_TYPES.issuperset(types):
            if any(not issubclass(t, Tensor) and t is not _Plain for t in types):
                return func(*_as_plain(args), **_as_plain(kwargs or {}))
            if any(t.__torch_dispatch__ is not no_torch_dispatch for t in types):
                return NotImplemented  # A global operand checks the call for itself.
        with no_subclass_functions():
            if func in batch_norm.FUNCTIONS:
                result: object = batch_norm.forward(func, *args, **kwargs or {})
            else:
                result = func(*args, **kwargs) if kwargs else func(*args)
        if type(result) is _Plain:
            # In-place ops and `out=` hand back the caller's own object.
            for argument in (*args, *kwargs.values()) if kwargs else args:
                if argument is result:
                    return result
            result.__class__ = Tensor
        elif isinstance(result, (tuple, list)) and result and not isinstance(result[0], int):
            tag_all(result, keep=(args, kwargs))
        return result

    @property
    def _base(self) -> torch.Tensor | None:  # type: ignore[override]
        # A view's base may be the caller's plain tensor, so it must bypass the retagging.
        with no_subclass_functions():
            return super()._base

    @property
    def grad_fn(self) -> torch.autograd.graph.Node | None:  # type: ignore[override]
        """As in PyTorch, but a leaf that has a gradient shows the node that accumulates it.

        Parameters never do: PyTorch's modules refuse one that has a `grad_fn`.
        """
        with no_subclass_functions():
            node = super().grad_fn
            if node is not None or not self.requires_grad or self.grad is None:
                return node
            if isinstance(self, Parameter) or is_wrapper(self) or torch.is_inference_mode_enabled():
                return None
            with torch.enable_grad():
                return self.view_as(self).grad_fn.next_functions[0][0]  # type: ignore[union-attr]

    @property
    def is_global(self) -> bool:
        """Whether several ranks hold the tensor between them."""
        return False

    @property
    def is_local(self) -> bool:
        """The opposite of `is_global`."""
        return not self.is_global

    @property
    def is_lazy(self) -> bool:
        """Whether the tensor is part of a job that is being built, and so has no values."""
        return False

    @property
    def is_eager(self) -> bool:
        """The opposite of `is_lazy`."""
        return not self.is_lazy

    @property
    def is_determined(self) -> bool:
        """False for a tensor of `Tensor(...)` or `deferred()` until its first use."""
        return self._waiting is None and self._has_values()

    @property
    def placement(self) -> Placement:
        """The ranks that hold a global tensor."""
        raise LayoutError("a local tensor has no placement: use .device, or call to_global()")

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        """How a global tensor is laid out along each axis of its placement."""
        raise LayoutError("a local tensor has no sbp: call to_global() first")

    def _has_values(self) -> bool:
        """False for a deferred tensor whose values have not been computed yet."""
        return True

    def _materialize(self) -> None:
        """Compute the values that this rank holds, if they are deferred."""

    def numpy(self, *, force: bool = True) -> np.ndarray:
        """The values, shared with a CPU tensor and copied from any other. Ignores autograd."""
        return super().numpy(force=force)

    def __array__(
        self, dtype: np.typing.DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=True if copy else _COPY_IF_NEEDED)

    def __repr__(self) -> str:  # type: ignore[override]
        first_use.determine(self)
        return repr(self) if is_wrapper(self) else format_tensor(self)

    def __format__(self, spec: str) -> str:
        # PyTorch formats a 0-d tensor as a number only if it is not of a subclass.
        if self.ndim == 0 and not self.is_lazy and not self.is_meta:
            return format(self.item(), spec)
        return object.__format__(self, spec)

    def backward(
        self,
        gradient: torch.Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: torch.Tensor | Sequence[torch.Tensor] | None = None,
    ) -> None:
        """As in PyTorch. With global tensors, every rank must call."""
        backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(
        self, hook: Callable[[torch.Tensor], torch.Tensor | None]
    ) -> torch.utils.hooks.RemovableHandle:
        """As in PyTorch; the hook gets a braidflow tensor."""
        if is_wrapper(self):  # Its gradients are of its own kind already.
            return super().register_hook(hook)
        return super().register_hook(lambda gradient: hook(tag(gradient)))

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("only leaf tensors can be deep-copied: use detach() or clone()")
        twin = memo[id(self)] = _restore(
            type(self), copy.deepcopy(_plain_values(self), memo), self.requires_grad
        )
        if self.grad is not None and not isinstance(self, Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        values = _plain_values(self)
        if protocol == torch.serialization.DEFAULT_PROTOCOL:
            return reduce_as_plain(self, values)
        return _restore, (type(self), values, self.requires_grad), vars(self) or None

    def __setstate__(self, attributes: dict[str, object]) -> None:
        vars(self).update(attributes)

    # The methods that OneFlow has and PyTorch lacks, or that take more in OneFlow.

    kaiming_normal_ = initializers.kaiming_normal_
    kaiming_uniform_ = initializers.kaiming_uniform_
    xavier_normal_ = initializers.xavier_normal_
    xavier_uniform_ = initializers.xavier_uniform_
    orthogonal_ = torch.nn.init.orthogonal_
    trunc_normal_ = torch.nn.init.trunc_normal_

    mish = functional.mish
    selu = functional.selu
    silu = functional.silu
    softsign = functional.softsign

    def gelu(self, approximate: str = "none") -> torch.Tensor:
        """`nn.functional.gelu` as a method."""
        return functional.gelu(self, approximate=approximate)

    def softplus(self, beta: float = 1, threshold: float = 20) -> torch.Tensor:
        """`nn.functional.softplus` as a method."""
        return functional.softplus(self, beta, threshold)

    def softmax(self, dim: int | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        """As in PyTorch; `dim` defaults to 0 for one or three dimensions, and otherwise to 1."""
        return super().softmax(softmax_dim(self, dim), dtype)

    def log_softmax(self, dim: int | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The logarithm of `softmax`, with the same default `dim`."""
        return super().log_softmax(softmax_dim(self, dim), dtype)

    def flip(self, *args: Any, dims: Any = None) -> torch.Tensor:
        """As in PyTorch; `dims` may also be one dimension."""
        return super().flip(*args) if dims is None else super().flip(*args, dims)

    def argwhere(self, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """As in PyTorch, with a choice of `dtype`."""
        return super().argwhere().to(dtype)

    def cast(self, dtype: torch.dtype) -> torch.Tensor:
        """`to(dtype)`."""
        return self.to(dtype)

    def type(self, dtype: Any = None, non_blocking: bool = False) -> Any:
        """As in PyTorch; also takes `flow.FloatTensor` and the like, and their names."""
        if isinstance(dtype, str):
            dtype = dtype.replace("oneflow.", "torch.")
        return super().type(getattr(dtype, "torch_name", dtype), non_blocking)

    def contiguous_(self) -> torch.Tensor:
        """Make this tensor contiguous in place. It then no longer shares memory with its base."""
        if not self.is_contiguous():
            self.data = self.detach().contiguous()
        return self

    def normal_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in PyTorch; also allowed on a leaf that requires grad."""
        with overwriting_leaf(self):
            return super().normal_(*args, **kwargs)

    def uniform_(self, a: float = 0, b: float = 1, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        """As in PyTorch; also allowed on a leaf that requires grad."""
        with overwriting_leaf(self):
            return super().uniform_(kwargs.pop("from", a), kwargs.pop("to", b), **kwargs)

    def to_numpy(self) -> np.ndarray:
        """An older name of `numpy`."""
        return self.numpy()


class _ParameterType(type(torch.nn.Parameter)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        # Global and lazy parameters keep their own class, and carry the mark that PyTorch reads.
        if cls is Parameter:
            return isinstance(instance, torch.nn.Parameter)
        return bool(super().__instancecheck__(instance))


class Parameter(Tensor, torch.nn.Parameter, metaclass=_ParameterType):
    """A tensor that a module registers as trainable. It shares memory with `data`."""

    def __new__(cls, data: torch.Tensor | None = None, requires_grad: bool = True) -> Any:
        if data is None:
            data = torch.empty(0)
        if not isinstance(data, torch.Tensor):
            raise ArgumentTypeError(f"Parameter takes a tensor, not {type(data).__name__}")
        first_use.determine(data)
        if is_wrapper(data):
            return torch.nn.Parameter(for_parameter(data), requires_grad)
        return make_subclass(cls, data, requires_grad)

    def detach(self) -> torch.Tensor:
        detached = super().detach()
        # `torch.nn.Parameter(p)`, which PyTorch's layers call on weights that they are given,
        # insists that `p.detach()` has the class of `p`. No other caller wants a Parameter.
        if torch_internals.caller_makes_parameter():
            detached.__class__ = type(self)
        return detached


_LOCAL_TYPES = frozenset({Tensor, Parameter, _Plain})


def for_parameter(data: Any) -> Any:
    """Return what `torch.nn.Parameter` can wrap: while a job is recorded, a tensor's lazy one."""
    recorder = active_recorder()
    return recorder.lazy(data) if recorder is not None and isinstance(data, Tensor) else data


def tag(result: _T) -> _T:
    """Turn a fresh plain tensor into a braidflow one, in place. Anything else is left alone."""
    if type(result) is _Plain:
        result.__class__ = Tensor  # type: ignore[assignment]
    return result


def tag_all(results: _T, keep: object = None) -> _T:
    """`tag` every tensor in nested containers, except those that also occur in `keep`."""
    kept = {id(leaf) for leaf in _plain_leaves(keep)}
    for leaf in _plain_leaves(results):
        if id(leaf) not in kept:
            leaf.__class__ = Tensor
    return results


def attach_to(target: type[_T]) -> Callable[[type], type[_T]]:
    """Return a class decorator that moves the methods and properties of a class onto `target`.

    It lets a higher module extend a tensor class. The methods cannot use `super()`.
    """

    def attach(extension: type) -> type[_T]:
        for name, member in vars(extension).items():
            if isinstance(member, (FunctionType, property, classmethod, staticmethod)):
                setattr(target, name, member)
        return target

    return attach


def softmax_dim(tensor: torch.Tensor, dim: int | None) -> int:
    """Return the dimension that softmax runs over; the default is that of `torch.nn.functional`."""
    if dim is not None:
        return dim
    return 0 if tensor.ndim in (0, 1, 3) else 1


def overwriting_leaf(tensor: torch.Tensor, source: object = None) -> AbstractContextManager[None]:
    """Return the context for a method that, as in OneFlow, may overwrite a trainable leaf."""
    if torch.is_grad_enabled() and tensor.requires_grad and tensor.is_leaf:
        return nullcontext() if getattr(source, "requires_grad", False) else torch.no_grad()
    return nullcontext()


def reduce_as_plain(tensor: Tensor, values: torch.Tensor) -> str | tuple[object, ...]:
    """Pickle a tensor as PyTorch's own, since `torch.load` refuses files that name another class.

    It is for `torch.save`, which is recognized by its pickle protocol.
    """
    kind = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else _Plain
    plain = make_subclass(kind, values, tensor.requires_grad)
    return plain.__reduce_ex__(torch.serialization.DEFAULT_PROTOCOL)


def backward(
    tensors: torch.Tensor | Sequence[torch.Tensor], *args: object, **kwargs: object
) -> None:
    """As `torch.autograd.backward`."""
    _run_autograd(torch.autograd.backward, _gradient_edges(tensors), *args, **kwargs)


def gradients(
    outputs: torch.Tensor | Sequence[torch.Tensor],
    inputs: torch.Tensor | Sequence[torch.Tensor],
    *args: object,
    **kwargs: object,
) -> tuple[torch.Tensor, ...]:
    """As `torch.autograd.grad`. The results are not tagged."""
    # Zeros can only be made like a tensor, and not like an edge.
    wanted = inputs if kwargs.get("materialize_grads") else _gradient_edges(inputs)
    return _run_autograd(torch.autograd.grad, _gradient_edges(outputs), wanted, *args, **kwargs)


def _gradient_edges(tensors: object) -> object:
    """Replace local tensors by their edges in the autograd graph.

    Given the tensor itself, autograd would run inside `Tensor.__torch_function__`. So would every
    hook, custom backward and recomputed forward, where ops would then give plain tensors.
    """
    if type(tensors) is tuple or type(tensors) is list:
        return [_gradient_edges(tensor) for tensor in tensors]
    if not isinstance(tensors, torch.Tensor) or is_wrapper(tensors) or not tensors.requires_grad:
        return tensors
    with no_subclass_functions(), torch.enable_grad():
        return get_gradient_edge(tensors)


def _run_autograd(function: Callable[..., _T], *args: object, **kwargs: object) -> _T:
    """Call an entry point of autograd, and raise its errors as `BackwardError`, with advice."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # Such as running out of memory.
            raise
        text = str(error)
        text += next((f"; {fix}" for sign, fix in _BACKWARD_ADVICE.items() if sign in text), "")
        raise BackwardError(text).with_traceback(error.__traceback__) from error.__cause__


def _plain_leaves(nest: object) -> Iterable[torch.Tensor]:
    if type(nest) is _Plain:
        yield nest
    elif isinstance(nest, (tuple, list, Mapping)):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _plain_leaves(item)


def _as_plain(nest: Any) -> Any:
    """Swap local tensors for plain aliases, so that another library's subclass handles the op."""
    if isinstance(nest, Tensor) and not is_wrapper(nest):
        return nest.as_subclass(_Plain)
    if type(nest) in (tuple, list):
        return type(nest)(map(_as_plain, nest))
    if type(nest) is dict:
        return {key: _as_plain(value) for key, value in nest.items()}
    return nest


def _plain_values(tensor: Tensor) -> torch.Tensor:
    first_use.determine(tensor)
    with no_subclass_functions():
        return tensor.detach()


def _restore(kind: type[Tensor], values: torch.Tensor, requires_grad: bool) -> Tensor:
    return make_subclass(kind, values, requires_grad)
