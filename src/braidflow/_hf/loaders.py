"""Loaders of whole batches. Rank 0 reads each, so the ranks cannot disagree on a random one."""

from __future__ import annotations

import copy
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils import data
from transformers.trainer_pt_utils import LengthGroupedSampler, find_batch_size

from braidflow._base.errors import ArgumentError
from braidflow._checkpoint import random_state
from braidflow._compiler.mesh.epoch import from_rank, sampler_of
from braidflow._tensor.comm import world


def widened(loader: data.DataLoader[Any], devices: int) -> data.DataLoader[Any]:
    """Return the loader of one process whose batches are those of all devices together."""
    if getattr(sampler_of(loader), "num_replicas", 1) > 1:
        raise ArgumentError(
            "the Trainer splits each batch among the ranks, so a DistributedSampler would drop "
            "samples: remove it"
        )
    if devices == 1:
        return loader
    names = inspect.signature(data.DataLoader).parameters.keys()
    options = {name: getattr(loader, name) for name in names - {"shuffle", "batch_sampler"}}
    if loader.batch_size is not None:
        options["batch_size"] *= devices
        if isinstance(loader.dataset, data.IterableDataset):
            del options["sampler"]
        elif isinstance(loader.sampler, LengthGroupedSampler):
            options["sampler"] = sampler = copy.copy(loader.sampler)
            sampler.batch_size *= devices
    elif loader.batch_sampler is not None:
        joined = _JoinedBatches(loader.batch_sampler, devices)
        options |= {"batch_size": 1, "sampler": None, "batch_sampler": joined}
    else:
        raise ArgumentError(
            "a loader with batch_size=None makes batches that cannot be joined: make each that of "
            'all ranks together, and set accelerator_config={"split_batches": True}'
        )
    return data.DataLoader(**options)


class _JoinedBatches:
    """A batch sampler whose batches are several of another's."""

    def __init__(self, batch_sampler: Any, count: int) -> None:
        self.sampler, self._count = batch_sampler, count  # Accelerate sets the epoch of `sampler`.
        self.batch_size = (getattr(batch_sampler, "batch_size", None) or 1) * count

    def __len__(self) -> int:
        return math.ceil(len(self.sampler) / self._count)

    def __iter__(self) -> Iterator[list[object]]:
        batches = iter(self.sampler)
        while joined := [i for batch in itertools.islice(batches, self._count) for i in batch]:
            yield joined


class SharedLoader:
    """Stands for one of Accelerate's loaders, and yields rank 0's batches on every rank."""

    _is_accelerate_prepared = True

    def __init__(self, loader: DataLoaderShard, device: torch.device | None, counts: bool) -> None:
        """With `counts`, the last batch's rows are counted, as for a dataset without a length."""
        self._loader, self._device, self._counts = loader, device, counts

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def skipping(self, count: int) -> SharedLoader:
        return SharedLoader(skip_first_batches(self._loader, count), self._device, self._counts)

    def __iter__(self) -> Iterator[object]:
        loader, is_reader = self._loader, world.get_rank() == 0
        batches, generators = iter(loader), random_state.defaults()

        def read() -> tuple[list[object], bool, dict[str, object]]:
            found = list(itertools.islice(batches, 1))
            states = {name: random_state.state_of(each) for name, each in generators.items()}
            return found, loader.end_of_dataloader, states

        if not is_reader:
            loader.begin()
        while True:
            found, loader.end_of_dataloader, states = from_rank(0, read)
            # A step's own draws must be alike on all ranks, whatever the collator has drawn.
            for name, state in () if is_reader else states.items():
                random_state.set_state(generators[name], state)
            if not found:
                break
            if self._counts and loader.end_of_dataloader:
                loader.remainder = find_batch_size(found[0]) or -1
            yield send_to_device(found[0], self._device, loader._non_blocking)
        if not is_reader:
            loader.end()
