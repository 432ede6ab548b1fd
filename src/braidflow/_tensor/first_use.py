"""Tensors that have work left to do at their first use, and the calls that count as a use.

OneFlow 0.4's `Tensor(...)` makes them (see `_oneflow/undetermined.py`), and stores the work in
the tensor's `_waiting`. Each tensor class checks for it at the top of `__torch_function__`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

WAITING: set[int] = set()
"""One entry for each waiting tensor. Ops look for such tensors only while there are any."""

DESCRIBING = frozenset({
    "shape", "dtype", "device", "ndim", "size", "dim", "ndimension", "numel", "nelement",
    "is_cuda", "is_cpu", "is_meta", "requires_grad", "requires_grad_", "grad", "grad_fn",
    "is_leaf", "layout", "is_sparse", "is_nested", "is_quantized", "is_floating_point",
    "is_complex", "is_contiguous", "is_inference", "stride", "storage_offset", "element_size",
    "itemsize", "nbytes", "retains_grad", "retain_grad", "register_hook", "__len__", "__hash__",
    "_version", "_backward_hooks", "_post_accumulate_grad_hooks",
    "_has_compatible_shallow_copy_type",
})  # fmt: skip
"""Functions and properties that need no values, and so are not a use."""

FILLING = frozenset({"fill_", "zero_", "constant_", "uniform_", "normal_", "kaiming_uniform_"})
"""Functions that overwrite a whole tensor. It goes on waiting after them."""


class PendingWork(Protocol):
    """What a waiting tensor holds in `_waiting`."""

    def determine(self, tensor: torch.Tensor) -> None:
        """Do the work, after which the tensor no longer waits."""

    def fill(
        self,
        tensor: torch.Tensor,
        func: Callable[..., torch.Tensor],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> torch.Tensor:
        """Call one of the `FILLING` functions on the tensor."""


def determine(tensor: torch.Tensor) -> None:
    """Do a tensor's pending work now, if it has any."""
    if (work := getattr(tensor, "_waiting", None)) is not None:
        work.determine(tensor)


def uses_waiting_tensor(
    func: object, args: Sequence[object], kwargs: Mapping[str, object] | None
) -> bool:
    """Whether a call does more with a waiting tensor than ask for its description."""
    found = _waiting_among((*args, *kwargs.values()) if kwargs else args)
    return bool(found) and name_of(func) not in DESCRIBING


def determine_and_call(
    func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object] | None
) -> object:
    """Make a call for which `uses_waiting_tensor` is true."""
    kwargs = kwargs or {}
    arguments = (*args, *kwargs.values())
    if name_of(func) in FILLING and sum(isinstance(each, torch.Tensor) for each in arguments) == 1:
        (tensor,) = _waiting_among(arguments)
        return vars(tensor)["_waiting"].fill(tensor, func, args, kwargs)
    for tensor in _waiting_among(arguments):
        determine(tensor)
    return func(*args, **kwargs)


def name_of(func: Any) -> str:
    """Return the name of a function, or of the property that it gets or sets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def _waiting_among(arguments: Iterable[object]) -> list[torch.Tensor]:
    found = []
    for argument in arguments:
        if type(argument) is list or type(argument) is tuple:
            found += _waiting_among(argument)
        elif getattr(argument, "_waiting", None) is not None and isinstance(argument, torch.Tensor):
            found.append(argument)
    return found
