"""Accumulation that is not exact: cut every input, so that `build` sees one micro-batch."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from braidflow._base.errors import GraphSetupError
from braidflow._compiler.ir.job import Cut, Join, Origin, Value, stack_of
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor import random_ops
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, shifted
from braidflow._tensor.relayout import relayout
from braidflow._tensor.wrapper import layout_of, spec_of


class MicroBatches:
    """Cuts a step's inputs and joins its outputs.

    All inputs are cut alike: in order, or shard by shard as in OneFlow, so that no row moves.
    """

    def __init__(
        self,
        recorder: Recorder,
        count: int,
        inputs: Mapping[str, torch.Tensor],
        by_shard: bool = True,
    ) -> None:
        self._recorder, self._count, self._by_shard = recorder, count, by_shard
        for name, tensor in inputs.items():
            shape = spec_of(tensor).shape
            if not shape and not by_shard:
                continue
            if not shape or shape[0] % count:
                advice = (
                    "pass it as a Python number or a buffer" if not shape else _advice(shape[0])
                )
                raise GraphSetupError(
                    f"{name} has shape {shape}, which cannot be cut along axis 0 into {count} "
                    f"micro-batches: {advice}"
                )
        shapes = (spec_of(tensor).shape for tensor in inputs.values())
        self._rows = [shape[0] // count for shape in shapes if shape]
        self._is_local = bool(inputs) and not any(map(layout_of, inputs.values()))
        self.shards = self._even_shards(max(map(_shards, inputs.values()), default=1))

    def cut(self, batch: torch.Tensor) -> torch.Tensor:
        if not batch.ndim:
            return batch
        count, shards, layout = self._count, self.shards, layout_of(batch)
        rows, rest = batch.shape[0] // count, batch.shape[1:]
        with self._recorder.at(Origin(current_scope(), phase="prepare")), torch.no_grad():
            stacked = batch.reshape(shards, count, rows // shards, *rest).transpose(0, 1)
            stacked = stacked.contiguous().view(count, rows, *rest)
            if layout is not None:
                stacked = relayout(stacked, shifted(layout, 1))
        lazy = self._entry(stacked, layout)
        return lazy.requires_grad_().clone() if batch.requires_grad else lazy

    def take(self, stacked: torch.Tensor, layout: Layout | None) -> torch.Tensor:
        """Return the micro-batch of an input that comes with an axis for them."""
        part = self._entry(stacked, layout)
        if not self._rows and part.ndim:  # The outputs are joined as if it had been cut.
            self._rows, self._is_local = [len(part)], layout is None
            self.shards = self._even_shards(_shards(part))
        return part

    def _entry(self, stacked: torch.Tensor, layout: Layout | None) -> torch.Tensor:
        part = Value(TensorSpec.dense(stacked.shape[1:], stacked.dtype, stacked.device), layout)
        self._recorder.append(Cut(), [stacked], [part])
        return self._recorder.tensor(part)

    def _even_shards(self, shards: int) -> int:
        even = self._by_shard and all(rows % shards == 0 for rows in self._rows)
        # Otherwise which rows share a micro-batch would depend on the layout.
        return shards if even and not random_ops.is_layout_independent() else 1

    def join(self, output: torch.Tensor) -> torch.Tensor:
        part, count = self._recorder.lazy(output), self._count
        stacked = stack_of(part._value, count)
        self._recorder.append(Join(), [part], [stacked])
        joined: torch.Tensor = self._recorder.tensor(stacked)
        if not part.ndim:
            return joined
        rows, *rest = part.shape
        has_rows = _shards(part) > 1 or any(each and rows % each == 0 for each in self._rows)
        shards = _shards(part) if self._is_local else self.shards if has_rows else 1
        shards = 1 if rows % shards else shards
        with self._recorder.at(Origin(current_scope(), phase="update")):
            joined = joined.view(count, shards, rows // shards, *rest).transpose(0, 1)
            return joined.contiguous().view(count * rows, *rest)


def _shards(tensor: torch.Tensor) -> int:
    """Return the number of parts into which the tensor's rows are split."""
    return layout.parts_along(0) if (layout := layout_of(tensor)) else 1


def _advice(rows: int) -> str:
    divisors = [count for count in range(1, min(rows, 64) + 1) if rows % count == 0]
    return f"change the batch size, or set_gradient_accumulation_steps to one of {divisors}"
