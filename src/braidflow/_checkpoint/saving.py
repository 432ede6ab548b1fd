"""`flow.save`: the ranks agree on what is saved, each writes its share, and one commits."""

from __future__ import annotations

import atexit
import collections
import contextlib
import copy
import os
import reprlib
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypedDict

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, CheckpointError, TensorKindError
from braidflow._checkpoint import files, manifest
from braidflow._checkpoint.tensor_files import (
    Share,
    checksums,
    finiteness,
    whole_share,
    write_file,
    write_stream,
)
from braidflow._checkpoint.together import (
    Divider,
    Gather,
    StoreGather,
    gather_all,
    gather_alone,
    run_together,
)
from braidflow._checkpoint.tree import ByRank, Flattened, dtype_named
from braidflow._tensor.comm import world
from braidflow._tensor.deferred import never_deferring
from braidflow._tensor.formulas import evaluate
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Placement, broadcast_on
from braidflow._tensor.layout.regions import Window
from braidflow._tensor.moving import is_left_behind
from braidflow._tensor.wrapper import layout_of

PathOrFile = str | os.PathLike[str] | IO[bytes]

_CPU = torch.device("cpu")
_DICTS = (dict, collections.OrderedDict)
_pending: list[BackgroundSave] = []
os.register_at_fork(after_in_child=_pending.clear)


def save(
    obj: object, path: PathOrFile | None, writer: int | None, needs_folder: bool, background: bool
) -> BackgroundSave | None:
    """Save a value. Each rank writes its own shards, unless `writer` is to write all."""
    flat = Flattened(obj)
    refuse_stale(flat, only_by_graph=True)  # After `lay_out`, the earlier values may be meant.
    local = [n for n, t in zip(flat.names, flat.tensors, strict=True) if not layout_of(t)]
    if writer is not None and local:
        raise TensorKindError(f"with global_dst_rank, tensors must be global: {local[0]} is not")
    is_collective = writer is not None or len(local) < len(flat.tensors)
    return Save(obj, flat, path, is_collective, writer, needs_folder).run(background)


def refuse_stale(flat: Flattened, only_by_graph: bool = False) -> None:
    """Refuse local views of parameters that have since become global, and no longer update them."""
    for name, tensor in zip(flat.names, flat.tensors, strict=True):
        if is_left_behind(tensor, only_by_graph):
            raise CheckpointError(
                f"{name} was taken from a local parameter, and has not followed it since that "
                "became global: take state_dict() again, or give a manager the module itself"
            )


def chosen_rank(role: str, rank: int | None, old_spelling: int | None) -> int | None:
    """Check `global_<role>_rank`, which OneFlow once spelled `consistent_<role>_rank`."""
    if rank is not None and old_spelling is not None:
        raise ArgumentError(f"give global_{role}_rank or consistent_{role}_rank, not both")
    rank, size = old_spelling if rank is None else rank, world.get_world_size()
    if rank is not None and (type(rank) is not int or not 0 <= rank < size):
        raise ArgumentError(f"global_{role}_rank must be from 0 to {size - 1}, not {rank!r}")
    return rank


class _Proposal(TypedDict):
    """What each rank tells the others before anything is written."""

    global_checksum: str
    local_checksum: str
    token: str
    is_file: bool


class Save:
    """One save. If it is collective, all ranks take part, and `writer` or else rank 0 leads."""

    def __init__(
        self,
        value: object,
        flat: Flattened,
        target: PathOrFile | None,
        is_collective: bool,
        writer: int | None = None,
        needs_folder: bool = False,
        notes_finiteness: bool = False,
    ) -> None:
        self._value, self._flat, self._target, self._writer = value, flat, target, writer
        self._needs_folder, self._notes_finiteness = needs_folder, notes_finiteness
        self._is_collective = is_collective and world.get_world_size() > 1
        self._leads = not self._is_collective or world.get_rank() == (writer or 0)
        self._contents = manifest.outline(flat)
        self._digests: dict[str, str] = {}

    @never_deferring
    def run(
        self, background: bool, afterwards: Callable[[], None] = lambda: None
    ) -> BackgroundSave | None:
        """Save, and once a folder is committed, call `afterwards` on the leading rank."""
        finish_pending()
        gather: Gather = gather_all if self._is_collective else gather_alone
        agreed = self._agree(gather)
        shares = self._shares(agreed["is_file"], copy=background)
        del self._flat, self._value  # A background save must not keep the originals alive.

        def write(gather: Gather) -> None:
            if agreed["is_file"]:
                self._on_leader(gather, lambda: self._write_one_file(shares))
            else:
                self._write_folder(gather, shares, agreed["token"], afterwards)

        if not background:
            with torch_internals.real_tensors():
                write(gather)
            return None
        store = StoreGather(agreed["token"]) if self._is_collective else None

        def work() -> None:
            with contextlib.closing(store) if store else contextlib.nullcontext():
                write(store or gather_alone)

        return BackgroundSave(work)

    def _agree(self, gather: Gather) -> _Proposal:
        """Compare the ranks' values, and return the leader's proposal."""
        proposals = run_together(gather, self._propose)
        if len({each["global_checksum"] for each in proposals}) > 1:
            raise CheckpointError(f"{self._target}: {_difference(gather(self._global_tensors()))}")
        if len({each["local_checksum"] for each in proposals}) > 1:
            self._flat = Flattened(_with_values_by_rank(self._value, self._digests))
            self._contents = manifest.outline(self._flat)
        return proposals[(self._writer or 0) if self._is_collective else 0]

    def _propose(self) -> _Proposal:
        is_file = hasattr(self._target, "write")
        if not is_file and (self._leads or self._writer is None):
            if not isinstance(self._target, (str, os.PathLike)) or not os.fspath(self._target):
                raise ArgumentError(
                    "save needs a path or a binary file after the object, not "
                    + reprlib.repr(self._target)
                )
            self._target = Path(self._target).absolute()
            with files.os_errors(self._target):
                is_file = self._target.is_file()
        if is_file and self._needs_folder:
            raise CheckpointError(f"{self._target}: this is a file, and the save needs a folder")
        if self._is_collective and self._writer is None:
            self._digests = dict(_digests(self._value))
        return _Proposal(
            global_checksum=manifest.checksum_of([self._writer, self._global_tensors()]),
            local_checksum=manifest.checksum_of(self._digests),
            token=files.new_token(),
            is_file=is_file,
        )

    def _global_tensors(self) -> list[str]:
        return [
            f"{entry['name']} ({entry['dtype']}{entry['shape']}, {layout})"
            for entry, tensor in zip(self._contents["tensors"], self._flat.tensors, strict=True)
            if (layout := layout_of(tensor))
        ]

    def _shares(self, is_file: bool, copy: bool) -> list[Share]:
        """Return what this rank writes. A single writer gathers every tensor whole."""
        if self._writer is None and not is_file:
            return _own_shares(self._flat.tensors, self._leads, copy)
        home, shares = broadcast_on(Placement("cpu", [self._writer or 0])), []
        for index, tensor in enumerate(self._flat.tensors):
            with torch_internals.real_tensors():
                whole = tensor._shard(home) if isinstance(tensor, GlobalTensor) else tensor
            if self._leads:
                assert whole is not None
                shares.append(whole_share(str(index), whole, copy))
        return shares

    def _on_leader(self, gather: Gather, action: Callable[[], None]) -> None:
        run_together(gather, action if self._leads else lambda: None)

    def _path(self) -> Path:
        """Return the target of a rank that writes to a folder. Other ranks may have passed None."""
        assert isinstance(self._target, Path)
        return self._target

    def _write_folder(
        self, gather: Gather, shares: list[Share], token: str, afterwards: Callable[[], None]
    ) -> None:
        name = files.shard_name(token, world.get_rank())

        def write_shard() -> list[manifest.PieceEntry]:
            sums = write_file(self._path() / name, shares) if shares else {}
            entries = manifest.piece_entries(name, shares, sums)
            if self._notes_finiteness:
                for entry, share in zip(entries, shares, strict=True):
                    entry["values"] = finiteness(share.source, share.at)
            return entries

        def commit() -> None:
            text = manifest.text_of(self._contents, pieces)
            files.commit(self._path(), token, text, {piece["file"] for piece in pieces})
            afterwards()

        with contextlib.ExitStack() as lock:
            self._on_leader(gather, lambda: lock.enter_context(files.claimed(self._path(), token)))
            try:
                pieces = [each for entries in run_together(gather, write_shard) for each in entries]
            except Exception:
                if shares:
                    with contextlib.suppress(OSError):
                        (self._path() / name).unlink()
                raise
            self._on_leader(gather, commit)

    def _write_one_file(self, shares: list[Share]) -> None:
        pieces = manifest.piece_entries("", shares, {s.key: checksums(s) for s in shares})
        metadata = {files.MANIFEST: manifest.text_of(self._contents, pieces)}
        if isinstance(self._target, Path):
            with files.replacing(self._target) as temporary:
                write_file(temporary, shares, metadata)
            return
        assert self._target is not None and hasattr(self._target, "write")
        with files.os_errors(getattr(self._target, "name", "the file object")):
            write_stream(self._target.write, shares, metadata)
            if hasattr(self._target, "flush"):
                self._target.flush()


class BackgroundSave:
    """What `flow.save(..., background=True)` returns."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        # Not a daemon: a program that ends waits for its checkpoint.
        self._thread = threading.Thread(target=self._run, args=(work,), name="braidflow save")
        self._thread.start()
        _pending.append(self)

    def done(self) -> bool:
        """Tell whether `wait` would return or raise at once."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is whole and durable, or raise what went wrong."""
        self._thread.join()
        if self in _pending:
            _pending.remove(self)
        if self._error is not None:
            raise self._error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error


def finish_pending() -> None:
    """Wait for the background save, if any. Every save and load does, so only one ever runs."""
    while _pending:
        _pending[0].wait()


@atexit.register
def _report_unseen_failure() -> None:
    try:
        finish_pending()
    except Exception as error:
        print(f"braidflow: a background save failed: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # An exception here would leave the exit status at 0.


def _own_shares(tensors: list[torch.Tensor], writes_local: bool, copy: bool) -> list[Share]:
    """Return this rank's part of each tensor. Every rank must call, to reduce partial sums."""
    divider, shares = Divider(), []
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, GlobalTensor):
            if writes_local:
                shares.append(whole_share(str(index), tensor, copy))
            continue
        shape, layout = tensor._spec.shape, tensor._layout.reduced()
        region = divider.own_region(shape, layout)
        if tensor._formula is not None and not tensor._has_values() and layout is tensor._layout:
            if region is not None:  # The tensor is deferred, and stays so.
                shares.append(Share(str(index), region, tensor._formula, region))
            continue
        with torch_internals.real_tensors():
            shard = tensor._shard(layout)
            if shard is not None and region is not None:
                part = Window(layout.region(shape, world.get_rank()), region).read(shard)
                shares.append(Share.of(str(index), region, part, copy))
    return shares


def _difference(tensors_by_rank: list[list[str]]) -> str:
    for entries in zip(*([*tensors, "nothing more"] for tensors in tensors_by_rank), strict=False):
        if len(set(entries)) > 1:
            found = "; ".join(f"rank {rank} has {entry}" for rank, entry in enumerate(entries))
            return f"the ranks save different tensors: {found}"
    return "the ranks give different values of global_dst_rank"


def _entries_of(value: object) -> dict[object, object] | None:
    """Return the value if it is a plain or ordered dict, whose entries are compared one by one."""
    return value if isinstance(value, dict) and type(value) in _DICTS else None


def _digests(value: object, position: str = "") -> Iterator[tuple[str, str]]:
    """Yield the position and hash of each entry of nested dicts. A dict's is that of its keys."""
    entries = _entries_of(value)
    flat = Flattened([value] if entries is None else list(entries))
    with torch_internals.real_tensors():
        sums = [layout_of(t) is None and checksums(whole_share("", t)) for t in flat.tensors]
    yield position, manifest.checksum_of([entries is None, manifest.outline(flat), sums])
    for at, item in enumerate((entries or {}).values()):
        yield from _digests(item, f"{position}/{at}")


def _with_values_by_rank(value: object, own_digests: dict[str, str]) -> object:
    """Return the value with a `ByRank` wherever the ranks differ. Every rank must call."""
    all_digests = gather_all(own_digests)
    differing: list[tuple[ByRank, Flattened]] = []

    def marked(value: object, position: str) -> object:
        if any(other[position] != own_digests[position] for other in all_digests):
            differing.append((ByRank([]), Flattened(value)))
            return differing[-1][0]
        if (entries := _entries_of(value)) is None:
            return value
        result = copy.copy(entries)
        for at, (key, item) in enumerate(entries.items()):
            result[key] = marked(item, f"{position}/{at}")
        return result

    result = marked(value, "")
    outlines = [
        (manifest.outline(flat), [bool(layout_of(tensor)) for tensor in flat.tensors])
        for _, flat in differing
    ]
    for rank, theirs in enumerate(gather_all(outlines)):
        for (entry, flat), (outline, are_global) in zip(differing, theirs, strict=True):
            shared = (tensor for tensor in flat.tensors if layout_of(tensor))
            tensors = [
                next(shared) if are_global[at] else _held_by(rank, described, flat.tensors, at)
                for at, described in enumerate(outline["tensors"])
            ]
            entry.parts.append((outline["tree"], tensors))
    return result


def _held_by(
    rank: int, described: manifest.TensorEntry, own: list[torch.Tensor], at: int
) -> GlobalTensor:
    """Wrap one rank's local tensor as a global one on that rank, which then writes it."""
    values = None
    if rank == world.get_rank():
        share = whole_share("", own[at])
        values = evaluate(share.source, share.at, _CPU)
    with torch_internals.real_tensors():
        spec = TensorSpec.dense(described["shape"], dtype_named(described["dtype"]), _CPU)
        return GlobalTensor._of(values, spec, broadcast_on(Placement("cpu", [rank])))
