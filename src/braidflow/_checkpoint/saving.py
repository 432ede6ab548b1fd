"""`flow.save`."""

from __future__ import annotations

import contextlib
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, CheckpointError, TensorKindError
from braidflow._checkpoint import finiteness, folder, manifest
from braidflow._checkpoint.background import BackgroundSave, finish_pending
from braidflow._checkpoint.by_rank import digests, with_ranks_parts
from braidflow._checkpoint.files import blaming
from braidflow._checkpoint.shard_writer import checksums, write_file, write_stream
from braidflow._checkpoint.shares import Share, own_shares, whole_share
from braidflow._checkpoint.together import Gather, ThroughStore, alone, everyone, together
from braidflow._checkpoint.tree import Flattened
from braidflow._tensor.comm import world
from braidflow._tensor.conversion.following import is_left_behind
from braidflow._tensor.deferred.mode import never_deferring
from braidflow._tensor.layout.layout import Placement, broadcast_on
from braidflow._tensor.wrapper import layout_of


def save(
    obj: Any,
    path: Any,
    global_dst_rank: int | None = None,
    save_as_external_data: bool = False,
    *,
    consistent_dst_rank: int | None = None,
    background: bool = False,
) -> BackgroundSave | None:
    """Save tensors, containers and state dicts to a path or a binary file, atomically.

    With global tensors every rank must call. Each writes its own shards, or `global_dst_rank`
    writes all. With `background`, the values are copied, and the result has `wait()` and `done()`.
    """
    writer = chosen_rank("dst", global_dst_rank, consistent_dst_rank)
    flat = Flattened(obj)
    require_live(flat, only_by_graph=True)  # After `lay_out`, the earlier values may be meant.
    local = [n for n, t in zip(flat.names, flat.tensors, strict=True) if not layout_of(t)]
    if writer is not None and local:
        raise TensorKindError(f"with global_dst_rank, tensors must be global: {local[0]} is not")
    is_shared = writer is not None or len(local) < len(flat.tensors)
    return Saving(obj, flat, path, is_shared, writer, save_as_external_data).run(background)


def require_live(flat: Flattened, only_by_graph: bool = False) -> None:
    for name, tensor in zip(flat.names, flat.tensors, strict=True):
        if is_left_behind(tensor, only_by_graph):
            raise CheckpointError(
                f"{name} was taken from a local parameter, and has not followed it since that "
                "became global: take state_dict() again, or give a manager the module itself"
            )


def chosen_rank(role: str, rank: Any, old_spelling: Any) -> int | None:
    if rank is not None and old_spelling is not None:
        raise ArgumentError(f"give global_{role}_rank or consistent_{role}_rank, not both")
    rank, size = old_spelling if rank is None else rank, world.get_world_size()
    if rank is not None and (type(rank) is not int or not 0 <= rank < size):
        raise ArgumentError(f"global_{role}_rank must be from 0 to {size - 1}, not {rank!r}")
    return rank


class Saving:
    """One save. If it is shared, all ranks take part, and one of them leads."""

    def __init__(
        self,
        value: Any,
        flat: Flattened,
        target: Any,
        is_shared: bool,
        writer: int | None = None,
        needs_folder: bool = False,
        notes_finiteness: bool = False,
    ) -> None:
        self._value, self._flat, self._target, self._writer = value, flat, target, writer
        self._notes_finiteness = notes_finiteness
        self._digests: dict[str, str] = {}
        self._is_shared, self._needs_folder = is_shared and world.get_world_size() > 1, needs_folder
        self._leads = not self._is_shared or world.get_rank() == (writer or 0)
        self._contents = manifest.outline(flat)

    @never_deferring
    def run(
        self, background: bool, afterwards: Callable[[], None] = lambda: None
    ) -> BackgroundSave | None:
        finish_pending()
        gather = everyone if self._is_shared else alone
        told = together(gather, self._prepare)
        if len({entry[0] for entry in told}) > 1:
            raise CheckpointError(f"{self._target}: {_difference(gather(self._global_tensors()))}")
        _, self._token, self._is_file, _ = told[(self._writer or 0) if self._is_shared else 0]
        if len({entry[3] for entry in told}) > 1:
            self._flat = Flattened(with_ranks_parts(self._value, self._digests))
            self._contents = manifest.outline(self._flat)
        shares = self._shares(copy=background)
        del self._flat, self._value
        if not background:
            with torch_internals.real_tensors():
                self._write(gather, shares, afterwards)
            return None
        store = ThroughStore(self._token) if self._is_shared else None

        def work() -> None:
            with contextlib.closing(store) if store else contextlib.nullcontext():
                self._write(store or alone, shares, afterwards)

        return BackgroundSave(work)

    def _prepare(self) -> list[Any]:
        is_file = hasattr(self._target, "write")
        if not is_file and (self._leads or self._writer is None):
            if not isinstance(self._target, (str, os.PathLike)) or not os.fspath(self._target):
                raise ArgumentError(
                    "save needs a path or a binary file after the object, not "
                    + reprlib.repr(self._target)
                )
            self._target = Path(self._target).absolute()
            with blaming(self._target):
                is_file = self._target.is_file()
        if is_file and self._needs_folder:
            raise CheckpointError(f"{self._target}: this is a file, and the save needs a folder")
        digest = manifest.checksum_of([self._writer, self._global_tensors()])
        if self._is_shared and self._writer is None:
            self._digests = digests(self._value)
        return [digest, folder.new_token(), is_file, manifest.checksum_of(self._digests)]

    def _global_tensors(self) -> list[str]:
        return [
            f"{entry['name']} ({entry['dtype']}{entry['shape']}, {layout})"
            for at, entry in enumerate(self._contents["tensors"])
            if (layout := layout_of(self._flat.tensors[at]))
        ]

    def _shares(self, copy: bool) -> list[Share]:
        if self._writer is None and not self._is_file:
            return own_shares(self._flat.tensors, self._leads, copy)
        home, shares = broadcast_on(Placement("cpu", [self._writer or 0])), []
        for index, tensor in enumerate(self._flat.tensors):
            with torch_internals.real_tensors():
                whole = tensor._shard(home) if layout_of(tensor) else tensor
            shares += [whole_share(str(index), whole, copy)] if self._leads else []
        return shares

    def _write(self, gather: Gather, shares: list[Share], afterwards: Callable[[], None]) -> None:
        def lead(action: Callable[[], Any]) -> None:
            together(gather, action if self._leads else lambda: None)

        if self._is_file:
            return lead(lambda: self._write_one_file(shares))
        name = folder.shard_name(self._token, world.get_rank())

        def write_shard() -> list[Any]:
            sums = write_file(self._target / name, shares) if shares else {}
            entries = manifest.piece_entries(name, shares, sums)
            for entry, share in zip(entries, shares, strict=True) if self._notes_finiteness else ():
                entry["values"] = finiteness.of_values(share.source, share.at)
            return entries

        def commit() -> None:
            text = manifest.text_of(self._contents, pieces)
            folder.commit(self._target, self._token, text, {piece["file"] for piece in pieces})
            afterwards()

        with contextlib.ExitStack() as claim:
            lead(lambda: claim.enter_context(folder.claimed(self._target, self._token)))
            try:
                pieces = [piece for entries in together(gather, write_shard) for piece in entries]
            except Exception:
                if shares:
                    with contextlib.suppress(OSError):
                        (self._target / name).unlink()
                raise
            lead(commit)

    def _write_one_file(self, shares: list[Share]) -> None:
        pieces = manifest.piece_entries("", shares, {s.key: checksums(s) for s in shares})
        metadata = {manifest.NAME: manifest.text_of(self._contents, pieces)}
        if isinstance(self._target, Path):
            with folder.replacing(self._target) as aside:
                write_file(aside, shares, metadata)
        else:
            with blaming(getattr(self._target, "name", "the file object")):
                write_stream(self._target, shares, metadata)
                getattr(self._target, "flush", lambda: None)()


def _difference(told: list[list[str]]) -> str:
    for entries in zip(*([*tensors, "nothing more"] for tensors in told), strict=False):
        if len(set(entries)) > 1:
            found = "; ".join(f"rank {rank} has {entry}" for rank, entry in enumerate(entries))
            return f"the ranks save different tensors: {found}"
    return "the ranks give different values of global_dst_rank"
