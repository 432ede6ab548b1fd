"""Which tensors made by `Tensor(...)` are still undetermined, and which calls determine them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

WAITING: set[int] = set()
"""One entry for each undetermined tensor. Ops look for such tensors only if there are any."""

DESCRIBING = frozenset({
    "shape", "dtype", "device", "ndim", "size", "dim", "ndimension", "numel", "nelement",
    "is_cuda", "is_cpu", "is_meta", "requires_grad", "requires_grad_", "grad", "grad_fn",
    "is_leaf", "layout", "is_sparse", "is_nested", "is_quantized", "is_floating_point",
    "is_complex", "is_contiguous", "is_inference", "stride", "storage_offset", "element_size",
    "itemsize", "nbytes", "retains_grad", "retain_grad", "register_hook", "__len__", "__hash__",
    "_version", "_backward_hooks", "_post_accumulate_grad_hooks",
    "_has_compatible_shallow_copy_type",
})  # fmt: skip
FILLING = frozenset({"fill_", "zero_", "constant_", "uniform_", "normal_", "kaiming_uniform_"})


def name_of(func: Any) -> str:
    """The name of a function, or of the property that it gets or sets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def concerns(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether the call does more with an undetermined tensor than ask for its description."""
    found = _waiting((*args, *kwargs.values()) if kwargs else args)
    return bool(found) and name_of(func) not in DESCRIBING


def call(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    kwargs, name = kwargs or {}, name_of(func)
    arguments = (*args, *kwargs.values())
    if name in FILLING and sum(isinstance(each, torch.Tensor) for each in arguments) == 1:
        (tensor,) = _waiting(arguments)
        return tensor._waiting.fill(tensor, func, args, kwargs)
    for tensor in _waiting(arguments):
        determine(tensor)
    return func(*args, **kwargs)


def determine(tensor: Any) -> None:
    if (waiting := getattr(tensor, "_waiting", None)) is not None:
        waiting.determine(tensor)


def _waiting(arguments: Iterable[Any]) -> list[Any]:
    found = []
    for argument in arguments:
        if type(argument) in (list, tuple):
            found += _waiting(argument)
        elif getattr(argument, "_waiting", None) is not None and isinstance(argument, torch.Tensor):
            found.append(argument)
    return found
