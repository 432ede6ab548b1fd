"""Create global tensors. Each rank makes only its own shard."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import LayoutError, MissingLayoutError
from braidflow._compiler.trace.recorder import current_recorder
from braidflow._tensor.comm import groups, world
from braidflow._tensor.conversion.relayout import relayout
from braidflow._tensor.creation.positions import SHUFFLE_ROUNDS, positions, shuffled
from braidflow._tensor.creation.sequences import SEQUENCES
from braidflow._tensor.deferred.deferred_global import deferred_global
from braidflow._tensor.deferred.formulas import Filled
from braidflow._tensor.layout.layout import B, Layout, Split, broadcast_on, checked_layout
from braidflow._tensor.layout.regions import Shape
from braidflow._tensor.wrapper import layout_of, spec_of


def _random_integers(x: torch.Tensor, *args: Any, generator: Any = None, **kwargs: Any) -> None:
    bounds = [arg for arg in args if not isinstance(arg, (list, tuple))]
    high = kwargs["high"] if "high" in kwargs else bounds.pop()
    x.random_(bounds[0] if bounds else kwargs.get("low", 0), high, generator=generator)


def _normal(x: torch.Tensor, mean: float, std: float, *args: Any, **kwargs: Any) -> None:
    x.normal_(mean, std, generator=kwargs.get("generator"))


# How to fill an uninitialized tensor as each factory would, from the factory's arguments.
_FILLS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.empty: lambda x, *args, **kwargs: x,
    torch.zeros: lambda x, *args, **kwargs: x.zero_(),
    torch.ones: lambda x, *args, **kwargs: x.fill_(1),
    torch.full: lambda x, size, fill_value, **kwargs: x.fill_(fill_value),
    torch.rand: lambda x, *args, generator=None, **kwargs: x.uniform_(generator=generator),
    torch.randn: lambda x, *args, generator=None, **kwargs: x.normal_(generator=generator),
    torch.randint: _random_integers,
    torch.normal: _normal,
}
_batch_numbers = itertools.count(1)


def create_global(
    factory: Callable[..., Any], args: Any, kwargs: dict[str, Any], placement: Any, sbp: Any
) -> Any:
    """Return what `factory(*args, **kwargs)` makes, as a global tensor."""
    if placement is None or sbp is None:
        raise MissingLayoutError("give both placement= and sbp=, or neither")
    kwargs = dict(kwargs)
    if kwargs.pop("device", None) is not None:
        raise LayoutError("give device= or placement=, not both")
    requires_grad = kwargs.pop("requires_grad", False)
    checked_layout(placement, sbp)
    if kwargs.get("out") is not None:
        raise LayoutError("give out= or placement=, not both")
    defers = this_thread.is_deferring and current_recorder() is None
    with (
        torch.no_grad(),
        torch_internals.no_subclass_functions(),
        this_thread.using(is_deferring=False),
    ):
        if factory in _FILLS or factory in SEQUENCES or factory is torch.randperm:
            tensor = _made_in_shards(factory, args, kwargs, placement, sbp, defers)
        elif factory is torch.tensor and layout_of(args[0]) is not None:
            whole = args[0].detach().to(kwargs.get("dtype") or args[0].dtype)
            tensor = relayout(whole, checked_layout(placement, sbp, whole.shape))
        else:
            if factory is torch.tensor and isinstance(args[0], torch.Tensor):
                whole = args[0].detach().to(kwargs.get("dtype") or args[0].dtype, copy=True)
            else:
                whole = factory(*args, **kwargs)
            layout = checked_layout(placement, sbp)
            # First, since data that differs may have the split axis on some ranks only.
            _require_same_data(whole, layout)
            checked_layout(placement, sbp, whole.shape)
            tensor = relayout(whole.to(world.device_for(placement.type)), layout)
            if current_recorder() is None:
                number_batch(tensor)
    return tensor.requires_grad_(requires_grad)


def number_batch(tensor: Any) -> None:
    """Mark a tensor that all ranks have just made, so a graph can tell if they pass it the same."""
    tensor._batch_number = next(_batch_numbers)


def _made_in_shards(
    factory: Any, args: Any, kwargs: dict[str, Any], placement: Any, sbp: Any, defers: bool
) -> Any:
    with torch_internals.real_tensors():
        like = factory(*args, **{**kwargs, "device": "meta"})
        shape, dtype = tuple(like.shape), like.dtype
    layout = checked_layout(placement, sbp, shape)
    tensor: Any
    if factory in _FILLS:
        if defers:
            tensor = deferred_global(Filled(shape, dtype), layout.reduced())
        else:
            tensor = _blank(shape, dtype, layout.reduced())
        _FILLS[factory](tensor, *args, **kwargs)
    elif factory is torch.randperm:
        tensor = _permutation(shape, layout.reduced(), kwargs.get("generator")).to(dtype)
    elif layout.split_dims:
        axes = [_positions_along(dim, shape, layout) for dim in range(len(shape))]
        tensor = SEQUENCES[factory](axes, dtype, *args, **kwargs).to(dtype)
    else:
        tensor = factory(*args, **kwargs, device=world.device_for(placement.type))
    return tensor if layout_of(tensor) is layout else relayout(tensor, layout)


def _blank(shape: Shape, dtype: torch.dtype, layout: Layout) -> Any:
    one = torch.empty((), dtype=dtype, device=world.device_for(layout.placement.type))
    # Expanding takes no memory, so the first real allocation is the shard itself.
    return relayout(relayout(one, broadcast_on(layout.placement)).expand(shape), layout)


def _positions_along(dim: int, shape: Shape, layout: Layout) -> Any:
    along = Layout(layout.placement, (Split(0) if s == Split(dim) else B for s in layout.sbp))
    return positions(_blank((shape[dim],), torch.uint8, along))


def _permutation(shape: Shape, layout: Layout, generator: torch.Generator | None) -> Any:
    if not layout.split_dims:
        return _blank(shape, torch.float64, layout).uniform_(generator=generator).argsort()
    keys = _blank((SHUFFLE_ROUNDS,), torch.int64, broadcast_on(layout.placement))
    keys.random_(0, 2**62, generator=generator)
    return shuffled(_positions_along(0, shape, layout), keys, shape[0])


def _require_same_data(whole: torch.Tensor, layout: Layout) -> None:
    # In a job the data is a constant, and the ranks compare those with the job's digest.
    if current_recorder() is None and (difference := difference_between_ranks(whole)):
        raise LayoutError(
            f"the data of a {layout} tensor must be the whole, the same on every rank, but "
            f"{difference}. Give every rank the same batch (one seed, and no DistributedSampler), "
            "or join the ranks' pieces with to_global on a local tensor"
        )


def difference_between_ranks(local: torch.Tensor) -> str | None:
    """Say how the ranks' tensors differ, if they do. All ranks must call."""
    if world.get_world_size() == 1:
        return None
    told = groups.gather_values(f"{spec_of(local)} crc {checksum(local)}")
    other = next((rank for rank, text in told.items() if text != told[0]), None)
    if other is None:
        return None
    return f"it differs: rank 0 has {told[0]}, and rank {other} has {told[other]}"


def checksum(tensor: torch.Tensor) -> int:
    with torch_internals.real_tensors():
        flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(flat.view(torch.uint8).numpy().data)
