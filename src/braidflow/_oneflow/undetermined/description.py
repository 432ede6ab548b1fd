"""What OneFlow 0.4 knows of a tensor before it is determined."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from braidflow._oneflow import initializer_confs


class UndeterminedTensor:
    """The arguments of `Tensor(...)`, as attributes."""

    def __init__(
        self,
        shape: Iterable[int],
        dtype: torch.dtype,
        device: Any = None,
        requires_grad: bool = False,
        retain_grad: bool = False,
        placement: Any = None,
        sbp: Any = None,
        is_consistent: bool = False,
        is_lazy: bool = False,
        data_initializer: Any = None,
        numpy_data: Any = None,
    ) -> None:
        self.shape, self.dtype = torch.Size(tuple(shape)), dtype
        self.device = torch.device("cpu" if device is None else device)
        self.requires_grad, self.retain_grad = requires_grad, retain_grad
        self.placement, self.sbp = placement, sbp
        self.is_consistent, self.is_lazy = is_consistent, is_lazy
        self.numpy_data = numpy_data
        self._initializer: Callable[[], Any] | None = None
        if data_initializer is not None:
            self.data_initializer = data_initializer

    # Made on request, since most programs never need protobuf.
    @functools.cached_property
    def data_initializer(self) -> Any:
        if self._initializer is None:
            return initializer_confs.empty_initializer(self.dtype)
        return self._initializer()

    def _replace_initializer(self, make: Callable[[], Any]) -> None:
        vars(self).pop("data_initializer", None)
        self._initializer, self.numpy_data = make, None

    @property
    def is_cuda(self) -> bool:
        return (self.placement or self.device).type == "cuda"
