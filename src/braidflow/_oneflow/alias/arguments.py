"""The arguments that OneFlow takes and PyTorch refuses, for programs that import `oneflow`.

Each wrapper here only turns an error into a result, so PyTorch's own calls mean what they did. The
exceptions are `isclose` and `gumbel_softmax`, which have OneFlow's order of arguments, and `full`,
which keeps the dtype of a tensor that it fills with.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch

from braidflow._base.torch_internals import no_subclass_functions
from braidflow._eager import creation, functional, ops
from braidflow._eager.optim.optimizer import Optimizer
from braidflow._tensor.creation import with_mode_layout
from braidflow._tensor.local import Parameter, Tensor

_Op = Callable[..., Any]
_MASKS = (torch.bool, torch.uint8)
_PLAIN_INDICES = frozenset({int, slice, type(None), type(...)})


def _dtype(value: object) -> torch.dtype | None:
    if not isinstance(value, torch.Tensor):
        return None
    with no_subclass_functions():
        return value.dtype


def _taking_any_mask(op: _Op) -> _Op:
    def wrapper(input: Tensor, mask: Any, *args: object, **kwargs: object) -> object:
        is_numeric = _dtype(mask) not in (None, torch.bool)
        return op(input, mask.bool() if is_numeric else mask, *args, **kwargs)

    return wrapper


def _taking_int8_masks(op: _Op) -> _Op:
    """For indexing, where an int8 tensor with axes is a mask, and other integers positions."""

    def as_mask(index: Any) -> object:
        is_mask = type(index) not in _PLAIN_INDICES and _dtype(index) is torch.int8
        return index.bool() if is_mask and index.ndim else index

    def wrapper(self: Tensor, index: object, *value: object) -> object:
        index = tuple(map(as_mask, index)) if type(index) is tuple else as_mask(index)
        return op(self, index, *value)

    return wrapper


def _is_bool(value: object) -> bool:
    return type(value) is bool or _dtype(value) is torch.bool


def _as_number(value: Any, dtype: torch.dtype) -> Any:
    if not _is_bool(value):
        return value
    return int(value) if type(value) is bool else value.to(dtype)


def _subtracting_bools(op: _Op) -> _Op:
    def wrapper(input: Any, other: Any, *args: object, **kwargs: object) -> object:
        if not (_is_bool(input) or _is_bool(other)):
            return op(input, other, *args, **kwargs)
        if not isinstance(other, torch.Tensor | Number):
            return op(input, other, *args, **kwargs)
        dtype = torch.result_type(input, other)  # type: ignore[arg-type]
        wide = torch.int8 if dtype is torch.bool else dtype
        result = op(_as_number(input, wide), _as_number(other, wide), *args, **kwargs)
        return result.bool() if dtype is torch.bool else result

    return wrapper


def _subtracting_bools_in_place(op: _Op) -> _Op:
    def wrapper(self: Tensor, other: object, *args: object, **kwargs: object) -> object:
        if _is_bool(other):
            if _is_bool(self):
                return self.copy_(self.sub(other, *args, **kwargs))  # type: ignore[arg-type]
            other = _as_number(other, self.dtype)
        return op(self, other, *args, **kwargs)

    return wrapper


def _subtracting_from(op: _Op) -> _Op:
    """For `__rsub__`, which Python prefers to a plain tensor's `__sub__` once it is overridden."""
    reflected, direct = _subtracting_bools(op), _subtracting_bools(torch.sub)

    def wrapper(self: Tensor, other: object) -> object:
        return direct(other, self) if isinstance(other, torch.Tensor) else reflected(self, other)

    return wrapper


def _taking_a_number(op: _Op) -> _Op:
    def wrapper(input: Tensor, other: object, **kwargs: object) -> object:
        if isinstance(other, Number):
            other = torch.full_like(input, bool(other), dtype=torch.bool)
        return op(input, other, **kwargs)

    return wrapper


def _taking_in_order(fixed: int, *keywords: str) -> Callable[[_Op], _Op]:
    """Let PyTorch's `keywords` follow the first `fixed` arguments by position."""

    def wrap(op: _Op) -> _Op:
        def wrapper(*args: object, **kwargs: object) -> object:
            given = dict(zip(keywords, args[fixed:], strict=False))
            return op(*args[:fixed], *args[fixed + len(keywords) :], **given, **kwargs)

        return wrapper

    return wrap


def _taking_names(**pytorchs_names: str) -> Callable[[_Op], _Op]:
    """Take each of these keywords for the one that PyTorch has in its place."""

    def wrap(op: _Op) -> _Op:
        def wrapper(*args: object, **kwargs: object) -> object:
            for name, new in pytorchs_names.items():
                if name in kwargs and new not in kwargs:
                    kwargs[new] = kwargs.pop(name)
            return op(*args, **kwargs)

        return wrapper

    return wrap


def _scattering_a_number(op: _Op) -> _Op:
    as_value = _taking_names(src="value")(op)

    def wrapper(*args: object, **kwargs: object) -> object:
        return (as_value if isinstance(kwargs.get("src"), Number) else op)(*args, **kwargs)

    return wrapper


def gumbel_softmax(logits: Tensor, tau: float = 1.0, *args: Any, **kwargs: Any) -> torch.Tensor:
    """As in PyTorch, but unless the third argument is a bool, `dim` comes before `hard`."""
    if args and not isinstance(args[0], bool):
        args, kwargs = args[2:], dict(zip(("dim", "hard"), args, strict=False), **kwargs)
    if kwargs.get("dim") is None:
        kwargs.pop("dim", None)
    return torch.nn.functional.gumbel_softmax(logits, tau, *args, **kwargs)


def _as_the_condition(op: _Op) -> _Op:
    """For `condition.where(x, y)`. With a mask first, it is PyTorch's `x.where(c, y)`."""

    def wrapper(self: Tensor, *args: Any, **kwargs: Any) -> object:
        is_pytorchs = bool(args) and (_dtype(args[0]) in _MASKS or self.is_floating_point())
        if is_pytorchs or kwargs.keys() & {"condition", "other"}:
            return op(self, *args, **kwargs)
        return ops.where(self, *args, **kwargs)

    return wrapper


def _copying_results(op: _Op) -> _Op:
    """For `__deepcopy__`: the copy of an op's result has no history."""

    def wrapper(self: Tensor, memo: dict[int, object]) -> object:
        return op(self, memo) if self.is_leaf else self.detach().clone()

    return wrapper


def _in_oneflows_order(op: _Op) -> _Op:
    """For `roi_align`, of which OneFlow requires seven arguments, and torchvision has six."""

    def reordered(
        x: Tensor,
        rois: Tensor,
        spatial_scale: float,
        pooled_h: int,
        pooled_w: int,
        sampling_ratio: int,
        aligned: bool,
    ) -> object:
        return op(x, rois, (pooled_h, pooled_w), spatial_scale, sampling_ratio, aligned)

    def wrapper(*args: Any, **kwargs: Any) -> object:
        return (reordered if len(args) + len(kwargs) == 7 else op)(*args, **kwargs)

    return wrapper


def _taking_a_dtype(op: _Op) -> _Op:
    def wrapper(*args: object, dtype: torch.dtype | None = None, **kwargs: object) -> object:
        result = op(*args, **kwargs)
        return result if dtype is None else result.to(dtype)

    return wrapper


def _filling_with_a_tensor(op: _Op) -> _Op:
    """For `full`, which reads a tensor as a Python number. In a graph it has no value yet."""

    def wrapper(size: object, fill_value: Any, **options: Any) -> object:
        if _dtype(fill_value) is None or "out" in options:
            return op(size, fill_value, **options)
        is_global = with_mode_layout(options).get("placement") is not None
        if is_global != getattr(fill_value, "is_global", False):
            return op(size, fill_value, **options)
        requires_grad = options.pop("requires_grad", False)
        options["dtype"] = options.get("dtype") or fill_value.dtype
        filled = op(size, 0, **options).fill_(fill_value.detach().reshape(()))
        return filled.requires_grad_(requires_grad)

    return wrapper


def _freezing_integers(op: _Op) -> _Op:
    """For `Parameter`, which by default requires a gradient only if its dtype can have one."""

    def wrapper(cls: type, data: object = None, requires_grad: bool | None = None) -> object:
        if requires_grad is None:
            dtype = _dtype(data)
            requires_grad = dtype is None or dtype.is_floating_point or dtype.is_complex
        return op(cls, data, requires_grad)

    return wrapper


def _register_post_grad_accumulation_hook(
    self: Tensor, hook: Callable[[torch.Tensor], torch.Tensor | None]
) -> torch.utils.hooks.RemovableHandle:
    """Call `hook` on a leaf's accumulated gradient, which its result replaces, if it has one."""

    def on_leaf(leaf: Any) -> None:
        if (gradient := hook(leaf.grad)) is not None:
            leaf.grad = gradient

    return self.register_post_accumulate_grad_hook(on_leaf)


class _GeneratorType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Generator)


class Generator(metaclass=_GeneratorType):
    """Makes a `torch.Generator`, which serves one device. OneFlow's `"auto"` is the CPU."""

    def __new__(cls, device: str | torch.device = "auto") -> Any:
        return torch.Generator("cpu" if device == "auto" else device)


_FUNCTIONS_AND_METHODS: dict[str, Callable[[_Op], _Op]] = {
    "bernoulli": _taking_a_dtype,
    "logical_and": _taking_a_number,
    "logical_or": _taking_a_number,
    "logical_xor": _taking_a_number,
    "masked_fill": _taking_any_mask,
    "masked_select": _taking_any_mask,
    "nonzero": _taking_in_order(1, "as_tuple"),
    "scatter": _scattering_a_number,
    "sub": _subtracting_bools,
    "subtract": _subtracting_bools,
}
_METHODS = {
    **_FUNCTIONS_AND_METHODS,
    "__deepcopy__": _copying_results,
    "__getitem__": _taking_int8_masks,
    "__isub__": _subtracting_bools_in_place,
    "__rsub__": _subtracting_from,
    "__setitem__": _taking_int8_masks,
    "__sub__": _subtracting_bools,
    "masked_fill_": _taking_any_mask,
    "new_full": _taking_in_order(3, "dtype", "device"),
    "new_tensor": _taking_in_order(2, "dtype", "device", "requires_grad"),
    "scatter_": _scattering_a_number,
    "split": _taking_names(split_size_or_sections="split_size"),
    "sub_": _subtracting_bools_in_place,
    "where": _as_the_condition,
}
_FUNCTIONS = {
    **_FUNCTIONS_AND_METHODS,
    "broadcast_to": _taking_names(shape="size"),
    "cat": _taking_names(inputs="tensors"),
    "dot": _taking_names(other="tensor"),
    "isclose": _taking_in_order(2, "atol", "rtol", "equal_nan"),
    "searchsorted": _taking_names(values="input"),
}


def _wrapped(path: str, op: _Op, wrap: Callable[[_Op], _Op]) -> _Op:
    wrapper = functools.update_wrapper(wrap(op), op, assigned=("__name__", "__doc__"), updated=())
    wrapper.__module__, wrapper.__qualname__ = "oneflow", path  # Where pickle looks for it.
    return wrapper


FUNCTIONS = {
    **{name: _wrapped(name, getattr(torch, name), wrap) for name, wrap in _FUNCTIONS.items()},
    "Generator": Generator,
    "full": _wrapped("full", creation.full, _filling_with_a_tensor),
    "masked_fill_": _wrapped("masked_fill_", ops.masked_fill_, _taking_any_mask),
    "new_full": _wrapped("new_full", ops.new_full, _METHODS["new_full"]),
    "roi_align": _wrapped("roi_align", functional.roi_align, _in_oneflows_order),
}
"""What `oneflow` and `oneflow._C` have in place of braidflow's functions of these names."""


@functools.cache
def install() -> None:
    """Widen the methods of braidflow's tensors and optimizers. Plain tensors keep PyTorch's."""
    for name, wrap in _METHODS.items():
        setattr(Tensor, name, _wrapped(f"Tensor.{name}", getattr(Tensor, name), wrap))
    Tensor._register_post_grad_accumulation_hook = _register_post_grad_accumulation_hook  # type: ignore[attr-defined]
    Parameter.__new__ = staticmethod(_freezing_integers(Parameter.__new__))  # type: ignore[method-assign]
    Optimizer._needs_parameters = False
