"""Random ops on global tensors: replicas draw the same numbers, and shards different ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from braidflow._tensor.comm import groups, world
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.layout import Layout, Split

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def seeded(function: Callable[..., Any], call: Call, layout: Layout) -> Callable[..., Any]:
    """Wrap the kernel of a random op whose result has `layout`.

    Every rank takes one seed from its own generator, so a run repeats under `manual_seed`,
    and the generators stay in step. Only replicas have to talk.
    """
    if world.get_world_size() == 1:
        return function
    rank, own = world.get_rank(), call.get("generator")
    if not layout.holds(rank):
        return lambda: draw_seed(own)
    replicas = layout.peers(
        rank, tuple(axis for axis, sbp in enumerate(layout.sbp) if not isinstance(sbp, Split))
    )
    stream = layout.members.index(replicas[0]) + 1
    device = world.device_for(layout.placement.type)

    def draw(*args: Any, **kwargs: Any) -> Any:
        seed = draw_seed(own)
        if len(replicas) > 1:
            seed *= rank == replicas[0]
            groups.group(replicas).all_reduce(seed)()
        with generator_at(int(seed) + stream * _GOLDEN_RATIO, own, device):
            return function(*args, **kwargs)

    return draw


@contextlib.contextmanager
def generator_at(seed: int, own: torch.Generator | None, device: torch.device) -> Iterator[None]:
    generator = own or _default_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed % 2**63)
    try:
        yield
    finally:
        generator.set_state(state)


def draw_seed(generator: torch.Generator | None) -> torch.Tensor:
    device = "cpu" if generator is None else generator.device
    return torch.randint(2**62, (1,), generator=generator, device=device).cpu()


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]
