"""Let a recomputed forward, as in `torch.utils.checkpoint`, reuse the first one's random draws.

Such code rewinds the generator, which no op shows. So each recorded draw advances the real
generator, and a draw that starts from the state of an earlier one repeats that one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._tensor.layout.calls import Call

aten = torch.ops.aten


class _Draw(NamedTuple):
    op: OpOverload
    written: list[LazyTensor]
    outputs: list[LazyTensor]


class DrawLog:
    """The random ops of one recording, by the generator's state before each."""

    def __init__(
        self,
        record: Callable[[OpOverload, Any, dict[str, Any]], LazyTensor],
        takes_first_seed: bool,
    ) -> None:
        self._record, self._takes_first_seed = record, takes_first_seed
        self._draws: dict[bytes, _Draw] = {}
        self._final_state, self._next_state = torch.get_rng_state(), _generator_state()

    def draw(
        self,
        call: Call,
        operands: list[LazyTensor],
        append: Callable[[Call, list[LazyTensor]], list[LazyTensor]],
    ) -> list[LazyTensor]:
        state, written = _generator_state(), [operands[index] for index in call.written]
        with torch_internals.real_tensors():
            if self._takes_first_seed and not self._draws:
                self._final_state, self._next_state = torch.get_rng_state(), state
            torch.rand((), device="cpu")
        if state != self._next_state:
            return self._repeat(self._draws.get(state), call, written)
        self._next_state = _generator_state()
        outputs = append(call, operands)
        # The copies outlast later writes, and are pruned unless a repeat reads them.
        copies = {id(tensor): self._copy(tensor) for tensor in (*written, *outputs)}
        self._draws[state] = _Draw(
            call.op, [copies[id(t)] for t in written], [copies[id(t)] for t in outputs]
        )
        return outputs

    def note_eager_draw(self) -> None:
        """Real numbers have been drawn, which the generator must not hand out again."""
        self._final_state, self._next_state = torch.get_rng_state(), _generator_state()

    def restore_generator(self) -> None:
        torch.set_rng_state(self._final_state)

    def _repeat(
        self, earlier: _Draw | None, call: Call, written: list[LazyTensor]
    ) -> list[LazyTensor]:
        in_backward = torch_internals.backward_node_number() is not None
        if earlier is None or earlier.op is not call.op or not in_backward:
            raise JobError(
                "`build` has seeded or rewound the random generator, which a step cannot "
                "repeat; do that before calling the graph"
            )
        changed = {
            id(source): self._record(aten.copy_.default, (target, source), {})
            for target, source in zip(written, earlier.written, strict=True)
        }
        return [changed[id(t)] if id(t) in changed else self._copy(t) for t in earlier.outputs]

    def _copy(self, tensor: LazyTensor) -> LazyTensor:
        return self._record(aten.clone.default, (tensor,), {})


def _generator_state() -> bytes:
    with torch_internals.real_tensors():
        return torch.get_rng_state().numpy().tobytes()
