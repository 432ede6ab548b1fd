"""`save_pretrained` for a transformers or PEFT model with global tensors.

One rank runs the library's own method on stand-ins, and streams each file a block at a time. The
other ranks send it the blocks that it asks for.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from braidflow._base import rank_variables, torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import ArgumentTypeError, CheckpointError, RankError
from braidflow._checkpoint import files, manifest
from braidflow._checkpoint.saving import finish_pending, refuse_stale
from braidflow._checkpoint.stand_ins import StandIn, call_with, formula_in
from braidflow._checkpoint.tensor_files import DTYPES, Share, write_file
from braidflow._checkpoint.together import gather_all, run_together
from braidflow._checkpoint.tree import Flattened
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.formulas import Data, Formula, Reading, evaluate, everything
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.regions import Region, Window

_LIBRARIES = ("transformers.modeling_utils", "peft.peft_model")
"""The modules that define a `save_pretrained`. Each writes tensors through `safe_save_file`."""
_WEIGHTS = re.compile(r"(.+?)(-\d{5}-of-\d{5})?\.(safetensors|bin)")
_TAG = TransferTag("save_pretrained")
_CPU = torch.device("cpu")


def redirect_save_pretrained(model: torch.nn.Module) -> None:
    """Have the `save_pretrained` of a model, and of the models within it, call ours."""
    for module in filter(_is_supported, model.modules()):
        vars(module).setdefault("save_pretrained", functools.partial(save_pretrained, module))


def _is_supported(model: object) -> bool:
    is_known = any(kind.__module__ in _LIBRARIES for kind in type(model).__mro__)
    return is_known and hasattr(type(model), "save_pretrained")


def save_pretrained(
    model: torch.nn.Module, /, save_directory: str | os.PathLike[str], *args: Any, **options: Any
) -> None:
    """Save a transformers or PEFT model as its own `save_pretrained` does, with the same options.

    If the model has global tensors, every rank must call, and no rank holds the whole model.
    After `lay_out`, `model.save_pretrained(folder)` calls this.
    """
    if not _is_supported(model):
        raise ArgumentTypeError(
            f"save_pretrained takes a model of transformers or PEFT, not {type(model).__name__}: "
            "save others with flow.save"
        )
    method = functools.partial(inspect.getattr_static(type(model), "save_pretrained"), model)
    names = inspect.getfullargspec(method).args[1 : 1 + len(args)]
    options = dict(**dict(zip(names, args, strict=True)), **options)
    state = options.get("state_dict") or {}
    tensors = [*model.parameters(), *model.buffers(), *state.values()]
    weights = _Weights([tensor for tensor in tensors if isinstance(tensor, GlobalTensor)])
    if not weights.tensors:
        method(save_directory, **options)
        return

    def propose() -> tuple[str, str | None]:
        finish_pending()
        if rank_variables.is_pretending():
            raise CheckpointError("under simulate(), the other ranks' weights do not exist")
        if options.get("distributed_checkpoint"):
            raise CheckpointError("for a sharded checkpoint to resume from, use flow.save")
        refuse_stale(Flattened(dict(state)), only_by_graph=True)
        is_main = options.get("is_main_process", True)
        return weights.checksum(), os.path.realpath(save_directory) if is_main else None

    def save(folder: Path) -> None:
        stand_ins = weights.stand_ins()
        if state:
            options["state_dict"] = {k: stand_ins.get(id(v), v) for k, v in state.items()}
        with _staged(folder) as staging, _streaming():
            call_with(model, stand_ins, lambda: method(str(staging), **options))

    with _TAG, this_thread.using(is_deferring=False):
        checksums, folders = zip(*run_together(gather_all, propose), strict=True)
        if len(set(checksums)) > 1:
            raise CheckpointError(f"{save_directory}: the ranks save different tensors")
        weights.settle()
        for folder in dict.fromkeys(filter(None, folders)):
            weights.lend_to(folders.index(folder), functools.partial(save, Path(folder)))


class _Weights:
    """Global tensors, of which one rank reads any regions while the others answer."""

    def __init__(self, tensors: list[GlobalTensor]) -> None:
        self.tensors = tensors
        self._shards: list[Formula | None] = []
        self._reader = 0

    def checksum(self) -> str:
        return manifest.checksum_of([f"{t.dtype}{t.shape}{t._layout}" for t in self.tensors])

    def settle(self) -> None:
        """Reduce partial sums, and bring views up to date. Deferred tensors stay deferred."""
        for tensor in self.tensors:
            shard = None
            if tensor._has_values() or tensor._layout.partial_axes:
                with torch_internals.real_tensors():
                    if (values := tensor._shard(tensor._layout.reduced())) is not None:
                        shard = Data(tuple(values.shape), values.dtype, values.detach())
            self._shards.append(shard)

    def stand_ins(self) -> dict[int, StandIn]:
        """Return one for the id of each tensor. Aliases, such as tied weights, share a formula."""
        formulas: dict[object, Formula] = {}
        found = {}
        for index, tensor in enumerate(self.tensors):
            new = _Fetched(tuple(tensor.shape), tensor.dtype, functools.partial(self._ask, index))
            stand_in = StandIn.of(formulas.setdefault((id(tensor._writes), tensor._spec), new))
            stand_in.requires_grad = tensor.requires_grad
            found[id(tensor)] = stand_in
        return found

    def lend_to(self, reader: int, action: Callable[[], None]) -> None:
        """Run `action` on one rank, and answer it on the others. If it fails, all raise."""
        self._reader, failure = reader, None
        if world.get_rank() == reader:
            try:
                action()
            except RankError:
                raise
            except Exception as error:
                failure = error
            gather_all(None)
        else:
            while request := gather_all(None)[reader]:
                region = tuple(tuple(map(tuple, runs)) for runs in request[1])
                try:
                    self._collect(request[0], region)
                except RankError:
                    raise
                except Exception:  # The reader has the error too, and reports it to all.
                    continue

        def report() -> None:
            if failure is not None:
                raise failure

        run_together(gather_all, report)

    def _ask(self, index: int, region: Region) -> torch.Tensor:
        gather_all((index, region))
        values = torch.empty(regions.shape_of(region), dtype=self.tensors[index].dtype, device=_CPU)
        for part, piece in self._collect(index, region):
            Window(region, part).write(values, piece)
        return values

    def _collect(self, index: int, region: Region) -> list[tuple[Region, torch.Tensor]]:
        """Send the reader the pieces of a region, each from one rank that has it."""
        tensor, rank, reader = self.tensors[index], world.get_rank(), self._reader
        layout, owners = tensor._layout.reduced(), dict[Region, int]()
        for member in sorted(layout.members, key=lambda member: member != reader):
            owners.setdefault(layout.region(tensor._spec.shape, member), member)
        parts = {owner: regions.overlap(held, region) for held, owner in owners.items()}
        parts = {owner: part for owner, part in parts.items() if regions.size_of(part)}
        pieces: dict[int, torch.Tensor] = {}

        def read() -> None:
            if rank in parts and (shard := self._shards[index]) is not None:
                at = map(regions.positions_in, layout.region(tensor._spec.shape, rank), parts[rank])
                pieces[rank] = evaluate(shard, tuple(at), _CPU)
            elif rank in parts:
                assert tensor._formula is not None
                pieces[rank] = evaluate(tensor._formula, parts[rank], _CPU)

        run_together(gather_all, read)
        with torch_internals.real_tensors():
            if senders := parts.keys() - {reader}:
                for sender in senders if rank == reader else ():
                    shape = regions.shape_of(parts[sender])
                    pieces[sender] = torch.empty(shape, dtype=tensor.dtype, device=_CPU)
                sends = {reader: pieces[rank]} if rank in senders else {}
                receives = {sender: pieces[sender] for sender in senders if rank == reader}
                groups.group(range(world.get_world_size())).exchange(sends, receives)()
        return [(parts[owner], piece) for owner, piece in pieces.items()]


@dataclass(frozen=True, eq=False)
class _Fetched(Formula):
    fetch: Callable[[Region], torch.Tensor]

    def compute(self, region: Region, reading: Reading) -> torch.Tensor:
        return self.fetch(region)


@contextlib.contextmanager
def _streaming() -> Iterator[None]:
    """Give the libraries our writer for a `with` block. Theirs needs a whole file in memory."""
    with contextlib.ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, _LIBRARIES)):
            stack.callback(vars(module).update, safe_save_file=module.safe_save_file)
            vars(module).update(safe_save_file=_write_safetensors)
        yield


def _write_safetensors(
    tensors: Mapping[str, torch.Tensor], filename: str, metadata: Mapping[str, str] | None = None
) -> None:
    shares = []
    for key, tensor in tensors.items():
        if tensor.dtype not in DTYPES.values():
            raise CheckpointError(f"cannot write {key}, which is {tensor.dtype}")
        region = everything(tensor.shape)
        shares.append(Share(key, region, formula_in(tensor), region))
    with torch_internals.real_tensors():
        write_file(Path(filename), shares, metadata)


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder of the same name, and then move what was written there to `folder`."""
    if folder.is_file():
        raise CheckpointError(f"{folder}: this is a file, and save_pretrained needs a folder")
    scratch = folder / f".{files.new_token()}.partial"
    files.make_folder(new := scratch / "new" / folder.name)
    try:
        with files.os_errors(folder):
            if (card := folder / "README.md").is_file():  # PEFT adds to the card that it finds.
                shutil.copyfile(card, new / card.name)
            yield new
            _publish(new, folder, scratch / "old")
    finally:
        shutil.rmtree(scratch / "new", ignore_errors=True)
        with contextlib.suppress(OSError):  # Old files that could not be put back stay in it.
            for each in sorted(scratch.rglob("*"), reverse=True):
                each.rmdir()
            scratch.rmdir()


def _publish(new: Path, folder: Path, old: Path) -> None:
    """Move the old files out before the new ones go in, so that no crash leaves a mix of shards."""
    names = sorted(each.relative_to(new) for each in new.rglob("*") if each.is_file())
    if not (weights := [name for name in names if _WEIGHTS.fullmatch(name.name)]):
        raise CheckpointError(
            f"{folder}: no weights were written. Once torch.distributed is initialized, "
            "transformers writes only on rank 0, so that must be the main process"
        )
    stale = {each for name in weights for each in _superseded(folder / name)}
    replaced = sorted(each for each in stale | {folder / n for n in names} if each.is_file())
    moves = [(each, old / each.relative_to(folder)) for each in replaced]
    moves += [(new / name, folder / name) for name in names]
    with contextlib.ExitStack() as undo:
        for name in names:
            files.sync(new / name)
        for source, target in moves:
            files.make_folder(target.parent)
            source.replace(target)
            undo.callback(target.replace, source)
        for each in {(folder / name).parent for name in names}:
            files.sync(each)
        undo.pop_all()
    shutil.rmtree(old, ignore_errors=True)


def _superseded(file: Path) -> list[Path]:
    """Return the weights and the index that `from_pretrained` might read in place of a new file."""
    stem = _WEIGHTS.sub(r"\1", file.name)
    kind, dot, variant = stem.partition(".")
    shards = re.compile(rf"{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?\.safetensors")
    index = file.with_name(f"{kind}.safetensors.index{dot}{variant}.json")
    return [index, *(each for each in file.parent.glob("*") if shards.fullmatch(each.name))]
