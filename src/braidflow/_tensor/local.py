"""The local tensor: a `torch.Tensor` that stays a braidflow tensor through every op."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from braidflow._base.errors import ArgumentTypeError, LayoutError
from braidflow._base.torch_internals import (
    is_wrapper,
    make_subclass,
    no_subclass_functions,
    no_torch_dispatch,
)
from braidflow._oneflow.undetermined import pending
from braidflow._oneflow.undetermined.methods import determining
from braidflow._oneflow.undetermined.pending import WAITING
from braidflow._tensor.creation.global_mode import with_mode_layout
from braidflow._tensor.methods.backward import backward
from braidflow._tensor.methods.oneflow import OneFlowMethods
from braidflow._tensor.methods.printing import format_tensor

__all__ = ["Parameter", "Tensor", "tag", "tag_all"]

_T = TypeVar("_T")
_Plain = torch.Tensor


class Tensor(OneFlowMethods):
    """A tensor held whole by one process, and the base class of global and lazy tensors.

    `Tensor(data)` is a float32 copy of a list or an array, `Tensor(*sizes)` is uninitialized,
    and `Tensor(tensor)` is an alias. Keywords: `dtype`, `device`, `requires_grad`, `placement`
    and `sbp`, and those of OneFlow 0.4's undetermined tensors, such as `data_initializer`.
    """

    def __new__(cls, *args: Any, **options: Any) -> Tensor:
        if not (args and isinstance(args[0], _Plain)):
            options = with_mode_layout(options)
        return determining().new_tensor(cls, args, **options)

    def __init__(self, *args: Any, **options: Any) -> None:
        """`__new__` has done the work; this lets a subclass pass its arguments up."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Every eager op comes through here. Changing a fresh result's class costs far less than
        # PyTorch's default, which makes an alias of it and an autograd node for the alias.
        if WAITING and pending.concerns(func, args, kwargs):
            return pending.call(func, args, kwargs)
        if len(types) > 1 and not _LOCAL_TYPES.issuperset(types):
            if any(not issubclass(t, Tensor) and t is not _Plain for t in types):
                return func(*_as_plain(args), **_as_plain(kwargs or {}))
            if any(t.__torch_dispatch__ is not no_torch_dispatch for t in types):
                return NotImplemented  # A global operand checks the call for itself.
        with no_subclass_functions():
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
    def grad_fn(self) -> Any:  # type: ignore[override]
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
    def is_consistent(self) -> bool:
        """The name of `is_global` up to OneFlow 0.6."""
        return self.is_global or bool(self._described_as("is_consistent"))

    @property
    def is_lazy(self) -> bool:
        """Whether the tensor is part of a job that is being built, and so has no values."""
        return bool(self._described_as("is_lazy"))

    @property
    def is_eager(self) -> bool:
        """The opposite of `is_lazy`."""
        return not self.is_lazy

    @property
    def placement(self) -> Any:
        """The ranks that hold a global tensor."""
        if (placement := self._described_as("placement")) is not None:
            return placement
        raise LayoutError("a local tensor has no placement: use .device, or call to_global()")

    @property
    def sbp(self) -> Any:
        """How a global tensor is laid out along each axis of its placement."""
        if (sbp := self._described_as("sbp")) is not None:
            return tuple(sbp) if isinstance(sbp, (list, tuple)) else (sbp,)
        raise LayoutError("a local tensor has no sbp: call to_global() first")

    def numpy(self, *, force: bool = True) -> np.ndarray:
        """The values, shared with a CPU tensor and copied from any other. Ignores autograd."""
        return super().numpy(force=force)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=True if copy else _COPY_IF_NEEDED)

    def __repr__(self) -> str:  # type: ignore[override]
        pending.determine(self)
        return repr(self) if is_wrapper(self) else format_tensor(self)

    def __format__(self, spec: str) -> str:
        # PyTorch formats a 0-d tensor as a number only if it is not of a subclass.
        if self.ndim == 0 and not self.is_lazy and not self.is_meta:
            return format(self.item(), spec)
        return object.__format__(self, spec)

    def backward(
        self,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """As in PyTorch. With global tensors, every rank must call."""
        backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def register_hook(self, hook: Callable[[Any], Any]) -> torch.utils.hooks.RemovableHandle:
        """As in PyTorch; the hook gets a braidflow tensor."""
        if is_wrapper(self):  # Its gradients are of its own kind already.
            return super().register_hook(hook)
        return super().register_hook(lambda gradient: hook(tag(gradient)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            raise RuntimeError("only leaf tensors can be deep-copied: use detach() or clone()")
        twin = memo[id(self)] = _restore(
            type(self), copy.deepcopy(_plain_values(self), memo), self.requires_grad
        )
        if self.grad is not None and not isinstance(self, Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = _plain_values(self)
        if protocol == torch.serialization.DEFAULT_PROTOCOL:
            # This is `torch.save`, whose files `torch.load` refuses if they name another class.
            kind = torch.nn.Parameter if isinstance(self, Parameter) else _Plain
            return make_subclass(kind, values, self.requires_grad).__reduce_ex__(protocol)
        return _restore, (type(self), values, self.requires_grad), vars(self) or None

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)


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
        pending.determine(data)
        if is_wrapper(data):
            return torch.nn.Parameter(data, requires_grad)
        return make_subclass(cls, data, requires_grad)

    def detach(self) -> torch.Tensor:
        detached = super().detach()
        # `torch.nn.Parameter(p)`, which PyTorch's layers call on weights that they are given,
        # insists that `p.detach()` has the class of `p`. No other caller wants a Parameter.
        if sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__:
            detached.__class__ = type(self)
        return detached


_LOCAL_TYPES = frozenset({Tensor, Parameter, _Plain})

# NumPy 2 changed `copy=False` to mean "never".
_COPY_IF_NEEDED = None if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else False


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
    pending.determine(tensor)
    with no_subclass_functions():
        return tensor.detach()


def _restore(kind: type[Tensor], values: torch.Tensor, requires_grad: bool) -> Tensor:
    return make_subclass(kind, values, requires_grad)
