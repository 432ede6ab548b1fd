"""What this rank runs for a call on global tensors, in eager mode and in plans alike."""

from __future__ import annotations

import functools

from braidflow.comm import world
from braidflow.sbp import choice as choices
from braidflow.sbp.calls import Call
from braidflow.sbp.choice import Choice
from braidflow.sbp.signatures import Kernel
from braidflow.tensor.randomness import seeded


@functools.lru_cache(maxsize=1 << 13)
def rank_kernel(call: Call, choice: Choice) -> Kernel | None:
    """Return this rank's kernel. Outside the placement there is none, or one with no operands."""
    layout, rank = (*choice.produced, *choice.inputs)[0], world.get_rank()
    if not layout.holds(rank):
        return Kernel(seeded(call.op, call, layout), (), {}) if call.is_random else None
    kernel = choices.kernel(call, choice, rank)
    if call.is_random:
        return kernel._replace(function=seeded(kernel.function, call, layout))
    return kernel
