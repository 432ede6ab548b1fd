"""OneFlow's tensor methods that braidflow has no use for: offloading, and checks between ranks."""

from __future__ import annotations

import functools
import itertools
import warnings

from torch.utils.weak import WeakIdKeyDictionary

from braidflow._base.errors import LayoutError
from braidflow._tensor.comm import groups
from braidflow._tensor.local import Tensor
from braidflow._tensor.wrapper import local_piece

_homes = WeakIdKeyDictionary()
"""The device that each offloaded tensor or shard came from."""
_ids, _numbers = WeakIdKeyDictionary(), itertools.count(1)


@functools.cache
def install() -> None:
    """Give braidflow's tensors the methods, once."""
    for method in (offload, load, is_offloaded, global_id, check_meta_consistency):
        setattr(Tensor, method.__name__, method)


def offload(self: Tensor) -> None:
    """Move this tensor's values from its GPU to the CPU, in place, until `load`."""
    piece = local_piece(self)
    if piece.device.type == "cpu":
        warnings.warn("offload does nothing to a tensor that is on the CPU", stacklevel=2)
        return
    _homes[piece] = piece.device
    piece.data = piece.detach().cpu()


def load(self: Tensor) -> None:
    """Bring an offloaded tensor back to its GPU."""
    piece = local_piece(self)
    if not is_offloaded(self):
        warnings.warn("load does nothing to a tensor that is not offloaded", stacklevel=2)
        return
    piece.data = piece.detach().to(_homes[piece])
    del _homes[piece]


def is_offloaded(self: Tensor) -> bool:
    """Whether the tensor has been offloaded, and is still on the CPU."""
    return (piece := local_piece(self)) in _homes and piece.device.type == "cpu"


def global_id(self: Tensor) -> int:
    """A global tensor's number. Ranks that ask in the same order get the same numbers."""
    _require_global(self, "global_id")
    if self not in _ids:
        _ids[self] = next(_numbers)
    return _ids[self]


def check_meta_consistency(self: Tensor) -> None:
    """Raise on every rank unless all have the same shape, dtype and layout for this tensor."""
    _require_global(self, "check_meta_consistency")
    found = groups.gather_values(f"{tuple(self.shape)} {self.dtype} {self.placement} {self.sbp}")
    if len(set(found.values())) > 1:
        raise LayoutError(f"the ranks have different global tensors: {found}")


def _require_global(tensor: Tensor, method: str) -> None:
    if not tensor.is_global:
        raise LayoutError(f"only a global tensor has {method}: call to_global() first")
