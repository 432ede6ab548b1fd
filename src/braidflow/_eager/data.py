"""The data loader, its collation and its samplers, where they differ from PyTorch's."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Sequence
from typing import Any, TypeVar

import torch.utils.data

from braidflow._base.rank_variables import get_rank, get_world_size
from braidflow._tensor.local import tag_all

_T = TypeVar("_T", covariant=True)


def default_collate(batch: Sequence[object]) -> Any:
    """Stack samples as PyTorch does, into braidflow tensors."""
    return tag_all(torch.utils.data.default_collate(batch))  # type: ignore[arg-type]


def default_convert(data: object) -> Any:
    """Turn the arrays in one sample into braidflow tensors."""
    return tag_all(torch.utils.data.default_convert(data), keep=data)


class DataLoader(torch.utils.data.DataLoader[_T]):
    """PyTorch's loader, with the same arguments, which by default yields braidflow tensors."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # OneFlow's default, which scripts spell out and PyTorch refuses without workers.
        if kwargs.get("prefetch_factor") == 2:
            del kwargs["prefetch_factor"]
        super().__init__(*args, **kwargs)
        if self.collate_fn is torch.utils.data.default_collate:
            self.collate_fn = default_collate
        elif self.collate_fn is torch.utils.data.default_convert:
            self.collate_fn = default_convert


class _SamplerType(ABCMeta):  # So that a sampler can also derive from `Sized` and the like.
    def __instancecheck__(cls, instance: object) -> bool:
        # The ready-made samplers are PyTorch's own classes.
        if cls is Sampler:
            return isinstance(instance, torch.utils.data.Sampler)
        return super().__instancecheck__(instance)


class Sampler(torch.utils.data.Sampler[_T], metaclass=_SamplerType):
    """The base of samplers. Unlike PyTorch's, it still takes a `data_source`."""

    def __init__(self, data_source: object = None) -> None:
        if data_source is not None:
            self.data_source = data_source


class DistributedSampler(torch.utils.data.DistributedSampler[_T]):
    """PyTorch's sampler; the rank and the number of replicas default to those of `flow.env`."""

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[object],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        num_replicas = get_world_size() if num_replicas is None else num_replicas
        rank = get_rank() if rank is None else rank
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
