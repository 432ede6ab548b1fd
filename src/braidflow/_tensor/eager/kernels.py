"""What this rank runs for a call on global tensors, in eager mode and in plans alike."""

from __future__ import annotations

import functools
from typing import Any

from braidflow._tensor.comm import world
from braidflow._tensor.layout import choice as choices
from braidflow._tensor.layout.calls import Call, Operand, filled
from braidflow._tensor.layout.choice import Choice
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.signatures import Kernel
from braidflow._tensor.random import positional_draws
from braidflow._tensor.random.seeding import seeded


@functools.lru_cache(maxsize=1 << 13)
def rank_kernel(call: Call, choice: Choice) -> Kernel | None:
    """Return this rank's kernel. Outside the placement there is none, or one with no operands."""
    layout, rank = (*choice.produced, *choice.inputs)[0], world.get_rank()
    if not layout.holds(rank):
        return Kernel(seeded(call.op, call, layout), (), {}) if call.is_random else None
    kernel = choices.kernel(call, choice, rank)
    return _random_kernel(call, layout, kernel) if call.is_random else kernel


def _random_kernel(call: Call, layout: Layout, kernel: Kernel) -> Kernel:
    by_shard = seeded(kernel.function, call, layout)

    def draw(*shards: Any) -> Any:
        if positional_draws.is_enabled() and call.outputs:
            seed = positional_draws.shared_seed(layout.members, call.get("generator"))
            return positional_draws.positional(call, layout)(seed, 0, *shards)
        return by_shard(*filled(kernel.args, shards), **filled(kernel.kwargs, shards))

    return Kernel(draw, tuple(map(Operand, range(len(call.inputs)))), {})
