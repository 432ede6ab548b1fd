"""Let `build` read a tensor's values, as `if mask.any():` does, and guard the step on them.

Each value is computed ahead of the step: at once while `build` is recorded, and again before every
later call. So a step that starts is the right one, and nothing has to be undone.

An integer that has been seen to vary, such as the count of a mask, becomes a free size instead.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from braidflow._base import rank_variables, torch_internals
from braidflow._base.context import active_recorder
from braidflow._base.errors import JobError, LazyItemError, RankError
from braidflow._base.sizes import Size
from braidflow._compiler.ir.job import (
    FromLocal,
    HostCall,
    Origin,
    ToLayout,
    ToLocal,
    Update,
    Value,
    op_type,
)
from braidflow._compiler.trace.lazy_floats import Floats
from braidflow._compiler.trace.lazy_tensor import WAYS_OUT, values_needed
from braidflow._compiler.trace.lookahead import Lookahead, apart, ops_behind
from braidflow._compiler.trace.recorder import ReadKind, Recorder
from braidflow._tensor.comm import groups
from braidflow._tensor.global_tensor import GlobalTensor

aten = torch.ops.aten
Answers = dict[tuple[tuple[str, ...], int], Any]
"""What one call's reads have given so far, by the answers before each and by its `recipe`."""
Place = tuple[tuple[str, ...], int]
"""Names an integer that `build` reads, in all recordings: by its line, and its number there."""
Freer = Callable[[Place, int], Size | None]
"""Given an integer that `build` reads, returns the free size to stand for it, if any should."""

_MOST_FREE = 32
"""How long a result of `tolist` may be for its integers to become free sizes."""


class _Read(NamedTuple):
    value: Value
    origin: Origin
    draws: frozenset[object]
    """The random ops that it depends on."""
    is_size: bool
    recipe: int
    """A hash of the ops behind it. PyTorch may read other values when sizes are symbolic."""
    answer: Any = None
    sizes: Mapping[int, Size] = {}
    """The free sizes that stand for numbers of the answer, by their positions."""

    def with_sizes(self, answer: Any) -> Any:
        """Copy an answer, with the free sizes in their places."""
        numbers, structure = torch_internals.tree_flatten(answer)
        return structure.unflatten([self.sizes.get(at, n) for at, n in enumerate(numbers)])

    def counts_in(self, answer: Any) -> dict[str, int] | None:
        """Return the free sizes' values by name, or None if the rest is not as recorded."""
        if not self.sizes:
            return {} if repr(answer) == repr(self.answer) else None
        if repr(self.with_sizes(answer)) != repr(self.with_sizes(self.answer)):
            return None
        numbers = torch_internals.tree_flatten(answer)[0]
        return {str(size): numbers[at] for at, size in self.sizes.items()}


class ValueGuards:
    """The values that one recording has read."""

    def __init__(
        self,
        reads: list[_Read],
        lookahead: Lookahead,
        inputs: list[Value],
        is_shared: bool,
        integers: Mapping[Place, int | None],
    ) -> None:
        self._reads, self._lookahead, self._inputs = reads, lookahead, inputs
        self._is_shared = is_shared
        self.feeds = [*inputs, *lookahead.feeds]
        self.integers = integers
        """The integers among them, with None for those that are free sizes."""
        self.counts = tuple(size.hint for read in reads for size in read.sizes.values())
        """The values of those sizes, at the latest call for which the guards held."""
        self.failure = ""
        """Why they did not hold at the latest call."""
        self.is_float_failure = False

    def gathered(self, own: Any) -> list[Any]:
        """Ranks compute these values together, so they must try and record the same steps."""
        return [*groups.gather_values(own).values()] if self._is_shared else [own]

    def on_all_ranks(self, holds: bool) -> bool:
        return all(self.gathered(holds))

    def hold(
        self,
        tensors: Mapping[Value, torch.Tensor],
        answers: Answers,
        admits: Callable[[Sequence[int]], bool],
    ) -> bool:
        """Tell whether a call has the same values. `answers` is shared by the steps it tries.

        `admits` checks the first free sizes, before any op that assumes something of them runs.
        """
        counts: dict[str, int] = {}
        before: tuple[str, ...] = ()
        found, computed = self._lookahead.run(tensors, self._inputs, counts), 0
        with apart([*tensors.values()], bool(self._lookahead.draws)):
            for at, read in enumerate(self._reads):
                if (key := (before, read.recipe)) not in answers:
                    tensor, computed = next(itertools.islice(found, at - computed, None)), at + 1
                    answers[key] = _answer(read, tensor, self._is_shared)
                before += (repr(answers[key]),)
                new = read.counts_in(answers[key])
                counts.update(new or {})
                if new is None or (new and not self.on_all_ranks(admits([*counts.values()]))):
                    self.is_float_failure = read.value.spec.dtype.is_floating_point
                    self.failure = (
                        f"a value that {read.origin.line or '`build`'} reads was "
                        f"{repr(read.answer)[:40]} and is now {before[-1][:40]}"
                    )
                    return False
        self.counts = tuple(counts.values())
        return True


class ValueReads:
    """Answers the reads of one recording. Making it enters it in the recorder."""

    def __init__(
        self,
        recorder: Recorder,
        inputs: Sequence[torch.Tensor],
        is_global: bool,
        is_cut: bool,
        freer: Freer | None,
    ) -> None:
        """`inputs` are the real tensors of the first feeds. `is_cut` means of a micro-batch."""
        self._recorder, self._is_global, self._is_cut = recorder, is_global, is_cut
        self._inputs = dict(zip((feed.value for feed in recorder.feeds), inputs, strict=False))
        self._reads: list[_Read] = []
        self._freer, self._integers = freer, dict[Place, int | None]()
        self._numbers = collections.defaultdict[object, Iterator[int]](itertools.count)
        recorder.reader, recorder.rehearser = self.read_values, self.rehearse_call
        recorder.is_cheap_to_read = self.is_cheap_to_read
        recorder.float_reader, self.floats = self._lazy_floats, Floats(self._read_floats)

    def is_cheap_to_read(self, tensor: torch.Tensor) -> bool:
        """Tell whether a read is sure to work, and runs no part of the model."""
        value, bound = self._snapshot(tensor), self._recorder.bound
        lookahead = Lookahead(self._recorder.ops, [value])
        may_differ = self._is_shared() and not (value.layout or value.uniform)
        has_weights = any(isinstance(bound.get(f), torch.nn.Parameter) for f in lookahead.feeds)
        return not (may_differ or has_weights or lookahead.draws or self._obstacle(lookahead))

    def _lazy_floats(self, tensor: torch.Tensor) -> Any:
        """Floats that may be the same at every step, as those of a buffer, are plain guards."""
        if self._is_cut or not tensor.is_floating_point():
            return None
        lookahead, bound = (
            Lookahead(self._recorder.ops, [self._snapshot(tensor)]),
            self._recorder.bound,
        )
        with torch_internals.no_torch_functions():
            varies = any(feed not in bound or bound[feed].requires_grad for feed in lookahead.feeds)
        varies |= any(isinstance(op.action, Update) for op in lookahead.ops)
        return self.floats.of(tensor) if varies or lookahead.draws else None

    def _read_floats(self, tensor: torch.Tensor) -> Any:
        if self._recorder is not active_recorder():
            raise values_needed("a float that `build` has got from item()")
        return self.read_values(tensor, "a float from item(), used as a plain number,", "fixed")

    def read_values(self, tensor: torch.Tensor, what: str, kind: ReadKind) -> Any:
        """Return what `tensor.tolist()` gives at this call."""
        value, recorder = self._snapshot(tensor), self._recorder
        lookahead, origin = Lookahead(recorder.ops, [value]), recorder.next_origin()
        cause = "they are complex" if value.spec.dtype.is_complex else self._obstacle(lookahead)
        if cause:
            raise LazyItemError(
                f"{what} needs the values of a tensor, which a plan cannot depend on here: "
                f"{cause}. {WAYS_OUT}"
            )
        recipe = hash((origin.source, *(op.call and op.call.op for op in lookahead.ops)))
        read = _Read(value, origin, frozenset(lookahead.draws), kind == "size", recipe)
        with self._computed(lookahead) as (found,):
            answer = _answer(read, found, self._is_shared())
        sizes = {} if kind == "fixed" else self._freed(answer, origin)
        self._reads.append(read := read._replace(answer=answer, sizes=sizes))
        return torch_internals.tree_map_only(Size, Size.bare, read.with_sizes(answer))

    def _freed(self, answer: Any, origin: Origin) -> dict[int, Size]:
        numbers, sizes = torch_internals.tree_flatten(answer)[0], {}
        for at, number in enumerate(numbers if len(numbers) <= _MOST_FREE else ()):
            if type(number) is int:
                place = origin.source, next(self._numbers[origin.source])
                self._integers[place] = number
                if self._freer and (size := self._freer(place, number)) is not None:
                    sizes[at], self._integers[place] = size, None
        return sizes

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
        counts = {str(size): size.hint for read in self._reads for size in read.sizes.values()}
        with apart([tensors[feed] for feed in lookahead.feeds], draws=True):
            self._recorder.rewind_generator()
            yield list(lookahead.run(tensors, self._inputs, counts))

    def has_given_numbers(self) -> bool:
        """Tell whether the program has got more than the truth of conditions, and shapes."""
        dtypes = {read.value.spec.dtype for read in self._reads if not read.is_size}
        return bool(self.floats.tensors or dtypes - {torch.bool})

    def finish(self, outputs: Sequence[torch.Tensor]) -> ValueGuards | None:
        """Return the guards. The step checks again what it might compute or draw otherwise."""
        recorder = self._recorder
        if not self._reads:
            return None
        results = [*map(recorder.value, [*outputs, *recorder.gradients().values()]), *recorder.fed]
        results += [
            v for op in recorder.ops if isinstance(op.action, (HostCall, Update)) for v in op.inputs
        ]
        used = set(ops_behind(recorder.ops, results))
        lookahead = Lookahead(recorder.ops, {read.value for read in self._reads})
        lookahead.keep_picks_apart(recorder.job())
        for read in self._reads:
            if read.is_size or not used.isdisjoint(read.draws):
                self._assert_in_step(read)
        inputs = [*self._inputs]
        return ValueGuards(self._reads, lookahead, inputs, self._is_shared(), self._integers)

    def _assert_in_step(self, read: _Read) -> None:
        message = read.origin.with_line(
            "`build` reads a value that has come out otherwise in the step than ahead of it, since "
            "this graph draws or rounds in another way than eager code. Compute it before the call"
        )
        with self._recorder.at(read.origin):
            found = self._recorder.tensor(read.value)
            expected = torch.tensor(read.answer, dtype=found.dtype, device=found.device)
            if read.sizes:
                numbers = torch_internals.tree_flatten(read.with_sizes(read.answer))[0]
                expected = torch.stack([expected.new_full((), number) for number in numbers])
            expected = expected.view(found.shape)
            is_same = found == expected
            if found.is_floating_point():
                rounding = torch.finfo(found.dtype).eps ** 0.5
                is_same = torch.isclose(found, expected, rounding, 0, equal_nan=True)
            aten._assert_async.msg(is_same.all(), message)

    def _is_shared(self) -> bool:
        if rank_variables.is_pretending():
            return False
        return self._is_global or any(value.layout for value in self._recorder.job().values)

    def _obstacle(self, lookahead: Lookahead) -> str | None:
        """Say why these values cannot be computed ahead of the step."""
        is_constant = not lookahead.feeds and all(
            value.uniform and not op.has_effect for op in lookahead.ops for value in op.outputs
        )
        if rank_variables.is_pretending() and not is_constant:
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
