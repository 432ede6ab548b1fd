"""How the devices that a program names map to this run: to ranks, or all to one process."""

from __future__ import annotations

import numpy as np
import torch

from braidflow._compiler.ir.scope import Scope
from braidflow._oneflow.scopes.scope_symbols import symbol_of
from braidflow._tensor.comm import groups, world
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout.layout import (
    Layout,
    Placement,
    Sbp,
    Split,
    broadcast_on,
    checked_layout,
)
from braidflow._tensor.relayout import from_pieces


def has_real_ranks() -> bool:
    return world.get_world_size() > 1


def usable_type(device_tag: str) -> str:
    return "cuda" if device_tag != "cpu" and torch.cuda.is_available() else "cpu"


def placement_of(scope: Scope, device_type: str) -> Placement:
    """Return the scope's ranks, all of which the run must have."""
    named = symbol_of(scope).device_parallel_desc_symbol.placement
    placement = Placement(device_type, named.ranks)
    return checked_layout(placement, broadcast_on(placement).sbp).placement


def along_all_axes(placement: Placement, sbp: Sbp) -> Layout:
    return Layout(placement, [sbp] * len(placement.hierarchy))


def spread(value: torch.Tensor, layout: Layout | None, device: torch.device) -> torch.Tensor:
    """Lay out a value that every rank has."""
    return value.to(device) if layout is None else from_whole(value, layout)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values as a plain tensor on the CPU. Collective, if the tensor is global."""
    values = tensor._whole() if isinstance(tensor, GlobalTensor) else tensor
    return values.detach().as_subclass(torch.Tensor).cpu()


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Copy the values, since a later call may reuse their memory."""
    values = whole(tensor)
    return np.array((values.float() if values.dtype == torch.bfloat16 else values).numpy())


def as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C"))


def gather_arrays(own: dict[str, np.ndarray]) -> dict[int, dict[str, np.ndarray]]:
    """Give every rank the arrays of every rank, whose names and shapes may differ."""
    forms = groups.gather_values([[n, a.dtype.str, a.shape, a.nbytes] for n, a in own.items()])
    longest = max(1, *(sum(size for *_, size in each) for each in forms.values()))
    data = b"".join(array.tobytes() for array in own.values()).ljust(longest, b"\0")
    row = torch.frombuffer(bytearray(data), dtype=torch.uint8)[None]
    rows = whole(from_pieces(row, Layout(Placement.all("cpu"), [Split(0)]))).numpy()
    found: dict[int, dict[str, np.ndarray]] = {rank: {} for rank in forms}
    for rank, each in forms.items():
        start = 0
        for name, dtype, shape, size in each:
            found[rank][name] = rows[rank, start : start + size].copy().view(dtype).reshape(shape)
            start += size
    return found
