"""All-reduce tensors of any dtype, including those that the transports lack."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from braidflow._tensor.comm import groups

_CARRIERS = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
}


def all_reduced(term: torch.Tensor, ranks: Sequence[int], reduction: str = "sum") -> torch.Tensor:
    """Return the reduction of the ranks' terms, as a new contiguous tensor."""
    carrier = _CARRIERS.get(term.dtype, term.dtype)
    total = term.to(carrier, copy=True, memory_format=torch.contiguous_format)
    if total.numel() and len(ranks) > 1:
        buffer = torch.view_as_real(total) if total.is_complex() else total
        groups.group(ranks, total.device.type).all_reduce(buffer, reduction)()
    return total.to(term.dtype)
