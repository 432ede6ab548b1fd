"""What `to_local` returns where it cannot share memory with the global tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.errors import LayoutError
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.local import Tensor


class CopiedPiece(Tensor):
    """Raises where it would act unlike shared memory: on a write, and on a read of old values."""

    _is_current: Callable[[], bool] = staticmethod(lambda: True)

    @classmethod
    def _of(cls, piece: torch.Tensor, source: GlobalTensor) -> torch.Tensor:
        with torch.inference_mode(False):  # Inference tensors do not count their writes.
            copy: Any = piece.clone()
        copy.__class__, copy._is_current = cls, _watch_for_writes(source)
        return copy

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = torch_internals.tree_flatten((args, kwargs))[0]
        pieces = [leaf for leaf in given if type(leaf) is cls]
        if not all(piece._is_current() for piece in pieces):
            raise LayoutError(
                "this piece is a copy, since data had to move to make it, and the global tensor "
                "has changed since. Call to_local() again, or to_local(copy=True) to keep a copy"
            )
        before = list(map(torch_internals.version, pieces))
        result = super().__torch_function__(func, types, args, kwargs)
        if list(map(torch_internals.version, pieces)) != before:
            raise LayoutError(
                "this piece is a copy, since data had to move to make it, so the write is lost. "
                "Write to the global tensor itself, or take to_local(copy=True) to keep a copy"
            )
        for leaf in torch_internals.tree_flatten(result)[0]:
            for piece in pieces:
                if type(leaf) is Tensor and _memory(leaf) == _memory(piece):
                    leaf.__class__, vars(leaf)["_is_current"] = cls, piece._is_current
        return result

    def numpy(self, *, force: bool = True) -> np.ndarray:
        array = super().numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.as_subclass(Tensor).detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _watch_for_writes(source: GlobalTensor) -> Callable[[], bool]:
    """Return a test that nothing has written to the tensor which holds the source's values."""
    while source._copied is not None:
        source = source._copied._base
    writes, shard = source._writes, source._local

    def counts() -> tuple[int, ...]:
        return writes[0], torch_internals.version(source), torch_internals.version(shard)

    before = counts()
    return lambda: counts() == before


def _memory(tensor: torch.Tensor) -> object:
    with torch_internals.no_torch_functions():
        # Empty shards all have the address 0, and nothing is lost by writing to one.
        return (tensor.layout == torch.strided and tensor.untyped_storage().data_ptr()) or object()
