"""The default generators' state as a tensor, with a row for each rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import xxhash

from braidflow import _torch
from braidflow.comm import world
from braidflow.sbp.calls import TensorSpec
from braidflow.sbp.kinds import Split
from braidflow.sbp.layout import Layout
from braidflow.sbp.placement import Placement
from braidflow.tensor.global_tensor import GlobalTensor
from braidflow.tensor.local import tag

_GPU_BYTES = 17  # A row ends in a flag for a GPU in use, then that generator's seed and offset.


def capture(is_global: bool) -> torch.Tensor:
    """Nothing is sent: each rank holds its own row."""
    with _torch.real_tensors():
        gpu = torch.zeros(_GPU_BYTES, dtype=torch.uint8, device="cpu")
        if torch.cuda.is_initialized():
            gpu[0], gpu[1:] = 1, torch.cuda.get_rng_state()
        row = torch.cat([torch.get_rng_state(), gpu])[None]
        if not is_global:
            return tag(row)
        spec = TensorSpec.dense((world.get_world_size(), row.shape[1]), row.dtype, row.device)
        return GlobalTensor._of(row, spec, Layout(Placement.all("cpu"), [Split(0)]))


def restorer(saved: Any) -> Callable[[], None]:
    """Check a state, and return the function that restores it.

    Generators that were alike stay alike on more ranks. If they differed, a new rank gets a
    seed of its own.
    """
    rows = torch.from_numpy(
        saved.numpy() if isinstance(saved, GlobalTensor) else saved.cpu().numpy()
    )
    rank = world.get_rank()
    row = rows[rank % len(rows)].clone()
    cpu, gpu = row[:-_GPU_BYTES].clone(), row[-_GPU_BYTES:]
    torch.Generator().set_state(cpu)

    def restore() -> None:
        if rank >= len(rows) and not bool((rows == row).all()):
            torch.manual_seed(xxhash.xxh3_64_intdigest(row.numpy().data, seed=rank))
            return
        torch.set_rng_state(cpu)
        if gpu[0] and torch.cuda.is_available():
            torch.cuda.set_rng_state(gpu[1:].clone())

    return restore
