"""The mode in which random ops give the same tensor in every layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from braidflow._base.errors import LayoutError
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.exchange import dense_in_order
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.calls import Call, filled
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.regions import Region, Shape, Window
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.random.noise import Transform, noise, standard_normal
from braidflow._tensor.random.seeding import draw_seed, generator_at

_enabled = False
# These read no values of their operand.
_FILLS = ("random", "randint_like", "exponential", "cauchy", "geometric", "log_normal")


def set_layout_independent_random(mode: bool = True) -> None:
    """Make each random element depend on its position in the whole tensor, not on the layout.

    This holds for ops on global tensors and for all ops in a graph.
    """
    global _enabled
    _enabled = bool(mode)


def is_enabled() -> bool:
    return _enabled


def shared_seed(ranks: Sequence[int], generator: torch.Generator | None = None) -> int:
    """Every rank draws, so that the generators stay in step; `ranks` take their first one's."""
    seed, rank = draw_seed(generator), world.get_rank()
    if len(ranks) > 1 and rank in ranks:
        seed *= rank == min(ranks)
        groups.group(ranks).all_reduce(seed)()
    return int(seed)


def positional(
    call: Call, layout: Layout | None, rows: tuple[int, int, int, int] | None = None
) -> Callable[..., Any]:
    """Return `draw(seed, micro_batch, *shards)` for a random call whose result has `layout`.

    `rows` places the micro-batches in the whole batch, as `Origin.rows` does.
    """
    spec, name = call.outputs[0], base_name(call.op)
    everything = tuple(map(regions.whole, spec.shape))
    region = everything if layout is None else layout.region(spec.shape, world.get_rank())
    transform = _transform(name, call)

    @functools.cache
    def located(micro_batch: int) -> tuple[Shape, Region, int]:
        """Return the whole draw's shape, this rank's region of it, and its first position."""
        if rows is None:  # Micro-batches continue the numbering, as rows of one batch would.
            return spec.shape, region, micro_batch * spec.numel
        dim, blocks, length, start = rows
        size = spec.shape[dim] // blocks
        runs = tuple(
            (low + shift, high + shift)
            for block in range(blocks)
            for shift in [block * (length - size) + start + micro_batch * size]
            for low, high in regions.common(region[dim], ((block * size, (block + 1) * size),))
        )
        shape = (*spec.shape[:dim], blocks * length, *spec.shape[dim + 1 :])
        return shape, (*region[:dim], runs, *region[dim + 1 :]), 0

    def draw(seed: int, micro_batch: int, *shards: torch.Tensor) -> Any:
        shape, held, first = located(micro_batch)

        def random(transform: Transform, dtype: torch.dtype = spec.dtype) -> torch.Tensor:
            values = noise(seed, shape, held, transform, dtype, spec.device, first)
            return dense_in_order(values, spec.axis_order)

        if name == "native_dropout":
            keep = 1 - call["p"]
            mask = random(lambda uniform: uniform < keep, torch.bool)
            return shards[0] * mask * (1 / keep if keep else 0), mask
        if transform is not None:
            result = random(transform)
        elif name == "bernoulli":
            result = (random(lambda uniform: uniform, torch.float64) < shards[-1]).to(spec.dtype)
        elif name in _FILLS and (rows or region != everything):
            whole = run(seed + first, [shards[0].new_empty(shape)])
            result = Window(tuple(map(regions.whole, shape)), held).read(whole).clone()
        elif region == everything:
            return run(seed + (held[rows[0]][0][0] if rows else first), shards)
        else:
            raise LayoutError(f"{name} cannot draw alike in every layout: make its input broadcast")
        return shards[0].copy_(result) if call.written else result

    def run(seed: int, operands: Sequence[torch.Tensor]) -> Any:
        with generator_at(seed, call.get("generator"), spec.device):
            return call.op(*filled(call.args, operands), **filled(call.kwargs, operands))

    return draw


def _transform(name: str, call: Call) -> Transform | None:
    dtype = call.outputs[0].dtype
    if name == "bernoulli" and isinstance(p := call.get("p"), (int, float)):
        return lambda uniform: uniform < p
    if not dtype.is_floating_point:
        return None
    if name in ("uniform", "rand", "rand_like"):
        low, high = call.get("from", 0.0), call.get("to", 1.0)
        below_one = 1 - torch.finfo(dtype).eps / 2
        return lambda uniform: uniform.clamp_(max=below_one).mul_(high - low).add_(low)
    mean, std = call.get("mean", 0.0), call.get("std", 1.0)
    plain = all(isinstance(number, (int, float)) for number in (mean, std))
    if plain and name in ("normal", "normal_functional", "randn", "randn_like"):
        return lambda uniform: standard_normal(uniform).mul_(std).add_(mean)
    return None
