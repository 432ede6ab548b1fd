"""Send what one rank has read to the others: a pickled outline to all, and each one its rows."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from braidflow._base import rank_variables
from braidflow._base.errors import ArgumentError, RankError
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.conversion.relayout import relayout
from braidflow._tensor.creation.sharded import number_batch
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on

_BATCHES = TransferTag("batches")
_ARRAY_KINDS = "biufc"


def outline_of_next(batches: Iterator[Any], tensors: list[torch.Tensor]) -> bytes | None:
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


class Assembler(pickle.Unpickler):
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
        batch = relayout(GlobalTensor._of(whole, spec, self._source), layout)
        number_batch(batch)
        return batch


def from_rank(reader: int, read: Callable[[], Any]) -> Any:
    """Return what one rank reads, on all."""
    if world.get_rank() == reader:
        try:
            value = read()
        except Exception as error:
            _broadcast(reader, (None, f"{type(error).__name__}: {error}"))
            raise
        return _broadcast(reader, (value, None))[0]
    value, failure = _broadcast(reader, None)
    if failure is not None:
        raise RankError(f"rank {reader} could not load a batch: {failure}")
    return value


def _broadcast(source: int, value: Any) -> Any:
    everyone = range(world.get_world_size())
    if len(everyone) == 1 or rank_variables.is_pretending():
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
