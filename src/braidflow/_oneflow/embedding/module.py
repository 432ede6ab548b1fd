"""The embedding modules: their lookups, eager and recorded, and their state dicts."""

from __future__ import annotations

import datetime
import functools
import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder, this_thread
from braidflow._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    TensorKindError,
    UnsuitableCheckpointError,
)
from braidflow._checkpoint import files
from braidflow._checkpoint.together import gather_all, run_together
from braidflow._compiler.ir.job import HostCall, Origin
from braidflow._compiler.ir.scope import current_scope
from braidflow._compiler.trace.host_calls import call_on_host
from braidflow._compiler.trace.recorder import Recorder
from braidflow._eager.nn.module import Module
from braidflow._oneflow.embedding.keys import Keys, Rows
from braidflow._oneflow.embedding.optimizers import RowTrainer
from braidflow._oneflow.embedding.options import Initializer, Options, StoreSettings, absolute
from braidflow._oneflow.embedding.stores import rows_in_a_part
from braidflow._oneflow.embedding.table import Table
from braidflow._tensor.deferred import DeferredTensor
from braidflow._tensor.formulas import evaluate, everything
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, Split, broadcast_on
from braidflow._tensor.local import Parameter
from braidflow._tensor.relayout import from_pieces, relayout, to_piece
from braidflow._tensor.wrapper import layout_of, mixed_error, spec_of

_SNAPSHOT, _OPTIONS = "OneEmbeddingSnapshot", "OneEmbeddingKeyValueOptions"
_KEYS, _ROWS = "OneEmbeddingKeys-", "OneEmbeddingRows-"
_CPU = torch.device("cpu")


class Embedding(Module):
    """Maps keys to rows, which are made at their first use and spread over all ranks.

    `embedding_dim` is a width, or a list of the columns' widths. All `tables` share one space of
    keys, and differ only in their initializers. The one parameter, `shadow`, stands for the rows
    in an optimizer. Every rank must make every call.
    """

    def __init__(
        self,
        name: str,
        embedding_dim: int | Sequence[int],
        dtype: torch.dtype,
        key_type: torch.dtype,
        tables: Sequence[Options] | None,
        store_options: Options,
        default_initializer: Options | None = None,
        padding_idx: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        initializer = Initializer(embedding_dim, tables, default_initializer, seed)
        settings = StoreSettings.of(store_options, initializer.width)
        self._table = Table(name, dtype, key_type, initializer, settings, padding_idx)
        self._trainer = RowTrainer(self._table, in_graph=False)
        self._graph_trainer = RowTrainer(self._table, in_graph=True)
        self._caches = store_options["kv_store"].get("caches")
        self.name, self.dtype, self.key_type = name, dtype, key_type
        self.embedding_dim, self.num_tables = initializer.width, initializer.tables
        self.padding_idx, self.seed = padding_idx, seed
        self.shadow = Parameter(torch.zeros(1, dtype=torch.float32))

    def extra_repr(self) -> str:
        return f"{self.name!r}, embedding_dim={self.embedding_dim}, tables={self.num_tables}"

    def forward(self, ids: Tensor, table_ids: Tensor | None = None) -> Tensor:
        """Return the rows of `ids`, as `(*ids.shape, width)`. Global ones are split along axis 0.

        `table_ids` has the shape of the last axes of `ids`. Without it, the tables take turns.
        """
        self._check_ids(ids, table_ids)
        shadow: Tensor = self.shadow
        if (recorder := active_recorder()) is not None:
            shadow = recorder.lazy(shadow)
        if trains := shadow.requires_grad and torch.is_grad_enabled():
            self._check_shadow(shadow, ids)
            self._begin_step()
        if not ids.ndim:
            rows = self._rows(shadow, ids[None], table_ids, trains)[0]
        else:
            rows = self._rows(shadow, ids, table_ids, trains)
        if trains and recorder is None and self.training:
            self._trainer.awaits_step = True
        return rows

    def _check_ids(self, ids: Tensor, table_ids: Tensor | None) -> None:
        if not isinstance(ids, Tensor) or not isinstance(table_ids, Tensor | None):
            raise ArgumentTypeError(f"{self.name} takes its ids and table_ids as tensors")
        if ids.dtype != self.key_type:
            raise ArgumentError(f"the key_type of {self.name} is {self.key_type}, not {ids.dtype}")
        if table_ids is None:
            return
        fits = table_ids.shape == ids.shape[max(ids.ndim - table_ids.ndim, 0) :]
        if not fits or table_ids.is_floating_point() or table_ids.is_complex():
            raise ArgumentError(
                f"table_ids are integers for the last axes of ids {tuple(ids.shape)}, not "
                f"{table_ids.dtype} of shape {tuple(table_ids.shape)}"
            )
        if layout_of(table_ids) and not layout_of(ids):
            raise TensorKindError(f"{self.name} got global table_ids for local ids")

    def _check_shadow(self, shadow: Tensor, ids: Tensor) -> None:
        """Refuse a lookup whose gradients would not train the rows as they do the rest."""
        layouts, has_peers = [layout_of(shadow), layout_of(ids)], self._table.ranks > 1
        if shadow.element_size() < 4:
            raise ArgumentError(
                f"the shadow of {self.name} is {shadow.dtype}, and its rows are float32: call "
                "float() on the embedding, or use a graph's enable_amp"
            )
        if has_peers and self.training and layouts.count(None) == 1:
            raise mixed_error(self.name, [spec_of(shadow), spec_of(ids)], layouts)
        if has_peers and layouts[0] is None and torch_internals.has_accumulation_hooks(shadow):
            raise TensorKindError(
                f"DistributedDataParallel cannot average the gradients of the rows of {self.name}: "
                "make the model and the batch global instead"
            )

    def _begin_step(self) -> None:
        """Drop the gradients that a skipped or failed step has left behind."""
        if isinstance(recorder := active_recorder(), Recorder):
            call = HostCall("one_embedding_zero_grad", self._graph_trainer.discard)
            if not any(op.action == call for op in recorder.ops):
                with recorder.at(Origin(current_scope(), phase="prepare")):
                    call_on_host(call, [], [])
        elif torch_internals.backward_node_number() is None:  # Or else it is a recomputation.
            if self.training and self._trainer.awaits_step:
                raise ArgumentError(
                    f"{self.name} has had a training forward since its last step. To train "
                    "eagerly, call step() of flow.one_embedding.Optimizer(optimizer, [embedding]) "
                    "after each; only to look rows up, use eval() or no_grad()"
                )
            if not self._trainer.awaits_step or self.shadow.grad is None or not self.shadow.grad:
                self._forget_gradients()

    def _rows(self, shadow: Tensor, ids: Tensor, table_ids: Tensor | None, trains: bool) -> Tensor:
        table = self._table
        trainer = self._trainer if active_recorder() is None else self._graph_trainer
        # Each rank's gradient of a global shadow is a term of a sum, so only one gives the norm.
        reports = layout_of(shadow) is None or table.rank == 0
        if not trains:
            shadow = shadow.detach()
        elif (layout := layout_of(shadow)) is not None:
            everywhere = broadcast_on(Placement.all(layout.placement.type))
            shadow = to_piece(
                shadow if layout is everywhere else relayout(shadow, everywhere), everywhere
            )
        if (given := layout_of(ids)) is None:
            return _Lookup.apply(shadow, ids, table_ids, table, trainer, 0, reports)
        split = Layout(Placement.all(given.placement.type), [Split(0)])
        first, last = regions.balanced(len(ids), table.ranks, table.rank)
        if table_ids is not None and layout_of(table_ids) is not None:
            is_cut = table_ids.ndim == ids.ndim
            table_ids = to_piece(table_ids, split if is_cut else broadcast_on(split.placement))
        elif table_ids is not None and table_ids.ndim == ids.ndim:
            table_ids = table_ids[first:last]
        start, own = first * math.prod(ids.shape[1:]), to_piece(ids, split)
        rows = _Lookup.apply(shadow, own, table_ids, table, trainer, start, reports)
        whole = TensorSpec.dense((*ids.shape, table.width), rows.dtype, rows.device)
        rows = from_pieces(rows, split, whole)
        return (
            rows if given.placement == split.placement else relayout(rows, given.plain().reduced())
        )

    def _join_graph(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Have a graph's updates cover the rows. If no optimizer has the shadow, any may get it."""
        holders = [
            o for o in optimizers for g in o.param_groups for p in g["params"] if p is self.shadow
        ]
        for optimizer in holders or optimizers:
            self._graph_trainer.follow(optimizer, self.shadow)

    def save_snapshot(self, snapshot_name: str) -> None:
        """Write all rows, with their optimizer state, under the persistent path."""
        self._table.save(snapshot_name)

    def load_snapshot(self, snapshot_name: str) -> None:
        """Replace all rows by those of a snapshot, which other numbers of ranks may have saved."""
        self._table.load(snapshot_name)
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        self._trainer.discard()
        self._graph_trainer.discard()
        self.shadow.grad = None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Take a snapshot and name it, as in OneFlow. A manager's checkpoint gets the rows."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        table = self._table
        if this_thread.state_dict_use == "checkpoint":
            destination.update((prefix + name, each) for name, each in _as_tensors(table))
        elif this_thread.state_dict_use is None:
            name = gather_all(datetime.datetime.now().strftime("%Y-%m-%d-%H-%M-%S-%f"))[0]
            table.save(name)
            destination[prefix + _SNAPSHOT], destination[prefix + _OPTIONS] = name, self._options()

    def _options(self) -> str:
        table, settings = self._table, self._table.settings
        stored = {"path": settings.paths, "physical_block_size": settings.block_size}
        options = {
            "name": self.name,
            "key_type_size": table.format.key_bytes,
            "value_type_size": 4,
            "storage_dim": settings.storage_dim,
            "parallel_num": table.ranks,
            "kv_store": {"caches": self._caches, "persistent_table": stored},
        }
        return json.dumps(
            options, default=lambda x: os.fspath(x) if isinstance(x, os.PathLike) else float(x)
        )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *lists: Any,
    ) -> None:
        ours = tuple(prefix + name for name in (_SNAPSHOT, _OPTIONS, _KEYS, _ROWS))
        own = {key.removeprefix(prefix): v for key, v in state_dict.items() if key.startswith(ours)}
        rest = {key: value for key, value in state_dict.items() if not key.startswith(ours)}
        if _SNAPSHOT in own:
            with files.parsing(prefix + _OPTIONS, "description of a store"):
                store = json.loads(own[_OPTIONS])["kv_store"] if _OPTIONS in own else None
                elsewhere = absolute(store["persistent_table"]["path"]) if store else None
            self._table.load(own[_SNAPSHOT], elsewhere)
        elif f"{_KEYS}0" in own:
            whole = {
                name: x._whole() if isinstance(x, GlobalTensor) else x for name, x in own.items()
            }
            self._table.fill(_saved_parts(self._table, whole))
        else:
            missing_keys.append(prefix + _SNAPSHOT)
        self._forget_gradients()
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, *lists)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ArgumentTypeError(
            f"the embedding {self.name} cannot be copied or pickled: make another, and load its "
            "state_dict()"
        )


class MultiTableEmbedding(Embedding):
    """An `Embedding` whose rows have one column."""


class MultiTableMultiColumnEmbedding(Embedding):
    """An `Embedding` whose rows have several columns side by side, each with its initializer."""


class _Lookup(torch.autograd.Function):
    """One rank's part of a lookup. The gradient of `shadow` is explained in `optimizers.py`."""

    @staticmethod
    def forward(
        ctx: Any,
        shadow: Tensor,
        ids: Tensor,
        table_ids: Tensor | None,
        table: Table,
        trainer: RowTrainer,
        start: int,
        reports: bool,
    ) -> Tensor:
        call = HostCall("one_embedding_lookup", functools.partial(table.look_up, start))
        results = [
            TensorSpec.dense((*ids.shape, table.width), torch.float32, ids.device),
            TensorSpec.dense((ids.numel(),), torch.int64, ids.device),
        ]
        rows, inverse = call_on_host(
            call, [ids] if table_ids is None else [ids, table_ids], results
        )
        ctx.save_for_backward(ids, inverse)
        ctx.trainer, ctx.reports, ctx.device = trainer, reports, shadow.device
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        add = functools.partial(ctx.trainer.add_gradients, ctx.reports)
        result = TensorSpec.dense((1,), torch.float32, grad.device)
        (growth,) = call_on_host(
            HostCall("one_embedding_gradient", add), [*ctx.saved_tensors, grad], [result]
        )
        if active_recorder() is None:
            ctx.trainer.awaits_step = True
        return growth.to(ctx.device), *[None] * 6


def _as_tensors(table: Table) -> Iterator[tuple[str, Tensor]]:
    """Yield each rank's keys and rows, as global tensors on that rank that map temporary files."""
    own: list[Tensor] = []

    def copy() -> int:
        count, width = len(table.store), table.settings.storage_dim
        files.make_folder(table.folder)
        temporary: Any = functools.partial(tempfile.TemporaryFile, dir=table.folder)
        with files.os_errors(table.folder), temporary() as keys, temporary() as rows:
            for some_keys, some_rows in table.store.parts():
                keys.write(some_keys.data)
                rows.write(some_rows.data)
            for file, kind, shape in (
                (keys, np.int64, (count,)),
                (rows, np.float32, (count, width)),
            ):
                file.flush()
                array = np.memmap(file, kind, "r+", shape=shape) if count else np.empty(shape, kind)
                own.append(torch.from_numpy(array))
        return count

    for rank, count in enumerate(run_together(gather_all, copy)):
        for name, tensor in zip((_KEYS, _ROWS), own, strict=True):
            spec = TensorSpec.dense((count, *tensor.shape[1:]), tensor.dtype, _CPU)
            home, shard = (
                broadcast_on(Placement("cpu", [rank])),
                tensor if rank == table.rank else None,
            )
            yield f"{name}{rank}", GlobalTensor._of(shard, spec, home)


def _saved_parts(table: Table, saved: dict[str, Tensor]) -> Iterator[tuple[Keys, Rows]]:
    """Undo `_as_tensors`, a few rows at a time. As many ranks as saved them each read their own."""
    ranks, width = sum(name.startswith(_KEYS) for name in saved), table.settings.storage_dim
    for rank in [table.rank] if ranks == table.ranks else range(ranks):
        keys, rows = saved[f"{_KEYS}{rank}"], saved[f"{_ROWS}{rank}"]
        if rows.shape[1] != width:
            raise UnsuitableCheckpointError(
                f"the saved rows of {table.name} have a storage_dim of {rows.shape[1]}, not {width}"
            )
        for start in range(0, len(keys), step := rows_in_a_part(width)):
            end = min(start + step, len(keys))
            yield _read(keys, start, end), _read(rows, start, end)


def _read(tensor: Tensor, start: int, end: int) -> np.ndarray:
    if isinstance(tensor, DeferredTensor) and (formula := tensor._own_formula()) is not None:
        return evaluate(formula, (((start, end),), *everything(formula.shape)[1:]), _CPU).numpy()
    return tensor[start:end].numpy(force=True)
