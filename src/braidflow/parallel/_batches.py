"""A loader's batches as global tensors.

One rank reads each batch, whole, and sends the others their rows. If every rank read its own
rows, they would have to agree on the shuffle, on random transforms, and on how far a collate
function pads, and a rank without rows would have nothing to collate.
"""

from __future__ import annotations

import copy
import functools
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from braidflow import _ranks
from braidflow.comm import groups, world
from braidflow.comm.purpose import Purpose
from braidflow.errors import ArgumentError, RankError
from braidflow.sbp.calls import TensorSpec
from braidflow.sbp.layout import Layout, broadcast_on
from braidflow.sbp.placement import Placement
from braidflow.tensor.conversion.relayout import relayout
from braidflow.tensor.global_tensor import GlobalTensor

_BATCHES = Purpose("batches")
_ARRAY_KINDS = "biufc"


class Batches:
    """What `Mesh.batches` returns. Each iteration is an epoch."""

    def __init__(self, loader: Iterable[Any], layout: Layout) -> None:
        if not isinstance(loader, Iterable) or isinstance(loader, (data.Dataset, torch.Tensor)):
            raise ArgumentError(
                f"batches takes a DataLoader or another iterable of batches, not "
                f"{type(loader).__name__}: wrap a dataset in a DataLoader, and give a "
                "single batch to mesh.batch"
            )
        if getattr(_sampler_of(loader), "num_replicas", 1) > 1:
            raise ArgumentError(
                "batches splits each batch among the ranks itself, so a DistributedSampler "
                "would drop samples: remove it, pass shuffle=True to the loader, and make "
                "batch_size that of all ranks together"
            )
        self._loader, self._layout = loader, layout
        self._turns = _Turns(loader) if isinstance(loader, data.DataLoader) else None

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        readers: tuple[int, ...] = (0,)
        own = _lazily(self._loader)
        members = self._layout.members
        if self._turns is not None and self._turns.can_share(members):
            readers, own = members, self._turns.deal(members)
        for reader in itertools.cycle(readers):
            tensors: list[torch.Tensor] = []
            outline = _from_rank(reader, functools.partial(_outline_of_next, own, tensors))
            if outline is None:
                return
            yield _Assembler(outline, tensors, reader, self._layout).load()


def _lazily(loader: Iterable[Any]) -> Iterator[Any]:
    yield from loader  # A rank that does not read starts no workers.


def _sampler_of(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is None:
        return getattr(loader, "sampler", None)
    return getattr(batch_sampler, "sampler", batch_sampler)


class _Turns:
    """Deals an epoch's batches to the ranks in turn, so that all their workers are used."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._loader = loader
        self._share: list[list[int]] = []
        self._own: data.DataLoader[Any] | None = None

    def can_share(self, ranks: tuple[int, ...]) -> bool:
        """Other samplers may be endless, and other loaders may do anything."""
        loader = self._loader
        return (
            len(ranks) > 1
            and not _ranks.is_pretending()
            and loader.num_workers > 0
            and type(loader).__iter__ is data.DataLoader.__iter__
            and type(loader.batch_sampler) is data.BatchSampler
            and type(_sampler_of(loader)).__module__ == data.RandomSampler.__module__
        )

    def deal(self, ranks: tuple[int, ...]) -> Iterator[Any]:
        seed, batches = _from_rank(0, self._plan)
        if self._own is None:
            self._own = copy.copy(self._loader)
            vars(self._own).update(batch_sampler=self._share, _iterator=None)
        if (rank := world.get_rank()) in ranks:
            self._share[:] = batches[ranks.index(rank) :: len(ranks)]
        # Workers are seeded with this generator's first draw, plus their number.
        self._own.generator = torch.Generator().manual_seed(seed + rank)
        return _lazily(self._own)

    def _plan(self) -> tuple[int, list[list[int]]]:
        """Draw as the loader itself would: first its workers' seed, unless they live on."""
        loader, seed = self._loader, torch.zeros((), dtype=torch.int64, device="cpu")
        if self._own is None or not loader.persistent_workers:
            seed.random_(generator=loader.generator)
        return int(seed), list(loader.batch_sampler or ())


def _outline_of_next(batches: Iterator[Any], tensors: list[torch.Tensor]) -> bytes | None:
    """Pickle the next batch without its tensors, which go to the list. Return None at the end."""

    class Outliner(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
                value = torch.from_numpy(value.copy())
            if not isinstance(value, torch.Tensor):
                return None
            if isinstance(value, GlobalTensor) or value.layout != torch.strided:
                raise ArgumentError("a loader's batches must hold dense, local tensors")
            tensors.append(value)
            return tuple(value.shape), value.dtype

    for batch in batches:
        Outliner(outline := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(batch)
        return outline.getvalue()
    return None


class _Assembler(pickle.Unpickler):
    """Rebuilds a batch on every rank, with a global tensor in each tensor's place."""

    def __init__(self, outline: bytes, tensors: list[Any], reader: int, layout: Layout) -> None:
        super().__init__(io.BytesIO(outline))
        self._tensors, self._layout = iter(tensors), layout
        self._source = broadcast_on(Placement("cpu", [reader]))

    def persistent_load(self, description: Any) -> GlobalTensor:
        shape, dtype = description
        if (whole := next(self._tensors, None)) is not None:
            whole = whole.detach().cpu().contiguous().as_subclass(torch.Tensor)
        spec = TensorSpec.dense(shape, dtype, torch.device("cpu"))
        layout = self._layout if shape else broadcast_on(self._layout.placement)
        return relayout(GlobalTensor._of(whole, spec, self._source), layout)


def _from_rank(reader: int, read: Callable[[], Any]) -> Any:
    """Return what one rank reads, on all. Generators that were alike stay alike."""
    if world.get_rank() == reader:
        before = torch.get_rng_state()
        try:
            value = read()
        except Exception as error:
            _broadcast(reader, (None, None, f"{type(error).__name__}: {error}"))
            raise
        after = torch.get_rng_state()
        _broadcast(reader, (value, None if after.equal(before) else (before, after), None))
        return value
    value, states, failure = _broadcast(reader, None)
    if failure is not None:
        raise RankError(f"rank {reader} could not load a batch: {failure}")
    if states is not None and torch.get_rng_state().equal(states[0]):
        torch.set_rng_state(states[1])
    return value


def _broadcast(source: int, value: Any) -> Any:
    everyone = range(world.get_world_size())
    if len(everyone) == 1 or _ranks.is_pretending():
        return value
    group = groups.group(everyone)
    with _BATCHES:
        if world.get_rank() == source:
            message = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
            for part in (torch.tensor([len(message)], device="cpu"), message):
                group.exchange({rank: part for rank in everyone if rank != source}, {})()
            return value
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        group.exchange({}, {source: size})()
        message = size.new_empty(int(size), dtype=torch.uint8)
        group.exchange({}, {source: message})()
    return pickle.loads(message.numpy().data)
