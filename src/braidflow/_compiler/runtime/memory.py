"""A step's memory: keep what it frees for the next step, and find tensors that overlap."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Sequence

import torch

from braidflow._tensor.layout.calls import TensorSpec

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def keep_freed_memory() -> None:
    """Tell glibc's allocator to keep large blocks on its heap, and not to shrink the heap.

    This holds for the whole process, so it waits for the first CPU graph, and
    `BRAIDFLOW_KEEP_MEMORY=0` turns it off. PyTorch's CUDA allocator already works this way.
    """
    if os.environ.get("BRAIDFLOW_KEEP_MEMORY") == "0" or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)


def overlap(tensors: Sequence[torch.Tensor | None], written: set[int]) -> tuple[int, int] | None:
    """Return the positions of two tensors that share memory, one of which is written to."""
    spans = sorted(
        (*_addresses(tensor), position)
        for position, tensor in enumerate(tensors)
        if tensor is not None and tensor.numel()
    )
    reach, furthest = 0, -1
    for start, stop, position in spans:
        if start < reach and not written.isdisjoint((position, furthest)):
            return furthest, position
        if stop > reach:
            reach, furthest = stop, position
    return None


def _addresses(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    spec = TensorSpec.of(tensor)
    return start, start + (spec.reach - spec.offset) * spec.dtype.itemsize
