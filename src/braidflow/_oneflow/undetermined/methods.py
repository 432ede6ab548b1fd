"""The tensor methods of OneFlow 0.4 that inspect, change and end the undetermined state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from braidflow._base.errors import ArgumentTypeError
from braidflow._tensor.layout.layout import Placement, Sbp


@functools.cache
def determining() -> Any:
    from braidflow._oneflow.undetermined import determining as module

    return module


class DeferredMethods(torch.Tensor):
    _waiting: Any = None
    _built_deferred = False
    """Whether the tensor was made under `deferred()`, and so stands for the whole."""

    def _has_values(self) -> bool:
        return True

    def _materialize(self) -> None:
        """Compute the values that this rank holds."""

    @property
    def is_determined(self) -> bool:
        """False for a tensor of `Tensor(...)` or `deferred()` until its first use."""
        return self._waiting is None and self._has_values()

    def determine(self, determining_initializer: Callable[[Any], Any] | None = None) -> None:
        """Make an undetermined tensor real now, as `determining_initializer(self)` if given."""
        if self._waiting is not None or self._has_values() or determining_initializer is not None:
            waiting = determining().waiting_state(self, "determine")
            waiting.determiner = determining_initializer or waiting.determiner
            waiting.determine(self)
        self._materialize()

    def set_placement(self, placement: Placement) -> None:
        """Give an undetermined tensor its placement."""
        if not isinstance(placement, Placement):
            raise ArgumentTypeError(f"placement must be a flow.placement, not {placement!r}")
        self._change("set_placement", placement=placement)

    def set_sbp(self, sbp: Any) -> None:
        """Give an undetermined tensor its SBP."""
        if not all(isinstance(s, Sbp) for s in (sbp if isinstance(sbp, (list, tuple)) else [sbp])):
            raise ArgumentTypeError(f"sbp must be a flow.sbp value or a list of them, not {sbp!r}")
        self._change("set_sbp", sbp=sbp)

    def set_is_consistent(self, is_consistent: bool) -> None:
        """Say whether an undetermined tensor is to be global."""
        self._change("set_is_consistent", is_consistent=bool(is_consistent))

    def set_is_lazy(self, is_lazy: bool) -> None:
        """Say whether an undetermined tensor is to be part of a job."""
        self._change("set_is_lazy", is_lazy=bool(is_lazy))

    def set_data_initializer(self, data_initializer: Any) -> None:
        """Fill an undetermined tensor from an initializer, such as `ones_initializer()`."""
        self._change("set_data_initializer", data_initializer=data_initializer, numpy_data=None)

    def _change(self, method: str, **changes: Any) -> None:
        determining().waiting_state(self, method).change(self, **changes)

    def _described_as(self, name: str) -> Any:
        return None if self._waiting is None else getattr(self._waiting.description, name)

    @property
    def _undetermined_tensor(self) -> Any:
        if self._waiting is None:
            return None
        self._waiting.description.requires_grad = self.requires_grad
        return self._waiting.description

    @property
    def _local_or_consistent_tensor(self) -> torch.Tensor | None:
        return self if self._waiting is None else None

    @property
    def _determining_initializer(self) -> Callable[[Any], Any]:
        if self._waiting is not None and self._waiting.determiner is not None:
            return self._waiting.determiner
        if self._described_as("numpy_data") is None:
            return determining()._default_initializer_for_determining
        return determining()._numpy_initializer_for_determining

    def _construct_with_data(self, data: Any, dtype: Any = None, **options: Any) -> None:
        """Become an undetermined tensor that holds a copy of `data`."""
        determining().construct_with_data(self, data, {"dtype": dtype, **options})

    def _construct_determined_tensor_with_numpy(self, dtype: Any = None, **options: Any) -> None:
        """Become a determined local tensor that holds a copy of `numpy_data`."""
        determining().construct_determined(self, {"dtype": dtype, **options})
