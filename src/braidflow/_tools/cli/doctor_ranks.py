"""What each of `braidflow doctor`'s two ranks runs: an all-reduce on every transport at hand."""

from __future__ import annotations

import sys

import torch

from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.backends import BackendGroup

_RANKS = (0, 1)


def _try(transport: str, group: groups.Group, device_type: str = "cpu") -> None:
    values = torch.arange(1000.0, device=world.device_for(device_type))
    total = values * (world.get_rank() + 1)
    group.all_reduce(total)()
    if not torch.equal(total, values * 3):
        sys.exit(f"an all-reduce through {transport} gave rank {world.get_rank()} a wrong sum")
    if world.get_rank() == 0:
        print(f"two ranks  all-reduce through {transport}: correct")


def _main() -> None:
    usual = groups.group(_RANKS)
    if isinstance(usual, BackendGroup):
        _try("gloo (shared memory is off or unavailable)", usual)
    else:
        _try("shared memory", usual)
        _try("gloo", BackendGroup(_RANKS, "cpu"))
    if torch.cuda.device_count() >= len(_RANKS):
        _try("NCCL", groups.group(_RANKS, "cuda"), "cuda")


if __name__ == "__main__":
    _main()
