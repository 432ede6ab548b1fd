"""The tensor methods that OneFlow has and PyTorch lacks, or that take more in OneFlow."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from braidflow._oneflow.undetermined.methods import DeferredMethods
from braidflow._tensor.creation.sources import create, read_data
from braidflow._tensor.layout.layout import B, Placement
from braidflow._tensor.methods import initializers, ranking


def softmax_dim(tensor: torch.Tensor, dim: int | None) -> int:
    """The dimension that softmax runs over; the default is that of `torch.nn.functional`."""
    if dim is not None:
        return dim
    return 0 if tensor.ndim in (0, 1, 3) else 1


def _initializing(tensor: torch.Tensor, source: Any = None) -> AbstractContextManager[Any]:
    """OneFlow lets a few methods overwrite a leaf that requires grad, without `no_grad`."""
    if torch.is_grad_enabled() and tensor.requires_grad and tensor.is_leaf:
        return nullcontext() if getattr(source, "requires_grad", False) else torch.no_grad()
    return nullcontext()


def _new_method(factory: Callable[..., torch.Tensor]) -> Any:
    """`Tensor.new_<factory>`, extended with `placement` and `sbp`."""
    name = f"new_{factory.__name__}"
    inherited = getattr(torch.Tensor, name)

    def method(
        self: Any, *args: Any, placement: Any = None, sbp: Any = None, **options: Any
    ) -> torch.Tensor:
        if "data" in options:
            args = (options.pop("data"), *args)
        if not args and "size" not in options:
            args = (self.shape,)
        if placement is None and sbp is None:
            if factory is not torch.tensor or not self.is_global:
                return inherited(self, *args, **options)
            device = torch.device(options.pop("device", None) or self.device)
            placement, sbp = Placement(device.type, self.placement.ranks), [B] * len(self.sbp)
        options["dtype"] = options.get("dtype") or self.dtype
        return create(factory, args, options, placement, sbp)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"As `torch.Tensor.{name}`; with `placement` and `sbp`, a global tensor."
    return method


class OneFlowMethods(DeferredMethods):
    """The base of `Tensor`. These are made of PyTorch ops, so they suit every kind of tensor."""

    new_empty = _new_method(torch.empty)
    new_zeros = _new_method(torch.zeros)
    new_ones = _new_method(torch.ones)
    new_full = _new_method(torch.full)
    new_tensor = _new_method(torch.tensor)

    in_top_k = ranking.in_top_k
    nms = ranking.nms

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

    def softmax(self, dim: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        """As in PyTorch; `dim` defaults to 0 for one or three dimensions, and otherwise to 1."""
        return super().softmax(softmax_dim(self, dim), dtype)

    def log_softmax(self, dim: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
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

    def copy_(self, other: Any, non_blocking: bool = False) -> torch.Tensor:
        """As in PyTorch; also takes a NumPy array, which for a global tensor is the whole value.

        A global source may be on another placement, as a local one may be on another device.
        """
        if isinstance(other, np.ndarray):
            other = self._tensor_of(other)
        other = self._brought_over(other)
        with _initializing(self, other):
            return super().copy_(other, non_blocking)

    def normal_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in PyTorch; also allowed on a leaf that requires grad."""
        with _initializing(self):
            return super().normal_(*args, **kwargs)

    def uniform_(self, a: float = 0, b: float = 1, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        """As in PyTorch; also allowed on a leaf that requires grad."""
        with _initializing(self):
            return super().uniform_(kwargs.pop("from", a), kwargs.pop("to", b), **kwargs)

    def _tensor_of(self: Any, array: np.ndarray) -> torch.Tensor:
        layout = (self.placement, self.sbp) if self.is_global else (None, None)
        return create(torch.tensor, read_data(array, None)[:1], {"dtype": self.dtype}, *layout)

    def _brought_over(self: Any, other: Any) -> Any:
        if not (self.is_global and getattr(other, "is_global", False)):
            return other
        if other.placement == self.placement:
            return other
        sbp = self.sbp if other.shape == self.shape else [B] * len(self.sbp)
        return other.to_global(self.placement, sbp)

    def to_numpy(self) -> np.ndarray:
        """An older name of `numpy`."""
        return self.numpy()

    # The conversions are built on this class, so they can only be imported once it exists.

    def to_global(self, placement: Any = None, sbp: Any = None, **options: Any) -> Any:
        """`local_to_global` or `global_to_global`, whichever suits this tensor."""
        from braidflow._tensor.conversion.convert import to_global

        return to_global(self, placement, sbp, **options)

    def to_consistent(self, placement: Any = None, sbp: Any = None, grad_sbp: Any = None) -> Any:
        """The name of `to_global` up to OneFlow 0.6."""
        return self.to_global(placement, sbp, grad_sbp=grad_sbp)

    def local_to_global(self, placement: Any = None, sbp: Any = None, **options: Any) -> Any:
        """The global tensor of which this is this rank's piece."""
        from braidflow._tensor.conversion.convert import local_to_global

        return local_to_global(self, placement, sbp, **options)

    def global_to_global(self, placement: Any = None, sbp: Any = None, **options: Any) -> Any:
        """The same value in another layout."""
        from braidflow._tensor.conversion.convert import global_to_global

        return global_to_global(self, placement, sbp, **options)

    def to_local(self, *, copy: bool = False) -> Any:
        """This rank's piece of a global tensor."""
        from braidflow._tensor.conversion.convert import to_local

        return to_local(self, copy=copy)
