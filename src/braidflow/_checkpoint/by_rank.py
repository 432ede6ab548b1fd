"""Find the entries in which the ranks' values differ, so that a save keeps every rank's."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._checkpoint import manifest
from braidflow._checkpoint.shard_writer import checksums
from braidflow._checkpoint.shares import whole_share
from braidflow._checkpoint.together import everyone
from braidflow._checkpoint.tree import ByRank, Flattened, dtype_named
from braidflow._tensor.comm import world
from braidflow._tensor.deferred.formulas import evaluate
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Placement, broadcast_on
from braidflow._tensor.wrapper import layout_of

_CPU = torch.device("cpu")
_DICTS = (dict, collections.OrderedDict)


def digests(value: Any) -> dict[str, str]:
    """Hash each entry of nested dicts, by its position. Of a dict itself, only the keys count."""

    def entries(value: Any, position: str) -> Iterator[tuple[str, str]]:
        flat = Flattened(list(value) if type(value) in _DICTS else [value])
        with torch_internals.real_tensors():
            sums = [layout_of(t) is None and checksums(whole_share("", t)) for t in flat.tensors]
        yield position, manifest.checksum_of([type(value) in _DICTS, manifest.outline(flat), sums])
        for at, item in enumerate(value.values() if type(value) in _DICTS else ()):
            yield from entries(item, f"{position}/{at}")

    return dict(entries(value, ""))


def with_ranks_parts(value: Any, own_digests: dict[str, str]) -> Any:
    """Return the value with a `ByRank` wherever the ranks differ. Every rank must call."""
    told = everyone(own_digests)
    differing: list[tuple[ByRank, Flattened]] = []

    def marked(value: Any, position: str) -> Any:
        if any(other[position] != own_digests[position] for other in told):
            differing.append((ByRank([]), Flattened(value)))
            return differing[-1][0]
        if type(value) not in _DICTS:
            return value
        result = copy.copy(value)
        for at, (key, item) in enumerate(value.items()):
            result[key] = marked(item, f"{position}/{at}")
        return result

    result = marked(value, "")
    outlines = [
        [manifest.outline(f), [bool(layout_of(t)) for t in f.tensors]] for _, f in differing
    ]
    for rank, theirs in enumerate(everyone(outlines)):
        for (entry, flat), (outline, are_global) in zip(differing, theirs, strict=True):
            shared = (tensor for tensor in flat.tensors if layout_of(tensor))
            tensors = [
                next(shared) if is_global else _held_by(rank, described, flat.tensors, at)
                for at, (described, is_global) in enumerate(
                    zip(outline["tensors"], are_global, strict=True)
                )
            ]
            entry.parts.append((outline["tree"], tensors))
    return result


def _held_by(rank: int, described: dict[str, Any], own: list[Any], at: int) -> GlobalTensor:
    """Describe one rank's local tensor as a global one, which that rank then writes."""
    values = None
    if rank == world.get_rank():
        share = whole_share("", own[at])
        values = evaluate(share.source, share.at, _CPU)
    with torch_internals.real_tensors():
        spec = TensorSpec.dense(described["shape"], dtype_named(described["dtype"]), _CPU)
        return GlobalTensor._of(values, spec, broadcast_on(Placement("cpu", [rank])))
