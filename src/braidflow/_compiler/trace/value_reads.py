"""Let `build` read a tensor's values, as `if mask.any():` does, and guard the step on them.

Each value is computed ahead of the step: at once while `build` is recorded, and again before every
later call. So a step that starts is the right one, and nothing has to be undone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from braidflow._base import rank_variables, torch_internals
from braidflow._base.errors import JobError, LazyItemError, RankError
from braidflow._compiler.ir.job import (
    FromLocal,
    HostCall,
    Origin,
    ToLayout,
    ToLocal,
    Value,
    op_type,
)
from braidflow._compiler.trace.lazy_tensor import WAYS_OUT
from braidflow._compiler.trace.lookahead import Lookahead, apart, ops_behind
from braidflow._compiler.trace.recorder import Recorder
from braidflow._tensor.comm import groups
from braidflow._tensor.global_tensor import GlobalTensor

aten = torch.ops.aten
Answers = dict[tuple[str, ...], str]
"""What one call's reads have given so far, each by the answers to the reads before it."""


class _Read(NamedTuple):
    value: Value
    origin: Origin
    draws: frozenset[object]
    """The random ops that it depends on."""
    is_size: bool
    answer: Any = None


class ValueGuards:
    """The values that one recording has read."""

    def __init__(
        self, reads: list[_Read], lookahead: Lookahead, inputs: list[Value], is_shared: bool
    ) -> None:
        self._reads, self._lookahead, self._inputs = reads, lookahead, inputs
        self._is_shared = is_shared
        self.feeds = [*inputs, *lookahead.feeds]
        self.failure = ""
        """Why they did not hold at the latest call."""

    def on_all_ranks(self, holds: bool) -> bool:
        """Ranks compute these values together, so they must try and record the same steps."""
        return all(groups.gather_values(holds).values()) if self._is_shared else holds

    def hold(self, tensors: Mapping[Value, torch.Tensor], answers: Answers) -> bool:
        """Tell whether a call has the same values. `answers` is shared by the steps it tries."""
        expected = tuple(repr(read.answer) for read in self._reads)
        if any(answers.get(expected[:at], text) != text for at, text in enumerate(expected)):
            return False
        with apart([*tensors.values()], bool(self._lookahead.draws)):
            found = self._lookahead.run(tensors, self._inputs)
            for at, (read, tensor) in enumerate(zip(self._reads, found, strict=True)):
                answers[expected[:at]] = text = repr(_answer(read, tensor, self._is_shared))
                if text != expected[at]:
                    self.failure = (
                        f"a value that {read.origin.line or '`build`'} reads was "
                        f"{expected[at][:40]} and is now {text[:40]}"
                    )
                    return False
        return True


class ValueReads:
    """Answers the reads of one recording. Making it enters it in the recorder."""

    def __init__(
        self, recorder: Recorder, inputs: Sequence[torch.Tensor], is_global: bool, is_cut: bool
    ) -> None:
        """`inputs` are the real tensors of the first feeds. `is_cut` means of a micro-batch."""
        self._recorder, self._is_global, self._is_cut = recorder, is_global, is_cut
        self._inputs = dict(zip((feed.value for feed in recorder.feeds), inputs, strict=False))
        self._reads: list[_Read] = []
        recorder.reader, recorder.rehearser = self.read_values, self.rehearse_call

    def read_values(self, tensor: torch.Tensor, what: str, is_size: bool) -> Any:
        """Return what `tensor.tolist()` gives at this call."""
        value, recorder = self._snapshot(tensor), self._recorder
        lookahead, origin = Lookahead(recorder.ops, [value]), recorder.next_origin()
        if cause := self._obstacle(lookahead) or self._instability(value, lookahead):
            raise LazyItemError(
                f"{what} needs the values of a tensor, which a plan cannot depend on here: "
                f"{cause}. {WAYS_OUT}"
            )
        read = _Read(value, origin, frozenset(lookahead.draws), is_size)
        with self._computed(lookahead) as (found,):
            self._reads.append(read._replace(answer=_answer(read, found, self._is_shared())))
        return _copied(self._reads[-1].answer)

    def rehearse_call(
        self, function: Callable[..., object], tensors: Sequence[torch.Tensor], name: str
    ) -> None:
        lookahead = Lookahead(self._recorder.ops, [*map(self._snapshot, tensors)])
        if cause := self._obstacle(lookahead):
            raise JobError(f"the eager_call {name} needs its arguments' values first, but {cause}")
        with self._computed(lookahead) as found:
            function(*found)

    def _snapshot(self, tensor: torch.Tensor) -> Value:
        return self._recorder.value(self._recorder.record(aten.clone.default, (tensor,), {}))

    @contextlib.contextmanager
    def _computed(self, lookahead: Lookahead) -> Iterator[list[torch.Tensor]]:
        tensors = self._recorder.bound | self._inputs
        with apart([tensors[feed] for feed in lookahead.feeds], draws=True):
            self._recorder.rewind_generator()
            yield list(lookahead.run(tensors, self._inputs))

    def finish(self, outputs: Sequence[torch.Tensor]) -> ValueGuards | None:
        """Return the guards. The step checks again what it might compute or draw otherwise."""
        recorder = self._recorder
        if not self._reads:
            return None
        results = [*map(recorder.value, [*outputs, *recorder.gradients().values()]), *recorder.fed]
        results += [v for op in recorder.ops if isinstance(op.action, HostCall) for v in op.inputs]
        used = set(ops_behind(recorder.ops, results))
        lookahead = Lookahead(recorder.ops, {read.value for read in self._reads})
        for read in self._reads:
            if read.is_size or not used.isdisjoint(read.draws):
                self._assert_in_step(read)
        return ValueGuards(self._reads, lookahead, [*self._inputs], self._is_shared())

    def _assert_in_step(self, read: _Read) -> None:
        message = read.origin.with_line(
            "`build` reads a value that has come out otherwise in the step than ahead of it, since "
            "this graph draws or rounds in another way than eager code. Compute it before the call"
        )
        with self._recorder.at(read.origin):
            found = self._recorder.tensor(read.value)
            expected = torch.tensor(read.answer, dtype=found.dtype, device=found.device)
            aten._assert_async.msg((found == expected.view(found.shape)).all(), message)

    def _is_shared(self) -> bool:
        return self._is_global or any(value.layout for value in self._recorder.job().values)

    def _obstacle(self, lookahead: Lookahead) -> str | None:
        """Say why these values cannot be computed ahead of the step."""
        if rank_variables.is_pretending():
            return "the ranks are only simulated"
        if self._is_cut:
            return "with exact=False, they could differ between the micro-batches"
        for op in lookahead.ops:
            is_eager = isinstance(op.action, HostCall) and op.action.may_look_ahead
            if not (op.call or is_eager or isinstance(op.action, (ToLayout, ToLocal, FromLocal))):
                return f"they come from {op_type(op)}, which runs only within the step"
            if op.call is not None and op.call.is_random and op.call.get("generator") is not None:
                return "they are drawn with a generator of the program's own"
        if not all(
            feed in self._inputs or feed in self._recorder.bound for feed in lookahead.feeds
        ):
            return "they come from a reader"
        return None

    def _instability(self, value: Value, lookahead: Lookahead) -> str | None:
        bound, dtype = self._recorder.bound, value.spec.dtype
        with torch_internals.no_torch_functions():
            varies = any(feed not in bound or bound[feed].requires_grad for feed in lookahead.feeds)
        if dtype.is_complex or (dtype.is_floating_point and (varies or lookahead.draws)):
            return "these floats would need a new plan at every call"
        return None


def _answer(read: _Read, tensor: torch.Tensor, is_shared: bool) -> Any:
    """Return the values on which all ranks of the step go on."""
    if isinstance(tensor, GlobalTensor):
        return tensor._whole().tolist()
    if not is_shared:
        return tensor.tolist()
    first, *others = groups.gather_values(tensor.tolist()).values()
    is_common_draw = read.draws and read.value.uniform
    if not is_common_draw and any(repr(other) != repr(first) for other in others):
        raise RankError(
            read.origin.with_line(
                "`build` reads a local tensor that differs between the ranks, which must all take "
                "the same step: make it global with to_global(placement, sbp)"
            )
        )
    return first


def _copied(answer: Any) -> Any:
    """The program may change its list."""
    return list(map(_copied, answer)) if isinstance(answer, list) else answer
