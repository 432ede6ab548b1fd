"""A sampler that gives each rank its own part of a dataset."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.utils.data

from braidflow._base.rank_variables import get_rank, get_world_size

__all__ = ["DistributedSampler"]

_T = TypeVar("_T", covariant=True)


class DistributedSampler(torch.utils.data.DistributedSampler[_T]):
    """PyTorch's sampler; the rank and the number of replicas default to those of `flow.env`."""

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        num_replicas = get_world_size() if num_replicas is None else num_replicas
        rank = get_rank() if rank is None else rank
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
