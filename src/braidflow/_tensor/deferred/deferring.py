"""`deferred()`: the context in which new tensors are described and not allocated."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from braidflow._base.context import this_thread
from braidflow._base.errors import JobError
from braidflow._compiler.trace.recorder import current_recorder
from braidflow._tensor.deferred.deferred_tensor import DeferredTensor, real_device
from braidflow._tensor.deferred.formulas import Filled

__all__ = ["deferred"]

_CONSTANTS = {torch.empty: 0, torch.zeros: 0, torch.ones: 1}
_FACTORIES = {*_CONSTANTS, torch.full, torch.rand, torch.randn}
_OPTIONS = {"size", "fill_value", "dtype", "device", "requires_grad", "generator"}


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Build a model without allocating it. Each tensor gets its values at its first use.

    A tensor built here stands for the whole in `to_global`, and a rank computes only its shard.
    """
    if current_recorder() is not None:
        raise JobError("deferred() builds models, and cannot be used inside a job")
    with this_thread.using(is_deferring=True), _Factories():
        yield


class _Factories(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and this_thread.is_deferring and current_recorder() is None:
            given = {name: value for name, value in kwargs.items() if value is not None}
            if _OPTIONS.issuperset(given) and (made := _made(func, args, given)) is not None:
                return made
        return func(*args, **kwargs)


def _made(factory: Any, args: Any, options: dict[str, Any]) -> torch.Tensor | None:
    device = real_device(options.get("device", torch.get_default_device()))
    if device.type == "meta":
        return None
    dtype = options.get("dtype")
    value: Any = _CONSTANTS.get(factory, 0)
    if factory is torch.full:
        if len(args) + len({"size", "fill_value"} & set(options)) != 2:
            return None
        args, value = args[:1], options.get("fill_value", args[-1] if args else None)
        one = torch.full((), value, dtype=dtype, device="cpu")
        dtype, value = one.dtype, one.item()
    sized = {"size": options["size"]} if "size" in options else {}
    like = torch.empty(*args, **sized, dtype=dtype, device="meta")
    tensor = DeferredTensor._from(Filled(tuple(like.shape), like.dtype, value), device)
    if factory in (torch.rand, torch.randn):
        draw = tensor.uniform_ if factory is torch.rand else tensor.normal_
        draw(generator=options.get("generator"))
    return tensor.requires_grad_(options.get("requires_grad", False))
