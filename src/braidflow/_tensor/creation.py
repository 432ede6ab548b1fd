"""Create tensors from PyTorch's factories, local or global. Each rank makes only its own shard.

`create` is the entry point, and `global_mode` sets the layout for calls that give none.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base import rank_variables, torch_internals
from braidflow._base.context import active_recorder, this_thread
from braidflow._base.errors import LayoutError, MissingLayoutError
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.transport import TransferTag
from braidflow._tensor.deferred import deferred_global
from braidflow._tensor.formulas import Filled
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.layout import (
    B,
    Layout,
    Placement,
    Sbp,
    Split,
    broadcast_on,
    checked_layout,
)
from braidflow._tensor.layout.regions import Shape, indices_of
from braidflow._tensor.layout.signatures import Dims, Kernel, Shard, rule
from braidflow._tensor.local import SbpArgument
from braidflow._tensor.relayout import relayout
from braidflow._tensor.wrapper import layout_of, spec_of

_Factory = Callable[..., torch.Tensor]

SHUFFLE_ROUNDS = 12
_MIXERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)

_CONSTANTS = TransferTag("the checksums of local operands")
_batch_numbers = itertools.count(1)


class GlobalMode(NamedTuple):
    """The settings of a `global_mode`."""

    is_enabled: bool = False
    placement: Placement | None = None
    sbp: tuple[Sbp, ...] = ()


_NO_GLOBAL_MODE = GlobalMode()


def global_mode(
    enabled: bool, placement: Placement | None = None, sbp: SbpArgument | None = None
) -> Any:
    """Within this context or decorator, creation functions make tensors of the given layout.

    In eager code, a local constant that is the same on every rank also counts as broadcast.
    """
    if not enabled:
        return this_thread.using(global_mode=None)
    if placement is None or sbp is None:
        raise MissingLayoutError("global_mode(True) needs both a placement and an sbp")
    mode = GlobalMode(True, placement, checked_layout(placement, sbp).sbp)
    return this_thread.using(global_mode=mode)


def current_global_mode() -> GlobalMode:
    """Return the innermost `global_mode`'s settings."""
    return this_thread.global_mode or _NO_GLOBAL_MODE


def with_mode_layout(options: dict[str, Any]) -> dict[str, Any]:
    """Return a creation function's keywords, with the mode's layout unless they have their own."""
    _, placement, sbp = this_thread.global_mode or _NO_GLOBAL_MODE
    if placement is None or any(options.get(n) is not None for n in ("placement", "sbp", "out")):
        return options
    if (device := options.get("device")) is not None:
        if (kind := torch.device(device).type) == "meta":
            return options
        placement = Placement(kind, placement.ranks)
    return {**options, "device": None, "placement": placement, "sbp": sbp}


def create(
    factory: _Factory,
    args: Sequence[object],
    options: Mapping[str, object],
    placement: Placement | None,
    sbp: SbpArgument | None,
) -> Any:
    """Call a PyTorch factory, for a global tensor if a layout is given. Does not `tag`."""
    if placement is None and sbp is None:
        return factory(*args, **options)
    if placement is None or sbp is None:
        raise MissingLayoutError("give both placement= and sbp=, or neither")
    given = {name: value for name, value in options.items() if value is not None}
    return _create_global(factory, args, given, placement, sbp)


def read_data(data: object, dtype: torch.dtype | None) -> tuple[object, torch.dtype | None]:
    """Return `data` in a form that `torch.tensor` takes, and the dtype that OneFlow gives it."""
    if isinstance(data, np.ndarray):
        return (data.copy() if any(step < 0 for step in data.strides) else data), dtype
    if isinstance(data, np.floating):
        return float(data), dtype or torch.get_default_dtype()
    if isinstance(data, (list, tuple)):
        try:
            array = np.array(data)
        except (TypeError, RuntimeError):  # Holds tensors that NumPy cannot read.
            return data, dtype
        if array.dtype.kind == "f":
            # Only a whole array keeps its precision; NumPy floats in a list are like Python's.
            return array, dtype or torch.get_default_dtype()
        if (array.dtype.kind in "bi" or array.dtype == np.uint8) and _holds_unreadable(data):
            # PyTorch cannot read those. From a list, it checks that the values fit the dtype.
            return (array if dtype is None else array.tolist()), dtype
    return data, dtype


def _holds_unreadable(data: Sequence[object]) -> bool:
    """Whether there is a 0-d array, or a tensor with axes, at any depth."""
    if set(map(type, data)) <= {int, bool}:
        return False
    return any(
        _holds_unreadable(item)
        if isinstance(item, (list, tuple))
        else (isinstance(item, np.ndarray) and item.ndim == 0)
        or (isinstance(item, torch.Tensor) and item.ndim > 0)
        for item in data
    )


def number_batch(tensor: torch.Tensor) -> None:
    """Number a tensor that all ranks have made, so a graph can check that all pass the same."""
    vars(tensor)["_batch_number"] = next(_batch_numbers)


def are_alike(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether every rank has the same local tensors. All must call, and it takes one message."""
    if not tensors or world.get_world_size() == 1 or rank_variables.is_pretending():
        return True
    digest = zlib.crc32("".join(f"{spec_of(each)}{checksum(each)}" for each in tensors).encode())
    with torch_internals.real_tensors(), _CONSTANTS:
        bounds = torch.tensor([digest, -digest], device="cpu")
        groups.group(range(world.get_world_size())).all_reduce(bounds, "max")()
        return bounds.tolist() == [digest, -digest]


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
    """Return the CRC-32 of a local tensor's values."""
    with torch_internals.real_tensors():
        flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _create_global(
    factory: _Factory,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    placement: Placement,
    sbp: SbpArgument,
) -> torch.Tensor:
    """Return what `factory(*args, **kwargs)` makes, as a global tensor."""
    if kwargs.pop("device", None) is not None:
        raise LayoutError("give device= or placement=, not both")
    requires_grad = kwargs.pop("requires_grad", False)
    checked_layout(placement, sbp)
    if (out := kwargs.pop("out", None)) is not None:
        made = _create_global(factory, args, {"dtype": out.dtype, **kwargs}, placement, sbp)
        if (out.shape, out.dtype, layout_of(out)) != (made.shape, made.dtype, layout_of(made)):
            raise LayoutError(
                f"out= must be {spec_of(made)} on {layout_of(made)}, "
                f"not {spec_of(out)} on {layout_of(out) or out.device}"
            )
        out.copy_(made)
        return out.requires_grad_() if requires_grad else out
    defers = this_thread.is_deferring and active_recorder() is None
    with (
        torch.no_grad(),
        torch_internals.no_subclass_functions(),
        this_thread.using(is_deferring=False),
    ):
        if factory in _FILLS or factory in _SEQUENCES or factory is torch.randperm:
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
            if active_recorder() is None:
                number_batch(tensor)
    return tensor.requires_grad_(requires_grad)


def _made_in_shards(
    factory: _Factory,
    args: Sequence[object],
    kwargs: dict[str, Any],
    placement: Placement,
    sbp: SbpArgument,
    defers: bool,
) -> torch.Tensor:
    with torch_internals.real_tensors():
        like = factory(*args, **{**kwargs, "device": "meta"})
        shape, dtype = tuple(like.shape), like.dtype
    layout = checked_layout(placement, sbp, shape)
    tensor: torch.Tensor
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
        tensor = _SEQUENCES[factory](axes, dtype, *args, **kwargs).to(dtype)
    else:
        tensor = factory(*args, **kwargs, device=world.device_for(placement.type))
    return tensor if layout_of(tensor) is layout else relayout(tensor, layout)


def _blank(shape: Shape, dtype: torch.dtype, layout: Layout) -> torch.Tensor:
    """Return an uninitialized global tensor."""
    one = torch.empty((), dtype=dtype, device=world.device_for(layout.placement.type))
    # Expanding takes no memory, so the first real allocation is the shard itself.
    return relayout(relayout(one, broadcast_on(layout.placement)).expand(shape), layout)


def _positions_along(dim: int, shape: Shape, layout: Layout) -> torch.Tensor:
    """Return `arange(shape[dim])`, split as that dimension is."""
    along = Layout(layout.placement, (Split(0) if s == Split(dim) else B for s in layout.sbp))
    return _POSITIONS(_blank((shape[dim],), torch.uint8, along))


def _permutation(shape: Shape, layout: Layout, generator: torch.Generator | None) -> torch.Tensor:
    if not layout.split_dims:
        return _blank(shape, torch.float64, layout).uniform_(generator=generator).argsort()
    keys = _blank((SHUFFLE_ROUNDS,), torch.int64, broadcast_on(layout.placement))
    keys.random_(0, 2**62, generator=generator)
    return shuffled(_positions_along(0, shape, layout), keys, shape[0])


def _require_same_data(whole: torch.Tensor, layout: Layout) -> None:
    # In a job the data is a constant, and the ranks compare those with the job's digest.
    if active_recorder() is None and (difference := difference_between_ranks(whole)):
        raise LayoutError(
            f"the data of a {layout} tensor must be the whole, the same on every rank, but "
            f"{difference}. Give every rank the same batch (one seed, and no DistributedSampler), "
            "or join the ranks' pieces with to_global on a local tensor"
        )


# Factories whose result is an uninitialized tensor and a fill. Each takes the factory's arguments.


def _random_integers(
    x: torch.Tensor, *args: Any, generator: torch.Generator | None = None, **kwargs: Any
) -> None:
    bounds = [arg for arg in args if not isinstance(arg, (list, tuple))]
    high = kwargs["high"] if "high" in kwargs else bounds.pop()
    x.random_(bounds[0] if bounds else kwargs.get("low", 0), high, generator=generator)


def _normal(
    x: torch.Tensor,
    mean: float,
    std: float,
    *args: object,
    generator: torch.Generator | None = None,
    **_: object,
) -> None:
    x.normal_(mean, std, generator=generator)


_FILLS: dict[_Factory, Callable[..., object]] = {
    torch.empty: lambda x, *args, **kwargs: x,
    torch.zeros: lambda x, *args, **kwargs: x.zero_(),
    torch.ones: lambda x, *args, **kwargs: x.fill_(1),
    torch.full: lambda x, size, fill_value, **kwargs: x.fill_(fill_value),
    torch.rand: lambda x, *args, generator=None, **kwargs: x.uniform_(generator=generator),
    torch.randn: lambda x, *args, generator=None, **kwargs: x.normal_(generator=generator),
    torch.randint: _random_integers,
    torch.normal: _normal,
}


# Factories whose values depend on position. Each takes one vector of positions for each axis of
# its result, then the dtype, then the factory's own arguments.


def _arange(
    axes: Sequence[torch.Tensor],
    dtype: torch.dtype,
    /,
    *args: float,
    step: float = 1,
    **named: float,
) -> torch.Tensor:
    start = args[0] if len(args) > 1 or (args and "end" in named) else named.get("start", 0)
    step = args[2] if len(args) > 2 else step
    if dtype.is_floating_point:
        return axes[0].double() * float(step) + float(start)
    return axes[0] * int(step) + int(start)


def _linspace(
    axes: Sequence[torch.Tensor],
    dtype: torch.dtype,
    /,
    start: complex,
    end: complex,
    steps: int,
    **_: object,
) -> torch.Tensor:
    number: Any = complex if dtype.is_complex else float if dtype.is_floating_point else int
    start, end = number(start), number(end)
    step = (end - start) / max(steps - 1, 1)
    index = axes[0].double()
    # Each half counts from its own end, so that both ends are exact.
    return torch.where(
        index < max(steps // 2, 1), index * step + start, end - (steps - 1 - index) * step
    )


def _logspace(
    axes: Sequence[torch.Tensor],
    dtype: torch.dtype,
    /,
    start: complex,
    end: complex,
    steps: int,
    base: float = 10.0,
    **_: object,
) -> torch.Tensor:
    wide = torch.promote_types(dtype, torch.float64)
    return torch.pow(base, _linspace(axes, wide, start, end, steps))


def _eye(
    axes: Sequence[torch.Tensor], dtype: torch.dtype, /, *args: object, **_: object
) -> torch.Tensor:
    return axes[0].unsqueeze(1) == axes[1].unsqueeze(0)


_SEQUENCES: dict[_Factory, Callable[..., torch.Tensor]] = {
    torch.arange: _arange,
    torch.linspace: _linspace,
    torch.logspace: _logspace,
    torch.eye: _eye,
}


# Two custom ops, from which each rank computes its own shard of a sequence or of a permutation.

_library = torch.library.Library("braidflow", "FRAGMENT")
_library.define("positions(Tensor vector) -> Tensor")
_library.define("shuffled(Tensor positions, Tensor keys, int count) -> Tensor")

_POSITIONS = torch.ops.braidflow.positions.default
"""Each element's index in the whole of a vector, whose values are not read."""
shuffled = torch.ops.braidflow.shuffled.default
"""Where the permutation of `range(count)` that the keys select takes each position."""


def _positions(vector: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(vector), device=vector.device)


def _shuffled(positions: torch.Tensor, keys: torch.Tensor, count: int) -> torch.Tensor:
    # A Feistel network permutes a square. Applying it again to whatever lands beyond `count`
    # permutes the range, and the spare room lets odd permutations occur.
    side, round_keys = math.isqrt(count) + 3, keys.tolist()
    result = _permuted_square(positions, round_keys, side)
    while len(beyond := (result >= count).nonzero()[:, 0]):
        result[beyond] = _permuted_square(result[beyond], round_keys, side)
    return result


def _permuted_square(cells: torch.Tensor, keys: list[int], side: int) -> torch.Tensor:
    row, column = cells // side, cells % side
    for key in keys:
        shifts = torch.arange(side, device=cells.device) + key
        for mixer in _MIXERS:
            shifts = shifts * mixer
            shifts ^= (shifts >> 32) & 0xFFFFFFFF
        row, column = column, (shifts % side)[column].add_(row).remainder_(side)
    return row * side + column


def _like_first(vector: torch.Tensor, *args: object) -> torch.Tensor:
    return vector.new_empty(vector.shape, dtype=torch.int64)


for _name, _kernel in (("positions", _positions), ("shuffled", _shuffled)):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    _library.impl(_name, _like_first, "Meta")


def _own_positions(call: Call, shard: Shard) -> Kernel:
    return Kernel(functools.partial(indices_of, shard.outputs[0][0], call.inputs[0].device), (), {})


@rule("braidflow::positions", _own_positions)
def _positions_rule(call: Call) -> Dims:
    return Dims([[0]], [[0]])


@rule("braidflow::shuffled")
def _shuffled_rule(call: Call) -> Dims:
    return Dims([[0], [None]], [[0]])
