"""What `to_local` returns where it cannot share memory with the global tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from braidflow import _torch
from braidflow.errors import LayoutError
from braidflow.tensor.local import Tensor


class CopiedPiece(Tensor):
    """A write to it, or to a view of it, would never reach the global tensor, so it raises."""

    @classmethod
    def _of(cls, piece: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):  # Inference tensors do not count their writes.
            copy = piece.clone()
        copy.__class__ = cls
        return copy

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = _torch.tree_flatten((args, kwargs))[0]
        pieces = [leaf for leaf in given if type(leaf) is cls]
        before = list(map(_torch.version, pieces))
        result = super().__torch_function__(func, types, args, kwargs)
        if list(map(_torch.version, pieces)) != before:
            raise LayoutError(
                "this piece is a copy, since data had to move to make it, so the write is lost. "
                "Write to the global tensor itself, or take to_local(copy=True) to keep a copy"
            )
        for leaf in _torch.tree_flatten(result)[0]:
            if type(leaf) is Tensor and _memory(leaf) in map(_memory, pieces):
                leaf.__class__ = cls
        return result

    def numpy(self, *, force: bool = True) -> np.ndarray:
        array = super().numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.as_subclass(Tensor).detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _memory(tensor: torch.Tensor) -> object:
    with _torch.no_torch_functions():
        # Empty shards all have the address 0, and nothing is lost by writing to one.
        return (tensor.layout == torch.strided and tensor.untyped_storage().data_ptr()) or object()
