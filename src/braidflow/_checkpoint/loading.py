"""`flow.load`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, CheckpointError, UnsuitableCheckpointError
from braidflow._checkpoint import manifest
from braidflow._checkpoint.background import finish_pending
from braidflow._checkpoint.formats import Opened, Options, opened
from braidflow._checkpoint.restoring import LoadPlan, tensors_in
from braidflow._checkpoint.saving import chosen_rank
from braidflow._checkpoint.together import Gather, alone, everyone, together
from braidflow._checkpoint.tree import Flattened, dtype_named, rebuilt
from braidflow._tensor.comm import world
from braidflow._tensor.conversion.moving import laid_out
from braidflow._tensor.deferred.mode import never_deferring
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout, Placement, broadcast_on, checked_layout
from braidflow._tensor.wrapper import layout_of

_CPU = torch.device("cpu")


@never_deferring
def load(
    path: Any,
    global_src_rank: int | None = None,
    map_location: Any = None,
    *,
    support_pytorch_format: bool = True,
    consistent_src_rank: int | None = None,
    into: Any = None,
    strict: bool = True,
    allow: Iterable[Any] = (),
) -> Any:
    """Load a checkpoint of braidflow, OneFlow, PyTorch or Hugging Face. No code in it runs.

    Tensors are whole and local, or with `global_src_rank`, global on the one rank that reads.
    `into` takes a module, a graph, an optimizer or a dict of them, and fills it in place: each
    rank reads its own shards, and the result holds the entries that the dict does not name.
    `allow` lists further classes that a pickle may use.
    """
    reader = chosen_rank("src", global_src_rank, consistent_src_rank)
    options, place = Options(tuple(allow), support_pytorch_format), _place(map_location)
    if into is not None and place is not None:
        raise ArgumentError("with `into`, tensors stay where they are: leave out map_location")
    if into is None and not strict:
        raise ArgumentError("strict=False needs `into`")
    finish_pending()
    if into is not None:
        is_shared = any(list(map(layout_of, tensors_in(into)))) or reader is not None
        return load_into(path, into, everyone if is_shared else alone, options, strict, reader)
    if reader is not None:
        return _from_one_rank(path, reader, place, options)
    held: list[Any] = []
    gather = everyone if isinstance(place, Layout) else alone

    def read() -> None:
        found = opened(path, replace(options, own_rank=gather is alone))
        held.append(found.read())
        if world.get_world_size() > 1:
            _report_other_ranks(path, found, LoadPlan())

    together(gather, read)
    if place is None:
        return held[0]
    flat = Flattened(held[0])
    return _rebuilt(flat.tree, flat.tensors, place, options)


def load_into(
    path: Any,
    target: Any,
    gather: Gather,
    options: Options,
    strict: bool = True,
    reader: int | None = None,
) -> dict[Any, Any]:
    plan, in_place = LoadPlan(strict), replace(options, defers=True, own_rank=True)
    rest: dict[Any, Any] = {}
    sent = None if reader is None else _from_one_rank(path, reader, None, options)

    def prepare() -> str | None:
        found = opened(path, in_place) if reader is None else None
        saved: Any = found.read() if found else sent
        plan.by_rank = found.own.by_rank if found and found.own else ()
        with _naming(path):
            plan.add(target, saved)
        if found:
            _report_other_ranks(path, found, plan)
        plan.check_files()
        if isinstance(target, Mapping):
            rest.update(item for item in saved.items() if item[0] not in target)
        return found.own.checksum if found and found.own else None

    if len(set(together(gather, prepare))) > 1:
        raise CheckpointError(f"{path}: the ranks find different checkpoints there")
    with _naming(path):
        plan.apply()
    return rest


def _report_other_ranks(path: Any, found: Opened, plan: LoadPlan) -> None:
    """What differed by rank cannot come back to another number of ranks.

    A module's buffers then are rank 0's, which is what DistributedDataParallel makes of them.
    """
    by_rank = found.own.by_rank if found.own else {}
    names = [name for name, ranks in by_rank.items() if ranks != world.get_world_size()]
    names = [name for name in names if not any(_overlap(name, n) for n in plan.of_first_rank)]
    if not names:
        return
    cause = f"was different on each of {by_rank[names[0]]} ranks, and {world.get_world_size()} run"
    for name in (name for name in names if plan.strict and name not in plan.buffers):
        if any(_overlap(name, read) for read in plan.names):
            raise UnsuitableCheckpointError(
                f"{path}: {name or 'the state'} {cause} now: resume on as many ranks, leave it "
                "out to start it afresh, or take rank 0's with flow.load(..., strict=False)"
            )
    if world.get_rank() == 0:
        shown = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
        warnings.warn(f"{path}: {shown} {cause} now, so only rank 0's is read", stacklevel=2)


def _overlap(first: str, second: str) -> bool:
    """Whether one entry is the other, or lies in it."""
    shorter, longer = sorted((first, second), key=len)
    return not shorter or f"{longer}/".startswith(f"{shorter}/")


@contextlib.contextmanager
def _naming(path: Any) -> Iterator[None]:
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        if type(error) is CheckpointError:  # Damage, which names its own file.
            raise
        raise UnsuitableCheckpointError(f"{path}: {error}") from error


def _place(map_location: Any) -> Layout | torch.device | None:
    if isinstance(map_location, Placement):
        return checked_layout(map_location, broadcast_on(map_location).sbp)
    if not isinstance(map_location, (str, torch.device, type(None))):
        raise ArgumentError(f"map_location is a device or a placement, not {map_location!r}")
    return None if map_location is None else torch.device(map_location)


def _from_one_rank(path: Any, reader: int, place: Any, options: Options) -> Any:
    read: list[Any] = []

    def describe() -> Any:
        if world.get_rank() != reader:
            return None
        flat = Flattened(opened(path, options).read())
        read.extend(flat.tensors)
        return manifest.outline(flat)

    contents = together(everyone, describe)[reader]
    home, tensors = broadcast_on(Placement("cpu", [reader])), []
    with torch_internals.real_tensors():
        for index, entry in enumerate(contents["tensors"]):
            spec = TensorSpec.dense(entry["shape"], dtype_named(entry["dtype"]), _CPU)
            whole = read[index].detach().contiguous() if read else None
            tensors.append(GlobalTensor._of(whole, spec, home))
    return _rebuilt(contents["tree"], tensors, place, options)


def _rebuilt(tree: Any, tensors: list[Any], place: Any, options: Options) -> Any:
    def placed(index: int) -> Any:
        tensor = tensors[index].detach()
        if not isinstance(place, Layout):
            return tensor if place is None else tensor.to(place)
        return laid_out(tensor, place) if layout_of(tensor) else from_whole(tensor, place)

    def array_at(index: int) -> Any:
        return tensors[index].numpy()

    return rebuilt(tree, placed, Path("the checkpoint"), options.allow, array_at)
