"""`flow.comm`: collectives on local tensors, over all ranks. Reductions are sums.

The ranks first compare their arguments, since a mismatch makes the backend hang or
abort. Results are written in place, outside autograd.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._base.errors import ArgumentError, CollectiveError, JobError
from braidflow._tensor.comm import groups, rings, world
from braidflow._tensor.comm.groups import all_reduced
from braidflow._tensor.layout.calls import dtype_name
from braidflow._tensor.local import tag

_Description = list[Any]
"""A tensor's shape, dtype name and device type, in the form in which ranks exchange them."""


def barrier() -> None:
    """Wait until every rank has called this."""
    _agree("barrier", [])


def all_reduce(tensor: Tensor) -> None:
    """Replace every rank's tensor by the sum."""
    _agree("all_reduce", [tensor])
    _store(tensor, all_reduced(tensor.detach(), _everyone()))


def reduce(tensor: Tensor, dst: int) -> None:
    """Replace the tensor of rank `dst` by the sum."""
    _agree("reduce", [tensor], root=dst)
    total = all_reduced(tensor.detach(), _everyone())
    if world.get_rank() == dst:
        _store(tensor, total)


def broadcast(tensor: Tensor, src: int) -> None:
    """Replace every rank's tensor by that of rank `src`."""
    _agree("broadcast", [tensor], root=src)
    if world.get_rank() == src:
        _exchange({peer: tensor for peer in _everyone() if peer != src}, [], tensor)
    else:
        _store(tensor, *_exchange({}, [src], tensor))


def all_gather(tensor_list: list[Tensor], tensor: Tensor) -> None:
    """Fill the list, which has a place for each rank, with the ranks' tensors."""
    _agree("all_gather", [tensor], results=tensor_list)
    _fill(tensor_list, [part.clone() for part in _gathered(tensor)])


def all_gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor) -> None:
    """Write the ranks' tensors, concatenated or stacked along axis 0, to `output_tensor`."""
    _agree_on_parts("all_gather_into_tensor", output_tensor, input_tensor)
    _store(output_tensor, _gathered(input_tensor).view(output_tensor.shape))


def gather(tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int = 0) -> None:
    """Fill the list of rank `dst` with the ranks' tensors."""
    is_root = world.get_rank() == dst
    _agree("gather", [tensor], root=dst, results=(gather_list or []) if is_root else None)
    parts = _exchange({dst: tensor}, _everyone() if is_root else [], tensor)
    if is_root and gather_list is not None:
        _fill(gather_list, parts)


def scatter(tensor: Tensor, scatter_list: Sequence[Tensor] | None = None, src: int = 0) -> None:
    """Write item `i` of the list of rank `src` to the tensor of rank `i`."""
    parts = (scatter_list or []) if world.get_rank() == src else None
    _agree("scatter", [tensor], root=src, parts=parts)
    _store(tensor, *_exchange(dict(enumerate(parts or [])), [src], tensor))


def reduce_scatter(output: Tensor, input_list: Sequence[Tensor]) -> None:
    """Write the sum of the ranks' items `i` to the output of rank `i`."""
    _agree("reduce_scatter", [output], parts=input_list)
    _sum_parts(output, input_list)


def reduce_scatter_tensor(output_tensor: Tensor, input_tensor: Tensor) -> None:
    """As `reduce_scatter`, with the items concatenated or stacked along axis 0."""
    _agree_on_parts("reduce_scatter_tensor", input_tensor, output_tensor)
    parts = input_tensor.detach().reshape(world.get_world_size(), *output_tensor.shape)
    _sum_parts(output_tensor, parts.unbind())


def all_to_all(output_tensor_list: list[Tensor], input_tensor_list: Sequence[Tensor]) -> None:
    """Send item `j` of rank `i` to place `i` of rank `j`."""
    _agree("all_to_all", input_tensor_list[:1], parts=input_tensor_list, results=output_tensor_list)
    parts = _exchange(dict(enumerate(input_tensor_list)), _everyone(), input_tensor_list[0])
    _fill(output_tensor_list, parts)


def send(input: Tensor, dst: int, send_meta: bool = True) -> None:
    """Send a tensor, and wait until `dst` has called `recv`."""
    pair = _pair("send", dst)
    if problem := _mismatch([input]):
        raise CollectiveError(f"send: {problem}")
    _agree_on_message(pair, "send", _description(input), has_meta=send_meta)
    groups.group(pair, input.device.type).exchange({dst: _dense(input)}, {})()


def recv(
    src: int,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return what `src` sends. Give shape, dtype and device exactly if it sends no meta."""
    pair = _pair("recv", src)
    if len({shape is None, dtype is None, device is None}) > 1:
        raise ArgumentError("recv takes all of shape, dtype and device, or none of them")
    expected = None
    if shape is not None and dtype is not None and device is not None:
        expected = [list(shape), dtype_name(dtype), torch.device(device).type]
    shape, name, kind = _agree_on_message(pair, "recv", expected, has_meta=expected is None)
    result = torch.empty(shape, dtype=getattr(torch, name), device=world.device_for(kind))
    groups.group(pair, kind).exchange({}, {src: result})()
    if out is None:
        return tag(result)
    if problem := _mismatch([tag(result), out]):
        raise CollectiveError(f"recv: the message and `out`: {problem}")
    _store(out, result)
    return out


def _everyone() -> range:
    return range(world.get_world_size())


def _description(tensor: Tensor) -> _Description:
    return [list(tensor.shape), dtype_name(tensor.dtype), tensor.device.type]


def _mismatch(tensors: Sequence[Tensor]) -> str | None:
    """Say why these are not local tensors of one shape, dtype and device type."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            return f"expected a tensor, not {type(tensor).__name__}"
        if torch_internals.is_wrapper(tensor):
            return "expected a local tensor; a global one moves by to_global()"
    described = list(map(_description, tensors))
    return f"the tensors differ: {described}" if any(d != described[0] for d in described) else None


def _require_eager(name: str) -> None:
    if active_recorder() is not None:
        raise JobError(f"flow.comm.{name} cannot be recorded; use to_global() in a graph")


def _agree(
    name: str,
    tensors: Sequence[Tensor],
    root: int | None = None,
    parts: Sequence[Tensor] | None = None,
    results: Sequence[Tensor] | None = None,
    problem: str | None = None,
) -> None:
    """Raise on every rank unless all make the same, valid call."""
    _require_eager(name)
    size = world.get_world_size()
    if root is not None and root not in _everyone():
        problem = f"there is no rank {root} in a run of {size}"
    for items in (parts, results):
        if items is not None and len(items) != size:
            problem = f"the list needs one item for each of {size} ranks, and has {len(items)}"
    problem = problem or _mismatch([*tensors, *(parts or [])])
    call = "" if problem else " ".join([name, *(str(_description(t)) for t in tensors)])
    gathered = groups.gather_values([problem, call if root is None else f"{call} rank {root}"])
    for rank, (found, _) in gathered.items():
        if found:
            raise CollectiveError(f"{name}: on rank {rank}, {found}")
    calls = {rank: call for rank, (_, call) in gathered.items()}
    if len(set(calls.values())) > 1:
        raise CollectiveError(f"{name}: the ranks' calls differ: {calls}")


def _agree_on_parts(name: str, whole: Tensor, part: Tensor) -> None:
    size = world.get_world_size()
    if not (problem := _mismatch([whole]) or _mismatch([part])):
        shapes = [(size, *part.shape), *[(size * n, *part.shape[1:]) for n in part.shape[:1]]]
        if whole.shape not in shapes or _description(whole)[1:] != _description(part)[1:]:
            problem = f"{_description(whole)} is not {size} times {_description(part)}"
    _agree(name, [part], problem=problem)


def _pair(name: str, peer: int) -> tuple[int, int]:
    _require_eager(name)
    rank, size = world.get_rank(), world.get_world_size()
    if peer == rank or peer not in _everyone():
        raise ArgumentError(f"{name} on rank {rank} of {size} needs another rank, not {peer!r}")
    return rank, int(peer)


def _agree_on_message(
    pair: tuple[int, int], side: str, description: _Description | None, has_meta: bool
) -> _Description:
    """Return the description of the tensor that passes between two ranks."""
    gathered = groups.gather_values([side, has_meta, description], pair)
    sides = {entry[0]: entry[1:] for entry in gathered.values()}
    if sides.keys() != {"send", "recv"}:
        raise CollectiveError(f"ranks {sorted(pair)} need one send and one recv: {gathered}")
    (sends_meta, sent), (wants_meta, expected) = sides["send"], sides["recv"]
    if sends_meta != wants_meta or expected not in (None, sent):
        raise CollectiveError(
            f"send of {sent} with send_meta={sends_meta} meets recv of {expected}; give recv "
            "the same shape, dtype and device exactly when send_meta=False"
        )
    return sent


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _exchange(sends: Mapping[int, Tensor], senders: Sequence[int], like: Tensor) -> list[Tensor]:
    """Return new tensors with what each of `senders` has for this rank."""
    rank = world.get_rank()
    received = {peer: like.detach().new_empty(like.shape) for peer in senders if peer != rank}
    if world.get_world_size() > 1 and like.numel():
        outgoing = {peer: _dense(tensor) for peer, tensor in sends.items() if peer != rank}
        groups.group(_everyone(), like.device.type).exchange(outgoing, received)()
    return [sends[rank].detach().clone() if peer == rank else received[peer] for peer in senders]


def _gathered(tensor: Tensor) -> Tensor:
    """Return the ranks' tensors, stacked."""
    own, size = _dense(tensor), world.get_world_size()
    if size == 1 or not own.numel():
        return torch.stack([own] * size)
    rows = own.new_empty((size, own.numel()))
    groups.group(_everyone(), own.device.type).all_gather(rows, own.view(-1))()
    return rows.view(size, *own.shape)


def _sum_parts(output: Tensor, parts: Sequence[Tensor]) -> None:
    if len(parts) > 1 and output.numel() and output.dtype in rings.SUMMABLE:
        rows = torch.stack([_dense(part).view(-1) for part in parts])
        total = torch.empty_like(rows[0])
        groups.group(_everyone(), output.device.type).reduce_scatter(total, rows)()
        _store(output, total.view(output.shape))
    else:
        first, *others = _exchange(dict(enumerate(parts)), _everyone(), output)
        _store(output, sum(others, first))


def _store(target: Tensor, value: Tensor) -> None:
    target.detach().copy_(value)


def _fill(places: list[Tensor], values: Sequence[Tensor]) -> None:
    """Write into the list's tensors, or replace those that do not fit or occur twice."""
    distinct = len(set(map(id, places))) == len(places)
    for index, value in enumerate(values):
        if distinct and not _mismatch([places[index], value]):
            _store(places[index], value)
        else:
            places[index] = tag(value)
