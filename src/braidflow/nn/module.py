"""The base class of modules."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from braidflow.functional.creation import tensor

__all__ = ["Module"]


class Module(torch.nn.Module):
    """A `torch.nn.Module` with OneFlow's defaults, whose tensors can be made global."""

    def state_dict(  # type: ignore[override]
        self, destination: Any = None, prefix: str = "", keep_vars: bool = True
    ) -> dict[str, Any]:
        """The parameters and buffers themselves; with `keep_vars=False`, detached views."""
        return super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As in PyTorch; the values may also be NumPy arrays."""
        return super().load_state_dict(self._with_arrays_as_tensors(state_dict), strict, assign)

    def _with_arrays_as_tensors(self, state_dict: Any) -> Any:
        if not isinstance(state_dict, Mapping):
            return state_dict
        arrays = {k: v for k, v in state_dict.items() if isinstance(v, (np.ndarray, np.generic))}
        if not arrays:
            return state_dict
        # A shallow copy keeps the version numbers that PyTorch attaches to a state dict.
        converted = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
        targets = self.state_dict()
        for key, array in arrays.items():
            target = targets.get(key)
            if target is not None and not isinstance(target, torch.Tensor):
                continue  # A module's extra state is its own to read.
            is_global = getattr(target, "is_global", False)
            layout = {name: getattr(target, name) for name in ("placement", "sbp") if is_global}
            converted[key] = tensor(np.asarray(array), **layout)
        return converted

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Fill the gradients with zeros, or drop them."""
        super().zero_grad(set_to_none)

    def to_global(self, placement: Any = None, sbp: Any = None) -> Self:
        """Give every parameter, gradient and buffer this layout, in place."""
        from braidflow.tensor.convert import to_global

        return to_global(self, placement, sbp)

    def to_consistent(self, placement: Any = None, sbp: Any = None) -> Self:
        """The name of `to_global` up to OneFlow 0.6."""
        return self.to_global(placement, sbp)

    def to_local(self) -> Self:
        """Replace every global parameter, gradient and buffer by this rank's piece."""
        from braidflow.tensor.convert import to_local

        return to_local(self)
