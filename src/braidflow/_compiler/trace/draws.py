"""Let a recomputed forward, as in `torch.utils.checkpoint`, see the draws of the first one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError
from braidflow._compiler.trace.capture import ProgramRecorder
from braidflow._compiler.trace.lazy_tensor import LazyTensor
from braidflow._tensor.layout.calls import Call

aten = torch.ops.aten


class DrawRecorder(ProgramRecorder):
    """A program rewinds the generator in ways that no op shows. So each recorded draw advances
    the real generator, and a draw that starts from an earlier one's state repeats that one.
    """

    def _modes(self) -> list[Any]:
        return [self._following_generator(), *super()._modes()]

    @contextlib.contextmanager
    def _following_generator(self) -> Iterator[None]:
        before = torch.get_rng_state()
        self._draws: dict[bytes, tuple[Call, list[Any], list[Any]]] = {}
        self._next_state = _generator_state()
        try:
            yield
        finally:
            torch.set_rng_state(before)

    def _apply(self, call: Call, operands: list[LazyTensor]) -> list[LazyTensor]:
        if not call.is_random or call.get("generator") is not None:
            return super()._apply(call, operands)
        state, written = _generator_state(), [operands[index] for index in call.written]
        with torch_internals.real_tensors():
            torch.rand((), device="cpu")
        if state != self._next_state:
            return self._repeat(self._draws.get(state), call, written)
        self._next_state = _generator_state()
        outputs = super()._apply(call, operands)
        # The copies outlast later writes, and are pruned unless a repeat reads them.
        copies = {id(tensor): self._copy(tensor) for tensor in (*written, *outputs)}
        self._draws[state] = (
            call,
            [copies[id(t)] for t in written],
            [copies[id(t)] for t in outputs],
        )
        return outputs

    def _repeat(self, draw: Any, call: Call, written: list[LazyTensor]) -> list[LazyTensor]:
        if (
            draw is None
            or draw[0].op is not call.op
            or torch_internals.backward_node_number() is None
        ):
            raise JobError(
                "`build` has seeded or rewound the random generator, which a step cannot "
                "repeat; do that before calling the graph"
            )
        _, sources, outputs = draw
        changed = {}
        for target, source in zip(written, sources, strict=True):
            changed[id(source)] = self.record(aten.copy_.default, (target, source), {})
        return [changed[id(t)] if id(t) in changed else self._copy(t) for t in outputs]

    def _copy(self, tensor: LazyTensor) -> LazyTensor:
        return self.record(aten.clone.default, (tensor,), {})


def _generator_state() -> bytes:
    with torch_internals.real_tensors():
        return torch.get_rng_state().numpy().tobytes()
