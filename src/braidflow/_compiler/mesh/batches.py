"""A loader's batches as global tensors.

One rank reads each batch, whole, and sends the others their rows. If every rank read its own
rows, they would have to agree on the shuffle, on random transforms, and on how far a collate
function pads, and a rank without rows would have nothing to collate.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from braidflow._base.errors import ArgumentError, UnsuitableCheckpointError
from braidflow._checkpoint.random_state import DEFAULT_NAMES
from braidflow._compiler.mesh import replay
from braidflow._compiler.mesh.epoch import Epoch, from_rank, is_stateful, sampler_of
from braidflow._compiler.mesh.replay import EpochRecord, OrderSources
from braidflow._tensor.comm import world
from braidflow._tensor.layout.layout import Layout


class Batches:
    """What `Mesh.batches` returns. Each iteration is an epoch."""

    _follows_first_rank = True  # A load takes rank 0's state, on any number of ranks.

    def __init__(self, loader: Iterable[object], layout: Layout) -> None:
        if not isinstance(loader, Iterable) or isinstance(loader, (data.Dataset, torch.Tensor)):
            raise ArgumentError(
                f"batches takes a DataLoader or another iterable of batches, not "
                f"{type(loader).__name__}: wrap a dataset in a DataLoader, and give a "
                "single batch to mesh.batch"
            )
        if getattr(sampler_of(loader), "num_replicas", 1) > 1:
            raise ArgumentError(
                "batches splits each batch among the ranks itself, so a DistributedSampler "
                "would drop samples: remove it, pass shuffle=True to the loader, and make "
                "batch_size that of all ranks together"
            )
        self._loader, self._layout, self._sources = loader, layout, OrderSources(loader)
        self._latest: Epoch | None = None
        self._loaded: EpochRecord | None = None
        self._open_iterators, self._is_checkpointed, self._finishes_loaded = 0, False, False

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self._open_iterators += 1
        try:
            epoch = None
            while True:
                if epoch is None or self._loaded is not None:  # A load also moves an open loop.
                    epoch = self._next_epoch(is_open=epoch is not None)
                if (batch := epoch.next_batch()) is None:
                    return
                yield batch.load()
        finally:
            self._open_iterators -= 1

    @property
    def epoch(self) -> int:
        """The number, from 0, of the epoch that the next batch belongs to."""
        if (record := self._record()) is None:
            return 0
        return record.number + self._is_over(record)

    def epochs(self, total: int) -> Iterator[int]:
        """Yield the number of each epoch that remains, starting with an unfinished one.

        That epoch may have no batch left: then only the code after its loop is still to run.
        """
        first = self.epoch
        if self._loaded is not None and not self._loaded.has_ended:
            first, self._finishes_loaded = self._loaded.number, True
        yield from range(first, total)

    def state_dict(self) -> dict[str, Any]:
        """Return the order of the present epoch and the position in it.

        Every rank must call if the loader has a `state_dict` of its own.
        """
        self._is_checkpointed, record = True, self._record()
        states, unused = self._sources.states(), DEFAULT_NAMES - self._sources.used
        state: dict[str, object] = {
            "epoch": record and dataclasses.asdict(record),
            "sources": {name: each for name, each in states.items() if name not in unused},
        }
        if is_stateful(self._loader):
            state["loader"] = from_rank(0, self._loader.state_dict)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next batch be the one that followed when the state was taken.

        This sets the default generators that the loader draws from, since later epochs follow.
        """
        record = state_dict["epoch"] and EpochRecord(**copy.deepcopy(state_dict["epoch"]))
        if is_stateful(self._loader) and world.get_rank() == 0:
            self._loader.load_state_dict(state_dict["loader"])
        self._sources.restore(state_dict["sources"])
        self._sources.used |= state_dict["sources"].keys()
        self._loaded, self._is_checkpointed = record or EpochRecord(-1, has_ended=True), True
        self._finishes_loaded = False

    def _require_unread(self) -> None:
        """Called by `CheckpointManager.steps` before it resumes."""
        if self._open_iterators and not self._is_checkpointed:
            raise ArgumentError(
                "a batch was taken before the manager could resume: put steps() first in zip(), "
                "or look at a batch with next(iter(batches))"
            )

    def _record(self) -> EpochRecord | None:
        return self._loaded or (self._latest.record if self._latest else None)

    def _is_over(self, record: EpochRecord) -> bool:
        with contextlib.suppress(TypeError):  # A stream's length is unknown, or only a guess.
            if not isinstance(getattr(self._loader, "dataset", None), data.IterableDataset):
                return record.has_ended or record.position == len(self)
        return record.has_ended

    def _next_epoch(self, is_open: bool) -> Epoch:
        """Resume the loaded epoch or start the next. `is_open` means that a loop is under way."""
        loaded, latest = self._loaded, self._latest
        if isinstance(self._loader, Iterator) and latest and loaded in (None, latest.record):
            self._loaded = None
            return latest  # It cannot start again, so it has one epoch.
        number = latest.record.number + 1 if latest else 0
        if loaded is not None:
            number = loaded.number + 1
            if loaded.number >= 0:
                self._latest = resumed = self._replayed(loaded)
                # After its last batch an epoch is over, as `step // len(batches)` has it.
                is_same_loop = is_open and latest is not None and latest.record == loaded
                if not self._is_over(loaded) or is_same_loop or self._finishes_loaded:
                    self._loaded = None
                    return resumed
                if not loaded.has_ended and resumed.next_batch() is not None:
                    raise UnsuitableCheckpointError("the loader has more batches than its len()")
            else:
                replay.stop_workers(self._loader)
        before, epoch = self._latest, self._epoch(number)
        self._loaded, self._latest = None, epoch
        epoch.start()
        if before and epoch.has_persistent_workers and not epoch.record.starts_workers:
            last = dataclasses.asdict(dataclasses.replace(before.record, earlier=[]))
            epoch.record.earlier = [*before.record.earlier, last]
        return epoch

    def _replayed(self, saved: EpochRecord) -> Epoch:
        """Return an epoch that has been read again up to the saved position."""
        if not (epoch := self._epoch(saved.number)).replay(saved) and saved.earlier:
            warnings.warn(
                "persistent workers go on with their random numbers from epoch to epoch, so "
                f"resuming reads {len(saved.earlier)} earlier epochs again. With "
                "persistent_workers=False, it reads only the last",
                stacklevel=2,
            )
            for record in (EpochRecord(**each) for each in saved.earlier):
                if not self._epoch(record.number).replay(record):
                    break  # Their draws do not follow from the seed.
            (epoch := self._epoch(saved.number)).replay(saved)
        if (epoch.record.position, epoch.record.checksum) != (saved.position, saved.checksum):
            raise UnsuitableCheckpointError(
                f"the loader does not repeat the first {saved.position} batches of epoch "
                f"{saved.number}: its data or batch size has changed, or its order depends on "
                "state that is not saved. Give it state_dict() and load_state_dict(), or leave "
                "the batches out of the checkpoint to start a new epoch"
            )
        return epoch

    def _epoch(self, number: int) -> Epoch:
        return Epoch(self._loader, self._layout, self._sources, number)
