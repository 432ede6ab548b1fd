"""Tell a checkpoint of a run that has diverged from a sound one."""

from __future__ import annotations

import math
from pathlib import Path

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import CheckpointError
from braidflow._checkpoint import manifest
from braidflow._tensor.deferred.formulas import Formula, Reading, blocks, everything
from braidflow._tensor.layout.regions import Region


def of_values(formula: Formula, region: Region) -> str:
    """Return "nan" if a value is NaN, else "inf" if one is infinite, else "finite"."""
    found = "finite"
    for block in (
        blocks(region) if formula.dtype.is_floating_point or formula.dtype.is_complex else ()
    ):
        with torch_internals.real_tensors():
            values = Reading()(formula, block)
            values = values.abs() if values.is_complex() else values
            ends = torch.aminmax(values.float() if values.itemsize == 1 else values)
        if any(map(math.isnan, ends)):
            return "nan"
        found = "inf" if any(map(math.isinf, ends)) else found
    return found


def faults(folder: Path) -> tuple[float, float]:
    """Count the tensors with a NaN, and those with an infinity, which a sound mask may have too."""
    try:
        found = [
            {p.values or of_values(p.stored, everything(p.stored.shape)) for p in tensor.pieces}
            for tensor in manifest.from_folder(folder).tensors
        ]
    except CheckpointError:
        return math.inf, math.inf
    return sum("nan" in kinds for kinds in found), sum("inf" in kinds for kinds in found)
