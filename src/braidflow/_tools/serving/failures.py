"""Tell whose fault a failed run is: the request's, the memory's or the device's."""

from __future__ import annotations

import re

import torch

from braidflow._base.errors import InferenceInputError

# PyTorch raises most of these as a plain RuntimeError, so only their texts tell them apart.
_BAD_VALUE = re.compile("ZeroDivisionError|is not finite|index out of range")
_NO_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc|ALLOC(ATION)?_FAILED")
# After one of these, CUDA fails every call until the process ends.
_STICKY = re.compile(
    "device-side assert triggered|illegal memory access|illegal instruction|misaligned address"
    "|unspecified launch failure|launch timed out|uncorrectable|hardware stack error"
)


def is_about_values(error: Exception) -> bool:
    if isinstance(error, (InferenceInputError, torch.linalg.LinAlgError)):
        return True
    return type(error) in (RuntimeError, IndexError) and bool(_BAD_VALUE.search(str(error)))


def is_out_of_memory(error: Exception) -> bool:
    is_typed = isinstance(error, (MemoryError, torch.OutOfMemoryError))
    return is_typed or bool(_NO_MEMORY.search(str(error)))


def device_fault(error: Exception, device: torch.device) -> str | None:
    """After a run has failed, say what makes the device unusable, if anything does."""
    if is_about_values(error):
        return None
    if _STICKY.search(str(error)):
        return str(error).partition("\n")[0]
    if device.type == "cuda":
        try:  # cuBLAS and cuDNN report a broken device in words of their own.
            torch.cuda.synchronize(device)
        except RuntimeError as lasting:
            return None if is_out_of_memory(lasting) else str(lasting).partition("\n")[0]
    return None
