"""Keep freed memory for the next step, instead of faulting it in from the system again."""

from __future__ import annotations

import ctypes
import functools
import os
import platform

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
