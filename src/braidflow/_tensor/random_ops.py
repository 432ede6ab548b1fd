"""Random ops on global tensors, in two modes.

By default each shard comes from PyTorch's own kernel: replicas draw the same numbers, and shards
different ones. In the layout-independent mode, each element depends only on a seed and on its
position in the whole tensor, so every layout gives the same tensor.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from braidflow._base.context import this_thread
from braidflow._base.errors import LayoutError
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.exchange import dense_in_order
from braidflow._tensor.layout import regions
from braidflow._tensor.layout.calls import Call, filled
from braidflow._tensor.layout.layout import Layout, Split
from braidflow._tensor.layout.regions import Region, Shape, Window, indices_of, shape_of
from braidflow._tensor.layout.signatures import base_name

Transform = Callable[[torch.Tensor], torch.Tensor]
"""Maps float64 values that are uniform in the open interval (0, 1) to the wanted distribution."""

_BLOCK = 1 << 15
# SplitMix64's constants, as signed numbers.
_STRIDE, _FIRST, _SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
_GOLDEN_RATIO = _STRIDE % 2**64
# These random ops read no values of their operand.
_FILLS = ("random", "randint_like", "exponential", "cauchy", "geometric", "log_normal")

_layout_independent = False


def set_layout_independent_random(mode: bool = True) -> None:
    """Make each random element depend on its position in the whole tensor, not on the layout.

    This holds for ops on global tensors and for all ops in a graph.
    """
    global _layout_independent
    _layout_independent = bool(mode)


def is_layout_independent() -> bool:
    return _layout_independent


def seeded(function: Callable[..., object], call: Call, layout: Layout) -> Callable[..., object]:
    """Wrap the kernel of a random op whose result has `layout`.

    Every rank takes one seed from its own generator, so a run repeats under `manual_seed`,
    and the generators stay in step. Only replicas have to communicate.
    """
    if world.get_world_size() == 1:
        return function
    rank, own = world.get_rank(), call.get("generator")
    if not layout.holds(rank):
        return lambda: _seed_of_first((), own)
    replicas = layout.peers(
        rank, tuple(axis for axis, sbp in enumerate(layout.sbp) if not isinstance(sbp, Split))
    )
    stream = layout.members.index(replicas[0]) + 1
    device = world.device_for(layout.placement.type)

    def draw(*args: object, **kwargs: object) -> object:
        seed = _seed_of_first(tuple(replicas), own)
        with _reseeded(int(seed) + stream * _GOLDEN_RATIO, own, device):
            return function(*args, **kwargs)

    return draw


def seeds_shared_once() -> contextlib.AbstractContextManager[None]:
    """Have replicas communicate only at their first random op. They draw the same numbers.

    In the `with` block, only `seeded` may draw from the CPU's default generator.
    """
    return this_thread.using(replica_generators={})


def _seed_of_first(replicas: tuple[int, ...], own: torch.Generator | None) -> torch.Tensor:
    """Draw a seed, and return the one that the first of the replicas has drawn."""
    if (copies := this_thread.replica_generators) is None:
        return _of_first(draw_seed(own), replicas)
    if len(replicas) > 1 and replicas not in copies:
        state = _of_first(torch.default_generator.get_state(), replicas)
        copies[replicas] = torch.Generator("cpu").set_state(state)
    seeds = {group: draw_seed(generator) for group, generator in copies.items()}
    return seeds.get(replicas, draw_seed(own))


def _of_first(numbers: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
    """Overwrite integers with those of the first of `ranks`, which include this one."""
    if len(ranks) > 1:
        groups.group(ranks).all_reduce(numbers.mul_(world.get_rank() == ranks[0]))()
    return numbers


def positional(
    call: Call, layout: Layout | None, rows: tuple[int, int, int, int] | None = None
) -> Callable[..., torch.Tensor | tuple[torch.Tensor, ...]]:
    """Return the layout-independent kernel of a random call whose result has `layout`.

    It is called as `draw(seed, micro_batch, *shards)`. `rows` places the micro-batches in the
    whole batch, as `Origin.rows` does.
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

    def draw(
        seed: int, micro_batch: int, *shards: torch.Tensor
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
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

    def run(seed: int, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        with _reseeded(seed, call.get("generator"), spec.device):
            return call.op(*filled(call.args, operands), **filled(call.kwargs, operands))

    return draw


def _transform(name: str, call: Call) -> Transform | None:
    """Return the distribution of a random call, if it can be computed from uniform noise."""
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


def noise(
    seed: int,
    shape: Shape,
    region: Region,
    transform: Transform,
    dtype: torch.dtype,
    device: torch.device,
    first: int = 0,
) -> torch.Tensor:
    """Return one region of a random tensor whose elements are numbered from `first`."""
    result = torch.empty(shape_of(region), dtype=dtype, device=device)
    if not result.numel():
        return result
    rows = torch.tensor([first], device=device)
    for axis, runs in enumerate(region[:-1]):
        rows = (rows[:, None] + indices_of(runs, device) * math.prod(shape[axis + 1 :])).flatten()
    columns = indices_of(region[-1] if region else ((0, 1),), device)
    table, height = result.view(len(rows), len(columns)), max(1, _BLOCK // len(columns))
    # In blocks, so that the 64-bit intermediates stay in cache and add nothing to the peak.
    for top in range(0, len(rows), height):
        for left in range(0, len(columns), _BLOCK):
            positions = rows[top : top + height, None] + columns[left : left + _BLOCK]
            table[top : top + height, left : left + _BLOCK] = transform(_uniform(seed, positions))
    return result


def derived_seed(seed: int, stream: int) -> int:
    """Return a seed for one of many independent streams."""
    return int(_mixed(seed, torch.tensor([stream], device="cpu"))) % 2**63


def standard_normal(uniform: torch.Tensor) -> torch.Tensor:
    return uniform.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def shared_seed(ranks: Sequence[int], generator: torch.Generator | None = None) -> int:
    """Return one seed for all of `ranks`. Every rank draws, so that the generators stay in step."""
    seed = draw_seed(generator)
    return int(_of_first(seed, sorted(ranks)) if world.get_rank() in ranks else seed)


def draw_seed(generator: torch.Generator | None) -> torch.Tensor:
    device = "cpu" if generator is None else generator.device
    return torch.randint(2**62, (1,), generator=generator, device=device).cpu()


@contextlib.contextmanager
def _reseeded(seed: int, own: torch.Generator | None, device: torch.device) -> Iterator[None]:
    """Seed an op's own generator, or the device's, and restore its state afterwards."""
    generator = own or _default_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed % 2**63)
    try:
        yield
    finally:
        generator.set_state(state)


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def _uniform(seed: int, positions: torch.Tensor) -> torch.Tensor:
    return _shifted(_mixed(seed, positions), 12).double().add_(0.5).mul_(2.0**-52)


def _mixed(seed: int, positions: torch.Tensor) -> torch.Tensor:
    """Hash each position with SplitMix64, in place."""
    bits = positions.mul_(_STRIDE).add_(seed)
    bits = bits.bitwise_xor_(_shifted(bits, 30)).mul_(_FIRST)
    bits = bits.bitwise_xor_(_shifted(bits, 27)).mul_(_SECOND)
    return bits.bitwise_xor_(_shifted(bits, 31))


def _shifted(bits: torch.Tensor, places: int) -> torch.Tensor:
    """Shift right as if the numbers were unsigned."""
    return (bits >> places).bitwise_and_((1 << (64 - places)) - 1)
